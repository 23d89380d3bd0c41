"""The weighted mean of several models' tensors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.errors import CheckpointError, blame
from lazyckpt._base.messages import listed
from lazyckpt._index.cast_rule import is_step, is_wide_float, quantization_parts
from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.elementwise import Elementwise
from lazyckpt._index.records import Box, Record
from lazyckpt._index.view import View
from lazyckpt._model.config import quantization_of
from lazyckpt._model.files import Model
from lazyckpt._tree.prefixes import matching_prefixes
from lazyckpt._weights.dequantize import describe
from lazyckpt._weights.floats import AT_ONCE, round_into, scratch_like

_COMPLEX = ("complex64", "complex128")


def checked_weights(weights: Iterable[float] | None, count: int) -> list[float]:
    """The weights, scaled so that no sum overflows. The factor is a power of two, which rounds nothing."""
    if isinstance(weights, str | Mapping):
        raise TypeError(f"weights is a list of numbers, and not a {type(weights).__name__}")
    given = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(given) != count:
        raise ValueError(f"each of the {count} checkpoints needs one weight, and there are {len(given)}")
    size = sum(map(abs, given))
    if not math.isfinite(size):
        raise ValueError(f"the weights must be finite, and are {listed(given)}")
    if abs(math.fsum(given)) <= 1e-12 * size:
        raise ValueError("the weights add up to zero, and the mean is divided by their sum")
    return [math.ldexp(weight, -math.frexp(size)[1]) for weight in given]


def averaged(models: Sequence[tuple[str, Model]], weights: Sequence[float], dtype: DType | None) -> dict[str, Record]:
    """The records of the mean, in the last model's order. Each model comes with its name, for messages."""
    last_name, last = models[-1]
    for name, model in models:
        with blame(name):
            _refuse_quantized(model)
    for name, model in models[:-1]:
        with blame(name):
            _check_alike(model.records, last.records, last_name)
    means: dict[Any, Record] = {}  # tensors that are tied in every model stay tied
    results = dict(last.records)
    for name, record in last.records.items():
        if _kind(record) != "other" and not is_step(name, record):
            terms = [(model.records[name], weight) for (_, model), weight in zip(models, weights) if weight]
            own = dtype if dtype and record.dtype.is_float else record.dtype.native
            key = own, *(View.whole(part, name).identity() for part, _ in terms)
            mean = replace(record, dtype=own, blob=None, offset=0, strides=None, encoding=_Mean(terms, own))
            results[name] = means.setdefault(key, mean)
    return results


def _kind(record: Record) -> str:
    return "real" if record.dtype.is_float else "complex" if record.dtype.name in _COMPLEX else "other"


def _refuse_quantized(model: Model) -> None:
    if how := describe(model) or _other_quantization(model):
        raise CheckpointError(
            f"it is quantized ({how}), and the mean of codes is not that of weights; "
            "dequantize it first, with dequantize() or --dequantize"
        )
    for name, record in model.records.items():
        if record.dtype.name == "complex32":
            raise CheckpointError(f"{name!r} is complex32, which cannot be averaged")


def _other_quantization(model: Model) -> str | None:
    """A sign of a scheme that `describe` does not know by its names."""
    records = model.records
    if parts := quantization_parts((name, record.dtype) for name, record in records.items()):
        return f"{min(parts)} is a part of a quantized tensor"
    for name, record in records.items():
        if record.dtype.is_float and not is_wide_float(record.dtype):
            return f"{name} is {record.dtype.name}"
    has_codes = any(_kind(record) == "other" and len(record.shape) > 1 for record in records.values())
    return "its config says so" if has_codes and quantization_of(model.files.config or {}) else None


def _check_alike(records: Mapping[str, Record], last: Mapping[str, Record], last_name: str) -> None:
    if records.keys() != last.keys():
        lacks, extra = ([repr(name) for name in a if name not in b] for a, b in ((last, records), (records, last)))
        faults = [f"{verb} {listed(names, 3)}" for verb, names in (("lacks", lacks), ("also has", extra)) if names]
        advice = "select the same names in all"
        if prefixes := matching_prefixes(records, last):
            advice = f"they would match under the prefixes {prefixes[0]!r} and {prefixes[1]!r}"
        raise CheckpointError(f"its names are not those of {last_name}: it {', and '.join(faults)}; {advice}")
    for name, theirs in last.items():
        ours = records[name]
        if ours.shape != theirs.shape or _kind(ours) != _kind(theirs):
            raise CheckpointError(
                f"{name!r} is {ours.dtype.name} {ours.shape}, and in {last_name} it is "
                f"{theirs.dtype.name} {theirs.shape}; leave it out, or replace it"
            )


class _Mean(Elementwise):
    """Sums are in float32 for 16-bit types, and in float64 for wider ones."""

    def __init__(self, terms: Sequence[tuple[Record, float]], dtype: DType) -> None:
        super().__init__([part for part, _ in terms])
        self._weights, self._dtype = [weight for _, weight in terms], dtype
        widest = max(part.dtype.itemsize for part in self.parts)
        is_narrow = dtype.itemsize == 2 or (dtype.itemsize == 4 and widest == 2)
        self._wide = np.float32 if is_narrow else np.result_type(np.float64, dtype.storage_dtype).type

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        out = np.empty(arrays[0].shape, self._dtype.storage_dtype)
        self.compute_into(box, arrays, out)
        return out

    def compute_into(self, box: Box, arrays: list[np.ndarray], out: np.ndarray) -> None:
        flat = [array.reshape(-1).view(part.dtype.numpy) for array, part in zip(arrays, self.parts)]
        out = out.reshape(-1)
        with np.errstate(all="ignore"):
            for start in range(0, out.size, AT_ONCE):
                run = slice(start, start + AT_ONCE)
                mean = self._mean([array[run] for array in flat])
                if self._wide is np.float32:
                    round_into(out[run], self._dtype, mean)
                else:
                    out[run] = mean

    def _mean(self, arrays: list[np.ndarray]) -> np.ndarray:
        total, term = (scratch_like(arrays[0], self._wide, purpose) for purpose in ("values", "rounded"))
        for position, (array, weight) in enumerate(zip(arrays, self._weights)):
            values = term if position else total
            if self._wide is np.float32 and self.parts[position].dtype.name == "bfloat16":  # quicker than a cast
                np.left_shift(array.view(np.uint16), 16, out=values.view(np.uint32), dtype=np.uint32)
            else:
                np.copyto(values, array, casting="unsafe")
            values *= weight
            if position:
                total += term
        total /= math.fsum(self._weights)
        if min(self._weights) < 0 and np.isnan(total.max()):  # an infinity that all have, as in a mask, stays
            is_shared = np.logical_and.reduce([array.astype(self._wide) == arrays[0] for array in arrays])
            np.copyto(total, arrays[0], casting="unsafe", where=is_shared & np.isnan(total))
        return total
