"""Making a plan's requests, concurrently."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import TypeVar

import numpy as np

from lazyckpt._base.errors import blame
from lazyckpt._base.threads import check_cancelled, run_parallel
from lazyckpt._engine import geometry
from lazyckpt._engine.copies import Advance, store
from lazyckpt._engine.plan import LOCAL_HEADER, Plan, Request
from lazyckpt._engine.segments import GATHERED, Gather, Segments, SegmentTable
from lazyckpt._index.view import View
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.pages import Scratch, memory_at
from lazyckpt._storage.source import Source

Owners = Sequence[View | Gather]
#: Calls a function on each item with so many threads, as `run_parallel` does.
Run = Callable[[Callable[[list[Request]], None], Sequence[list[Request]], int], object]
T = TypeVar("T")


def read_table(table: SegmentTable, advance: Advance | None, workers: int | None, run: Run = run_parallel) -> None:
    """Read all the table's segments. Segments of a blob whose offset was guessed wrongly are read again."""
    if not table.owners:
        return
    plan = Plan(table.segments(), table.blobs)
    _run(plan, table.owners, advance, workers, run)
    if len(misplaced := plan.misplaced(partial(_name, table.owners))):
        _run(Plan(plan.segments.take(misplaced), plan.blobs), table.owners, None, workers)


def _run(plan: Plan, owners: Owners, advance: Advance | None, workers: int | None, run: Run = run_parallel) -> None:
    queues = _queues(plan.requests)
    scratch = Scratch()

    def work(queue: list[Request]) -> None:
        for request in queue:
            check_cancelled()
            rows = plan.rows_of(request)
            try:
                _read(request, rows, owners, scratch)
            except Exception:
                with blame(request.source.name, _name(owners, rows.owner)):
                    raise
            if advance:
                in_place = rows.length[(rows.address != GATHERED) & (rows.owner != LOCAL_HEADER)].sum()
                advance(int(in_place) + sum(gather.target.nbytes for _, gather in _gathers(rows, owners)))

    workers = workers or max(queue[0].source.costs.workers for queue in queues)
    is_on_disk = not any(queue[0].source.costs.remote or queue[0].source.costs.sequential for queue in queues)
    run(work, in_regions(queues, workers) if is_on_disk else queues, workers)


def _queues(requests: list[Request]) -> list[list[Request]]:
    """Queue the requests of each compressed stream in the stream's order. Every other request is its own queue."""
    queues = [[request] for request in requests if not request.source.costs.sequential]
    of_stream: dict[Source, list[tuple[int, Request]]] = defaultdict(list)
    for request in requests:
        if request.source.costs.sequential:
            stream, start = request.source.stream_position()
            of_stream[stream].append((start + request.offset, request))
    in_order = [[request for _, request in sorted(placed, key=itemgetter(0))] for placed in of_stream.values()]
    return in_order + queues


def in_regions(queues: list[list[T]], workers: int) -> list[list[T]]:
    """Join neighbouring queues, so that each thread reads a region of a local file in order.

    Threads that read next to each other defeat the kernel's read-ahead: an uncached file then takes twice as long.
    The regions shorten as the end nears, so that the threads end together and the disk stays busy until then.
    """
    regions, first = [], 0
    while first < len(queues):
        length = -(-(len(queues) - first) // workers)
        regions.append(list(chain.from_iterable(queues[first : first + length])))
        first += length
    return regions


def _read(request: Request, rows: Segments, owners: Owners, scratch: Scratch) -> None:
    """One read. Bytes land in their final place where they can, and the rest in scratch memory."""
    source, offset, size = request.source, request.offset, request.size
    if not request.gathers and len(rows.offset) == 1:
        source.read_into(offset, [memory_at(int(rows.address[0]), size)])
        return
    if request.overlapping:
        spare = scratch.take(size)
        source.read_into(offset, [spare.data])
        _scatter(offset, rows, owners, spare)
    elif request.gathers:
        spare = scratch.take(size)
        _read_spans(source, offset, _spans(request, rows.take(rows.address != GATHERED), spare))
        _scatter(offset, rows.take(rows.address == GATHERED), owners, spare)
    else:
        _read_spans(source, offset, _spans(request, rows, scratch.take(size - request.wanted)))


def _read_spans(source: Source, offset: int, spans: np.ndarray) -> None:
    if isinstance(source, LocalFile):
        source.read_to_addresses(offset, spans)
    else:
        source.read_into(offset, [memory_at(address, length) for address, length in spans.tolist()])


def _spans(request: Request, rows: Segments, spare: np.ndarray) -> np.ndarray:
    """Where the bytes of a request go, as addresses with lengths: to those of its rows, or else to `spare`.

    If `spare` is as long as the request, its bytes keep their positions there. If not, they are packed together.
    """
    gap_starts = np.concatenate([[request.offset], rows.offset + rows.length])
    gap_lengths = np.concatenate([rows.offset, [request.end]]) - gap_starts
    in_spare = gap_starts - request.offset if len(spare) == request.size else np.cumsum(gap_lengths) - gap_lengths
    starts, lengths = np.empty((2, 2 * len(gap_starts) - 1), np.int64)
    starts[0::2], starts[1::2] = spare.ctypes.data + in_spare, rows.address
    lengths[0::2], lengths[1::2] = gap_lengths, rows.length
    starts, stops = starts[lengths > 0], (starts + lengths)[lengths > 0]
    is_apart = starts[1:] != stops[:-1]  # neighbours in both the file and memory share a buffer
    starts, stops = starts[np.concatenate([[True], is_apart])], stops[np.concatenate([is_apart, [True]])]
    return np.stack([starts, stops - starts], axis=1)


def _gathers(rows: Segments, owners: Owners) -> list[tuple[int, Gather]]:
    """The gathers among some rows, each with its offset in the source."""
    is_gathered = rows.address == GATHERED
    found = map(owners.__getitem__, rows.owner[is_gathered].tolist())
    return list(zip(rows.offset[is_gathered].tolist(), found))  # type: ignore[arg-type]


def _scatter(base: int, rows: Segments, owners: Owners, data: np.ndarray) -> None:
    """Copy to each row's target its part of `data`, which starts at `base` in the source."""
    for offset, length, address, owner in zip(
        *map(np.ndarray.tolist, (rows.offset, rows.length, rows.address, rows.owner))
    ):
        start = offset - base
        if address != GATHERED:
            np.frombuffer(memory_at(address, length), np.uint8)[:] = data[start : start + length]
        elif isinstance(gather := owners[owner], Gather):
            values = geometry.gather(data, start, gather.axes, gather.view.record.dtype.stored)
            store(values, gather.target, gather.convert)


def _name(owners: Owners, numbers: np.ndarray) -> str | None:
    """The name of the first tensor among the owners with these numbers."""
    for number in numbers[numbers != LOCAL_HEADER][:1]:
        owner = owners[number]
        return owner.view.name if isinstance(owner, Gather) else owner.name
    return None
