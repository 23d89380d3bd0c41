"""From transfers to requests: cut, sorted and merged. No I/O."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import attrgetter

import msgspec
import numpy as np
from msgspec.structs import replace

from lazyckpt._engine import geometry
from lazyckpt._index.records import Blob, Box, Guess, Record
from lazyckpt._index.view import View
from lazyckpt._storage.base import Source

#: Casts the first array into the second. Both are C-contiguous, aligned, and in native byte order.
Convert = Callable[[np.ndarray, np.ndarray], None]


class Transfer(msgspec.Struct, gc=False):
    """A box of a record, and the memory to put it in, which has an axis for each pick."""

    record: Record
    name: str
    box: Box
    out: np.ndarray
    convert: Convert | None = None

    @classmethod
    def of(cls, view: View, out: np.ndarray, convert: Convert | None = None) -> "Transfer":
        return cls(view.record, view.name, view.box, view.in_box_order(out), convert)


class Segment(msgspec.Struct, gc=False):
    """A range of a source and where its elements go. With no axes, the bytes go to `out` as they are."""

    offset: int
    size: int
    out: np.ndarray
    transfer: Transfer | None = None  # None for the bytes that confirm an offset
    axes: geometry.Axes | None = None


class Request(msgspec.Struct, gc=False):
    source: Source
    offset: int
    end: int
    segments: list[Segment]
    overlapping: bool = False

    @property
    def size(self) -> int:
        return self.end - self.offset


class Plan:
    """The requests that fill transfers of strided records."""

    def __init__(self, transfers: Iterable[Transfer]) -> None:
        #: Blobs whose offset is not certain, and the bytes that will settle it.
        self.guesses: dict[Blob, tuple[Guess, np.ndarray]] = {}
        segments: dict[Source, list[Segment]] = {}
        for transfer in transfers:
            blob = transfer.record.blob
            assert blob is not None
            of_source = segments.setdefault(blob.source, [])
            of_source.extend(_segments(transfer, self._start(blob, of_source), blob.source))
        self.requests = {source: _merge(source, of_source) for source, of_source in segments.items()}
        left = 0
        for source, requests in reversed(self.requests.items()):
            if source.costs.longest:
                left += sum(request.size for request in requests)
                self.requests[source] = _lengthen(requests, left)

    def _start(self, blob: Blob, segments: list[Segment]) -> int:
        if blob in self.guesses:
            return self.guesses[blob][0].offset
        guess = blob.guess()
        if guess is None:
            return blob.offset
        proof = np.empty(guess.proof_size, np.uint8)
        self.guesses[blob] = guess, proof
        segments.append(Segment(guess.proof_offset, guess.proof_size, proof))
        return guess.offset


def _segments(transfer: Transfer, start: int, source: Source) -> Iterator[Segment]:
    record, out = transfer.record, transfer.out
    itemsize = record.dtype.itemsize
    as_stored = transfer.convert is None and out.dtype == record.dtype.stored
    usual = as_stored and record.strides is None and out.flags.c_contiguous and out.nbytes <= source.costs.piece
    if usual and (first := geometry.start_of_rows(record.shape, transfer.box)) is not None:
        yield Segment(start + record.offset + first * itemsize, out.nbytes, out, transfer)
        return
    offset, axes, out = geometry.in_file_order(*geometry.lay_out(record, transfer.box), out)
    costs = source.costs
    if costs.wide_gap:
        # Requests that run side by side are nearly free. Those that have to queue are worth a wider gap.
        narrow = replace(costs, piece=max(costs.piece, geometry.measure(axes, itemsize)[0]))
        if next(islice(geometry.cut(0, axes, out, itemsize, narrow), costs.workers, None), None):
            costs = replace(costs, gap=costs.wide_gap)
    for at, span, part, into in geometry.cut(start + offset, axes, out, itemsize, costs):
        in_place = as_stored and into.flags.c_contiguous and geometry.is_dense(part, itemsize)
        yield Segment(at, span, into, transfer, None if in_place else part)


def _merge(source: Source, segments: list[Segment]) -> list[Request]:
    largest = source.costs.piece * 5 // 4  # slack, so that a full piece still takes its small neighbours along
    requests: list[Request] = []
    last = None
    for segment in sorted(segments, key=attrgetter("offset")):
        end = segment.offset + segment.size
        if last is not None and _reaches(last, segment.offset) and (end - last.offset <= largest or end <= last.end):
            last.segments.append(segment)
            last.overlapping |= segment.offset < last.end
            last.end = max(last.end, end)
        else:
            last = Request(source, segment.offset, end, [segment])
            requests.append(last)
    return requests


def _reaches(request: Request, offset: int) -> bool:
    costs = request.source.costs
    # A slice must not cost the bytes between it and the header that confirms its offset.
    return offset - request.end <= (costs.gap if request.segments[-1].transfer else min(costs.gap, costs.peek))


def _lengthen(requests: list[Request], left: int) -> list[Request]:
    """Join neighbours that land in place. `left` counts their bytes and those that are read after them.

    Long requests spend less time waiting for replies. They shorten as the end nears, so that the workers end together.
    """
    joined: list[Request] = []
    last, most = None, 0
    for request in requests:
        costs, in_place = request.source.costs, _lands_in_place(request)
        fits = last is not None and last.end <= request.offset and request.end - last.offset <= most
        if last is not None and fits and in_place and _reaches(last, request.offset):
            last.segments += request.segments
            last.end = request.end
        else:
            joined.append(request)
            last, most = request if in_place else None, min(costs.longest, left // (2 * costs.workers))
        left -= request.size
    return joined


def _lands_in_place(request: Request) -> bool:
    """Whether it needs scratch memory only for gaps, and those are small."""
    if request.overlapping or any(segment.axes is not None for segment in request.segments):
        return False
    return 8 * sum(segment.size for segment in request.segments) >= 7 * request.size
