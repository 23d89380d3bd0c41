"""Comparing the values of two views in bounded memory, for `==` and `diff`."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lazyckpt._engine.memory import as_bytes
from lazyckpt._engine.scan import Job, numbers, scan
from lazyckpt._engine.stored import raw
from lazyckpt._index.view import View

_STEP = 1 << 17  # elements at a time, so that the wide temporaries stay in the processor's cache


class _Unequal(Exception):
    """Stops a scan at the first difference."""


def are_equal(pairs: Sequence[tuple[View, View]]) -> bool:
    """Whether the two views of each pair have the same shape and values. All the shapes are compared first."""
    comparisons = [Comparison(a, b, any_type=True) for a, b in pairs if a.identity() != b.identity()]
    if any(each.differs for each in comparisons):
        return False

    def take(comparison: Comparison, compare: Callable[..., None], *parts: np.ndarray) -> None:
        compare(*parts)
        if comparison.differs:
            raise _Unequal

    jobs = [job._replace(take=partial(take, each, job.take)) for each in comparisons if (job := each.job())]
    try:
        scan(jobs, "Comparing", progress=False)
    except _Unequal:
        return False
    return not any(each.differs for each in comparisons)


class Comparison:
    """Two views, and how they differ once `job` has been scanned.

    Values agree when `|a - b| <= atol + rtol * |b|`, or both are NaN. Another type is a difference in itself, unless
    `any_type` is set.
    """

    def __init__(self, a: View, b: View, rtol: float = 0, atol: float = 0, *, any_type: bool) -> None:
        self.views, self._rtol, self._atol = (a, b), rtol, atol
        self._types = a.record.dtype, b.record.dtype
        self._readable = a.record.has_values and b.record.has_values
        numeric = all(
            t.name == "complex32" or (t.storage_dtype.kind in "biufc" and not t.is_packed) for t in self._types
        )
        self._measured = numeric and self._readable and a.shape == b.shape
        retyped = a.record.stored_as != b.record.stored_as and not (self._measured and any_type)
        # A quantized tensor and its float32 copy are the same values in another encoding.
        self.differs = a.shape != b.shape or (
            retyped and (self._types[0].name != self._types[1].name or not self._readable)
        )
        self._max_abs = self._error = self._norm = 0.0

    def job(self) -> Job | None:
        a, b = self.views
        if self._measured or (self._readable and not self.differs):
            return Job(self.views, self._take)
        if not self.differs and not (a.record.is_meta and b.record.is_meta):
            self.differs = a.record.is_meta or b.record.is_meta or raw(a) != raw(b)
        return None

    def distances(self) -> tuple[float | None, float | None]:
        """The largest absolute difference and the relative norm. `None` where values cannot be subtracted."""
        if not self._measured:
            return None, None
        return self._max_abs, _ratio(self._error, self._norm)

    def _take(self, a: np.ndarray, b: np.ndarray) -> None:
        if not self._measured:
            x, y = [as_bytes(part.astype(dtype.storage_dtype)) for part, dtype in zip((a, b), self._types)]
            self.differs |= not np.array_equal(x, y)
            return
        a, b = a.reshape(-1), b.reshape(-1)
        for start in range(0, a.size, _STEP):
            x, y = a[start : start + _STEP], b[start : start + _STEP]
            same = self._types[0] == self._types[1] and np.array_equal(as_bytes(x), as_bytes(y))
            with np.errstate(all="ignore"):
                self._measure(numbers(x, self.views[0]), None if same else numbers(y, self.views[1]))

    def _measure(self, x: np.ndarray, y: np.ndarray | None) -> None:
        size = np.abs(x.astype(np.result_type(x.dtype, np.float64)))
        self._norm += float(np.square(size).sum(where=np.isfinite(size)))
        if y is None:
            return
        gap = _distance(x, y)
        self._max_abs = max(self._max_abs, float(gap.max()))
        self._error += float(np.square(gap).sum())
        allowed = (
            self._atol + self._rtol * np.abs(y.astype(np.result_type(y.dtype, np.float64)))
            if self._rtol
            else self._atol
        )
        self.differs |= bool(((gap > allowed) | np.isinf(gap)).any())


def relative_norm(comparisons: Sequence[Comparison]) -> float | None:
    """The relative norm of several tensors as one. `None` if one differs whose values cannot be subtracted."""
    if any(each.differs and not each._measured for each in comparisons):
        return None
    return _ratio(sum(each._error for each in comparisons if each.differs), sum(each._norm for each in comparisons))


def _ratio(error: float, norm: float) -> float:
    return math.sqrt(error / norm) if norm else math.inf if error else 0.0


def _distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "biu" and y.dtype.kind in "biu":  # float64 cannot tell large integers apart
        (x_high, x_low), (y_high, y_low) = (
            np.divmod(v.astype("u8" if v.dtype == "u8" else "i8"), 2**32) for v in (x, y)
        )
        return np.abs((x_high.astype("f8") - y_high) * 2**32 + (x_low.astype("f8") - y_low))
    gap = np.abs(x.astype(np.result_type(x.dtype, y.dtype, np.float64)) - y)
    if not np.isfinite(gap).all():
        gap[np.isnan(gap)] = np.inf
        gap[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
    return gap
