"""The plan for all that crosses to one device as it is stored. No I/O, and no Python for each tensor.

The wanted ranges of the files are laid end to end, each in step with its file within a page, as direct I/O needs.
A byte's place in that line is its position. The line is cut every time it would fill a buffer, so a buffer is most
often one range of one file, and a tensor's bytes are found in it by their position alone.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count, pairwise, repeat
from operator import attrgetter
from typing import TypeVar

import numpy as np
import torch

from lazyckpt._base.errors import blame
from lazyckpt._engine.gpu.slots import FEW, BufferPlan, BufferRead, BufferSlot, DeviceCopies
from lazyckpt._engine.plan import join_rows
from lazyckpt._index.records import Blob, c_strides
from lazyckpt._storage.pages import PAGE
from lazyckpt._storage.source import Source

T = TypeVar("T")


def crosses_as_stored(copies: DeviceCopies) -> bool:
    """Whether each view is one run of bytes, which the host need not touch."""
    view = copies.views[0]
    own = view.record.dtype
    return (
        not copies.convert
        and own.stored == own.storage_dtype
        and bool(view.run())
        and copies.targets[0].is_contiguous()
    )


class RangePlan:
    """A table with a row for each view of some copies, all for one device, and the `buffers` that carry its rows."""

    def __init__(self, kinds: Sequence[DeviceCopies]) -> None:
        self._kinds, self._copier = kinds, kinds[0].copier
        self._size = self._copier.pool.size
        self._views = list(chain.from_iterable(kind.views for kind in kinds))
        self._targets = list(chain.from_iterable(kind.targets for kind in kinds))
        self._dtypes = [getattr(torch, kind.dtype.name) for kind in kinds]
        self._casts = [kind.targets[0].dtype != dtype for kind, dtype in zip(kinds, self._dtypes)]
        counts = [len(kind.views) for kind in kinds]
        self._firsts = np.cumsum(counts) - counts
        self._kind = np.repeat(np.arange(len(kinds)), counts)
        about = [(*kind.views[0].run(), kind.dtype.itemsize, cast) for kind, cast in zip(kinds, self._casts)]  # type: ignore[misc]
        start, length, itemsize, is_cast = np.array(about)[self._kind].T

        records = list(map(attrgetter("record"), self._views))
        numbers: dict[Blob, int] = defaultdict(count().__next__)
        self._blob = np.fromiter(map(numbers.__getitem__, map(attrgetter("blob"), records)), np.int64)
        self._blobs = list(numbers)
        source, offset = self._locate()
        offset += start + np.fromiter(map(attrgetter("offset"), records), np.int64)

        # Elements that are out of step with their size can cross as bytes, but cannot be cast from there.
        self._as_bytes = offset % itemsize != 0
        is_sequential = np.array([each.costs.sequential for each in self._sources])[source]
        self._is_left = is_sequential | (self._as_bytes & (is_cast == 1))
        rows = np.flatnonzero(~self._is_left)
        self.buffers: list[BufferPlan] = []
        self._local_headers: dict[int, memoryview] = {}
        if len(rows):
            self._plan(rows, source[rows], offset[rows], length[rows])

    def left_out(self) -> list[DeviceCopies]:
        """What the buffers do not carry."""
        return self._copies(self._is_left)

    def misplaced(self) -> list[DeviceCopies]:
        """Once the buffers are read: settle the guessed offsets, and give what was read from a wrong one."""
        wrong = []
        for number, local_header in self._local_headers.items():
            blob = self._blobs[number]
            try:
                blob.settle(bytes(local_header))
            except Exception:
                with blame(blob.source.name, self._views[np.argmax(self._blob == number)].name):
                    raise
            if blob.offset != self._guesses[number].offset:
                wrong.append(number)
        return self._copies(np.isin(self._blob, wrong) & ~self._is_left) if wrong else []

    def _copies(self, is_chosen: np.ndarray) -> list[DeviceCopies]:
        if not is_chosen.any():
            return []
        each = map(np.flatnonzero, np.split(is_chosen, self._firsts[1:]))
        return [kind.only(rows.tolist()) for kind, rows in zip(self._kinds, each) if len(rows)]

    def _locate(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the number of its source, and where its blob is thought to start there."""
        self._guesses = {number: guess for number, blob in enumerate(self._blobs) if (guess := blob.guess())}
        numbers: dict[Source, int] = defaultdict(count().__next__)
        self._source_of_blob = np.array([numbers[blob.source] for blob in self._blobs])
        self._sources = list(numbers)
        starts = np.array([self._guesses.get(number, blob).offset for number, blob in enumerate(self._blobs)])
        return self._source_of_blob[self._blob], starts[self._blob]

    def _plan(self, rows: np.ndarray, source: np.ndarray, offset: np.ndarray, length: np.ndarray) -> None:
        gaps, header_gaps = np.array([(each.costs.gap, each.costs.header_gap) for each in self._sources]).T
        table = np.stack([source, offset, length, gaps[source]])
        guessed = sorted(self._guesses.keys() & self._blob[rows].tolist()) if self._guesses else []
        if guessed:
            holder = self._source_of_blob[guessed]
            places = np.array(
                [attrgetter("local_header_offset", "local_header_size")(self._guesses[number]) for number in guessed]
            )
            table = np.hstack([table, [holder, *places.T, header_gaps[holder]]])
        position, ranges = _lay_out(table)
        self._add_reads(ranges, rows, position[: len(rows)] + length)
        self._add_slots(rows, position[: len(rows)], length)
        if guessed:
            self._add_local_headers(guessed, position[len(rows) :], table[2, len(rows) :])

    def _add_reads(self, ranges: np.ndarray, rows: np.ndarray, ends: np.ndarray) -> None:
        source, offset, position, length = ranges
        which, skipped, buffer, start, length = _cut(position, length, self._size)
        by_end = np.argsort(ends)
        named = rows[by_end.take(np.searchsorted(ends[by_end], position[which] + skipped, "right"), mode="clip")]
        self.buffers = [BufferPlan(self._copier) for _ in range(buffer[-1] + 1)]
        columns = np.stack([buffer, source[which], offset[which] + skipped, start, length, named], axis=1)
        for number, holder, at, first, size, row in columns.tolist():
            plan = self.buffers[number]
            plan.reads.append(BufferRead(self._sources[holder], at, first, size, self._views[row].name))
            plan.size = first + size

    def _add_slots(self, rows: np.ndarray, position: np.ndarray, length: np.ndarray) -> None:
        buffer, start = np.divmod(position, self._size)
        is_crowded = np.bincount(buffer) > FEW
        self._stage(np.flatnonzero(is_crowded))
        is_whole = is_crowded[buffer] & (start + length <= self._size) & ~self._as_bytes[rows]
        if is_whole.any():
            self._add_whole(rows[is_whole], position[is_whole])
        if not is_whole.all():
            self._add_parts(rows[~is_whole], position[~is_whole], length[~is_whole])

    def _add_whole(self, rows: np.ndarray, position: np.ndarray) -> None:
        """For buffers that hold many tensors. Those of one kind that lie at even steps share a slot."""
        buffer, start = np.divmod(position, self._size)
        kind = self._kind[rows]
        order = np.lexsort((start, kind, buffer))
        buffer, kind, start, rows = np.stack([buffer, kind, start, rows])[:, order]
        steps = np.diff(start, append=0)
        follows = (buffer[1:] == buffer[:-1]) & (kind[1:] == kind[:-1])
        follows[1:] &= ~follows[:-1] | (steps[1:-1] == steps[:-2])
        firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
        targets = list(_picked(self._targets, rows))
        shapes = [each.views[0].shape for each in self._kinds]
        strides = [c_strides(shape, 1) for shape in shapes]
        columns = np.stack([buffer, kind, start, steps], axis=1)[firsts].tolist()
        for (first, stop), (number, k, at, step) in zip(pairwise([*firsts.tolist(), len(rows)]), columns):
            dtype = self._dtypes[k]
            slot = BufferSlot(targets[first:stop], dtype, shapes[k], strides[k], at // dtype.itemsize)
            if stop - first > 1:
                slot.shape, slot.strides = (stop - first, *slot.shape), (step // dtype.itemsize, *slot.strides)
            self.buffers[number].slots.append(slot)

    def _add_parts(self, rows: np.ndarray, position: np.ndarray, length: np.ndarray) -> None:
        """These tensors are flattened, and split where buffers end."""
        which, _, buffer, start, length = _cut(position, length, self._size)
        kind, as_bytes = self._kind[rows], self._as_bytes[rows]
        flats = list(map(torch.Tensor.flatten, _picked(self._targets, rows)))
        for n in np.flatnonzero(as_bytes).tolist():
            flats[n] = flats[n].as_strided(flats[n].shape, (1,)).view(torch.uint8)
        types = [*self._dtypes, torch.uint8]
        type_of = np.where(as_bytes, -1, kind)[which]
        itemsize = np.array([dtype.itemsize for dtype in types])[type_of]
        lengths, parts = (length // itemsize).tolist(), list[torch.Tensor]()
        for flat, many in zip(flats, np.bincount(which).tolist()):
            parts += flat.split_with_sizes(lengths[len(parts) : len(parts) + many]) if many > 1 else (flat,)
        starts = (start // itemsize).tolist()
        slots = map(BufferSlot, zip(parts), _picked(types, type_of), zip(lengths), repeat((1,)), starts)
        for plan, slot in zip(_picked(self.buffers, buffer), slots):
            plan.slots.append(slot)
        self._stage(buffer[np.array(self._casts)[kind[which]]])

    def _stage(self, buffers: np.ndarray) -> None:
        for plan in _picked(self.buffers, buffers):
            plan.is_staged = True

    def _add_local_headers(self, guessed: list[int], position: np.ndarray, length: np.ndarray) -> None:
        local_headers = [memoryview(bytearray(size)) for size in length.tolist()]
        self._local_headers = dict(zip(guessed, local_headers))
        for which, skipped, number, start, size in zip(*map(np.ndarray.tolist, _cut(position, length, self._size))):
            self.buffers[number].local_headers.append((start, local_headers[which][skipped : skipped + size]))


def _picked(items: Sequence[T], numbers: np.ndarray) -> Iterator[T]:
    return map(items.__getitem__, numbers.tolist())


def _lay_out(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join rows of a source, an offset, a length and the gap worth reading through after it, into ranges.

    Gives each row's position, and the ranges' sources, offsets, positions and lengths.
    """
    order = np.lexsort((table[1], table[0]))
    source, offset, length, gap = table[:, order]
    bounds, reach = join_rows(source, offset, length, gap)
    firsts, stops = np.array([bounds[:-1], bounds[1:]])
    starts, ends = offset[firsts], reach[stops - 1]
    padding = (starts - np.concatenate([[0], ends[:-1]])) % PAGE
    shifts = np.cumsum(padding + ends - starts) - ends  # from an offset to its position
    position = np.empty_like(offset)
    position[order] = offset + shifts.repeat(stops - firsts)
    return position, np.stack([source[firsts], starts, starts + shifts, ends - starts])


def _cut(position: np.ndarray, length: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Cut runs where buffers end. For each part: its run, its offset there, its buffer, its start there, its length."""
    first, end = position // size, position + length
    parts = (end - 1) // size - first + 1
    which = np.repeat(np.arange(len(parts)), parts)
    buffer = np.arange(len(which)) + (first + parts - np.cumsum(parts))[which]
    base = buffer * size
    start = np.maximum(position[which], base)
    return which, start - position[which], buffer, start - base, np.minimum(end[which], base + size) - start
