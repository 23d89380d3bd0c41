"""A source as a file object with a cache of blocks, for a library that parses a container."""

import io
from collections.abc import Sequence
from typing import Any

from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._storage.remote.scatter import ScatterBuffer
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.range import SubRange

_LOCAL_BLOCK = 4 * KIB
_MAX_KEPT = 32 * MIB


class Buffered(SubRange):
    """A range with a cache of blocks, for small reads in random order. A `Cursor` serves reads that go forward."""

    def __init__(self, outer: Source, start: int, size: int) -> None:
        super().__init__(outer, start, size)
        self._block = (
            max(outer.costs.gap, _LOCAL_BLOCK) if outer.costs.remote or outer.costs.sequential else _LOCAL_BLOCK
        )

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        block, kept = self._block, self._state
        if length > 2 * block:
            return super()._fill(offset, length, buffers)
        if kept is None or len(kept) * block > _MAX_KEPT:
            kept = self._state = {}
        scatter, end = ScatterBuffer(offset, buffers), offset + length
        for start in range(offset - offset % block, end, block):
            if start not in kept:
                kept[start] = memoryview(self._outer.read(self._within_outer(start), min(block, self.size - start)))
            scatter.write(kept[start][max(0, offset - start) : end - start])


class SourceFile(io.RawIOBase):
    """A source as a file object for one thread. All that is read through it counts as index.

    Libraries wrap or swallow what a read raises, so the first such error is kept in `failure`.
    """

    def __init__(self, source: Source, limits: Limits) -> None:
        self.source = source
        self.failure: BaseException | None = None
        self._limits = limits
        self._position = self._spent = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.source.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.source.size - self._position)]
        try:
            if view:
                self.fill(self._position, view)
        except BaseException as error:
            self.failure = self.failure or error
            raise
        self._position += len(view)
        return len(view)

    def fill(self, offset: int, view: memoryview) -> None:
        self._spent += len(view)
        enforce(self._limits, "max_index_bytes", self._spent, "the size of the index")
        self.source.read_into(offset, [view])
