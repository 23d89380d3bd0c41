"""Undoing what ComfyUI does to a weight for its kernels: scales in tiles, and a rotation."""

import functools

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.records import AxisIndex, Box, Record, Shape, positions
from lazyckpt._weights.floats import round_into
from lazyckpt._weights.packing import touched

_TILE_ROWS, _TILE_COLUMNS = 128, 4


def untiled(scales: Record, weight: Shape, size: int) -> Record:
    """The scale of each `size` values of a matrix's rows, from cuBLAS's order."""
    if len(weight) != 2 or weight[1] % size:
        raise FormatError(f"its shape {weight} is not that of a matrix in groups of {size}")
    rows, columns = weight[0], weight[1] // size
    padded = (rows + -rows % _TILE_ROWS, columns + -columns % _TILE_COLUMNS)
    if scales.shape != padded:
        raise FormatError(f"its scales have the shape {scales.shape}, and their tiles need {padded}")
    return Record(scales.dtype, (rows, columns), encoding=_Untiled(scales))


def unrotated(values: Record, size: int, dtype: DType) -> Record:
    """A float32 matrix with each `size` values of a row multiplied by a Hadamard matrix, which is its own inverse."""
    if len(values.shape) != 2 or values.shape[1] % size:
        raise FormatError(f"its shape {values.shape} is not that of a matrix that is rotated in groups of {size}")
    return Record(dtype, values.shape, encoding=_Unrotated(values, size, dtype))


def _whole_blocks(index: AxisIndex, size: int) -> tuple[AxisIndex, np.ndarray]:
    """All positions of the blocks that an index touches, and where the index's own are among those."""
    blocks, which = touched(index, size)
    places = which * size + positions(index) % size
    if isinstance(blocks, range):
        return range(blocks.start * size, blocks.stop * size), places
    return (blocks[:, None] * size + np.arange(size)).ravel(), places


class _Untiled(Formula):
    """Each 128 rows are stored tile by tile. In a tile, rows 0, 32, 64 and 96 come first, then 1, 33, and so on."""

    def __init__(self, tiles: Record) -> None:
        self.parts = (tiles,)

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        return [(self.parts[0], (_whole_blocks(box[0], _TILE_ROWS)[0], self.parts[0].box[1]))]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        (stored,) = arrays
        tiles = stored.reshape(len(stored) // _TILE_ROWS, -1, 32, _TILE_ROWS // 32, _TILE_COLUMNS)
        in_order = tiles.transpose(0, 3, 2, 1, 4).reshape(stored.shape)
        return in_order.take(_whole_blocks(box[0], _TILE_ROWS)[1], 0).take(positions(box[1]), 1)


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    """The regular Hadamard matrix for a power of 4, normalized."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    return np.kron(_hadamard(size // 4), 0.5 - np.eye(4, dtype=np.float32)[::-1])


class _Unrotated(Formula):
    def __init__(self, values: Record, size: int, dtype: DType) -> None:
        self.parts = (values,)
        self._size, self._dtype = size, dtype

    def stored(self) -> tuple[Record, ...]:
        return ()

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        return [(self.parts[0], (box[0], _whole_blocks(box[1], self._size)[0]))]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        values = (arrays[0].reshape(-1, self._size) @ _hadamard(self._size)).reshape(arrays[0].shape)
        columns = _whole_blocks(box[1], self._size)[1]
        if not np.array_equal(columns, np.arange(values.shape[1])):
            values = values.take(columns, 1)
        out = np.empty(values.shape, self._dtype.storage_dtype)
        round_into(out, self._dtype, values)
        return out
