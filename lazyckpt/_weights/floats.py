"""The float32 in which weights are computed, and the ways into and out of it."""

import numpy as np

from lazyckpt._index.casts import cast
from lazyckpt._index.dtypes import FLOAT32, DType
from lazyckpt._index.encodings.tiles import as_record
from lazyckpt._index.records import Record
from lazyckpt._index.view import View
from lazyckpt._storage.pages import Scratch

#: The elements that are worked on at once, so that the temporaries stay in the processor's cache.
AT_ONCE = 1 << 17

_SCRATCH = {"values": Scratch(), "rounded": Scratch(), "places": Scratch()}


def scratch_like(array: np.ndarray, dtype: type[np.generic], purpose: str) -> np.ndarray:
    """Memory that this thread uses again for the same purpose. New memory would cost more than the arithmetic."""
    return _SCRATCH[purpose].take(array.size * np.dtype(dtype).itemsize).view(dtype).reshape(array.shape)


def to_float32(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Convert from a type's storage dtype. A float32 array is returned as it is."""
    if dtype.name == "bfloat16":  # the upper half of a float32
        return np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
    return array.view(dtype.numpy).astype(np.float32, copy=False)


def round_into(out: np.ndarray, dtype: DType, values: np.ndarray) -> None:
    """Round to a type's storage dtype."""
    if dtype.name != "bfloat16" or np.isnan(values.max()):
        cast(values, FLOAT32, out, dtype)
        return
    # To the nearest, and ties to even, in integers. That is quicker than a cast, but might turn a NaN into a number.
    bits = values.view(np.uint32)
    rounded = np.right_shift(bits, 16, out=scratch_like(bits, np.uint32, "rounded"))
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    np.copyto(out, rounded, casting="unsafe")


def transposed(record: Record) -> Record:
    """The record with its last two axes swapped."""
    *others, rows, columns = range(len(record.shape))
    return as_record(View(record, "", record.box, (*others, columns, rows)))
