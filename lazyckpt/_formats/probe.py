"""A file being identified and indexed."""

from lazyckpt._base.limits import Limits, enforce
from lazyckpt._formats.containers.zip import Archive
from lazyckpt._storage.source import Source


class Probe:
    """Keeps the two ends of a file, so that all the formats asked about it share the same few reads."""

    def __init__(
        self, source: Source, limits: Limits, format: str | None = None, ends: tuple[bytes, bytes] | None = None
    ) -> None:
        """`ends` are the file's first and last bytes, if the caller has them."""
        self.source = source
        self.limits = limits
        #: The format that the caller demands of this file, or else of the files that it names.
        self.format = format
        self.head, tail = ends or (bytes(source.read(0, min(source.size, source.costs.peek))), b"")
        self._tail = self.head if len(self.head) == source.size else tail
        self._beyond = 0, b""  # the offset of what came just after the last read, and those bytes
        self._archive: Archive | None = None

    def read(self, offset: int, length: int) -> bytes:
        """Read bytes of the index, and fetch only those that are not buffered."""
        enforce(self.limits, "max_index_bytes", length, "the size of the index")
        end, tail_start = offset + length, self.source.size - len(self._tail)
        if offset < 0 or end > self.source.size:
            return bytes(self.source.read(offset, length))  # raises
        before = self.head[offset:end]
        start = offset + len(before)
        stop = max(start, min(end, tail_start))
        after = self._tail[stop - tail_start : end - tail_start] if stop < end else b""
        return b"".join((before, self._fetch(start, stop, tail_start), after))

    def _fetch(self, start: int, stop: int, limit: int) -> memoryview:
        """Read a little further too: a zip keeps some tiny members of the index just after the large one."""
        at, kept = self._beyond
        if start == stop or at <= start <= stop <= at + len(kept):
            return memoryview(kept)[start - at : stop - at]
        data = self.source.read(start, max(stop, min(limit, stop + self.source.costs.ahead)) - start)
        self._beyond = stop, bytes(data[stop - start :])
        return memoryview(data)[: stop - start]

    def tail(self, length: int) -> bytes:
        """The last `length` bytes or more, unless the file is shorter."""
        length = min(self.source.size, max(length, self.source.costs.peek))
        if length > len(self._tail):
            self._tail = self.read(self.source.size - length, length)
        return self._tail

    @property
    def archive(self) -> Archive | None:
        """The zip directory, if this is a zip file."""
        # Not `cached_property`: in Python 3.11 that has one lock for all instances, so files would open one at a time.
        if self._archive is None and self.head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            self._archive = Archive(self.source, self.read, self.tail, self.limits)
        return self._archive
