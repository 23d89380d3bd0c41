"""A tensor's statistics, in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from lazyckpt._base.errors import LimitError, blame
from lazyckpt._base.progress import progress_bar
from lazyckpt._base.threads import run_parallel
from lazyckpt._base.tuning import tuning
from lazyckpt._engine.scan import numbers, read_parts
from lazyckpt._index.dtypes import from_numpy
from lazyckpt._tensor.tensor import LazyTensor, record_of, view_of

_BINS = 12
_WORKERS = 4

# Through zero strides or a sparse shape, a small file can hold a tensor that would take years to pass over.
_ELEMENTS_ALWAYS_ALLOWED = 1 << 27
_ELEMENTS_PER_STORED_BYTE = 1000  # about the most that deflate expands


@dataclass(frozen=True)
class Bin:
    low: float
    high: float
    count: int


@dataclass(frozen=True)
class Statistics:
    """The figures leave NaNs out. One is `None` where it has no meaning."""

    min: float | None = None
    max: float | None = None
    mean: float | complex | None = None
    std: float | None = None  # of the values themselves, as in numpy: it divides by their count
    norm: float | None = None  # the root of the sum of the squares
    nan_count: int | None = None
    inf_count: int | None = None
    histogram: list[Bin] = field(default_factory=list)  # of the finite values


def statistics_of_each(tensors: Sequence[LazyTensor], progress: bool = False) -> list[Statistics]:
    """The statistics of each tensor, without histograms. A tensor that was saved without values has no figures."""

    def measure(tensor: LazyTensor) -> Statistics:
        found = statistics(tensor, histogram=False) if record_of(tensor).has_values else Statistics()
        advance(tensor.nbytes)
        return found

    with progress_bar(progress, "Reading", sum(tensor.nbytes for tensor in tensors)) as advance:
        return run_parallel(measure, tensors, _WORKERS)


def statistics(tensor: LazyTensor, histogram: bool = True) -> Statistics:
    """A tensor's statistics. A histogram takes a second pass, since its bins depend on the range."""
    dtype = record_of(tensor).dtype
    if dtype.is_packed or dtype.storage_dtype.kind not in "biufc":
        return Statistics()
    _check_expansion(tensor)
    extremes: list[float] = []
    finite_extremes: list[float] = []
    total: Any = 0.0
    norm = spread = 0.0  # the norms of the values so far, and of their distances from their mean
    count = nans = infinities = 0
    for values in _parts(tensor):
        finite = values
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            nans += int(np.isnan(values).sum())
            values = values[~np.isnan(values)]
            finite = values[np.isfinite(values)]
            infinities += values.size - finite.size
        extremes += _extremes(values)
        finite_extremes += _extremes(finite)
        if not values.size:
            continue
        wide = values.astype(complex if values.dtype.kind == "c" else float)
        with np.errstate(all="ignore"):
            part_total = wide.sum().item()
            norm = math.hypot(norm, _norm(wide))
            wide -= part_total / wide.size
            # Each part has its own mean, and the gap between the means adds to the spread (Chan's formula).
            gap = abs(part_total / wide.size - total / count) if count else 0.0
            spread = math.hypot(spread, _norm(wide), gap * math.sqrt(count * wide.size / (count + wide.size)))
        total += part_total
        count += values.size
    return Statistics(
        min=min(extremes, default=None),
        max=max(extremes, default=None),
        mean=total / count if count else None,
        std=(math.nan if infinities else spread / math.sqrt(count)) if count else None,
        norm=norm if count else None,
        nan_count=nans,
        inf_count=infinities,
        histogram=_histogram(tensor, min(finite_extremes), max(finite_extremes))
        if histogram and finite_extremes
        else [],
    )


def widened(array: np.ndarray) -> np.ndarray:
    """The same values in a type that numpy can print and reduce."""
    with np.errstate(invalid="ignore"):
        return array.astype(np.float32) if from_numpy(array.dtype).in_ml_dtypes else array


def _check_expansion(tensor: LazyTensor) -> None:
    view = view_of(tensor)
    stored_bytes = sum(source.size for source in set(view.record.sources()))
    if tensor.numel() > _ELEMENTS_ALWAYS_ALLOWED + _ELEMENTS_PER_STORED_BYTE * stored_bytes:
        view.check_readable()  # that a tensor has no values at all is the better thing to say
        with blame(view.record.file, view.name):
            raise LimitError(f"its {tensor.numel():,} elements are far more than the file holds; show a slice of it")


def _parts(tensor: LazyTensor) -> Iterator[np.ndarray]:
    view = view_of(tensor)
    for (part,) in read_parts([view], tuning.statistics_block):
        yield numbers(part, view)


def _norm(values: np.ndarray) -> float:
    """The L2 norm. The values are scaled first, since the square of a float64 can overflow or vanish."""
    sizes = np.abs(values)
    largest = float(sizes.max())
    if not 0 < largest < math.inf:
        return largest
    sizes /= largest
    return largest * math.sqrt(np.square(sizes, out=sizes).sum())


def _extremes(values: np.ndarray) -> list[float]:
    """The least and the greatest, if there are any. Integers stay exact."""
    if not values.size or values.dtype.kind == "c":
        return []
    number = float if values.dtype.kind == "f" else int
    return [number(values.min()), number(values.max())]


def _histogram(tensor: LazyTensor, low: float, high: float) -> list[Bin]:
    """Counts of the finite values in even bins. A few distinct integers get a bin each."""
    if low == high or (isinstance(low, int) and high - low < _BINS):
        bounds = [(low + step, low + step) for step in range(int(high - low) + 1)]
    else:  # dividing first, since `high - low` may overflow
        bounds = list(pairwise(low / _BINS * (_BINS - step) + high / _BINS * step for step in range(_BINS + 1)))
    at_least = np.zeros(len(bounds) + 1, np.int64)  # how many values reach the start of each bin
    for values in _parts(tensor):
        is_float = values.dtype.kind == "f"
        if is_float:
            values = values[np.isfinite(values)]
        at_least[0] += values.size
        for position, (start, _) in enumerate(bounds[1:], 1):
            # numpy would round a Python float to the type of the values.
            at_least[position] += np.count_nonzero(values >= (np.float64(start) if is_float else start))
    return [Bin(start, stop, int(count)) for (start, stop), count in zip(bounds, -np.diff(at_least))]
