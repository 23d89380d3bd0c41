"""One budget for several modules that run in turn, such as the components of a pipeline."""

import threading
import weakref
from typing import TYPE_CHECKING

from lazyckpt._base.sizes import parse_size

if TYPE_CHECKING:
    from lazyckpt._modules.offload.lending import Lender


class SharedBudget:
    """Pass one as the `max_memory` of several offloads. Each may use all of it, and the idle ones then give way."""

    def __init__(self, max_memory: int | str) -> None:
        self.nbytes = parse_size(max_memory)
        #: Held by the thread that runs any of the modules.
        self.lock = threading.RLock()
        self._holders: weakref.WeakKeyDictionary[Lender, None] = weakref.WeakKeyDictionary()

    def make_room(self, lender: "Lender") -> None:
        """Free the weights of other modules until the lender's fit. The smallest go first: they cost least to read."""
        if lender not in self._holders:
            for other in sorted(self._holders, key=lambda other: other.nbytes):
                if sum(each.nbytes for each in (lender, *self._holders)) > self.nbytes and other.vacate():
                    del self._holders[other]
            self._holders[lender] = None


def parse_budget(max_memory: int | str | SharedBudget) -> int | SharedBudget:
    return max_memory if isinstance(max_memory, SharedBudget) else parse_size(max_memory)
