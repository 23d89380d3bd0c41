"""Bringing the pages of mapped results into memory, so that their first use does not wait for the disk."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from lazyckpt._base import system
from lazyckpt._base.progress import progress_bar
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import run_parallel
from lazyckpt._storage import pages

_PIECE = 8 * MIB
_WORKERS = 16
_SAMPLES = 16
_USABLE = 0.8  # of the memory. Beyond that, the last pages would push the first ones out.


def page_in(maps: Sequence[np.ndarray], beside: int, progress: bool) -> None:
    """Read contiguous maps concurrently, if they fit in memory with `beside` more bytes."""
    spans = _spans(maps)
    total = sum(stop - start for start, stop in spans)
    if not total or total + beside > _USABLE * system.memory():
        return
    pieces: list[tuple[int, int]] = []
    for start, stop in spans:
        if stop - start >= _PIECE:  # advice splits a map, and a process can have only so many
            pages.advise_huge_reads(start, stop - start)
        pieces += pairwise([start, *range(start - start % _PIECE + _PIECE, stop, _PIECE), stop])
    # Many threads keep a disk busy. On cached pages, those beyond the cores only contend.
    workers, samples = min(_WORKERS, total // MIB), pieces[:: math.ceil(len(pieces) / _SAMPLES)]
    if workers > system.cores() and not any(pages.waits_for_disk(stop - pages.PAGE) for _, stop in samples):
        workers = system.cores()
    with progress_bar(progress, "Mapping", total) as advance:

        def read(piece: tuple[int, int]) -> None:
            start, stop = piece
            pages.populate_range(start, stop - start)
            advance(stop - start)

        run_parallel(read, pieces, workers)


def _spans(maps: Sequence[np.ndarray]) -> list[list[int]]:
    """The first and last addresses of the runs of whole pages that the arrays lie in."""
    spans: list[list[int]] = []
    for address, nbytes in sorted((array.ctypes.data, array.nbytes) for array in maps):
        start, stop = address - address % pages.PAGE, address + nbytes + -(address + nbytes) % pages.PAGE
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], stop)
        else:
            spans.append([start, stop])
    return spans
