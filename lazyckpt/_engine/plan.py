"""From a table of segments to requests: numpy sorts, joins and cuts its rows. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, pairwise

import msgspec
import numpy as np

from lazyckpt._engine.segments import GATHERED, USUAL_GAP, Segments
from lazyckpt._index.records import Blob, Guess
from lazyckpt._storage.source import Source

#: For an owner: the bytes confirm the guessed offset of a blob.
LOCAL_HEADER = -1


class Request(msgspec.Struct, gc=False):
    """One read: a range of a source, and the rows of the plan that lie in it."""

    source: Source
    offset: int
    end: int
    rows: slice
    overlapping: bool  # some of its bytes are wanted twice
    gathers: bool  # some of its rows are `GATHERED`
    wanted: int  # the sum of its rows' lengths

    @property
    def size(self) -> int:
        return self.end - self.offset


class Plan:
    """A load's segments in the order of their sources, and the requests that fetch them.

    Requests are independent, so they can be divided among threads, or anything else.
    """

    def __init__(self, segments: Segments, blobs: Sequence[Blob]) -> None:
        #: Each blob whose offset is a guess, by its number. `local_headers` has the bytes that confirm the guesses.
        self.guesses = {
            number: guess for number in np.unique(segments.holder).tolist() if (guess := blobs[number].guess())
        }
        self.local_headers = np.empty(sum(guess.local_header_size for guess in self.guesses.values()), np.uint8)
        numbers: dict[Source, int] = defaultdict(count().__next__)
        source_of_blob = np.array([numbers[blob.source] for blob in blobs])
        self._sources = list(numbers)

        rows = self._in_sources(segments, blobs, source_of_blob)
        rows = rows.take(np.lexsort((rows.offset, rows.holder)))
        self.rows = self._cut(rows)
        self.requests = _lengthened(list(self._requests()))

    def _cost(self, field: str) -> np.ndarray:
        return np.array([getattr(source.costs, field) for source in self._sources])

    def _in_sources(self, segments: Segments, blobs: Sequence[Blob], source_of_blob: np.ndarray) -> Segments:
        """The segments as ranges of sources, with the local headers added."""
        starts = np.array([blob.offset for blob in blobs])
        guessed, guesses = list(self.guesses), self.guesses.values()
        starts[guessed] = [guess.offset for guess in guesses]
        source = source_of_blob[segments.holder]
        gap = np.where(segments.gap == USUAL_GAP, self._cost("gap")[source], segments.gap)
        rows = segments._replace(holder=source, offset=segments.offset + starts[segments.holder], gap=gap)
        if not guessed:
            return rows
        source, lengths = source_of_blob[guessed], np.array([guess.local_header_size for guess in guesses])
        local_headers = Segments(
            holder=source,
            offset=np.array([guess.local_header_offset for guess in guesses]),
            length=lengths,
            address=self.local_headers.ctypes.data + np.cumsum(lengths) - lengths,
            gap=self._cost("header_gap")[source],
            owner=np.full(len(guessed), LOCAL_HEADER),
        )
        return Segments(*map(np.concatenate, zip(local_headers, rows)))

    def _cut(self, rows: Segments) -> Segments:
        """Cut what is longer than a request into even parts. Gathered segments come short enough."""
        parts = np.where(rows.address == GATHERED, 1, -(-rows.length // self._cost("piece")[rows.holder]))
        if parts.max() == 1:
            return rows
        origin = np.repeat(np.arange(len(parts)), parts)
        number = np.arange(len(origin)) - (np.cumsum(parts) - parts)[origin]
        rows, parts = rows.take(origin), parts[origin]
        step = -(-rows.length // parts)
        skipped = number * step
        rows = rows._replace(
            offset=rows.offset + skipped,
            length=np.minimum(step, rows.length - skipped),
            address=rows.address + skipped,
        )
        return rows.take(np.lexsort((rows.offset, rows.holder)))

    def _requests(self) -> Iterator[Request]:
        rows = self.rows
        ends = rows.offset + rows.length
        bounds, reach = join_rows(rows.holder, rows.offset, rows.length, rows.gap)
        firsts = []
        for first, stop in pairwise(bounds):
            # With some slack, a full segment still takes its small neighbours along.
            largest = self._sources[rows.holder[first]].costs.piece * 5 // 4
            while first < stop - 1:
                firsts.append(first)
                limit = max(rows.offset[first] + largest, reach[first])
                first += int(np.searchsorted(reach[first:stop], limit, "right"))
            firsts += range(first, stop)

        overlaps = np.concatenate([[False], rows.offset[1:] < reach[:-1]])
        overlaps[firsts] = False
        columns = (
            rows.holder[firsts],
            rows.offset[firsts],
            np.maximum.reduceat(ends, firsts),
            np.logical_or.reduceat(overlaps, firsts),
            np.logical_or.reduceat(rows.address == GATHERED, firsts),
            np.add.reduceat(rows.length, firsts),
        )
        spans = map(slice, firsts, [*firsts[1:], len(ends)])
        for span, source, offset, end, overlapping, gathers, wanted in zip(spans, *map(np.ndarray.tolist, columns)):
            yield Request(self._sources[source], offset, end, span, overlapping, gathers, wanted)

    def local_headers(self) -> Iterator[tuple[int, Guess, bytes]]:
        """Once the requests are done: each guessed blob's number, its guess, and the bytes that settle it."""
        data, start = self.local_headers.tobytes(), 0
        for number, guess in self.guesses.items():
            yield number, guess, data[start : start + guess.local_header_size]
            start += guess.local_header_size


def join_rows(
    source: np.ndarray, offset: np.ndarray, length: np.ndarray, gap: np.ndarray
) -> tuple[list[int], np.ndarray]:
    """Join sorted rows into ranges of their sources. `gap` is what is worth reading through after a row.

    Gives the `_bounds` of the ranges, and how far each row and those before it in its source reach.
    """
    reach, is_new_source = offset + length, source[1:] != source[:-1]
    for first, stop in pairwise(_bounds(is_new_source)):
        np.maximum.accumulate(reach[first:stop], out=reach[first:stop])
    return _bounds(is_new_source | (offset[1:] - reach[:-1] > gap[:-1])), reach


def _bounds(starts_anew: np.ndarray) -> list[int]:
    """Where each group of rows starts, and where the last ends, given which rows after the first start one."""
    return [0, *(np.flatnonzero(starts_anew) + 1).tolist(), len(starts_anew) + 1]


def _lengthened(requests: list[Request]) -> list[Request]:
    """Join neighbours that land in place, where the source takes long requests.

    Long requests spend less time waiting for replies. They shorten as the end nears, so that the workers end together.
    """
    left = sum(request.size for request in requests if request.source.costs.longest)
    joined: list[Request] = []
    growing, most = None, 0
    for request in requests:
        costs = request.source.costs
        # It needs scratch memory only for gaps, and those are under an eighth of it.
        in_place = not request.overlapping and not request.gathers and 8 * request.wanted >= 7 * request.size
        if growing and in_place and _follows(growing, request) and request.end - growing.offset <= most:
            growing.end, growing.rows = request.end, slice(growing.rows.start, request.rows.stop)
            growing.wanted += request.wanted
        else:
            joined.append(request)
            growing, most = request if in_place else None, min(costs.longest, left // (2 * costs.workers))
        if costs.longest:
            left -= request.size
    return joined


def _follows(first: Request, second: Request) -> bool:
    return second.source is first.source and 0 <= second.offset - first.end <= first.source.costs.header_gap
