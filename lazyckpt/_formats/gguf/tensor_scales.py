"""NVFP4's second level of scaling, which llama.cpp keeps in a `<layer>.scale` beside `<layer>.weight`."""

import math
from collections.abc import Mapping

import numpy as np

from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.encodings.unreadable import Unreadable
from lazyckpt._index.records import Box, Record


def applied(records: Mapping[str, Record]) -> dict[str, Record]:
    """The records, with each NVFP4 weight multiplied by its scale unless that has been done."""
    result = dict(records)
    for name, scale in records.items():
        if not name.endswith(".scale"):
            continue
        weight = records.get(weight_name := f"{name.removesuffix('scale')}weight")
        if weight and weight.encoding and weight.stored_as == "NVFP4" and weight.has_values:
            if isinstance(weight.encoding, _Multiplied):
                continue
            fits = (
                scale.shape == (1,) or (len(weight.shape) == 3 and scale.shape == weight.shape[:1]) or not scale.shape
            )
            encoding: Formula | Unreadable
            if fits and scale.dtype.name in ("float32", "float16"):
                encoding = _Multiplied(weight, scale)
            else:
                reason = f"{name!r} is not one float, or one for each expert; raw() gives the weight's bytes"
                encoding = Unreadable(reason, weight.encoding.stored()[0], "NVFP4")
            result[weight_name] = Record(weight.dtype, weight.shape, encoding=encoding)
    return result


def includes(weight: Record, scale: Record | None) -> bool:
    """Whether a weight's values have been multiplied by this scale."""
    return isinstance(weight.encoding, _Multiplied) and weight.encoding.parts[1] is scale


class _Multiplied(Formula):
    stored_as = "NVFP4"

    def __init__(self, weight: Record, scale: Record) -> None:
        assert weight.encoding is not None
        self.parts = (weight, scale)
        self._blocks = weight.encoding

    def check_readable(self) -> None:
        self._blocks.check_readable()

    def stored(self) -> tuple[Record, ...]:
        return self._blocks.stored()

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        weight, scale = self.parts
        return [(weight, box), (scale, box[:1] if math.prod(scale.shape) > 1 else scale.box)]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        values, scales = arrays
        with np.errstate(all="ignore"):
            return np.multiply(values, scales.reshape(-1, *[1] * (values.ndim - 1)), out=values)
