"""Describing arrays, torch tensors and lazy tensors to a format's writer."""

import sys
from typing import Any

import numpy as np

from lazyckpt._engine.memory import as_bytes
from lazyckpt._formats.writing import TensorToWrite
from lazyckpt._frameworks.bits import as_bits, dtype_of, record_in_memory
from lazyckpt._index.dtypes import BYTE, FLOAT32
from lazyckpt._index.encodings.quantized import PackedBits, Quantized
from lazyckpt._index.encodings.sparse import Sparse
from lazyckpt._index.encodings.unreadable import Meta
from lazyckpt._index.records import Record
from lazyckpt._index.view import View
from lazyckpt._tensor.materialize import materialize
from lazyckpt._tensor.tensor import LazyTensor, record_of, view_of
from lazyckpt._tree.nodes import is_torch_tensor

#: The bits of a code, for the quantized types that pack several into a byte.
_PACKED_BITS = {"quint4x2": 4, "quint2x4": 2}


class GivenTensor(TensorToWrite):
    """The description of an array or tensor that the caller passed as `value`."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value
        self.shape = tuple(value.shape)
        self.view = None
        self.is_parameter = False
        self.requires_grad = bool(getattr(value, "requires_grad", False))
        if isinstance(value, LazyTensor):
            self.view = view_of(value)
            self.is_parameter = self.view.record.kind == "parameter"
        elif is_torch_tensor(value):
            self.view = _encoded_view(name, value)
            self.is_parameter = isinstance(value, sys.modules["torch"].nn.Parameter)
        elif isinstance(value, np.ma.MaskedArray) or value.dtype.hasobject:
            raise TypeError(f"{name!r} is an array of objects or has a mask, and no format holds those")
        self.source_dtype = dtype_of(value) if self.view is None else self.view.record.dtype.native
        self.dtype = self.source_dtype

    @property
    def attributes(self) -> Any:
        if isinstance(self.value, LazyTensor):
            return record_of(self.value).attributes
        return vars(self.value) if is_torch_tensor(self.value) else None

    def part(self, view: View) -> "GivenTensor":
        return GivenTensor(self.name, LazyTensor(view.record, self.name, view))

    def read(self) -> np.ndarray:
        target = self.dtype.name if self.is_cast else None
        return np.asarray(materialize(self.value, dtype=lambda name, tensor: target))

    def own_bytes(self) -> memoryview | None:
        value = self.value
        if self.view is not None or self.is_cast or not self.nbytes:
            return None
        if is_torch_tensor(value):
            if not value.is_cpu or value.is_conj() or value.is_neg():
                return None
        elif not isinstance(value, np.ndarray):
            return None
        bits = as_bits(value)
        return as_bytes(bits).data if bits.flags.c_contiguous and bits.dtype == self.stored_type else None

    @property
    def identity(self) -> Any:
        return self._place(), self.dtype.name

    def _place(self) -> Any:
        value = self.value
        if isinstance(value, LazyTensor):
            return view_of(value).identity()
        if self.view is not None or not self.nbytes:
            return id(value)
        if isinstance(value, np.ndarray):
            return value.__array_interface__["data"][0], value.shape, value.strides, value.dtype
        if is_torch_tensor(value) and value.data_ptr():
            signs = value.is_conj(), value.is_neg()
            return value.data_ptr(), value.device, tuple(value.shape), value.stride(), value.dtype, signs
        return id(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return GivenTensor, (self.name, self.value), {"dtype": self.dtype}


def _encoded_view(name: str, tensor: Any) -> View | None:
    """A sparse, quantized or meta tensor as the record that a file would give. `None` for a dense one."""
    torch = sys.modules["torch"]
    layout = str(tensor.layout).removeprefix("torch.")
    # A subclass that dispatches for itself, such as a DTensor, wraps other tensors and has no values of its own.
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps and hasattr(tensor, "device_mesh"):
        raise TypeError(
            f"{name!r} is a DTensor, of which this rank holds only a part; save on every rank, and pass group=, "
            "such as torch.distributed.group.WORLD"
        )
    if wraps or tensor.is_nested or not layout.startswith(("strided", "sparse_")):
        raise TypeError(f"{name!r} is a {type(tensor).__name__} of a kind that no format holds; make it a plain tensor")
    shape = tuple(tensor.shape)
    if tensor.is_meta:
        record = Record(
            dtype_of(tensor), shape, device="meta", encoding=Meta(record_in_memory(torch.empty(0, device="cpu")))
        )
    elif tensor.is_quantized:
        record = Record(FLOAT32, shape, encoding=_quantized(tensor.cpu()))
    elif layout != "strided":
        record = Record(dtype_of(tensor), shape, encoding=_sparse(tensor.detach(), layout))
    else:
        return None
    return View.whole(record, name)


def _sparse(tensor: Any, layout: str) -> Sparse:
    parts: tuple[Any, ...]
    if layout == "sparse_coo":
        parts = tensor._indices(), tensor._values()
    elif layout in ("sparse_csr", "sparse_bsr"):
        parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
    else:
        parts = tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    coalesced = layout == "sparse_coo" and tensor.is_coalesced()
    return Sparse(layout, tuple(tensor.shape), tuple(map(record_in_memory, parts)), coalesced)


def _quantized(tensor: Any) -> Quantized:
    torch = sys.modules["torch"]
    stored_as, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    codes = record_in_memory(tensor.int_repr())
    if stored_as in _PACKED_BITS:
        codes = Record(BYTE, shape, encoding=PackedBits(codes, shape, _PACKED_BITS[stored_as]))
    if tensor.qscheme() == torch.per_tensor_affine:
        scales = torch.tensor(tensor.q_scale(), dtype=torch.float64, device="cpu")
        zeros, axis = torch.tensor(tensor.q_zero_point(), device="cpu"), None
    else:
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        axis = tensor.q_per_channel_axis()
    return Quantized(codes, stored_as, record_in_memory(scales), record_in_memory(zeros), axis)
