"""A deflated range of one source, as a source of its own."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

from lazyckpt._errors import FormatError, IntegrityError
from lazyckpt._sizes import KIB, MIB
from lazyckpt._sources.base import Costs, Source
from lazyckpt._threads import Lock, check_cancelled

_MAX_RATIO = 1032  # the most that deflate can achieve


class Inflated(Source):
    """Decodes from the start, in bounded memory. Reads that go forward carry on where the last stopped."""

    def __init__(self, outer: Source, locate: Callable[[], int], stored_size: int, size: int, crc: int) -> None:
        if size > (stored_size + 1) * _MAX_RATIO:
            raise FormatError(f"{stored_size:,} deflated bytes cannot hold the {size:,} that they claim")
        super().__init__(outer.name, size, outer.context)
        # Each stream is read in order, but several are decoded side by side.
        self.costs = Costs(gap=32 * KIB, piece=8 * MIB, workers=outer.costs.workers, peek=512, sequential=True)
        self._outer = outer
        self._locate = locate
        self._stored_size = stored_size
        self._crc = crc
        self._cursor: _Cursor | None = None
        self._lock = Lock()

    def release(self) -> None:
        self._cursor = None

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        with self._lock:
            cursor, self._cursor = self._cursor, None  # an error must not leave it half advanced
            if cursor is None or cursor.position > offset:
                cursor = _Cursor(self._outer, self._locate(), self._stored_size)
            while cursor.position < offset:
                cursor.next(offset - cursor.position, offset + length)
            for buffer in buffers:
                while buffer:
                    data = cursor.next(len(buffer), offset + length)
                    buffer[: len(data)] = data
                    buffer = buffer[len(data) :]
            if cursor.position < self.size:
                self._cursor = cursor
            elif cursor.crc != self._crc:
                raise IntegrityError("a deflated zip member does not match its CRC; the file is damaged")

    def __reduce__(self) -> tuple[Any, ...]:
        return Inflated, (self._outer, self._locate, self._stored_size, self.size, self._crc)


class _Cursor:
    def __init__(self, source: Source, start: int, stored_size: int) -> None:
        self.position = 0
        self.crc = 0
        self._source = source
        self._next, self._end = start, start + stored_size
        self._decoder = zlib.decompressobj(-zlib.MAX_WBITS)
        self._input = memoryview(b"")

    def next(self, most: int, goal: int) -> bytes:
        """Up to `most` more bytes. `goal`, where this read will end, keeps a small read from fetching much."""
        while True:
            check_cancelled()
            try:
                # Fed in small steps, since zlib copies whatever input it leaves over.
                fed = self._input[: 256 * KIB]
                data = self._decoder.decompress(fed, min(most, MIB))
            except zlib.error as error:
                raise FormatError(f"a deflated zip member is damaged ({error})") from None
            self._input = self._input[len(fed) - len(self._decoder.unconsumed_tail) :]
            if data:
                self.position += len(data)
                self.crc = zlib.crc32(data, self.crc)
                return data
            if self._decoder.eof or (not self._input and self._next == self._end):
                raise FormatError("a deflated zip member is shorter than the directory says")
            if not self._input:
                step = min(self._end - self._next, self._source.costs.piece, goal - self.position + 16 * KIB)
                self._input = memoryview(self._source.read(self._next, step))
                self._next += step
