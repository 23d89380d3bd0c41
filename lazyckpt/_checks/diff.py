"""`lazyckpt.diff`."""

import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lazyckpt._api.patterns import Pattern, UnknownName, matching
from lazyckpt._api.tensor import LazyTensor, record_of, view_of
from lazyckpt._checks.scan import Job, as_checkpoint, numbers, scan
from lazyckpt._checks.values import ValueChange, changed_values, values_by_path
from lazyckpt._engine.memory import as_bytes
from lazyckpt._errors import LimitError
from lazyckpt._index.records import Shape

_STEP = 1 << 17  # elements at a time, so that the wide temporaries stay in the processor's cache


@dataclass(frozen=True)
class Change:
    """How a tensor differs. The figures are `None` where its values cannot be subtracted."""

    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    #: The largest absolute difference. It is infinite where only one side is NaN or infinite.
    max_abs: float | None
    #: The norm of the difference over the norm of the first tensor.
    rel_l2: float | None


@dataclass(frozen=True)
class Difference:
    """True if the two differ."""

    added: list[str]
    removed: list[str]
    changed: dict[str, Change]
    #: What differs beside tensors, by path.
    values: dict[str, ValueChange] = field(default_factory=dict)
    #: Whether `values` count toward its truth.
    counts_values: bool = field(default=False, repr=False)
    #: How many tensors agree.
    same: int = field(default=0, repr=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed or (self.counts_values and self.values))


def diff(
    a: Any,
    b: Any,
    *,
    rtol: float = 0,
    atol: float = 0,
    values: bool = False,
    select: Pattern | Iterable[Pattern] = (),
    progress: bool = False,
) -> Difference:
    """Compare two checkpoints, paths or structures of tensors by name, in bounded memory.

    Values agree when `|a - b| <= atol + rtol * |b|`, or both are NaN. Another dtype is a change in itself,
    unless a tolerance is given and the values are within it.

    The plain values that differ, such as an epoch, are listed too. They make the result true only with `values`.
    `select` keeps the comparison to the tensors and values that match a pattern, as in `Checkpoint.select`.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError("rtol and atol cannot be negative")
    checkpoints = as_checkpoint(a), as_checkpoint(b)
    try:
        # A structure in memory keeps its plain values, which its checkpoint lacks.
        old, new = (values_by_path(made if made.format else given) for made, given in zip(checkpoints, (a, b)))
    except LimitError as error:
        if values:
            raise
        old, new = {}, {}
        warnings.warn(str(error), stacklevel=2)
    first, second = (dict(checkpoint.items()) for checkpoint in checkpoints)
    if patterns := [select] if isinstance(select, str | re.Pattern) else list(select):
        sides = first, second, old, new
        chosen = _chosen(patterns, {name for side in sides for name in side})
        first, second, old, new = ({name: side[name] for name in side if name in chosen} for side in sides)
    pairs = {name: _Comparison(tensor, second[name], rtol, atol) for name, tensor in first.items() if name in second}
    scan([job for pair in pairs.values() if (job := pair.job())], "Comparing", progress)
    changed = {name: change for name, pair in pairs.items() if (change := pair.change())}
    return Difference(
        [name for name in second if name not in first],
        [name for name in first if name not in second],
        changed,
        changed_values(old, new),
        values,
        len(pairs) - len(changed),
    )


def _chosen(patterns: Iterable[Pattern], names: set[str]) -> set[str]:
    """The names that match. A pattern may well match on one side only, but one that matches nothing is a mistake."""
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := matching(pattern, names)):
            text = getattr(pattern, "pattern", pattern)
            raise UnknownName(text, f"no name in either checkpoint matches {text!r}", sorted(names))
        chosen |= found
    return chosen


class _Comparison:
    def __init__(self, a: LazyTensor, b: LazyTensor, rtol: float, atol: float) -> None:
        self._a, self._b, self._rtol, self._atol = a, b, rtol, atol
        self._types = record_of(a).dtype, record_of(b).dtype
        self._readable = record_of(a).has_values and record_of(b).has_values
        numeric = all(t.name == "complex32" or (t.carrier.kind in "biufc" and not t.is_packed) for t in self._types)
        self._measured = numeric and self._readable and a.shape == b.shape
        retyped = a.stored_as != b.stored_as and not (self._measured and (rtol or atol))
        # A quantized tensor and its float32 copy are the same values in another encoding.
        self._differs = a.shape != b.shape or (
            retyped and (self._types[0].name != self._types[1].name or not self._readable)
        )
        self._max_abs = self._error = self._norm = 0.0

    def job(self) -> Job | None:
        a, b = self._a, self._b
        if self._measured or (self._readable and not self._differs):
            return Job((view_of(a), view_of(b)), self._take)
        if not self._differs and not (a.is_meta and b.is_meta):
            self._differs = a.is_meta or b.is_meta or a.raw() != b.raw()
        return None

    def _take(self, a: np.ndarray, b: np.ndarray) -> None:
        if not self._measured:
            x, y = [as_bytes(part.astype(dtype.carrier)) for part, dtype in zip((a, b), self._types)]
            self._differs |= not np.array_equal(x, y)
            return
        a, b = a.reshape(-1), b.reshape(-1)
        for start in range(0, a.size, _STEP):
            x, y = a[start : start + _STEP], b[start : start + _STEP]
            same = self._types[0] == self._types[1] and np.array_equal(as_bytes(x), as_bytes(y))
            with np.errstate(all="ignore"):
                self._measure(numbers(x, view_of(self._a)), None if same else numbers(y, view_of(self._b)))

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
        self._differs |= bool(((gap > allowed) | np.isinf(gap)).any())

    def change(self) -> Change | None:
        if not self._differs:
            return None
        shapes, dtypes = (self._a.shape, self._b.shape), (self._a.stored_as, self._b.stored_as)
        if not self._measured:
            return Change(shapes, dtypes, None, None)
        relative = math.sqrt(self._error / self._norm) if self._norm else math.inf if self._error else 0.0
        return Change(shapes, dtypes, self._max_abs, relative)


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
