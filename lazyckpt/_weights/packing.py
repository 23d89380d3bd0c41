"""Codes of a few bits each, packed in bytes or words along one axis."""

import math
from collections.abc import Sequence

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._index.dtypes import BYTE, DTYPES
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.records import AxisIndex, Box, Record, positions


def touched(index: AxisIndex, size: int) -> tuple[AxisIndex, np.ndarray]:
    """The blocks of an axis that hold some positions, in order; and for each position, which of those it is in."""
    numbers = positions(index) // size
    if isinstance(index, range) and index.step == 1:
        return range(index[0] // size, index[-1] // size + 1), numbers - numbers[0]
    return np.unique(numbers, return_inverse=True)


def unpacked(
    words: Record,
    bits: int,
    axis: int = -1,
    length: int | None = None,
    *,
    order: Sequence[int] | None = None,
    signed: bool = False,
    plus: int = 0,
) -> Record:
    """One byte for each code. `length` is the number of codes along the axis, if the last word may have padding.

    The first code is in a word's lowest bits, and a code may go on in the next word. `order` says otherwise: where
    in its word each code is. `signed` codes were stored with half their range added. `plus` is added, and may wrap.
    """
    if not words.shape:
        raise FormatError("a scalar cannot hold packed codes")
    axis %= len(words.shape)
    width, count = 8 * words.dtype.itemsize, words.shape[axis]
    length = count * width // bits if length is None else length
    if -(-length * bits // width) != count:
        raise FormatError(f"{length} codes of {bits} bits do not fit axis {axis} of a tensor of shape {words.shape}")
    shape = (*words.shape[:axis], length, *words.shape[axis + 1 :])
    return Record(DTYPES["int8"] if signed else BYTE, shape, encoding=_Packed(words, bits, axis, order, signed, plus))


def packing_of_rows(codes: Record) -> "_Packed | None":
    """The formula of codes that are packed along their last axis. It computes any of a box's rows from their words."""
    packing = codes.encoding
    return packing if isinstance(packing, _Packed) and packing._axis == len(codes.shape) - 1 else None


class _Packed(Formula):
    """Packed codes, which are read in runs: the fewest whole words that hold a whole number of codes."""

    def __init__(self, words: Record, bits: int, axis: int, order: Sequence[int] | None, signed: bool, plus: int):
        self.parts = (words,)
        self._bits, self._axis, self._order, self._signed, self._plus = bits, axis, order, signed, plus
        run = math.lcm(bits, 8 * words.dtype.itemsize)
        self._run_codes, self._run_words = run // bits, run // (8 * words.dtype.itemsize)

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        (words,), axis, step = self.parts, self._axis, self._run_words
        runs, _ = touched(box[axis], self._run_codes)
        wanted: AxisIndex
        if isinstance(runs, range):
            wanted = range(runs.start * step, min(runs.stop * step, words.shape[axis]))
        else:
            wanted = (runs[:, None] * step + np.arange(step)).ravel()
            wanted = wanted[wanted < words.shape[axis]]
        return [(words, (*box[:axis], wanted, *box[axis + 1 :]))]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        axis, index = self._axis, box[self._axis]
        words = np.moveaxis(arrays[0], axis, -1)
        if missing := -words.shape[-1] % self._run_words:
            words = np.pad(words, [(0, 0)] * (words.ndim - 1) + [(0, missing)])
        codes = _codes(np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8), self._bits)
        if self._order:
            codes = codes.reshape(-1, len(self._order))[:, self._order].reshape(codes.shape)
        codes = self._meant(codes)
        if isinstance(index, range) and index.step == 1:
            codes = codes[..., index[0] % self._run_codes :][..., : len(index)]
        else:
            _, run = touched(index, self._run_codes)
            codes = codes[..., run * self._run_codes + positions(index) % self._run_codes]
        return np.moveaxis(codes, -1, axis)

    def as_pairs(self, box: Box, words: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """If each byte of the words is two neighbouring codes of the box: the bytes, and the code for each half."""
        index = box[-1]
        if self._bits != 4 or self._order or not isinstance(index, range) or index.step != 1:
            return None
        if index.start % self._run_codes or len(index) % self._run_codes:
            return None
        pairs = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
        return pairs, self._meant(np.arange(16, dtype=np.uint8))

    def _meant(self, codes: np.ndarray) -> np.ndarray:
        if self._plus:
            codes = (codes + self._plus) & (1 << self._bits) - 1
        if self._signed:
            codes -= 1 << self._bits - 1
            codes = codes.view(np.int8)
        return codes


def _codes(data: np.ndarray, bits: int) -> np.ndarray:
    """Rows of bytes as rows of codes, low bits first."""
    if bits == 8:
        return data
    if bits == 4:  # each byte is spread over two
        pairs = data.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    size = math.lcm(bits, 8) // 8  # the fewest bytes that hold whole codes
    wide = np.zeros((data.size // size, 8), np.uint8)
    wide[:, :size] = data.reshape(-1, size)
    codes = wide.view("<u8") >> np.arange(0, 8 * size, bits, dtype=np.uint64)
    return (codes.astype(np.uint8) & (1 << bits) - 1).reshape(*data.shape[:-1], -1)
