"""Carrying out copies: every read of tensor data that is not a short path comes through `fill`."""

from collections.abc import Sequence

import numpy as np

from lazyckpt._engine.copies import Advance, Copy, RunCopies
from lazyckpt._engine.decoding import decode_all
from lazyckpt._engine.expansion import Expansion
from lazyckpt._engine.memory import empty
from lazyckpt._engine.requests import read_table
from lazyckpt._engine.segments import SegmentTable
from lazyckpt._errors import blame
from lazyckpt._index.records import Box, Record
from lazyckpt._index.view import View


def fill(
    copies: Sequence[Copy], advance: Advance | None = None, workers: int | None = None, runs: Sequence[RunCopies] = ()
) -> None:
    """Carry out the copies and the runs in one plan. `workers` overrides the sources' own advice."""
    table = SegmentTable()
    for each in runs:
        table.add_runs(each)
    expansion = Expansion(copies, workers)
    for copy in expansion.strided:
        table.add(copy)
    read_table(table, advance, workers)
    if expansion.encoded:
        decode_all(expansion.encoded, fetch, advance, workers)
    expansion.finish()


def fetch(wanted: Sequence[tuple[Record, Box]], name: str, workers: int | None = None) -> list[np.ndarray]:
    """Boxes of records as new arrays of their carriers."""
    copies = []
    for record, box in wanted:
        with blame(record.file, name):
            copies.append(Copy(View.of_box(record, name, box), empty(tuple(map(len, box)), record.dtype.carrier)))
    fill(copies, workers=workers)
    return [copy.target for copy in copies]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A C-contiguous array's memory."""
    return array.reshape(-1).view(np.uint8)
