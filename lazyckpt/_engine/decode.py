"""Copies of encoded records, as jobs for one pool of threads: their parts are fetched together, and then decoded."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from lazyckpt._base import system
from lazyckpt._base.errors import blame
from lazyckpt._base.prefetch import batched
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import run_parallel
from lazyckpt._engine.chunks import GridRead
from lazyckpt._engine.copies import Advance, Copy, store
from lazyckpt._engine.jobs import PoolJob, run_in_order, run_jobs
from lazyckpt._engine.memory import empty
from lazyckpt._engine.patching import Patching, is_patched_in_place
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.encodings.grid import Grid
from lazyckpt._index.encodings.patched import Patched
from lazyckpt._index.records import Box, Record
from lazyckpt._index.view import View, blocks

_DECODE_ELEMENTS = 1 << 20
_BATCH_BYTES, _BATCH_COPIES = 8 * MIB, 1024  # what one plan fetches for formulas
_CHUNK_MEMORY = 1024 * MIB  # large chunks get fewer threads, so that those being decoded take about this much


def new_copies(wanted: Iterable[tuple[Record, Box]], name: str) -> list[Copy]:
    """Copies of boxes of records into new arrays of their storage dtypes."""
    copies = []
    for record, box in wanted:
        with blame(record.file, name):
            copies.append(Copy(View.of_box(record, name, box), empty(tuple(map(len, box)), record.dtype.storage_dtype)))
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
        computed: list[Copy] = []  # of formulas
        patched: list[Copy] = []
        self._jobs: list[PoolJob] = []
        advised = system.cores()
        for copy in copies:
            encoding = copy.view.record.encoding
            costs = [source.costs for source in copy.view.record.sources()]
            advised = max([advised, *(each.workers for each in costs)])
            if isinstance(encoding, Grid):
                of_grid[encoding].append(copy)
            elif isinstance(encoding, Patched):
                patched += [copy] if is_patched_in_place(copy) else _split(copy)
            elif any(each.sequential for each in costs) or copy.view.record.ordered_encodings():
                self._jobs.append(partial(run_in_order, [partial(self._decode, each) for each in _split(copy)]))
            elif isinstance(encoding, Formula):
                computed += _split(copy)
            else:
                self._jobs += [partial(self._decode, each) for each in _split(copy)]
        self._grids = [GridRead(grid, its_copies, advance) for grid, its_copies in of_grid.items()]
        self._width = len(self._jobs) + len(computed) + sum(read.width for read in self._grids)
        computed.sort(key=_place_in_file)
        for batch in batched(computed, _stored_share, _BATCH_BYTES, _BATCH_COPIES):
            self._jobs.append(partial(self._fetch_together, batch))
        largest = max((grid.chunk_nbytes for grid in of_grid), default=1)
        self._workers = min(workers or advised, max(2, _CHUNK_MEMORY // largest))
        patching = Patching(patched, fill, advance)
        self._width += len(patching)
        self._jobs += patching.jobs(self._workers)
        #: The threads that a job may read with. More than one only if there are fewer jobs than threads.
        self._share = max(1, self._workers // max(1, len(self._jobs) + sum(read.width for read in self._grids)))

    def run_with(self, function: Callable[[Any], None], items: Sequence[Any], workers: int) -> None:
        """Like `run_parallel`, with the decoding done by the same threads."""
        self._is_done = True
        plain: Iterable[PoolJob] = (partial(function, item) for item in items)
        jobs = chain(plain, self._jobs, *(read.jobs() for read in self._grids))
        run_jobs(jobs, max(min(workers, len(items)), min(self._workers, len(items) + self._width)))

    def finish(self) -> None:
        """Decode, unless `run_with` has, and let each grid check that it is still the one that was opened."""
        if not self._is_done:
            self.run_with(lambda _: None, (), 1)
        self._jobs.clear()  # which refer to this object, and would keep the targets until the collector runs
        run_parallel(GridRead.confirm, self._grids, self._workers)

    def _fetch_together(self, copies: list[Copy]) -> list[PoolJob]:
        parts = []
        for copy in copies:
            with blame(copy.view.record.file, copy.view.name):
                parts.append(new_copies(_formula(copy).needs(_own_box(copy)), copy.view.name))
        self._fill(list(chain.from_iterable(parts)), workers=self._share)
        batches = batched(zip(copies, parts), lambda pair: pair[0].target.size, _DECODE_ELEMENTS)
        return [partial(self._compute, batch) for batch in batches]

    def _compute(self, batch: list[tuple[Copy, list[Copy]]]) -> None:
        for copy, parts in batch:
            formula, box, arrays = _formula(copy), _own_box(copy), [part.target for part in parts]
            with blame(copy.view.record.file, copy.view.name):
                if _takes_values_as_they_are(copy):
                    formula.compute_into(box, arrays, copy.target)
                    values = None
                else:
                    values = formula.compute(box, arrays)
            self._store(values, copy)

    def _decode(self, copy: Copy) -> None:
        """Decode a copy of an encoding that fetches its own parts."""
        record, name = copy.view.record, copy.view.name
        assert record.encoding is not None

        def fetch(wanted: Sequence[tuple[Record, Box]]) -> list[np.ndarray]:
            parts = new_copies(wanted, name)
            self._fill(parts, workers=self._share)
            return [part.target for part in parts]

        with blame(record.file, name):
            values = record.encoding.decode(_own_box(copy), fetch)
        self._store(values, copy)

    def _store(self, values: np.ndarray | None, copy: Copy) -> None:
        """Put values in the copy's target, and count them. `None` means that they are there already."""
        if values is not None:
            added_axes = tuple(range(len(copy.view.record.shape), len(copy.view.box)))
            store(np.expand_dims(values, added_axes), copy.target, copy.convert)
        if self._advance:
            self._advance(copy.target.nbytes)


def _split(copy: Copy) -> list[Copy]:
    view, target, encoding = copy.view, copy.target, copy.view.record.encoding
    assert encoding is not None
    max_elements = encoding.batch_size(_DECODE_ELEMENTS) if encoding.divisible else target.size
    if target.size <= max_elements:
        return [copy]
    return [
        Copy(view.index(block), target[(*block, ...)], copy.convert) for block in blocks(target.shape, max_elements)
    ]


def _formula(copy: Copy) -> Formula:
    encoding = copy.view.record.encoding
    assert isinstance(encoding, Formula)
    return encoding


def _takes_values_as_they_are(copy: Copy) -> bool:
    target = copy.target
    is_alike = target.dtype == copy.view.record.dtype.storage_dtype and target.shape == tuple(map(len, _own_box(copy)))
    return is_alike and copy.convert is None and target.flags.c_contiguous and target.flags.aligned


def _own_box(copy: Copy) -> Box:
    """The copy's box without the axes that `None` added."""
    return copy.view.box[: len(copy.view.record.shape)]


def _place_in_file(copy: Copy) -> tuple[str, int]:
    first = _formula(copy).parts[0]
    return (first.blob.source.name, first.blob.offset + first.offset) if first.blob else ("", 0)


def _stored_share(copy: Copy) -> int:
    whole = sum(part.nbytes for part in _formula(copy).parts)
    return whole * copy.target.size // math.prod(copy.view.record.shape)
