"""Casts between element types that give torch's values, without torch."""

import functools

import numpy as np

from lazyckpt._index.dtypes import DType


def check_castable(source: DType, target: DType) -> None:
    for dtype in (source, target):
        if dtype.is_packed or dtype.storage_dtype.kind not in "biufc":
            raise TypeError(f"cannot cast {source.name} to {target.name}")
    if source.storage_dtype.kind == "c" and target.storage_dtype.kind != "c":
        raise TypeError(f"casting {source.name} to {target.name} would drop the imaginary part")


def cast(values: np.ndarray, source: DType, out: np.ndarray, target: DType) -> None:
    """Write `values` to `out`. Both are in their types' storage dtypes, in native byte order."""
    if source.is_float and source.itemsize <= 2 and target.is_float and target.itemsize <= 2:
        # Looking a value up is several times as fast as rounding it.
        np.take(
            _table(source, target), values.view(f"u{source.itemsize}"), out=out.view(target.storage_dtype), mode="wrap"
        )
    else:
        _compute(values, source, out, target)


@functools.cache
def _table(source: DType, target: DType) -> np.ndarray:
    patterns = np.arange(256**source.itemsize, dtype=f"u{source.itemsize}")
    table = np.empty(patterns.shape, target.storage_dtype)
    _compute(patterns, source, table, target)
    return table


def _compute(values: np.ndarray, source: DType, out: np.ndarray, target: DType) -> None:
    values = values.view(source.numpy)
    with np.errstate(all="ignore"):
        # torch converts to and from its narrow floats through float32, and so may round twice.
        if any(dtype.is_float and dtype.itemsize < 4 for dtype in (source, target)):
            values = values.astype(np.float32, copy=False)
        if target.name == "float8_e4m3fn":
            values = np.clip(values, -448, 448)  # it has no infinity: torch saturates, ml_dtypes gives NaN
        if target.name == "float8_e8m0fnu":
            out[...] = _nearest_power_of_two(values)
        else:
            np.copyto(out.view(target.numpy), values, casting="unsafe")


def _nearest_power_of_two(values: np.ndarray) -> np.ndarray:
    """The exponent of float32 values, rounded. The sign is dropped, where ml_dtypes would give NaN."""
    bits = values.view(np.uint32) & 0x7FFFFFFF
    return np.where(bits == 0x400000, 0, np.minimum((bits + 0x400000) >> 23, 255))


def spoils(values: np.ndarray, source: DType, out: np.ndarray, target: DType) -> bool:
    """Whether a cast of flat arrays has made a finite value infinite or NaN, or has clamped or wrapped it."""
    if not values.size or target.name == "bool" or _surely_fits(values, source, target):
        return False
    before, after = values.view(source.numpy), out.view(target.numpy)
    with np.errstate(all="ignore"):
        if source.is_float:
            before = before.astype(np.float64)
        finite = np.isfinite(before)
        if not target.is_float and target.storage_dtype.kind != "c":
            limits, kept = np.iinfo(target.storage_dtype), before[finite]
            return bool(kept.size) and not limits.min <= int(kept.min()) <= int(kept.max()) <= limits.max
        ruined = ~np.isfinite(after)
        if target.name == "float8_e4m3fn":
            ruined |= np.abs(before.astype(np.float64)) > 464  # up to here, 448 is the nearest value anyway
        if target.name == "float8_e8m0fnu":
            ruined |= before <= 0
        return bool((ruined & finite).any())


def _surely_fits(values: np.ndarray, source: DType, target: DType) -> bool:
    """A quick look at the bits, whose order is that of the magnitudes."""
    if not source.is_float or source.itemsize not in (2, 4, 8) or not target.is_float or "e8m0" in target.name:
        return False
    bits = values.view(f"u{source.itemsize}")
    sign = 1 << 8 * source.itemsize - 1
    # Unsigned, the largest is the most negative value; signed, it is the most positive.
    return max(int(bits.max()) & sign - 1, int(bits.view(f"i{source.itemsize}").max())) < _safe_below(source, target)


@functools.cache
def _safe_below(source: DType, target: DType) -> int:
    """The bits of the target's largest value in the source's type, which may round it up by one step."""
    import ml_dtypes

    largest = min(float(ml_dtypes.finfo(dtype.numpy).max) for dtype in (source, target))  # type: ignore[no-untyped-call]
    return int(np.array(largest).astype(source.numpy).view(f"u{source.itemsize}"))
