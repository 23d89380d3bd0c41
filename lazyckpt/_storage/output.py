"""A file that is being written."""

import errno
import io
import os
import posixpath
import re
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lazyckpt._storage.source import Source

Bytes = bytes | bytearray | memoryview
TEMPORARY_PREFIX = ".lazyckpt-"
_OWNED = re.compile(re.escape(TEMPORARY_PREFIX) + "([0-9a-f]{16})-")


def temporary_name(final: str = "", owner: str = "") -> str:
    """A hidden name with the same extension, by which some readers of a shard index tell a shard's format.

    A later save removes a file that has an `owner` once that owner has ended; see `claims.py`.
    """
    return f"{TEMPORARY_PREFIX}{owner and owner + '-'}{os.urandom(8).hex()}{posixpath.splitext(final)[1][:16]}"


def owner_of(name: str) -> str | None:
    """The owner that a temporary name contains."""
    match = _OWNED.match(name)
    return match[1] if match else None


class OutputFile(ABC):
    """One file that is being written from front to back. Small writes are cheap."""

    #: The bytes written so far.
    position = 0
    can_patch = False

    def write(self, data: Bytes) -> None:
        """Append bytes. Their memory may be reused as soon as this returns."""
        view = memoryview(data)
        if view.nbytes:
            self._append(view.cast("B"))
            self.position += view.nbytes

    def write_borrowed(self, data: Bytes) -> None:
        """Append bytes whose memory nobody will reuse. An upload holds them until they are sent, and makes no copy."""
        self.write(data)

    def can_copy(self, source: "Source") -> bool:
        """Whether the server may be able to take ranges of the source itself. Makes no request."""
        return False

    def copy(self, source: "Source", offset: int, length: int) -> None:
        """Append a range of a source for which `can_copy` is true. What the server does not copy is read and sent."""
        raise OSError("this destination cannot copy")

    def patch(self, offset: int, data: Bytes) -> None:
        """Overwrite bytes that were written before. Only if `can_patch`."""
        raise OSError("this destination cannot seek")

    @abstractmethod
    def _append(self, data: memoryview) -> None: ...


class StreamOutput(OutputFile):
    """Writes to a file object from its current position, and leaves it open."""

    def __init__(self, file: Any) -> None:
        self._file = file
        # Only plain files are patched: others, such as gzip's, claim to seek but cannot go back.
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
