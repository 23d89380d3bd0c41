"""What a framework does for a read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from lazyckpt._base.progress import progress_bar
from lazyckpt._engine.copies import Copy, RunCopies
from lazyckpt._engine.fill import fill
from lazyckpt._index.dtypes import DType
from lazyckpt._index.view import View

if TYPE_CHECKING:
    from lazyckpt._engine.gpu.slots import DeviceCopies


class ReadTask(msgspec.Struct, gc=False):
    """The copies that a result needs, and how to make the result once they are done."""

    copies: list[Copy]
    finish: Callable[[], Any]
    device_copies: "Sequence[DeviceCopies]" = ()  # what goes to a device's memory instead
    runs: Sequence[RunCopies] = ()


def combined(orders: Sequence[ReadTask]) -> ReadTask:
    """One order for the list of their results."""
    return ReadTask(
        [copy for order in orders for copy in order.copies],
        lambda: [order.finish() for order in orders],
        [copies for order in orders for copies in order.device_copies],
        [runs for order in orders for runs in order.runs],
    )


def execute(orders: Sequence[ReadTask], progress: bool = False) -> list[Any]:
    """The orders' results, from one plan."""
    order = combined(orders)
    total = 0
    if progress:
        total += sum(copy.target.nbytes for copy in order.copies)
        total += sum(copies.targets[0].nbytes * len(copies.targets) for copies in order.device_copies)
        total += sum(runs.length * len(runs.views) for runs in order.runs)
    with progress_bar(progress, "Reading", total) as advance:
        fill(order.copies, advance if progress else None, runs=order.runs)
        if order.device_copies:
            from lazyckpt._engine.gpu.loading import fill_devices

            fill_devices(order.device_copies, advance if progress else None)
    return order.finish()


def run_as_stored(view: View, dtype: DType | None) -> tuple[int, int] | None:
    """`View.run`, if its bytes are the values as they are wanted."""
    own = view.record.dtype
    return view.run() if own.stored == own.storage_dtype and (dtype is None or dtype.name == own.name) else None


class Framework(ABC):
    device: Any = None
    #: Whether results take the host's memory.
    on_host = True
    #: Whether it has quantized tensors of its own.
    keeps_quantized = False
    #: Whether `placing` depends on the name.
    goes_by_name = False

    def placing(self, name: str) -> "Framework":
        """The framework that puts the tensor of this name on its device."""
        return self

    @abstractmethod
    def order(self, view: View, dtype: DType | None) -> ReadTask:
        """Read into new memory, as `dtype` or else as saved."""

    def order_all(self, views: Sequence[View], dtype: DType | None) -> ReadTask:
        """A list of results for views that differ only in where their records lie."""
        return combined([self.order(view, dtype) for view in views])

    def read_quickly(self, view: View) -> Any:
        """The result as saved, by a short path, or `None` if it needs an order."""
        return None

    def size(self, view: View, dtype: DType | None) -> int:
        """The memory that `order` takes."""
        return view.size * (dtype or view.record.dtype).itemsize

    def plain(self, value: Any) -> Any:
        """A leaf that is not a tensor, as this framework would have it."""
        return value
