"""What a framework does for a read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from lazyckpt._engine.plan import Transfer
from lazyckpt._engine.reading import fill
from lazyckpt._index.dtypes import DType
from lazyckpt._index.view import View
from lazyckpt._progress import progress_bar

if TYPE_CHECKING:
    from lazyckpt._engine.devices.copier import Delivery


class Order(msgspec.Struct, gc=False):
    """The transfers for one result, and how to make the result once they are filled."""

    transfers: list[Transfer]
    finish: Callable[[], Any]
    deliveries: "Sequence[Delivery]" = ()  # what goes to a device's memory instead


def carry_out(orders: Sequence[Order], progress: bool = False) -> list[Any]:
    """The orders' results."""
    transfers = [transfer for order in orders for transfer in order.transfers]
    deliveries = [delivery for order in orders for delivery in order.deliveries]
    total = progress and sum(each.out.nbytes for each in transfers) + sum(each.target.nbytes for each in deliveries)
    with progress_bar(progress, "Reading", total) as advance:
        fill(transfers, advance if progress else None)
        if deliveries:
            from lazyckpt._engine.devices.transfer import deliver

            deliver(deliveries, advance if progress else None)
    return [order.finish() for order in orders]


class Framework(ABC):
    device: Any = None
    #: Whether results take the host's memory.
    on_host = True
    #: Whether it has quantized tensors of its own.
    keeps_quantized = False

    def placing(self, name: str) -> "Framework":
        """The framework that puts the tensor of this name on its device."""
        return self

    @abstractmethod
    def order(self, view: View, dtype: DType | None) -> Order:
        """Read into new memory, as `dtype` or else as saved."""

    def size(self, view: View, dtype: DType | None) -> int:
        """The memory that `order` takes."""
        return view.size * (dtype or view.record.dtype).itemsize

    def plain(self, value: Any) -> Any:
        """A leaf that is not a tensor, as this framework would have it."""
        return value
