"""A buffered reader for an index whose length is not known beforehand, or that is spread among the data."""

import zlib

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import FormatError
from lazyckpt._base.sizes import KIB
from lazyckpt._storage.source import Source, cut_short

_MIN_READ = 2 * KIB


class Cursor:
    """A position in a range of a source, with a buffer around it.

    The read-ahead grows while the range is read in order, and goes through gaps that cost less than a request.
    After a longer gap it starts small again.

    `budget` pays for the bytes that are parsed as index. `head` is the start of the range, if the caller has read it.
    """

    def __init__(self, source: Source, start: int, end: int, budget: Budget | None = None, head: bytes = b"") -> None:
        self.source = source
        self.position = start
        self.end = end
        self._budget = budget
        self._data, self._base = head, start  # the buffer, and the position of its first byte
        self._read_ahead = 0
        self._counted = start
        self._crc, self._summed = zlib.crc32(head), start + len(head)

    @property
    def crc(self) -> int | None:
        """The CRC-32 of the whole range, if all of it has been fetched."""
        return self._crc if self._summed == self.end else None

    def part(self, start: int, size: int) -> "Cursor":
        """A cursor on a range within this one, which starts with the bytes that are buffered of it."""
        self._check(start, size)
        head = self._data[start - self._base : start - self._base + size] if start >= self._base else b""
        return Cursor(self.source, start, start + size, self._budget, head)

    def cover(self, start: int, length: int) -> tuple[bytes, int]:
        """Make the buffer include a range, as far as that exists. Returns the buffer and its position."""
        start = min(start, self.end)
        stop, held = min(start + length, self.end), self._base + len(self._data)
        if start < self._base or stop > held:
            costs = self.source.costs
            # Each request here waits for the last, so even wider gaps are worth reading than in a bulk read.
            gap = max(costs.gap, costs.wide_gap)
            near = self._base <= start <= held + max(gap, 4 * costs.wide_gap)
            if near and self._read_ahead:
                self._read_ahead = min(max(2 * self._read_ahead, gap), costs.piece)
            else:
                self._read_ahead = max(costs.peek, _MIN_READ)
            kept = self._data[start - self._base :] if near else b""
            first = start + len(kept)
            fresh = self.source.read(first, min(max(stop, first + self._read_ahead), self.end) - first)
            self._data, self._base = kept + fresh, start
            if first == self._summed:
                self._crc, self._summed = zlib.crc32(fresh, self._crc), first + len(fresh)
        return self._data, self._base

    def reset_read_ahead(self) -> None:
        """Make the next request a small one."""
        self._read_ahead = 0

    def read(self, start: int, length: int) -> bytes:
        """Bytes of the index, without a change of position."""
        self._check(start, length)
        self.reach(start + length)
        data, base = self.cover(start, length)
        return data[start - base : start - base + length]

    def take(self, length: int) -> bytes:
        """The next bytes of the index."""
        data = self.read(self.position, length)
        self.position += length
        return data

    def skip(self, start: int, length: int) -> None:
        """Pass over a range of data, which does not count as index."""
        self._check(start, length)
        self.reach(start)
        self.position = self._counted = start + length

    def reach(self, position: int) -> None:
        """Count the bytes up to `position` as index."""
        if self._budget is not None and (length := position - self._counted) > 0:
            self._budget.parse(length)
            self._counted = position

    def _check(self, start: int, length: int) -> None:
        if length >= 0 and start + length > self.end == self.source.size:
            raise cut_short(start + length, self.end)
        if length < 0 or start + length > self.end:
            raise FormatError("a length in the index runs past the part of the file that holds it")
