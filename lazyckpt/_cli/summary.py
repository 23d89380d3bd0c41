"""A tensor's statistics, in bounded memory."""

from typing import Any

import numpy as np

from lazyckpt._api.tensor import LazyTensor
from lazyckpt._index.dtypes import from_numpy
from lazyckpt._reading.view import blocks

_BLOCK_ELEMENTS = 1 << 22


def widened(array: np.ndarray) -> np.ndarray:
    """The same values in a type that numpy can print and reduce."""
    return array.astype(np.float32) if from_numpy(array.dtype).in_ml_dtypes else array


def summarise(tensor: LazyTensor) -> dict[str, Any]:
    """`min`, `max` and `mean` leave NaNs out. They are `None` where they have no meaning."""
    element = tensor._record.dtype
    low = high = None
    total: Any = 0.0
    count = nans = infinities = 0
    if element.is_packed or element.carrier.kind not in "biufc":
        return dict.fromkeys(("min", "max", "mean", "nan_count", "inf_count"))
    for block in blocks(tensor.shape, _BLOCK_ELEMENTS):
        values = widened(tensor[block].numpy(copy=True)).reshape(-1)
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            missing = np.isnan(values)
            nans += int(missing.sum())
            values = values[~missing]
            infinities += int(np.isinf(values).sum())
        if values.size and values.dtype.kind != "c":
            low = values.min().item() if low is None else min(low, values.min().item())
            high = values.max().item() if high is None else max(high, values.max().item())
        with np.errstate(all="ignore"):
            total += values.sum(dtype=np.result_type(values.dtype, np.float64)).item()
        count += values.size
    mean = total / count if count else None
    return {"min": low, "max": high, "mean": mean, "nan_count": nans, "inf_count": infinities}
