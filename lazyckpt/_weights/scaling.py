"""The arithmetic that all the schemes share: a code, less a zero point, times a scale, plus a bias."""

import functools
import math
from collections.abc import Sequence

import msgspec
import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._index.dtypes import BYTE, DTYPES, E2M1, FLOAT32, DType
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.encodings.reshape import reshaped
from lazyckpt._index.records import Box, Record, Shape, positions
from lazyckpt._index.view import blocks
from lazyckpt._weights.floats import AT_ONCE, round_into, scratch_like, to_float32
from lazyckpt._weights.packing import packing_of_rows, touched, unpacked

#: The low and then the high half of each byte.
_HALVES = np.array([(byte & 15, byte >> 4) for byte in range(256)]).ravel()
_E8M0 = DTYPES["float8_e8m0fnu"]
#: In elements. A batch_size takes some fifty short calls of numpy to set up, and threads hand the GIL over at each:
#: with a quarter of this size, INT4 takes twice as long.
_PORTION = 1 << 22

#: A block's size along the last axes. `None` is the whole axis, and axes before these have blocks of 1.
Block = Sequence[int | None]


class Groups(msgspec.Struct):
    """A tensor that gives the block of each position along one axis, as the `g_idx` of GPTQ does."""

    numbers: Record
    axis: int
    #: Whether the config says that the blocks are runs all the same, so that a slice needs only its own scales.
    in_order: bool


