"""From a table of segments to requests: numpy sorts, joins and cuts its rows. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count, pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from lazyckpt._base.errors import blame
from lazyckpt._engine.segments import GATHERED, USUAL_GAP, Segments
from lazyckpt._index.records import Blob
from lazyckpt._storage.source import Source

#: The owner of a row that holds a zip member's local header, which confirms the member's guessed offset.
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
    """A load's segments, located in their sources and sorted, with a row for each local header that must be checked.

    The host reads `requests`, which are independent. A GPU's buffers are filled from `ranges`.
    """

    def __init__(self, segments: Segments, blobs: Sequence[Blob]) -> None:
        self.segments, self.blobs = segments, blobs
        #: The blobs whose offsets are guessed, by number.
        self._guesses = {
            number: guess for number in np.unique(segments.holder).tolist() if (guess := blobs[number].guess())
        }
        #: The memory that the `LOCAL_HEADER` rows are read into.
        self.local_headers = np.empty(sum(guess.local_header_size for guess in self._guesses.values()), np.uint8)
        numbers: dict[Source, int] = defaultdict(count().__next__)
        source_of_blob = np.array([numbers[blob.source] for blob in blobs])
        self.sources = list(numbers)
        rows = self._in_sources(segments, blobs, source_of_blob)
        self.rows = rows.take(np.lexsort((rows.offset, rows.holder)))

    @classmethod
    def of_ranges(cls, blobs: Iterable[Any], offsets: ArrayLike, lengths: ArrayLike) -> "Plan":
        """A plan for a range of each blob, with no addresses. A row's owner is the position of its range."""
        numbers: dict[Blob, int] = defaultdict(count().__next__)
        holders = np.fromiter(map(numbers.__getitem__, blobs), np.int64)
        columns = np.broadcast_arrays(holders, offsets, lengths, GATHERED, USUAL_GAP, np.arange(len(holders)))
        return cls(Segments(*columns), list(numbers))

    def ranges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Join the rows across gaps that are worth reading. Returns each range's first row, offset and end."""
        bounds, reach = _join(self.rows)
        firsts, stops = np.array([bounds[:-1], bounds[1:]])
        return firsts, self.rows.offset[firsts], reach[stops - 1]

    def overhead(self) -> int:
        """The bytes that are read besides the segments: gaps and local headers."""
        bounds, reach = _join(self.rows)
        gaps = np.maximum(0, self.rows.offset - np.roll(reach, 1))
        gaps[bounds[:-1]] = 0
        return int(gaps.sum()) + len(self.local_headers)

    @cached_property
    def requests(self) -> list[Request]:
        return _lengthened(list(self._requests()))

    def rows_of(self, request: Request) -> Segments:
        return self._parts.take(request.rows)

    def misplaced(self, name_of: Callable[[np.ndarray], str | None]) -> np.ndarray:
        """Check the guessed offsets, once all is read. Returns the positions of the segments to read again.

        `name_of` gives the tensor to blame for a bad local header, from the owners of the blob's segments.
        """
        data, start, wrong = self.local_headers.tobytes(), 0, []
        for number, guess in self._guesses.items():
            blob = self.blobs[number]
            try:
                blob.settle(data[start : start + guess.local_header_size])
            except Exception:
                with blame(blob.source.name, name_of(self.segments.owner[self.segments.holder == number])):
                    raise
            start += guess.local_header_size
            if blob.offset != guess.offset:
                wrong.append(number)
        return np.flatnonzero(np.isin(self.segments.holder, wrong)) if wrong else np.empty(0, np.int64)

    def _cost(self, field: str) -> np.ndarray:
        return np.array([getattr(source.costs, field) for source in self.sources])

    def _in_sources(self, segments: Segments, blobs: Sequence[Blob], source_of_blob: np.ndarray) -> Segments:
        """The segments as ranges of sources, with the local headers added."""
        starts = np.array([blob.offset for blob in blobs])
        guessed, guesses = list(self._guesses), self._guesses.values()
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

    @cached_property
    def _parts(self) -> Segments:
        """The rows, with those longer than a request cut into even parts. Gathered segments come short enough."""
        rows = self.rows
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
        rows = self._parts
        ends = rows.offset + rows.length
        bounds, reach = _join(rows)
        firsts = []
        for first, stop in pairwise(bounds):
            # With some slack, a full segment still takes its small neighbours along.
            largest = self.sources[rows.holder[first]].costs.piece * 5 // 4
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
            yield Request(self.sources[source], offset, end, span, overlapping, gathers, wanted)


def _join(rows: Segments) -> tuple[list[int], np.ndarray]:
    """Join sorted rows into ranges of their sources.

    Returns the `_bounds` of the ranges, and how far each row and those before it in its source reach.
    """
    reach, is_new_source = rows.offset + rows.length, rows.holder[1:] != rows.holder[:-1]
    for first, stop in pairwise(_bounds(is_new_source)):
        np.maximum.accumulate(reach[first:stop], out=reach[first:stop])
    return _bounds(is_new_source | (rows.offset[1:] - reach[:-1] > rows.gap[:-1])), reach


def _bounds(starts_anew: np.ndarray) -> list[int]:
    """The first row of each group, and the end of the last. `starts_anew` has a flag for every row but the first."""
    return [0, *(np.flatnonzero(starts_anew) + 1).tolist(), len(starts_anew) + 1]


def _lengthened(requests: list[Request]) -> list[Request]:
    """Join neighbours that land in place, where the source takes long requests.

    Long requests spend less time waiting for replies. They shorten as the end nears, so that the workers end together.
    """
    left = sum(request.size for request in requests if request.source.costs.longest)
    joined: list[Request] = []
    growing, max_size = None, 0
    for request in requests:
        costs = request.source.costs
        # Such a request needs scratch memory only for gaps, and those are under an eighth of it.
        in_place = not request.overlapping and not request.gathers and 8 * request.wanted >= 7 * request.size
        if growing and in_place and _follows(growing, request) and request.end - growing.offset <= max_size:
            growing.end, growing.rows = request.end, slice(growing.rows.start, request.rows.stop)
            growing.wanted += request.wanted
        else:
            joined.append(request)
            growing, max_size = request if in_place else None, min(costs.longest, left // (2 * costs.workers))
        if costs.longest:
            left -= request.size
    return joined


def _follows(first: Request, second: Request) -> bool:
    return second.source is first.source and 0 <= second.offset - first.end <= first.source.costs.header_gap
