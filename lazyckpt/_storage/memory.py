"""Sources that the caller already holds: a buffer, or a file object."""

import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from lazyckpt._base import system
from lazyckpt._base.errors import SourceChangedError
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._base.threads import Lock
from lazyckpt._storage.remote.scatter import ScatterBuffer
from lazyckpt._storage.source import Costs, Source
from lazyckpt._storage.state import OpenState


class BufferSource(Source):
    """Bytes in memory. Reads always copy, since a write through a view would change the caller's bytes."""

    costs = Costs(gap=32 * KIB, piece=8 * MIB, workers=min(8, system.cores()), peek=512)

    def __init__(self, data: Any, open_state: OpenState, name: str = "<bytes>") -> None:
        view = memoryview(data)
        self._data = np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)
        super().__init__(name, len(self._data), open_state)

    @classmethod
    def derived_from(cls, origin: Source, data: bytes | bytearray | memoryview) -> "BufferSource":
        """A source of bytes that were parsed or decompressed from `origin`. Reading them counts as no request."""
        source = cls(data, origin.open_state, origin.name)
        source.origin = origin
        return source

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        data = self._data
        self._admit(offset, length)  # the bytes may have been released since the first check
        ScatterBuffer(offset, buffers).write(data[offset : offset + length].data)
        if self.origin is None:
            self.open_state.count(length)

    def release(self) -> None:
        if self.origin is None:  # derived bytes stay, since a pickle of their tensor has no other way to get them
            self._data = np.empty(0, np.uint8)


class FileObjectSource(Source):
    """A seekable binary file, from the position that it had. The file is never closed."""

    costs = Costs(gap=128 * KIB, piece=8 * MIB, workers=1, peek=512, sequential=True)

    def __init__(self, file: BinaryIO, name: str, open_state: OpenState) -> None:
        self._file = file
        self._start = file.tell()
        self._lock = Lock()
        file.seek(0, os.SEEK_END)
        size = max(0, file.tell() - self._start)
        file.seek(self._start)
        super().__init__(name, size, open_state)

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        scatter = ScatterBuffer(0, buffers)
        with self._lock:
            self._file.seek(self._start + offset)
            scatter.pull(self._read_some, length)
        if scatter.position < length:
            raise SourceChangedError("the file has shrunk since it was opened")
        self.open_state.count(length)

    def _read_some(self, buffer: memoryview) -> int:
        if hasattr(self._file, "readinto"):
            return self._file.readinto(buffer)
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"{self.name} was opened from a file object and cannot be pickled; open it by path")
