"""A tensor's statistics, in bounded memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lazyckpt._api.tensor import LazyTensor
from lazyckpt._errors import LimitError, blame
from lazyckpt._index.dtypes import from_numpy
from lazyckpt._index.view import blocks

_BLOCK_ELEMENTS = 1 << 21
_BINS = 12
_MAX_EXPANSION = 1 << 27  # elements beyond what is stored, as through zero strides or a sparse shape


def widened(array: np.ndarray) -> np.ndarray:
    """The same values in a type that numpy can print and reduce."""
    with np.errstate(invalid="ignore"):
        return array.astype(np.float32) if from_numpy(array.dtype).in_ml_dtypes else array


def _parts(tensor: LazyTensor) -> Iterator[np.ndarray]:
    if tensor.numel() > _MAX_EXPANSION + 1000 * sum(source.size for source in set(tensor._record.sources())):
        with blame(tensor._record.file, tensor._name):
            if tensor._record.encoding:
                tensor._record.encoding.check_readable()
            raise LimitError(f"its {tensor.numel():,} elements are far more than the file holds; show a slice of it")
    for block in blocks(tensor.shape, _BLOCK_ELEMENTS):
        yield widened(tensor[block].numpy(copy=True)).reshape(-1)


def summarise(tensor: LazyTensor) -> tuple[dict[str, Any], tuple[Any, Any] | None]:
    """The figures, and the range of the finite values.

    `min`, `max` and `mean` leave NaNs out. They are `None` where they have no meaning.
    """
    element = tensor._record.dtype
    if element.is_packed or element.carrier.kind not in "biufc":
        return dict.fromkeys(("min", "max", "mean", "nan_count", "inf_count")), None
    ends: list[Any] = []
    finite_ends: list[Any] = []
    total: Any = 0.0
    count = nans = infinities = 0
    for values in _parts(tensor):
        finite = values
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            nans += int(np.isnan(values).sum())
            values = values[~np.isnan(values)]
            finite = values[np.isfinite(values)]
            infinities += values.size - finite.size
        for found, among in ((ends, values), (finite_ends, finite)):
            if among.size and among.dtype.kind != "c":
                found += (_number(among.min()), _number(among.max()))
        with np.errstate(all="ignore"):
            total += values.sum(dtype=complex if values.dtype.kind == "c" else float).item()
        count += values.size
    figures = {"min": min(ends, default=None), "max": max(ends, default=None), "mean": total / count if count else None}
    finite_range = (min(finite_ends), max(finite_ends)) if finite_ends else None
    return {**figures, "nan_count": nans, "inf_count": infinities}, finite_range


def _number(value: Any) -> int | float:
    return float(value) if value.dtype.kind == "f" else int(value)


def histogram(tensor: LazyTensor, low: float, high: float) -> list[dict[str, Any]]:
    """Counts of the finite values in even bins. A few distinct integers get a bin each."""
    if low == high or (isinstance(low, int) and high - low < _BINS):
        bounds = [(low + n, low + n) for n in range(int(high - low) + 1)]
    else:
        edges = [low / _BINS * (_BINS - n) + high / _BINS * n for n in range(_BINS + 1)]
        bounds = list(zip(edges, edges[1:]))  # noqa: RUF007
    at_least = np.zeros(len(bounds) + 1, np.int64)
    for values in _parts(tensor):
        values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        exact = np.float64 if values.dtype.kind == "f" else lambda start: start
        at_least[0] += values.size
        for n, (start, _) in enumerate(bounds[1:], 1):
            at_least[n] += np.count_nonzero(values >= exact(start))
    return [{"low": a, "high": b, "count": int(n)} for (a, b), n in zip(bounds, -np.diff(at_least))]
