"""The engine's entry point: every read of tensor data into host memory, other than a fast path, calls `fill`."""

from collections.abc import Sequence

import numpy as np

from lazyckpt._base.threads import run_parallel
from lazyckpt._engine.checksums import watched
from lazyckpt._engine.copies import Advance, Copy, RunCopies
from lazyckpt._engine.decode import Decoding, new_copies
from lazyckpt._engine.execute import read_table
from lazyckpt._engine.expansion import Expansion
from lazyckpt._engine.segments import SegmentTable
from lazyckpt._index.records import Box, Record


def fill(
    copies: Sequence[Copy], advance: Advance | None = None, workers: int | None = None, runs: Sequence[RunCopies] = ()
) -> None:
    """Execute the copies and the runs in one plan. `workers` overrides the sources' own advice."""
    table = SegmentTable()
    for each in runs:
        table.add_runs(each)
    expansion = Expansion(copies, workers)
    decoding = Decoding(expansion.encoded, fill, advance, workers) if expansion.encoded else None
    with watched(expansion.strided, runs) as strided:
        for copy in strided:
            table.add(copy)
        read_table(table, advance, workers, decoding.run_with if decoding else run_parallel)
    if decoding:
        decoding.finish()
    expansion.finish()


def fetch(wanted: Sequence[tuple[Record, Box]], name: str, workers: int | None = None) -> list[np.ndarray]:
    """Boxes of records as new arrays of their storage dtypes."""
    copies = new_copies(wanted, name)
    fill(copies, workers=workers)
    return [copy.target for copy in copies]
