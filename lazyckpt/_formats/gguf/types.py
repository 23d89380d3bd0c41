"""ggml's element types. Their sizes are known here; the gguf package does the quantized ones' arithmetic."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lazyckpt._base.errors import CheckpointError, FormatError, require
from lazyckpt._index.dtypes import BYTE, DTYPES, FLOAT32
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.encodings.reshape import Reshaped, reshaped
from lazyckpt._index.encodings.unreadable import Unreadable
from lazyckpt._index.records import AxisIndex, Blob, Box, Record, Shape, byte_record, positions, strided

_PLAIN = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16"}


class _Quantization(NamedTuple):
    name: str
    elements: int  # in a block
    size: int  # of a block
    halves: tuple[int, ...] | None = None  # where it has 16-bit numbers, if its big-endian form is defined


_QUANTIZED = {
    2: _Quantization("Q4_0", 32, 18, (0,)),
    3: _Quantization("Q4_1", 32, 20),
    6: _Quantization("Q5_0", 32, 22),
    7: _Quantization("Q5_1", 32, 24),
    8: _Quantization("Q8_0", 32, 34, (0,)),
    10: _Quantization("Q2_K", 256, 84),
    11: _Quantization("Q3_K", 256, 110),
    12: _Quantization("Q4_K", 256, 144, (0, 2)),
    13: _Quantization("Q5_K", 256, 176),
    14: _Quantization("Q6_K", 256, 210, (208,)),
    15: _Quantization("Q8_K", 256, 292),
    16: _Quantization("IQ2_XXS", 256, 66),
    17: _Quantization("IQ2_XS", 256, 74),
    18: _Quantization("IQ3_XXS", 256, 98),
    19: _Quantization("IQ1_S", 256, 50),
    20: _Quantization("IQ4_NL", 32, 18),
    21: _Quantization("IQ3_S", 256, 110),
    22: _Quantization("IQ2_S", 256, 82),
    23: _Quantization("IQ4_XS", 256, 136),
    29: _Quantization("IQ1_M", 256, 56),
    34: _Quantization("TQ1_0", 256, 54),
    35: _Quantization("TQ2_0", 256, 66),
    39: _Quantization("MXFP4", 32, 17, ()),
    40: _Quantization("NVFP4", 64, 36, ()),
    41: _Quantization("Q1_0", 128, 18),
}
_UNSIZED = {9: "Q8_1"}  # ggml and the gguf package disagree on the size of its block


def stored_size(code: int, shape: Shape) -> int | None:
    """The bytes that a tensor takes in the file, or `None` for an unknown type."""
    if code in _PLAIN:
        return math.prod(shape) * DTYPES[_PLAIN[code]].itemsize
    if code not in _QUANTIZED:
        return None
    kind = _QUANTIZED[code]
    if not shape or shape[-1] % kind.elements:
        raise FormatError(f"the rows of the shape {shape} are not whole {kind.name} blocks of {kind.elements}")
    return math.prod(shape) // kind.elements * kind.size


def record(code: int, shape: Shape, blob: Blob, big_endian: bool) -> Record:
    if code in _PLAIN:
        dtype = DTYPES[_PLAIN[code]]
        return strided(dtype.big_endian if big_endian else dtype, shape, blob)
    if code not in _QUANTIZED:
        name = _UNSIZED.get(code, f"ggml type {code}")
        reason = f"lazyckpt cannot decode {name}; raw() gives its bytes"
        return Record(FLOAT32, shape, encoding=Unreadable(reason, byte_record(blob, 0, blob.size), name))
    kind = _QUANTIZED[code]
    blocks = strided(BYTE, (*shape[:-1], shape[-1] // kind.elements, kind.size), blob)
    if big_endian and kind.halves is None:
        reason = f"{kind.name} has no agreed layout in a big-endian file; raw() gives its bytes"
        return Record(FLOAT32, shape, encoding=Unreadable(reason, blocks, kind.name))
    return Record(FLOAT32, shape, encoding=Blocks(blocks, code, big_endian))


@functools.cache
def _arithmetic(code: int) -> Callable[[np.ndarray], np.ndarray]:
    package, kind = require("gguf", "gguf"), _QUANTIZED[code]
    try:
        dequantize = functools.partial(package.dequantize, qtype=package.GGMLQuantizationType(code))
        dequantize(np.zeros((1, kind.size), np.uint8))
    except (ValueError, NotImplementedError):
        raise CheckpointError(f"the installed gguf package cannot decode {kind.name}; raw() gives its bytes") from None
    return dequantize


class Blocks(Formula):
    """Rows cut into blocks, each of which has its own scales."""

    def __init__(self, blocks: Record, code: int, big_endian: bool) -> None:
        self.parts = (blocks,)
        self.stored_as = _QUANTIZED[code].name
        self._code = code
        self._big_endian = big_endian

    def check_readable(self) -> None:
        _arithmetic(self._code)

    def _cut(self, index: AxisIndex) -> tuple[AxisIndex, slice | np.ndarray]:
        """The blocks of a row that hold some columns, and where those are among the blocks' values."""
        kind = _QUANTIZED[self._code]
        blocks: range | np.ndarray
        columns: slice | np.ndarray
        if isinstance(index, range) and index.step == 1:
            blocks = range(index[0] // kind.elements, index[-1] // kind.elements + 1)
            columns = slice(index[0] % kind.elements, index[0] % kind.elements + len(index))
        else:
            blocks, which = np.unique(positions(index) // kind.elements, return_inverse=True)
            columns = which * kind.elements + positions(index) % kind.elements
        return blocks, columns

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        return [(self.parts[0], (*box[:-1], self._cut(box[-1])[0], range(_QUANTIZED[self._code].size)))]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        (data,), kind, (_, columns) = arrays, _QUANTIZED[self._code], self._cut(box[-1])
        for at in (kind.halves or ()) if self._big_endian else ():
            data[..., [at, at + 1]] = data[..., [at + 1, at]]
        with np.errstate(all="ignore"):
            # As one row, since the package would make a call for every 16.
            values = _arithmetic(self._code)(data.reshape(1, -1))
        return values.reshape(*data.shape[:-2], -1)[..., columns]


def in_shape(stored: Record, shape: Shape) -> Record:
    """The same elements in another shape, still known by the type and the bytes that the file has."""
    if stored.encoding is None or stored.shape == shape:
        return reshaped(stored, shape)
    return Record(stored.dtype, shape, encoding=_ReshapedBlocks(stored, shape))


class _ReshapedBlocks(Reshaped):
    def __init__(self, stored: Record, shape: Shape) -> None:
        super().__init__(stored, shape)
        self.stored_as = stored.stored_as

    def stored(self) -> tuple[Record, ...]:
        blocks = self.parts[0].encoding
        assert blocks is not None
        return blocks.stored()