def scaled(
    codes: Record,
    scales: Record,
    block: Block | None,
    dtype: DType,
    *,
    table: np.ndarray | None = None,
    zeros: Record | None = None,
    biases: Record | float | None = None,
    groups: Groups | None = None,
    divides: bool = False,
) -> Record:
    """Values in `dtype`, computed in float32 and rounded once.

    `scales`, `zeros` and `biases` have an element for each block, and the blocks at an edge may be partial. With no
    `block` there is one in all, or one for each position of some axes. Scales that are bytes are powers of two.
    `table` has the value of each code, where that is not the code itself.
    """
    shape = codes.shape
    if not shape or len(block or ()) > len(shape):
        raise FormatError(f"a tensor of shape {shape} has too few axes to be a quantized weight")
    if not scales.dtype.is_float and scales.dtype != BYTE:
        raise FormatError(f"scales cannot be {scales.dtype.name}")
    block = _implied_block(shape, scales.shape) if block is None else [*[1] * (len(shape) - len(block)), *block]
    sizes = tuple(size or max(length, 1) for size, length in zip(block, shape))
    grid = tuple(-(-length // size) for length, size in zip(shape, sizes))
    factors = {"scales": scales, "zero points": zeros, "biases": biases if isinstance(biases, Record) else None}
    fitted = {}
    for role, record in factors.items():
        if record is not None:
            if [n for n in record.shape if n != 1] != [n for n in grid if n != 1]:
                raise FormatError(
                    f"its {role} have the shape {record.shape}, but a weight of shape {shape} "
                    f"in blocks of {sizes} needs {grid}; the config does not fit the tensors"
                )
            fitted[role] = reshaped(record, grid)
    if groups and (groups.numbers.shape != (shape[groups.axis],) or groups.numbers.dtype.storage_dtype.kind != "i"):
        raise FormatError(f"its g_idx is not {shape[groups.axis]} integers")
    constant = 0.0 if isinstance(biases, Record) else biases or 0.0
    return Record(dtype, shape, encoding=_Scaled(codes, fitted, sizes, dtype, table, constant, groups, divides))


def scaled_fp4(pairs: Record, scales: Record, size: int, dtype: DType) -> Record:
    """4-bit floats, the low half of a byte first, with a scale for each `size` of a row."""
    return scaled(unpacked(pairs, 4), scales, (size,), dtype, table=E2M1)


def rescaled(scales: Record, overall: Record, divides: bool = False) -> Record:
    """Scales that have a scale of their own."""
    return scaled(scales, overall, None, FLOAT32, divides=divides)


def _implied_block(shape: Shape, scales: Shape) -> Block:
    """Scales line up with the first axes, so that those of shape (rows,) are one for each row."""
    lengths = (*scales, *[1] * len(shape))
    return [None if count == 1 else 1 for count in lengths[: len(shape)]]


@functools.cache
def _byte_values(dtype: DType) -> np.ndarray:
    """A table of an 8-bit float's values. A look-up is several times as fast as a conversion."""
    return to_float32(np.arange(256, dtype=np.uint8), dtype)


class _Scaled(Formula):
    def __init__(
        self,
        codes: Record,
        factors: dict[str, Record],
        sizes: Shape,
        dtype: DType,
        table: np.ndarray | None,
        constant: float,
        groups: Groups | None,
        divides: bool,
    ) -> None:
        self.parts = (codes, *factors.values(), *([groups.numbers] if groups else []))
        self._factors, self._sizes, self._dtype, self._table = factors, sizes, dtype, table
        self._constant, self._groups, self._divides = constant, groups, divides
        # Codes that are packed along the rows are unpacked here, a few rows at a time, and so stay in the cache.
        self._packing = packing_of_rows(codes)

    def stored(self) -> tuple[Record, ...]:
        return ()

    def batch_size(self, usual: int) -> int:
        if self._groups and not self._groups.in_order:  # each batch_size may need all of the scales
            return max(usual, _PORTION, 8 * math.prod(self._factors["scales"].shape))
        return max(usual, _PORTION)

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        cells = [touched(index, size)[0] for index, size in zip(box, self._sizes)]
        groups = self._groups
        if groups and not groups.in_order:
            cells[groups.axis] = self._factors["scales"].box[groups.axis]
        codes = self._packing.needs(box) if self._packing else [(self.parts[0], box)]
        needs = [*codes, *((record, tuple(cells)) for record in self._factors.values())]
        return [*needs, (groups.numbers, (box[groups.axis],))] if groups else needs

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        out = np.empty(tuple(map(len, box)), self._dtype.storage_dtype)
        self.compute_into(box, arrays, out)
        return out

    def compute_into(self, box: Box, arrays: list[np.ndarray], out: np.ndarray) -> None:
        cells = self._cells(box, arrays[-1])
        # Where the last axis is whole blocks it becomes two axes, so that numpy repeats each scale by itself.
        count = arrays[1].shape[-1]
        is_even = np.array_equal(cells[-1], np.arange(count).repeat(len(box[-1]) // count))
        shape = (*map(len, box[:-1]), *((count, len(box[-1]) // count) if is_even else (len(box[-1]), 1)))
        factors = {}
        for (role, record), array in zip(self._factors.items(), arrays[1:]):
            array = to_float32(array, _E8M0 if role == "scales" and record.dtype == BYTE else record.dtype)
            for axis, which in enumerate(cells[:-1] if is_even else cells):
                if array.shape[axis] > 1 and not np.array_equal(which, np.arange(array.shape[axis])):
                    array = array.take(which, axis)
            factors[role] = np.broadcast_to(array[..., None], shape)
        out = out.reshape(shape)
        with np.errstate(all="ignore"):
            if self._look_up(box, arrays[0], factors, out):
                return
            for rows in blocks(shape[:-2], max(1, AT_ONCE // len(box[-1]))):
                codes = self._packing.compute(box, [arrays[0][rows]]) if self._packing else arrays[0][rows]
                own = {role: array[rows] for role, array in factors.items()}
                self._scale(codes.reshape(out[rows].shape), own, out[rows])

    def _look_up(self, box: Box, words: np.ndarray, factors: dict[str, np.ndarray], out: np.ndarray) -> bool:
        """Fill `out` from a table of the two values that each byte means under each scale, if that is less work.

        It mostly is for codes of 4 bits, since scales of 8 or 16 bits take few different values.
        """
        size, width = out.shape[-1], out.itemsize
        found = self._packing.as_pairs(box, words) if self._packing else None
        if not found or len(factors) > 1 or size % 2 or width > 4:
            return False
        scales, which = np.unique(factors["scales"][..., 0].ravel().view(np.uint32), return_inverse=True)
        pairs, codes = found
        if 256 * len(scales) > pairs.size:
            return False
        singles = np.empty((len(scales), 16), out.dtype)
        each = np.broadcast_to(scales.view(np.float32)[:, None], singles.shape)
        self._scale(np.tile(codes, (len(scales), 1)), {"scales": each}, singles)
        table = singles.take(_HALVES, axis=1).view(f"u{2 * width}").ravel()
        pairs, results = pairs.reshape(-1, size // 2), out.reshape(-1, size).view(table.dtype)
        starts = np.broadcast_to(256 * which[:, None], pairs.shape)
        for part in blocks(pairs.shape, 2 * AT_ONCE):
            places = scratch_like(pairs[part], np.intp, "places")
            np.copyto(places, pairs[part])
            places += starts[part]
            table.take(places, out=results[part], mode="wrap")
        return True

    def _scale(self, codes: np.ndarray, factors: dict[str, np.ndarray], out: np.ndarray) -> None:
        for part in blocks(out.shape, AT_ONCE):
            values = self._values(codes[part])
            if "zero points" in factors:
                values -= factors["zero points"][part]
            (np.divide if self._divides else np.multiply)(values, factors["scales"][part], out=values)
            if "biases" in factors:
                values += factors["biases"][part]
            elif self._constant:
                values += self._constant
            round_into(out[part], self._dtype, values)

    def _values(self, codes: np.ndarray) -> np.ndarray:
        dtype, table = self.parts[0].dtype, self._table
        if table is None and dtype.is_float and dtype.itemsize == 1:
            table = _byte_values(dtype)
        if table is not None:
            return table.take(codes, mode="wrap")
        if dtype.storage_dtype.kind not in "iu" or dtype.is_float:
            return to_float32(codes, dtype)
        values = scratch_like(codes, np.float32, "values")
        np.copyto(values, codes, casting="unsafe")
        return values

    def _cells(self, box: Box, numbers: np.ndarray) -> list[np.ndarray]:
        """Along each axis, which of the fetched scales is that of each position."""
        cells = [touched(index, size)[1] for index, size in zip(box, self._sizes)]
        if groups := self._groups:
            if not groups.in_order:
                if numbers.min() < 0 or numbers.max() >= self._factors["scales"].shape[groups.axis]:
                    raise FormatError("its g_idx names a group that has no scales")
                cells[groups.axis] = numbers
            elif not np.array_equal(numbers, positions(box[groups.axis]) // self._sizes[groups.axis]):
                raise FormatError("its g_idx is out of order, though the config says that desc_act is off")
        return cells
