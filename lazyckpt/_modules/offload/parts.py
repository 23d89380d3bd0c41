"""Weights that are read in parts: never whole and never ahead, so the budget need not hold them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch.nn import Module

from lazyckpt._modules.offload.weights import Weight


class PartReader(Protocol):
    """Runs some modules, and reads only those parts of their weights that a call needs. It keeps its own cache.

    The modules hold placeholders for these weights throughout. Their other weights are in memory during `run`.
    """

    #: The modules that it runs, each with the weights that it reads in parts.
    weights: Mapping[Module, Sequence[Weight]]
    #: The fewest bytes that it can work in.
    least: int
    #: The bytes that it needs to work at full speed, with nothing cached.
    ample: int

    def start(self, share: int) -> None:
        """Take a share of the budget: at least `least`, and all that the other weights leave."""

    def run(self, module: Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Compute what the module's own `forward` would. Calls come from one thread at a time."""

    def clear(self) -> None:
        """Empty the cache."""

    def close(self) -> None:
        """Free the memory."""


def share_for(reader: PartReader, budget: int, whole: int) -> int:
    """The reader's share, beside `whole` bytes of other weights. Those come first: every pass uses them all."""
    return max(reader.least, min(reader.ample, budget // 4), budget - whole)
