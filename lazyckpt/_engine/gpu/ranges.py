"""Laying a `Plan` out in buffers, for tensors that go to one device as they are stored. No I/O.

The plan's ranges are laid end to end, each aligned to its file offset within a page, as direct I/O needs. A byte's
place in that line is its position. The line is cut into buffers, so a buffer is usually one range of one file, and a
position gives both the buffer and the offset in it. numpy does the work, with no Python for each tensor.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, repeat
from operator import attrgetter
from typing import TypeVar

import numpy as np
import torch

from lazyckpt._engine.gpu.slots import FEW, BufferPlan, BufferRead, BufferSlot, DeviceCopies
from lazyckpt._engine.plan import LOCAL_HEADER, Plan
from lazyckpt._index.records import c_strides
from lazyckpt._storage.pages import PAGE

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


class BufferLayout:
    """The `buffers` that carry some copies to one device. Arrays here have a row for each view of the copies."""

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
        start += np.fromiter(map(attrgetter("offset"), records), np.int64)
        plan = self._plan = Plan.of_ranges(map(attrgetter("blob"), records), start, length)

        # Misaligned elements can be copied as bytes, but cannot be cast on the device.
        rows = plan.rows.take(plan.rows.owner != LOCAL_HEADER)
        self._as_bytes, is_sequential = np.empty((2, len(records)), bool)
        self._as_bytes[rows.owner] = rows.offset % itemsize[rows.owner] != 0
        is_sequential[rows.owner] = np.array([source.costs.sequential for source in plan.sources])[rows.holder]
        self._is_left = is_sequential | (self._as_bytes & (is_cast == 1))
        self.buffers: list[BufferPlan] = []
        if self._is_left.all():
            return
        if self._is_left.any():
            self._plan = Plan(plan.segments.take(~self._is_left), plan.blobs)
        self._lay_out()

    def left_out(self) -> list[DeviceCopies]:
        """The copies that the buffers do not carry."""
        return self._copies(self._is_left)

    def misplaced(self) -> list[DeviceCopies]:
        """Check the guessed offsets, once the buffers are read. Returns the copies that were read from a wrong one."""
        if not self.buffers:
            return []
        is_wrong = np.zeros(len(self._views), bool)
        is_wrong[self._plan.segments.owner[self._plan.misplaced(lambda rows: self._views[rows[0]].name)]] = True
        return self._copies(is_wrong)

    def _copies(self, is_chosen: np.ndarray) -> list[DeviceCopies]:
        if not is_chosen.any():
            return []
        each = map(np.flatnonzero, np.split(is_chosen, self._firsts[1:]))
        return [kind.only(rows.tolist()) for kind, rows in zip(self._kinds, each) if len(rows)]

    def _lay_out(self) -> None:
        rows = self._plan.rows
        firsts, starts, ends = self._plan.ranges()
        padding = (starts - np.concatenate([[0], ends[:-1]])) % PAGE
        shifts = np.cumsum(padding + ends - starts) - ends  # from an offset to its position
        position = rows.offset + shifts.repeat(np.diff(firsts, append=len(rows.offset)))
        is_header = rows.owner == LOCAL_HEADER
        owner, at, length = rows.owner[~is_header], position[~is_header], rows.length[~is_header]
        self._add_reads(np.stack([rows.holder[firsts], starts, starts + shifts, ends - starts]), owner, at + length)
        self._add_slots(owner, at, length)
        if is_header.any():
            self._add_local_headers(rows.address[is_header], position[is_header], rows.length[is_header])

    def _add_reads(self, ranges: np.ndarray, rows: np.ndarray, ends: np.ndarray) -> None:
        source, offset, position, length = ranges
        which, skipped, buffer, start, length = _cut(position, length, self._size)
        by_end = np.argsort(ends)
        named = rows[by_end.take(np.searchsorted(ends[by_end], position[which] + skipped, "right"), mode="clip")]
        self.buffers = [BufferPlan(self._copier) for _ in range(buffer[-1] + 1)]
        columns = np.stack([buffer, source[which], offset[which] + skipped, start, length, named], axis=1)
        for number, holder, at, first, size, row in columns.tolist():
            plan = self.buffers[number]
            plan.reads.append(BufferRead(self._plan.sources[holder], at, first, size, self._views[row].name))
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
        """Add slots for buffers that hold many tensors. Evenly spaced tensors of one kind share a slot."""
        buffer, start = np.divmod(position, self._size)
        kind = self._kind[rows]
        order = np.lexsort((start, kind, buffer))
        buffer, kind, start, rows = np.stack([buffer, kind, start, rows])[:, order]
        steps = np.diff(start, append=0)
        follows = (buffer[1:] == buffer[:-1]) & (kind[1:] == kind[:-1])
        follows[1:] &= ~follows[:-1] | (steps[1:-1] == steps[:-2])
        firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
        targets = list(_items_at(self._targets, rows))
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
        """Add slots for tensors that are flattened, and split where buffers end."""
        which, _, buffer, start, length = _cut(position, length, self._size)
        kind, as_bytes = self._kind[rows], self._as_bytes[rows]
        flats = list(map(torch.Tensor.flatten, _items_at(self._targets, rows)))
        for n in np.flatnonzero(as_bytes).tolist():
            flats[n] = flats[n].as_strided(flats[n].shape, (1,)).view(torch.uint8)
        types = [*self._dtypes, torch.uint8]
        type_of = np.where(as_bytes, -1, kind)[which]
        itemsize = np.array([dtype.itemsize for dtype in types])[type_of]
        lengths, parts = (length // itemsize).tolist(), list[torch.Tensor]()
        for flat, many in zip(flats, np.bincount(which).tolist()):
            parts += flat.split_with_sizes(lengths[len(parts) : len(parts) + many]) if many > 1 else (flat,)
        starts = (start // itemsize).tolist()
        slots = map(BufferSlot, zip(parts), _items_at(types, type_of), zip(lengths), repeat((1,)), starts)
        for plan, slot in zip(_items_at(self.buffers, buffer), slots):
            plan.slots.append(slot)
        self._stage(buffer[np.array(self._casts)[kind[which]]])

    def _stage(self, buffers: np.ndarray) -> None:
        for plan in _items_at(self.buffers, buffers):
            plan.is_staged = True

    def _add_local_headers(self, address: np.ndarray, position: np.ndarray, length: np.ndarray) -> None:
        memory = self._plan.local_headers
        which, skipped, buffer, start, length = _cut(position, length, self._size)
        columns = np.stack([buffer, start, address[which] - memory.ctypes.data + skipped, length], axis=1)
        for number, at, first, size in columns.tolist():
            self.buffers[number].local_headers.append((at, memory.data[first : first + size]))


def _items_at(items: Sequence[T], numbers: np.ndarray) -> Iterator[T]:
    return map(items.__getitem__, numbers.tolist())


def _cut(position: np.ndarray, length: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Cut runs where buffers end. For each part: its run, its offset there, its buffer, its start there, its length."""
    first, end = position // size, position + length
    parts = (end - 1) // size - first + 1
    which = np.repeat(np.arange(len(parts)), parts)
    buffer = np.arange(len(which)) + (first + parts - np.cumsum(parts))[which]
    base = buffer * size
    start = np.maximum(position[which], base)
    return which, start - position[which], buffer, start - base, np.minimum(end[which], base + size) - start
