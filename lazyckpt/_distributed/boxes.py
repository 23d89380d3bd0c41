"""Intersecting the boxes that different ranks want. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lazyckpt._index.records import AxisIndex, Box, Shape, positions

#: For each axis, some places along it.
Places = tuple[slice | np.ndarray, ...]


class Overlap(NamedTuple):
    """The elements that two boxes share, and where they are in an array of each."""

    shape: Shape
    in_wanted: Places
    in_held: Places


def overlap(wanted: Box, held: Box) -> Overlap | None:
    """Intersect two boxes. The indices of `held` ascend; those of `wanted` may be in any order, and repeat."""
    axes = list(map(_overlap_on_axis, wanted, held))
    shape = tuple(axis[0] for axis in axes)
    return None if 0 in shape else Overlap(shape, tuple(axis[1] for axis in axes), tuple(axis[2] for axis in axes))


def _overlap_on_axis(wanted: AxisIndex, held: AxisIndex) -> tuple[int, slice | np.ndarray, slice | np.ndarray]:
    if isinstance(wanted, range) and isinstance(held, range) and wanted.step == held.step == 1:
        start, stop = max(wanted.start, held.start), min(wanted.stop, held.stop)
        in_wanted, in_held = (slice(start - index.start, stop - index.start) for index in (wanted, held))
        return max(0, stop - start), in_wanted, in_held
    wanted, held = positions(wanted), positions(held)
    found = np.flatnonzero(np.isin(wanted, held))
    return len(found), found, np.searchsorted(held, wanted[found])


def are_slices(places: Places) -> bool:
    return all(isinstance(place, slice) for place in places)


def hull(indices: Sequence[AxisIndex]) -> range:
    """The shortest run of positions that contains all the indices, none of which is empty."""
    ends = [
        end
        for index in indices
        for end in ((index[0], index[-1]) if isinstance(index, range) else (index.min(), index.max()))
    ]
    return range(int(min(ends)), int(max(ends)) + 1)


def by_takers(indices: Sequence[AxisIndex]) -> Iterator[tuple[AxisIndex, list[int]]]:
    """Group positions by the indices that contain them. Yields each group, ascending, with those indices' numbers."""
    runs = [index for index in indices if isinstance(index, range) and index.step == 1]
    if len(runs) == len(indices):
        for start, stop in pairwise(sorted({end for run in runs for end in (run.start, run.stop)})):
            if takers := [number for number, run in enumerate(runs) if start in run]:
                yield range(start, stop), takers
        return
    every = np.unique(np.concatenate(list(map(positions, indices))))
    is_taken = np.stack([np.isin(every, positions(index)) for index in indices], axis=1)
    patterns, pattern_of = np.unique(is_taken, axis=0, return_inverse=True)
    for number, pattern in enumerate(patterns):
        yield every[pattern_of.reshape(-1) == number], np.flatnonzero(pattern).tolist()
