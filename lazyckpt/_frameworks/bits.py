"""From a framework's array back to its bits."""

import sys
from typing import Any

import numpy as np

from lazyckpt._engine.memory import as_bytes
from lazyckpt._index.dtypes import DType, from_numpy, parse_dtype
from lazyckpt._index.records import Blob, Record
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.state import OpenState
from lazyckpt._tree.nodes import is_torch_tensor


def dtype_of(value: Any) -> DType:
    return parse_dtype(value.dtype) if is_torch_tensor(value) else from_numpy(value.dtype).native


def as_bits(value: Any) -> np.ndarray:
    """A dense array or tensor as an array of its storage dtype, in any byte order and with any strides."""
    dtype = dtype_of(value)
    if not is_torch_tensor(value):
        array = np.asarray(value)
        return array.view(dtype.storage_dtype) if dtype.in_ml_dtypes else array
    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    if dtype.in_ml_dtypes or dtype.is_packed:
        tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    return tensor.numpy().view(dtype.storage_dtype)


def dense(value: Any) -> Any:
    """Any array or tensor as one whose elements are simply its values."""
    if not is_torch_tensor(value):
        return np.asarray(value)
    return value.dequantize() if value.is_quantized else value.to_dense()


def record_in_memory(value: Any, file: str = "<memory>") -> Record:
    """A dense array or tensor as the record that a file would give. Errors name `file`."""
    dtype = dtype_of(value)
    data = as_bytes(np.ascontiguousarray(as_bits(value), dtype.stored))
    return Record(dtype, tuple(value.shape), Blob(BufferSource(data, OpenState(), file), 0, data.nbytes))
