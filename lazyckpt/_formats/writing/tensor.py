"""Arrays, torch tensors and lazy tensors, as one kind of thing to write."""

import math
import sys
from typing import Any

import numpy as np

from lazyckpt._api.tensor import LazyTensor, view_of
from lazyckpt._formats.writing import in_memory
from lazyckpt._frameworks.bits import dtype_of
from lazyckpt._index.casts import check_castable
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Record
from lazyckpt._index.view import View
from lazyckpt._tree.nodes import TensorLeaf, is_torch_tensor


class TensorToWrite(TensorLeaf):
    """`shape`, `dtype` and `nbytes` are as it will be written. A `TensorStream` gives its bytes."""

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
            self.view = view_of(value)
            self.is_parameter = self.view.record.kind == "parameter"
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
    def record(self) -> Record | None:
        return None if self.view is None else self.view.record

    @property
    def can_stay_encoded(self) -> bool:
        """Whether a writer that keeps encodings can write it as the sparse or quantized tensor that it is."""
        if self.view is None:
            return False
        if quantized := self.view.record.quantized:
            has_its_axis = quantized.axis is None or quantized.axis in self.view.axes
            return not self.is_cast and has_its_axis and (self.view.is_whole or not quantized.packed_bits)
        return bool(self.view.record.sparse) and self.view.is_whole

    @property
    def identity(self) -> Any:
        """Equal for tied tensors: the same elements in the same arrangement, written as the same type."""
        if isinstance(self.value, LazyTensor):
            return view_of(self.value).identity(), self.dtype.name
        if self.view is not None or not self.nbytes:
            return id(self.value), self.dtype.name
        return in_memory.identity(self.value), self.dtype.name

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorToWrite, (self.name, self.value), {"dtype": self.dtype}

    def __repr__(self) -> str:
        return f"TensorToWrite({self.name!r}, shape={self.shape}, dtype={self.dtype.name})"
