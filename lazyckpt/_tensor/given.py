"""Lazy tensors of the arrays and tensors that a caller has in memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lazyckpt._frameworks.bits import as_bits, dtype_of, record_in_memory
from lazyckpt._index.records import Record
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.nodes import is_tensor, is_torch_tensor


def as_lazy(named: Iterable[tuple[str, Any]]) -> list[LazyTensor]:
    """The lazy tensors as they are, and a copy of each of the others, which later changes to it do not reach.

    Tensors that are the same memory get one copy, so they stay tied.
    """
    copies: dict[Any, tuple[Any, Record]] = {}  # the originals are kept, so that no address is used twice
    tensors = []
    for name, value in named:
        if not isinstance(value, LazyTensor):
            _check_dense(name, value)
            if (place := _place(value)) not in copies:
                copies[place] = value, _copied(value)
            value = LazyTensor(copies[place][1], name)
        tensors.append(value)
    return tensors


def _check_dense(name: str, value: Any) -> None:
    if is_torch_tensor(value):
        is_dense = type(value).__name__ in ("Tensor", "Parameter", "Buffer") and str(value.layout) == "torch.strided"
        if not is_dense or value.is_meta or value.is_quantized or value.is_nested:
            raise TypeError(f"{name!r} is not a plain, dense tensor with values of its own")
    elif not is_tensor(value) or isinstance(value, np.ma.MaskedArray) or value.dtype.hasobject:
        raise TypeError(f"expected lazy tensors or arrays of numbers, but {name!r} is a {type(value).__name__}")


def _place(value: Any) -> Any:
    if is_torch_tensor(value) and value.data_ptr():
        return value.data_ptr(), value.device, value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
    return id(value)


def _copied(value: Any) -> Record:
    blob = record_in_memory(np.array(as_bits(value), dtype_of(value).stored, order="C")).blob
    return Record(dtype_of(value), tuple(value.shape), blob)
