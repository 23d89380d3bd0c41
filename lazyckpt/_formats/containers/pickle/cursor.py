"""Going forward through an index that is spread among the data."""

import zlib

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers.pickle.budget import Budget
from lazyckpt._storage.source import Source, cut_short

_LEAST = 2048  # bytes in a read


class Cursor:
    """A range of a source, of which a part is at hand.

    It reads further ahead the longer it is read in order, and reads through gaps that cost less than a
    request. After a longer gap it starts small again.
    """

    def __init__(self, source: Source, start: int, end: int, budget: Budget, head: bytes = b"") -> None:
        self.source = source
        self.position = start
        self.end = end
        self._budget = budget
        self._data, self._base = head, start
        self._step = 0
        self._reached = start
        self._crc, self._summed = zlib.crc32(head), start + len(head)

    @property
    def crc(self) -> int | None:
        """The CRC-32 of the whole range, if all of it has been fetched."""
        return self._crc if self._summed == self.end else None

    def part(self, start: int, size: int) -> "Cursor":
        """A cursor on a range within this one, which begins with what is at hand of it."""
        self._check(start, size)
        head = self._data[start - self._base : start - self._base + size] if start >= self._base else b""
        return Cursor(self.source, start, start + size, self._budget, head)

    def cover(self, start: int, length: int) -> tuple[bytes, int]:
        """Bytes that include a range, as far as it exists, and the position of their first."""
        start = min(start, self.end)
        stop, held = min(start + length, self.end), self._base + len(self._data)
        if start < self._base or stop > held:
            costs = self.source.costs
            # Each request here waits for the last, so even wider gaps are worth reading than in a bulk read.
            gap = max(costs.gap, costs.wide_gap)
            near = self._base <= start <= held + max(gap, 4 * costs.wide_gap)
            if near and self._step:
                self._step = min(max(2 * self._step, gap), costs.piece)
            else:
                self._step = max(costs.peek, _LEAST)
            kept = self._data[start - self._base :] if near else b""
            first = start + len(kept)
            fresh = self.source.read(first, min(max(stop, first + self._step), self.end) - first)
            self._data, self._base = kept + fresh, start
            if first == self._summed:
                self._crc, self._summed = zlib.crc32(fresh, self._crc), first + len(fresh)
        return self._data, self._base

    def read(self, start: int, length: int) -> bytes:
        self._check(start, length)
        self.reach(start + length)
        data, base = self.cover(start, length)
        return data[start - base : start - base + length]

    def take(self, length: int) -> bytes:
        data = self.read(self.position, length)
        self.position += length
        return data

    def skip(self, start: int, length: int) -> None:
        """Pass over a range of data, which does not count as index."""
        self._check(start, length)
        self.reach(start)
        self.position = self._reached = start + length

    def reach(self, position: int) -> None:
        """Count the bytes up to here as index."""
        if (length := position - self._reached) > 0:
            self._budget.parse(length)
            self._reached = position

    def _check(self, start: int, length: int) -> None:
        if length >= 0 and start + length > self.end == self.source.size:
            raise cut_short(start + length, self.end)
        if length < 0 or start + length > self.end:
            raise FormatError("a length in the index runs past the part of the file that holds it")
