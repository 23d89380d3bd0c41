"""Arrays, torch tensors and lazy tensors, as one kind of thing to write."""

import math
import sys
from typing import Any

import numpy as np

from lazyckpt._api.tensor import LazyTensor
from lazyckpt._formats.writing import in_memory
from lazyckpt._frameworks.bits import dtype_of
from lazyckpt._frameworks.table import is_torch_tensor
from lazyckpt._index.casts import check_castable
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Encoding
from lazyckpt._index.view import View


def is_tensor(value: Any) -> bool:
    if isinstance(value, LazyTensor | np.ndarray | np.generic) or is_torch_tensor(value):
        return True
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


class TensorToWrite:
    """A tensor on its way out. `shape`, `dtype` and `nbytes` are as it will be written; a `TensorStream` gives its bytes."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        #: What the caller passed.
        self.value = value
        self.shape: tuple[int, ...] = tuple(value.shape)
        #: Where the engine finds the values, unless they are dense and in memory.
        self.view: View | None = None
        self.is_parameter = False
        self.requires_grad = bool(getattr(value, "requires_grad", False))
        if isinstance(value, LazyTensor):
            self.view = value._view
            self.is_parameter = value._record.kind == "parameter"
        elif is_torch_tensor(value):
            self.view = in_memory.encoded_view(name, value)
            self.is_parameter = isinstance(value, sys.modules["torch"].nn.Parameter)
        elif isinstance(value, np.ma.MaskedArray) or value.dtype.hasobject:
            raise TypeError(f"{name!r} is an array of objects or has a mask, and no format holds those")
        self.source_dtype = dtype_of(value) if self.view is None else self.view.record.dtype.native
        self.dtype = self.source_dtype

    def cast_to(self, dtype: DType) -> None:
        if dtype.name != self.source_dtype.name:
            try:
                check_castable(self.source_dtype, dtype)
            except TypeError as error:
                raise TypeError(f"tensor {self.name!r}: {error}") from None
        self.dtype = dtype

    @property
    def is_cast(self) -> bool:
        return self.dtype.name != self.source_dtype.name

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def encoding(self) -> Encoding | None:
        return None if self.view is None else self.view.record.encoding

    @property
    def identity(self) -> Any:
        """Equal for tied tensors: the same elements in the same arrangement, written as the same type."""
        if isinstance(self.value, LazyTensor):
            return self.value._view.identity(), self.dtype.name
        if self.view is not None or not self.nbytes:
            return id(self.value), self.dtype.name
        return in_memory.identity(self.value), self.dtype.name

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorToWrite, (self.name, self.value), {"dtype": self.dtype}

    def __repr__(self) -> str:
        return f"TensorToWrite({self.name!r}, shape={self.shape}, dtype={self.dtype.name})"
