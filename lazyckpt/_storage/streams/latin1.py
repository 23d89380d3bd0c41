"""Bytes that were written as text, one character for each, as a source of their own."""

import codecs
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter

from lazyckpt._base.errors import FormatError
from lazyckpt._base.threads import Lock, check_cancelled
from lazyckpt._storage.remote.scatter import ScatterBuffer
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.range import Derived

_DAMAGED = "an array that is stored as text is damaged"


class Latin1Text(Derived):
    """Decodes the text. A character takes one or two bytes of UTF-8, so finding one takes all those before it."""

    def __init__(self, outer: Source, start: int, stored_size: int, size: int) -> None:
        super().__init__(outer, size, sequential=True)
        self._start, self._end = start, start + stored_size
        self._marks = [(0, start)]  # positions passed so far, each with its offset in the outer source
        self._lock = Lock()

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        with self._lock:
            position, stored = self._marks[bisect_right(self._marks, offset, key=itemgetter(0)) - 1]
            scatter, stop = ScatterBuffer(offset, buffers), offset + length
            while position < stop:
                check_cancelled()
                decoded, stored = self._next(position, stored, stop)
                scatter.write(memoryview(decoded)[max(0, offset - position) : stop - position])
                position += len(decoded)

    def _next(self, position: int, stored: int, goal: int) -> tuple[bytes, int]:
        step = min(self._end - stored, self._outer.costs.piece, 2 * (goal - position))
        try:
            text, used = codecs.utf_8_decode(self._outer.read(stored, step), "strict", False)
            decoded = text.encode("latin-1")
        except UnicodeError:
            raise FormatError(_DAMAGED) from None
        position, stored = position + len(decoded), stored + used
        if not used or not self.size - position <= self._end - stored <= 2 * (self.size - position):
            raise FormatError(_DAMAGED)
        if position > self._marks[-1][0]:
            self._marks.append((position, stored))
        return decoded, stored
