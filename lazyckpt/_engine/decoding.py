"""Copies of encoded records, as jobs for one pool of threads: their parts are fetched together, and then decoded."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from lazyckpt import _machine
from lazyckpt._batching import batched
from lazyckpt._engine.chunks import GridRead
from lazyckpt._engine.copies import Advance, Copy, store
from lazyckpt._engine.jobs import Job, in_turn, run_jobs
from lazyckpt._engine.memory import empty
from lazyckpt._errors import blame
from lazyckpt._index.formula import Formula
from lazyckpt._index.grid import Grid
from lazyckpt._index.records import Box, Record
from lazyckpt._index.view import View, blocks
from lazyckpt._sizes import MIB
from lazyckpt._threads import run_parallel

_DECODE_ELEMENTS = 1 << 20
_BATCH_BYTES, _BATCH_PORTIONS = 8 * MIB, 1024  # what one plan fetches for formulas
_CHUNK_MEMORY = 1024 * MIB  # large chunks get fewer threads, so that those being decoded take about this much


def new_copies(wanted: Iterable[tuple[Record, Box]], name: str) -> list[Copy]:
    """Copies of boxes of records into new arrays of their carriers."""
    copies = []
    for record, box in wanted:
        with blame(record.file, name):
            copies.append(Copy(View.of_box(record, name, box), empty(tuple(map(len, box)), record.dtype.carrier)))
    return copies


class Decoding:
    """The encoded copies of one load, in box order. `fill` is the engine's, with which parts are read."""

    def __init__(
        self, copies: list[Copy], fill: Callable[..., None], advance: Advance | None, workers: int | None
    ) -> None:
        self._fill = fill
        self._advance = advance
        self._is_done = False
        of_grid: dict[Grid, list[Copy]] = defaultdict(list)
        portions: list[Copy] = []  # of formulas
        self._jobs: list[Job] = []
        advised = _machine.cores()
        for copy in copies:
            encoding = copy.view.record.encoding
            costs = [source.costs for source in copy.view.record.sources()]
            advised = max([advised, *(each.workers for each in costs)])
            if isinstance(encoding, Grid):
                of_grid[encoding].append(copy)
            elif any(each.sequential for each in costs):
                self._jobs.append(partial(in_turn, [partial(self._decode, each) for each in _portions(copy)]))
            elif isinstance(encoding, Formula):
                portions += _portions(copy)
            else:
                self._jobs += [partial(self._decode, each) for each in _portions(copy)]
        self._grids = [GridRead(grid, its_copies, advance) for grid, its_copies in of_grid.items()]
        self._width = len(self._jobs) + len(portions) + sum(read.width for read in self._grids)
        portions.sort(key=_place_in_file)
        for batch in batched(portions, _stored_share, _BATCH_BYTES, _BATCH_PORTIONS):
            self._jobs.append(partial(self._fetch_together, batch))
        largest = max((grid.chunk_nbytes for grid in of_grid), default=1)
        self._workers = min(workers or advised, max(2, _CHUNK_MEMORY // largest))
        #: The threads that a job may read with. It is more than one only where there are too few jobs to go round.
        self._share = max(1, self._workers // max(1, len(self._jobs) + sum(read.width for read in self._grids)))

    def run_with(self, function: Callable[[Any], None], items: Sequence[Any], workers: int) -> None:
        """Like `run_parallel`, with the decoding done by the same threads."""
        self._is_done = True
        plain: Iterable[Job] = (partial(function, item) for item in items)
        jobs = chain(plain, self._jobs, *(read.jobs() for read in self._grids))
        run_jobs(jobs, max(min(workers, len(items)), min(self._workers, len(items) + self._width)))

    def finish(self) -> None:
        """Decode, unless `run_with` has, and let each grid check that it is still the one that was opened."""
        if not self._is_done:
            self.run_with(lambda _: None, (), 1)
        self._jobs.clear()  # which refer to this object, and would keep the targets until the collector runs
        run_parallel(GridRead.confirm, self._grids, self._workers)

    def _fetch_together(self, portions: list[Copy]) -> list[Job]:
        parts = []
        for portion in portions:
            with blame(portion.view.record.file, portion.view.name):
                parts.append(new_copies(_formula(portion).needs(_own_box(portion)), portion.view.name))
        self._fill(list(chain.from_iterable(parts)), workers=self._share)
        batches = batched(zip(portions, parts), lambda pair: pair[0].target.size, _DECODE_ELEMENTS)
        return [partial(self._compute, batch) for batch in batches]

    def _compute(self, batch: list[tuple[Copy, list[Copy]]]) -> None:
        for portion, parts in batch:
            formula, box, arrays = _formula(portion), _own_box(portion), [part.target for part in parts]
            with blame(portion.view.record.file, portion.view.name):
                if _takes_values_as_they_are(portion):
                    formula.compute_into(box, arrays, portion.target)
                    values = None
                else:
                    values = formula.compute(box, arrays)
            self._store(values, portion)

    def _decode(self, portion: Copy) -> None:
        """For an encoding that reads as it goes."""
        record, name = portion.view.record, portion.view.name
        assert record.encoding is not None

        def fetch(wanted: Sequence[tuple[Record, Box]]) -> list[np.ndarray]:
            parts = new_copies(wanted, name)
            self._fill(parts, workers=self._share)
            return [part.target for part in parts]

        with blame(record.file, name):
            values = record.encoding.decode(_own_box(portion), fetch)
        self._store(values, portion)

    def _store(self, values: np.ndarray | None, portion: Copy) -> None:
        """`None` stands for values that are in the target already."""
        if values is not None:
            added_axes = tuple(range(len(portion.view.record.shape), len(portion.view.box)))
            store(np.expand_dims(values, added_axes), portion.target, portion.convert)
        if self._advance:
            self._advance(portion.target.nbytes)


def _portions(copy: Copy) -> list[Copy]:
    view, target, encoding = copy.view, copy.target, copy.view.record.encoding
    assert encoding is not None
    most = encoding.portion(_DECODE_ELEMENTS) if encoding.divisible else target.size
    if target.size <= most:
        return [copy]
    return [Copy(view.index(block), target[(*block, ...)], copy.convert) for block in blocks(target.shape, most)]


def _formula(portion: Copy) -> Formula:
    encoding = portion.view.record.encoding
    assert isinstance(encoding, Formula)
    return encoding


def _takes_values_as_they_are(portion: Copy) -> bool:
    target = portion.target
    is_alike = target.dtype == portion.view.record.dtype.carrier and target.shape == tuple(map(len, _own_box(portion)))
    return is_alike and portion.convert is None and target.flags.c_contiguous and target.flags.aligned


def _own_box(portion: Copy) -> Box:
    """Without the axes that `None` added."""
    return portion.view.box[: len(portion.view.record.shape)]


def _place_in_file(portion: Copy) -> tuple[str, int]:
    first = _formula(portion).parts[0]
    return (first.blob.source.name, first.blob.offset + first.offset) if first.blob else ("", 0)


def _stored_share(portion: Copy) -> int:
    whole = sum(part.nbytes for part in _formula(portion).parts)
    return whole * portion.target.size // math.prod(portion.view.record.shape)
