"""From a framework's array back to its bits."""

import sys
from typing import Any

import numpy as np

from lazyckpt._frameworks.table import is_torch_tensor
from lazyckpt._index.dtypes import DType, from_numpy, parse_dtype


def dtype_of(value: Any) -> DType:
    return parse_dtype(value.dtype) if is_torch_tensor(value) else from_numpy(value.dtype).native


def as_bits(value: Any) -> np.ndarray:
    """A dense array or tensor as an array of its carrier, in any byte order and with any strides."""
    dtype = dtype_of(value)
    if not is_torch_tensor(value):
        array = np.asarray(value)
        return array.view(dtype.carrier) if dtype.in_ml_dtypes else array
    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    if dtype.in_ml_dtypes or dtype.is_packed:
        tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    return tensor.numpy().view(dtype.carrier)
