"""What a framework does for a read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec

from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Record
from lazyckpt._reading.plan import Transfer
from lazyckpt._reading.view import View


class Order(msgspec.Struct):
    """The transfers for one result, and how to make the result once they are filled."""

    transfers: list[Transfer]
    finish: Callable[[], Any]


class Framework(ABC):
    @abstractmethod
    def order(self, view: View, dtype: DType | None) -> Order:
        """Read into new memory, as `dtype` or else as saved."""

    def size(self, view: View, dtype: DType | None) -> int:
        """The memory that `order` takes."""
        return view.size * (dtype or view.record.dtype).itemsize

    def is_castable_float(self, record: Record) -> bool:
        """Whether one dtype for a whole load applies. 8-bit floats mean nothing without their scales."""
        return record.dtype.is_float and record.dtype.itemsize >= 2

    def plain(self, value: Any) -> Any:
        """A leaf that is not a tensor, as this framework would have it."""
        return value
