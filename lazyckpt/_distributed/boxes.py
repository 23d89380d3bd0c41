"""What the boxes of different ranks have in common. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lazyckpt._index.records import AxisIndex, Box, Shape, as_numpy_index, positions

#: For each axis, some places along it.
Places = tuple[slice | np.ndarray, ...]


class Overlap(NamedTuple):
    """The elements that two boxes share, and where they are in an array of each."""

    shape: Shape
    in_wanted: Places
    in_held: Places


def overlap(wanted: Box, held: Box) -> Overlap | None:
    """The picks of `held` ascend. Those of `wanted` may be in any order, and repeat."""
    axes = list(map(_overlap_on_axis, wanted, held))
    shape = tuple(axis[0] for axis in axes)
    return None if 0 in shape else Overlap(shape, tuple(axis[1] for axis in axes), tuple(axis[2] for axis in axes))


def _overlap_on_axis(wanted: AxisIndex, held: AxisIndex) -> tuple[int, slice | np.ndarray, slice | np.ndarray]:
    if isinstance(wanted, range) and isinstance(held, range) and wanted.step == held.step == 1:
        start, stop = max(wanted.start, held.start), min(wanted.stop, held.stop)
        in_wanted, in_held = (slice(start - pick.start, stop - pick.start) for pick in (wanted, held))
        return max(0, stop - start), in_wanted, in_held
    wanted, held = positions(wanted), positions(held)
    found = np.flatnonzero(np.isin(wanted, held))
    return len(found), found, np.searchsorted(held, wanted[found])


def are_slices(places: Places) -> bool:
    return all(isinstance(place, slice) for place in places)


as_index = as_numpy_index


def hull(picks: Sequence[AxisIndex]) -> range:
    """The shortest run of positions that has those of all the picks, which are not empty."""
    ends = [
        end for pick in picks for end in ((pick[0], pick[-1]) if isinstance(pick, range) else (pick.min(), pick.max()))
    ]
    return range(int(min(ends)), int(max(ends)) + 1)


def by_takers(picks: Sequence[AxisIndex]) -> Iterator[tuple[AxisIndex, list[int]]]:
    """Sorts the positions by which picks have them. Gives ascending picks, each with the numbers of those."""
    runs = [pick for pick in picks if isinstance(pick, range) and pick.step == 1]
    if len(runs) == len(picks):
        for start, stop in pairwise(sorted({end for run in runs for end in (run.start, run.stop)})):
            if takers := [number for number, run in enumerate(runs) if start in run]:
                yield range(start, stop), takers
        return
    every = np.unique(np.concatenate(list(map(positions, picks))))
    is_taken = np.stack([np.isin(every, positions(pick)) for pick in picks], axis=1)
    patterns, pattern_of = np.unique(is_taken, axis=0, return_inverse=True)
    for number, pattern in enumerate(patterns):
        yield every[pattern_of.reshape(-1) == number], np.flatnonzero(pattern).tolist()
