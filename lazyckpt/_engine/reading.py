"""Carrying out copies: every read of tensor data that is not a short path comes through `fill`."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lazyckpt._engine.copies import Advance, Copy, RunCopies
from lazyckpt._engine.decoding import decode_all
from lazyckpt._engine.memory import empty
from lazyckpt._engine.requests import read_table
from lazyckpt._engine.segments import SegmentTable
from lazyckpt._errors import blame
from lazyckpt._index.records import Box, Record, positions
from lazyckpt._index.view import View, blocks

_DEALT_ELEMENTS = 1 << 20  # at a time, which bounds the temporary that numpy's indexing makes


def fill(
    copies: Sequence[Copy], advance: Advance | None = None, workers: int | None = None, runs: Sequence[RunCopies] = ()
) -> None:
    """Carry out the copies and the runs in one plan. `workers` overrides the sources' own advice."""
    table = SegmentTable()
    for each in runs:
        table.add_runs(each)
    encoded: list[Copy] = []
    afterwards: list[Callable[[], None]] = []
    for copy in copies:
        copy.view.check_readable()
        if not copy.target.size:
            continue
        if copy.view.record.encoding:
            encoded.append(copy.in_box_order())
        else:
            table.add(_ascending(copy.in_box_order(), afterwards))
    read_table(table, advance, workers)
    for task in afterwards:
        task()
    if encoded:
        decode_all(encoded, fetch, advance, workers)


def fetch(wanted: Sequence[tuple[Record, Box]], name: str, workers: int | None = None) -> list[np.ndarray]:
    """Boxes of records as new arrays of their carriers."""
    copies = []
    for record, box in wanted:
        with blame(record.file, name):
            copies.append(Copy(View.of_box(record, name, box), empty(tuple(map(len, box)), record.dtype.carrier)))
    fill(copies, workers=workers)
    return [copy.target for copy in copies]


def _ascending(copy: Copy, afterwards: list[Callable[[], None]]) -> Copy:
    """The planner takes positions in order. Others are read once each, in order, and then dealt out."""
    view = copy.view
    if all(type(pick) is range or (np.diff(pick) > 0).all() for pick in view.box):
        return copy
    box, order = list(view.box), []
    for axis, pick in enumerate(box):
        if isinstance(pick, range):
            order.append(positions(range(len(pick))))
        else:
            box[axis], inverse = np.unique(pick, return_inverse=True)
            order.append(inverse)
    ordered = empty(tuple(map(len, box)), copy.target.dtype)
    afterwards.append(partial(_deal, ordered, order, copy.target))
    return Copy(View.of_box(view.record, view.name, tuple(box)), ordered, copy.convert)


def _deal(ordered: np.ndarray, order: list[np.ndarray], target: np.ndarray) -> None:
    for block in blocks(target.shape, _DEALT_ELEMENTS):
        target[block] = ordered[np.ix_(*(along[part] for along, part in zip(order, block)))]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A C-contiguous array's memory."""
    return array.reshape(-1).view(np.uint8)
