"""Copies of a grid, as jobs: find a group of chunks, fetch neighbours with one request, and decode each chunk once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.prefetch import batched
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._engine.copies import Advance, Copy, store
from lazyckpt._engine.execute import read_table
from lazyckpt._engine.jobs import PoolJob, run_in_order
from lazyckpt._engine.memory import check_memory
from lazyckpt._engine.plan import Plan
from lazyckpt._engine.segments import SegmentTable
from lazyckpt._index.encodings.grid import Cell, Chunk, Cut, Grid, Touched
from lazyckpt._index.records import Record, as_numpy_index
from lazyckpt._index.view import View, blocks
from lazyckpt._storage.source import Source

_DECODED_IN_JOB = MIB  # smaller chunks share a job
_IN_PLACE_FROM = 64 * KIB  # a smaller chunk is copied sooner than it is planned

#: The number of a copy, and what it takes of a chunk along each axis.
Use = tuple[int, tuple[Cut, ...]]


class _FoundChunk(msgspec.Struct, gc=False):
    cell: Cell
    chunk: Chunk
    start: int  # in its source
    uses: list[Use]


class GridRead:
    """Makes the jobs for a load's copies of one grid. The copies are in box order."""

    def __init__(self, grid: Grid, copies: list[Copy], advance: Advance | None) -> None:
        self.grid = grid
        self._copies = copies
        self._advance = advance
        self._touched = Touched(grid, (copy.view.box for copy in copies))
        self._name = copies[0].view.name
        self._blame = blame(copies[0].view.record.file, self._name)
        #: Roughly how many threads the jobs can keep busy.
        self.width = max(self._touched.count, sum(copy.target.nbytes for copy in copies) // (8 * MIB))

    def jobs(self) -> Iterator[PoolJob]:
        return (self._job(self._find, *group) for group in self._touched.groups())

    def confirm(self) -> None:
        with self._blame:
            self.grid.confirm()

    def _job(self, step: Callable[..., Sequence[PoolJob] | None], *arguments: Any) -> PoolJob:
        def job() -> Sequence[PoolJob] | None:
            with self._blame:
                try:
                    return step(*arguments)
                except FormatError:
                    self.grid.confirm()  # the chunks of a tensor that has replaced this one look damaged
                    raise

        return job

    def _find(self, group: Cell, numbers: list[int]) -> list[PoolJob]:
        wanted, found = self._touched.chunks(group, numbers), []
        for (cell, uses), chunk in zip(wanted.items(), self.grid.find(list(wanted)), strict=True):
            if chunk is None:
                self._scatter(np.broadcast_to(self.grid.fill_value, self.grid.chunk_shape), uses)
            else:
                found.append(_FoundChunk(cell, chunk, chunk.blob.locate() + chunk.offset, uses))
        jobs = [job for neighbours in _requests(found) for job in self._reads(neighbours)]
        if any(each.chunk.blob.source.costs.sequential for each in found):
            return [partial(run_in_order, jobs)]
        return jobs

    def _reads(self, neighbours: list[_FoundChunk]) -> list[PoolJob]:
        source = neighbours[0].chunk.blob.source
        if not all(map(self._lands_in_place, neighbours)):
            return [self._job(self._fetch, source, neighbours)]
        piece = source.costs.piece * 5 // 4  # as much as the plan puts in one request
        copies = [copy for each in neighbours for copy in self._plain_copies(each, piece)]
        return [self._job(self._land, batch) for batch in batched(copies, lambda copy: copy.target.nbytes, piece)]

    def _lands_in_place(self, found: _FoundChunk) -> bool:
        """Whether a chunk needs no decoding, and one copy wants all of it, in order."""
        grid, chunk = self.grid, found.chunk
        if not chunk.is_plain or chunk.size != grid.chunk_nbytes or chunk.size < _IN_PLACE_FROM or len(found.uses) > 1:
            return False
        number, cuts = found.uses[0]
        held = (min(length, end - at * length) for at, length, end in zip(found.cell, grid.chunk_shape, grid.shape))
        is_whole = all(type(inner) is range and inner == range(length) for (_, inner), length in zip(cuts, held))
        return is_whole and self._copies[number].target.ndim == len(cuts)

    def _plain_copies(self, found: _FoundChunk, max_bytes: int) -> Iterator[Copy]:
        number, cuts = found.uses[0]
        grid, copy = self.grid, self._copies[number]
        record = Record(grid.dtype, grid.chunk_shape, found.chunk.blob, found.chunk.offset)
        view = View.of_box(record, self._name, tuple(inner for _, inner in cuts))
        target = copy.target[(*(outer for outer, _ in cuts), ...)]
        for block in blocks(target.shape, max(1, max_bytes // grid.dtype.itemsize)):
            yield Copy(view.index(block), target[(*block, ...)], copy.convert)

    def _land(self, copies: list[Copy]) -> None:
        table = SegmentTable()
        for copy in copies:
            table.add(copy)
        read_table(table, self._advance, 1)

    def _fetch(self, source: Source, neighbours: list[_FoundChunk]) -> list[PoolJob]:
        start = neighbours[0].start
        size = max(each.start + each.chunk.size for each in neighbours) - start
        check_memory(size)
        data = np.empty(size, np.uint8)  # from malloc, which hands the same pages out again
        source.read_into(start, [data.data])
        decoded = self.grid.chunk_nbytes
        batches = batched(neighbours, lambda _: decoded, _DECODED_IN_JOB)
        return [self._job(self._decode, batch, data, start) for batch in batches]

    def _decode(self, batch: list[_FoundChunk], data: np.ndarray, start: int) -> None:
        for found in batch:
            stored = data[found.start - start :][: found.chunk.size]
            self._scatter(self.grid.decode_chunk(found.chunk, stored), found.uses)

    def _scatter(self, values: np.ndarray, uses: list[Use]) -> None:
        """Copy a chunk's values to the targets that want parts of them."""
        for number, cuts in uses:
            target, convert = self._copies[number].target, self._copies[number].convert
            added = target.shape[len(cuts) :]  # the axes that `None` made
            part = values[as_numpy_index([inner for _, inner in cuts])]
            # The slice of an edge chunk may reach past the target's end.
            box = [range(n)[outer] if type(outer) is slice else outer for (outer, _), n in zip(cuts, target.shape)]
            place = as_numpy_index(box)
            is_view = all(type(outer) is slice for outer, _ in cuts)
            into = target[place] if is_view else np.empty(part.shape + added, target.dtype)
            store(part[(..., *[None] * len(added))], into, convert)
            if not is_view:
                target[place] = into
            if self._advance:
                self._advance(into.nbytes)


def _requests(found: list[_FoundChunk]) -> list[list[_FoundChunk]]:
    """The chunks that each request of their plan fetches, in the order of their bytes."""
    if len(found) < 2:
        return [found] if found else []
    plan = Plan.of_ranges(*zip(*((each.chunk.blob, each.chunk.offset, each.chunk.size) for each in found)))
    return [[found[number] for number in plan.rows_of(request).owner.tolist()] for request in plan.requests]
