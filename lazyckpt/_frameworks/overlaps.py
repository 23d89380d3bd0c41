"""Finding the caller's arrays and tensors that share memory with one another."""

from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

_MAX_COMPARED = 1000  # targets that interleave are compared in pairs. More than this are taken to overlap
_MAX_WORK = 10_000  # for one pair


def overwriting(targets: Sequence[Any]) -> list[int]:
    """The positions, in order, of the targets that may share an element with an earlier one."""
    if len(targets) < 2:
        return []
    starts, stops = _bounds(targets)
    rows = np.flatnonzero(stops > starts)
    rows = rows[np.argsort(starts[rows])]
    is_apart = starts[rows[1:]] >= np.maximum.accumulate(stops[rows])[:-1]
    if is_apart.all():
        return []
    found = []
    for first, stop in pairwise([0, *(np.flatnonzero(is_apart) + 1).tolist(), len(rows)]):
        group = sorted(rows[first:stop].tolist())
        if len(group) > _MAX_COMPARED:
            found += group[1:]
        elif len(group) > 1:
            arrays = [_outline(targets[row]) for row in group]
            found += [row for n, row in enumerate(group) if any(_share(arrays[n], other) for other in arrays[:n])]
    return sorted(found)


def _bounds(targets: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The address of each target's first byte, and of the byte after its last."""
    if not any(issubclass(kind, np.ndarray) for kind in set(map(type, targets))):
        from lazyckpt._frameworks.torch.targets import addresses_if_contiguous

        if addresses := addresses_if_contiguous(targets):
            starts = np.array(addresses, np.uint64)
            return starts, starts + np.array(list(map(attrgetter("nbytes"), targets)), np.uint64)
    starts, stops = np.array([_span(_outline(target)) for target in targets], np.uint64).T
    return starts, stops


def _span(array: np.ndarray) -> tuple[int, int]:
    start = array.__array_interface__["data"][0]
    steps = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
    low, high = sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)
    return (start + low, start + high + array.itemsize) if array.size else (0, 0)


def _outline(target: Any) -> np.ndarray:
    """An array at the target's addresses. They may be a device's, so it must never be read."""
    if isinstance(target, np.ndarray):
        return target
    from lazyckpt._frameworks.torch.targets import memory_of

    start, shape, strides, itemsize = memory_of(target)
    interface = {"version": 3, "data": (start, True), "shape": shape, "strides": strides, "typestr": f"|S{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.may_share_memory(first, second, max_work=_MAX_WORK))  # type: ignore[arg-type]
