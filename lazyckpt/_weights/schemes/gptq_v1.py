"""The zero points of GPTQ's first format, which are stored less one. Quantizers differ in how they subtract it."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lazyckpt._base.errors import CheckpointError
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.records import Box, Record, positions
from lazyckpt._weights.packing import unpacked

Release = tuple[int, ...]

#: What GPTQModel subtracts from each whole word, so that a zero point of 0 borrows from its neighbour.
#: Those for 3 bits take turns along a row. They are not a one in each field, so no other reader gets such files right.
_OFFSETS = {2: (0x55555555,), 3: (0x24924924, 0x92492492, 0x49249249), 4: (0x11111111,), 8: (0x01010101,)}
_THREE_BITS_BY_FIELD = (7, 0, 0)
#: The last release that is known to subtract from whole words. The source after it subtracts from each field.
_LAST_BY_WORD = (7, 7, 0)


def gptqmodel_version(meta: Any) -> Release | None:
    """The version of GPTQModel that a config's `meta` names as its quantizer, if it does."""
    quantizers = meta.get("quantizer") if isinstance(meta, Mapping) else None
    found = re.search(r"gptqmodel:(\d{1,4})\.(\d{1,4})\.?(\d{0,4})", str(quantizers), re.IGNORECASE)
    return tuple(int(number or 0) for number in found.groups()) if found else None


def v1_zero_points(words: Record, bits: int, gptqmodel: Release | None) -> Record:
    if gptqmodel is None or (bits == 3 and gptqmodel >= _THREE_BITS_BY_FIELD) or not words.shape:
        return unpacked(words, bits, plus=1)
    restored = _AddedToWords(words, _OFFSETS[bits], is_sure=gptqmodel <= _LAST_BY_WORD)
    return unpacked(Record(words.dtype.native, words.shape, encoding=restored), bits)


class _AddedToWords(Formula):
    """Words plus an offset. Unless `is_sure`, a carry is an error, since adding to each field would then differ."""

    def __init__(self, words: Record, offsets: tuple[int, ...], is_sure: bool) -> None:
        self.parts = (words,)
        self._offsets, self._is_sure = np.array(offsets, np.uint32), is_sure

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        return [(self.parts[0], box)]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        words, offsets = arrays[0].view(np.uint32), self._offsets.take(positions(box[-1]), mode="wrap")
        sums = words + offsets
        if not self._is_sure and ((sums ^ words ^ offsets) & offsets).any():
            raise CheckpointError(
                "it has zero points of 0, which releases of GPTQModel store in two ways, and the release in the "
                "config's meta.quantizer is not known; save the model as gptq_v2"
            )
        return sums.view(np.int32)
