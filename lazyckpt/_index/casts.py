"""Casts between element types that give torch's values, without torch."""

import numpy as np

from lazyckpt._index.dtypes import DType


def check_castable(source: DType, target: DType) -> None:
    for dtype in (source, target):
        if dtype.is_packed or dtype.carrier.kind not in "biufc":
            raise TypeError(f"cannot cast {source.name} to {target.name}")
    if source.carrier.kind == "c" and target.carrier.kind != "c":
        raise TypeError(f"casting {source.name} to {target.name} would drop the imaginary part")


def cast(values: np.ndarray, source: DType, out: np.ndarray, target: DType) -> None:
    """Write `values` to `out`. Both are in their types' carriers, in native byte order."""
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
