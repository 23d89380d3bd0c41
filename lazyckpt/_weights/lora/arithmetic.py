"""A weight plus a product of two thin matrices; and DoRA, which then gives each output a length of its own."""

import math
from collections.abc import Sequence

import numpy as np

from lazyckpt._base.threads import Lock
from lazyckpt._index.dtypes import FLOAT32, DType
from lazyckpt._index.encodings.cast import as_type
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.encodings.tiles import as_view, concatenated
from lazyckpt._index.records import Box, Encoding, Fetch, Record
from lazyckpt._weights.floats import AT_ONCE, round_into, to_float32
from lazyckpt._weights.scaling import scaled

_SERIAL_PRODUCT = 1 << 18  # the most multiplications that OpenBLAS leaves to one thread
_ELEMENTS_READ = 1 << 22  # at once, to find the lengths of columns


def updated(weight: Record, left: Record, right: Record, scaling: float, dtype: DType | None = None) -> Record:
    """`weight + scaling * left @ right`. `left` has a row for each of the weight's, and `right` has its other axes."""
    dtype = dtype or weight.dtype.native
    return Record(dtype, weight.shape, encoding=_Updated(weight, left, right, scaling, dtype))


def with_row_lengths(weight: Record, left: Record, right: Record, scaling: float, lengths: Record) -> Record:
    dtype = weight.dtype.native
    return Record(dtype, weight.shape, encoding=_Updated(weight, left, right, scaling, dtype, lengths))


def with_column_lengths(weight: Record, left: Record, right: Record, scaling: float, lengths: Record) -> Record:
    """For a matrix that is stored as (inputs, outputs)."""
    summed = updated(weight, left, right, scaling, FLOAT32)
    factors = Record(FLOAT32, lengths.shape, encoding=_ColumnFactors(summed, as_type(lengths, FLOAT32)))
    return scaled(summed, factors, (None, 1), weight.dtype.native)


def added(vector: Record, other: Record, scaling: float) -> Record:
    """`vector + scaling * other`."""
    return Record(vector.dtype.native, vector.shape, encoding=_Added(vector, other, scaling))


def with_rows(matrix: Record, indices: Sequence[int], rows: Record) -> Record:
    """The matrix with `rows` in place of those at `indices`, which are distinct."""
    old, new = as_view(matrix), as_view(as_type(rows, matrix.dtype))
    order = np.argsort(indices)
    places, pieces, start = np.asarray(indices)[order], [], 0
    for run in np.split(np.arange(len(order)), np.flatnonzero((np.diff(places) != 1) | (np.diff(order) != 1)) + 1):
        place, row = int(places[run[0]]), int(order[run[0]])
        pieces += [old.index(slice(start, place)), new.index(slice(row, row + len(run)))]
        start = place + len(run)
    return concatenated([piece for piece in (*pieces, old.index(slice(start, None))) if piece.size])


class _Added(Formula):
    def __init__(self, vector: Record, other: Record, scaling: float) -> None:
        self.parts, self._scaling = (vector, other), scaling

    def stored(self) -> tuple[Record, ...]:
        return ()

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        return [(part, box) for part in self.parts]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        vector, other = (to_float32(array, part.dtype) for array, part in zip(arrays, self.parts))
        round_into(arrays[0], self.parts[0].dtype.native, vector + np.float32(self._scaling) * other)
        return arrays[0]


class _Updated(Formula):
    def __init__(
        self, weight: Record, left: Record, right: Record, scaling: float, dtype: DType, lengths: Record | None = None
    ) -> None:
        self.parts = (weight, left, right, *([lengths] if lengths else []))
        self._scaling, self._dtype, self._has_lengths = scaling, dtype, lengths is not None

    def stored(self) -> tuple[Record, ...]:
        return ()

    def check_readable(self) -> None:
        for part in self.parts:
            part.check_readable()

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        weight, left = self.parts[:2]
        rows, rank = box[0], left.box[1]
        rest = weight.box[1:] if self._has_lengths else box[1:]  # a row's length takes all of the row
        return list(zip(self.parts, [(rows, *rest), (rows, rank), (rank, *rest), (rows,)]))

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        weight = arrays[0].reshape(len(box[0]), -1)
        left, right, *lengths = (to_float32(array, part.dtype) for array, part in zip(arrays[1:], self.parts[1:]))
        out, step = np.empty(weight.shape, self._dtype.storage_dtype), max(1, AT_ONCE // weight.shape[1])
        product = _product(left, right.reshape(len(right), -1))
        with np.errstate(all="ignore"):
            for start in range(0, len(weight), step):
                rows = slice(start, start + step)
                values = product[rows]
                values *= self._scaling
                values += to_float32(weight[rows], self.parts[0].dtype)
                if lengths:
                    values *= (lengths[0][rows] / np.linalg.norm(values, axis=1))[:, None]
                round_into(out[rows], self._dtype, values)
        out = out.reshape(arrays[0].shape)
        for axis in range(1, len(box)) if self._has_lengths else ():
            if not isinstance(box[axis], range) or box[axis] != range(out.shape[axis]):
                out = out.take(box[axis], axis)
        return out


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`, in tiles too small for BLAS to start threads for. Those would spin against the engine's own."""
    (rows, rank), columns = left.shape, right.shape[1]
    side = max(8, math.isqrt(_SERIAL_PRODUCT // rank) // 8 * 8)
    height, width = min(rows, side), min(columns, side)
    left = np.pad(left, [(0, -rows % height), (0, 0)]).reshape(-1, 1, height, rank)
    right = np.pad(right, [(0, 0), (0, -columns % width)]).reshape(rank, -1, width).swapaxes(0, 1)
    out = np.empty((len(left), height, len(right), width), np.float32)
    with np.errstate(all="ignore"):
        np.matmul(left, right, out=out.swapaxes(1, 2))
    return out.reshape(len(left) * height, -1)[:rows, :columns]


class _ColumnFactors(Encoding):
    """The factors that bring each column to its length. They take a pass over the matrix, so they are kept."""

    def __init__(self, matrix: Record, lengths: Record) -> None:
        self.parts = (matrix, lengths)
        self._factors: np.ndarray | None = None
        self._lock = Lock()

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        with self._lock:
            if self._factors is None:
                self._factors = self._find(fetch)
        return self._factors.take(box[0])

    def _find(self, fetch: Fetch) -> np.ndarray:
        matrix, lengths = self.parts
        (rows, columns), squares = matrix.box, np.zeros(lengths.shape)
        step = math.ceil(_ELEMENTS_READ / len(columns))
        with np.errstate(all="ignore"):
            for start in rows[::step]:
                (values,) = fetch([(matrix, (rows[start : start + step], columns))])
                squares += np.square(values, out=values).sum(axis=0, dtype=np.float64)
            return (fetch([(lengths, lengths.box)])[0] / np.sqrt(squares)).astype(np.float32)
