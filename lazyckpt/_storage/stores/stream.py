"""A file that the caller has opened."""

import errno
import io
from typing import Any

from lazyckpt._storage.output import Bytes, OutputFile


class StreamOutput(OutputFile):
    """Writes from the file's current position, and leaves it open."""

    def __init__(self, file: Any) -> None:
        self._file = file
        # Others claim to seek and cannot go back, as gzip's do, or would append the patch.
        self._is_plain = type(file) in (io.BytesIO, io.FileIO, io.BufferedWriter, io.BufferedRandom)
        self.can_patch = self._is_plain and file.seekable() and "a" not in getattr(file, "mode", "")
        self._start = file.tell() if self.can_patch else 0

    def _append(self, data: memoryview) -> None:
        while data:
            # A file of another kind may keep what it is given, and the memory is about to be reused.
            count = self._file.write(data if self._is_plain else bytes(data))
            if count == 0 or (count is None and isinstance(self._file, io.FileIO)):
                raise BlockingIOError(errno.EAGAIN, "the destination takes no more bytes")
            data = data[len(data) if count is None else count :]

    def patch(self, offset: int, data: Bytes) -> None:
        self._file.seek(self._start + offset)
        self._append(memoryview(data))
        self._file.seek(self._start + self.position)
