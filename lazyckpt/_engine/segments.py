"""From copies to a table of segments: ranges of blobs, each with the address that its bytes go to. No I/O."""

import math
from collections import defaultdict
from itertools import count, islice, repeat
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from lazyckpt._engine import geometry
from lazyckpt._engine.copies import Convert, Copy, RunCopies
from lazyckpt._index.records import Blob, positions
from lazyckpt._index.view import View
from lazyckpt._storage.source import Costs

#: The address of a segment that goes to scratch memory. Its `Gather` takes the elements from there.
GATHERED = 0
#: The gap of a segment that uses its source's `Costs.gap`.
USUAL_GAP = -1
#: Shorter runs are gathered by numpy, since a row of the table takes as long as copying this many bytes.
_SHORTEST_RUN = 256


class Gather(msgspec.Struct, gc=False):
    """How to take elements out of a segment that is not stored as it is wanted."""

    view: View
    axes: geometry.Axes
    target: np.ndarray
    convert: Convert | None


class Segments(NamedTuple):
    """Columns of integers, with a row for each segment."""

    holder: np.ndarray  # the number of its blob; in a plan, of its source
    offset: np.ndarray  # within the holder
    length: np.ndarray
    address: np.ndarray
    gap: np.ndarray  # the unwanted bytes worth reading after it, to take the next segment along
    owner: np.ndarray  # the number of the view or `Gather` that it is for

    def take(self, rows: np.ndarray | slice) -> "Segments":
        return Segments(*(column[rows] for column in self))


class SegmentTable:
    """Collects the segments of a load. Their memory must outlive the table."""

    def __init__(self) -> None:
        self.owners: list[View | Gather] = []
        self._numbers: dict[Blob | None, int] = defaultdict(count().__next__)
        self._columns: tuple[list[int], ...] = tuple([] for _ in Segments._fields)

    @property
    def blobs(self) -> list[Blob]:
        return list(self._numbers)  # type: ignore[arg-type]

    def segments(self) -> Segments:
        return Segments(*np.array(self._columns, np.int64))

    def add_runs(self, runs: RunCopies) -> None:
        if 0 in runs.addresses:
            raise ValueError(f"the target for {runs.views[runs.addresses.index(0)].name!r} has no memory")
        holder, offset, length, address, gap, owner = self._columns
        views, size = runs.views, len(runs.views)
        holder += map(self._numbers.__getitem__, map(attrgetter("record.blob"), views))
        offset += map(runs.start.__add__, map(attrgetter("record.offset"), views))
        length += repeat(runs.length, size)
        address += runs.addresses
        gap += repeat(USUAL_GAP, size)
        owner += range(len(self.owners), len(self.owners) + size)
        self.owners += views

    def add(self, copy: Copy) -> None:
        """Add a copy of a strided record, in box order, whose lists of positions ascend."""
        view, target, record = copy.view, copy.target, copy.view.record
        assert record.blob is not None
        as_stored = copy.convert is None and target.dtype == record.dtype.stored
        if as_stored and target.flags.c_contiguous and (run := view.run()):
            self._add_row(view, view, record.offset + run[0], run[1], target.ctypes.data)
            return
        itemsize = record.dtype.itemsize
        offset, axes, target = geometry.in_file_order(*geometry.lay_out(record, view.box), target)
        costs = _for_slice(record.blob.source.costs, axes, target, itemsize)
        if as_stored and self._add_rows(view, offset, axes, target, costs):
            return
        for start, span, part, into in geometry.cut(offset, axes, target, itemsize, costs):
            if as_stored and into.flags.c_contiguous and geometry.is_dense(part, itemsize):
                self._add_row(view, view, start, span, into.ctypes.data)
            else:
                self._add_row(view, Gather(view, part, into, copy.convert), start, span, GATHERED)

    def _add_row(self, view: View, owner: View | Gather, offset: int, length: int, address: int) -> None:
        row = self._numbers[view.record.blob], offset, length, address, USUAL_GAP, len(self.owners)
        for column, value in zip(self._columns, row):
            column.append(value)
        self.owners.append(owner)

    def _add_rows(self, view: View, start: int, axes: geometry.Axes, target: np.ndarray, costs: Costs) -> bool:
        """Add a row for each run of a slice whose runs lie far apart, such as a list of rows. False for any other."""
        itemsize = target.itemsize
        outer, run = geometry.split_at_runs(axes, target.strides, itemsize)
        widest_gap = geometry.measure(axes, itemsize)[1]
        innermost_gap = outer[-1].stride - run if outer else 0
        if widest_gap <= costs.gap or (run < _SHORTEST_RUN and innermost_gap <= costs.gap):
            return False
        if any(axis.stride < run for axis in outer):  # the runs overlap, or the target's order cuts them up
            return False
        offsets, addresses = np.array(start), np.array(target.ctypes.data)
        for axis, size, stride in zip(outer, target.shape, target.strides):
            offsets = np.add.outer(offsets, positions(range(size) if axis.index is None else axis.index) * axis.stride)
            addresses = np.add.outer(addresses, np.arange(size) * stride)
        holder, offset, length, address, gap, owner = self._columns
        size = math.prod(offsets.shape)
        holder += repeat(self._numbers[view.record.blob], size)
        offset += offsets.ravel().tolist()
        length += repeat(run, size)
        address += addresses.ravel().tolist()
        gap += (*repeat(costs.gap, size - 1), USUAL_GAP)
        owner += repeat(len(self.owners), size)
        self.owners.append(view)
        return True


def _for_slice(costs: Costs, axes: geometry.Axes, target: np.ndarray, itemsize: int) -> Costs:
    """The costs for a slice, with a wider gap if it would take more requests than can run concurrently."""
    if not costs.wide_gap:
        return costs
    unbounded = replace(costs, piece=max(costs.piece, geometry.measure(axes, itemsize)[0]))
    would_queue = next(islice(geometry.cut(0, axes, target, itemsize, unbounded), costs.workers, None), None)
    return replace(costs, gap=costs.wide_gap) if would_queue else costs
