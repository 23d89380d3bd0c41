"""Several buffers filled as one."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from lazyckpt._base.sizes import MIB

_SCRAP = MIB


class ScatterBuffer:
    """Takes the bytes of a range in order, and knows how far it has come."""

    def __init__(self, offset: int, buffers: Iterable[memoryview]) -> None:
        #: The offset in the file of the next byte.
        self.position = offset
        #: Called with the bytes as they arrive, so that the cache can keep them.
        self.tap: Callable[[memoryview], None] | None = None
        self._buffers = iter(buffers)
        self._room = memoryview(b"")

    def pull(self, readinto: Callable[[memoryview], int], stop: int) -> None:
        """Take bytes until the position is `stop`, or `readinto` has no more."""
        while self.position < stop:
            while not self._room:
                self._room = next(self._buffers)
            count = readinto(self._room[: stop - self.position])
            if not count:
                return
            if self.tap:
                self.tap(self._room[:count])
            self._room = self._room[count:]
            self.position += count

    @classmethod
    def discarding(cls, offset: int) -> "ScatterBuffer":
        """A buffer that takes any number of bytes and keeps none, to skip ahead in a stream."""
        return cls(offset, itertools.repeat(memoryview(bytearray(_SCRAP))))

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.pull(BytesBody(data).readinto, self.position + len(data))


class BytesBody:
    """Bytes at hand, read like the body of a reply."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._data = np.frombuffer(data, np.uint8)

    def readinto(self, buffer: memoryview) -> int:
        part, self._data = self._data[: len(buffer)], self._data[len(buffer) :]
        np.frombuffer(buffer, np.uint8)[: len(part)] = part  # numpy, unlike memoryview, copies without the GIL
        return len(part)

    def close(self) -> None:
        pass
