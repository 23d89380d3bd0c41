"""An open descriptor of a regular file, and the version of the file that it reads."""

import errno
import os
import stat
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter

import numpy as np

from lazyckpt._base import system
from lazyckpt._base.errors import FormatError, SourceChangedError, blame
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import Lock
from lazyckpt._storage import pages

LARGE_READ = MIB  # a smaller read gains nothing from direct I/O, or from a descriptor of its own

Stamp = tuple[int, int, int]  # the version of a file: its inode, size and time

# The device number is left out: it differs between machines that mount the same share.
stamp_of: Callable[[os.stat_result], Stamp] = attrgetter("st_ino", "st_size", "st_mtime_ns")


class Handle:
    """An open file, closed when the last reader lets go, so that no reader uses a recycled descriptor."""

    def __init__(self, fd: int, name: str) -> None:
        self.fd, self._name = fd, name
        weakref.finalize(self, os.close, fd).atexit = False
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        if not stat.S_ISREG(status.st_mode):
            with blame(name):
                raise FormatError("a pipe or device cannot be read by range; save it to a file first")
        self.version = stamp_of(status)
        self.device = status.st_dev
        #: Keeps the file's shared map for as long as the file is open.
        self.map: np.ndarray | None = None
        #: Another map, which no caller sees and so none can have written to.
        self.map_for_rows: np.ndarray | None = None
        self.direct: Handle | None = None
        self._seek_lock = Lock()
        self._of_thread = threading.local()

    def is_of(self, version: Stamp) -> bool:
        """Whether the file has this version, perhaps seen on another machine. FUSE mounts make up inode numbers."""
        return version == self.version or (version[1:] == self.version[1:] and system.is_fuse(self.device))

    def reopened(self, flags: int = 0) -> "Handle":
        """Open the file again by descriptor, since the path may name another file by now. Works only on Linux."""
        return Handle(os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY | flags), self._name)

    def for_this_thread(self, length: int) -> "Handle":
        """The handle for a read of this length. The kernel keeps one read-ahead window for each opening of a file."""
        if length < LARGE_READ:
            return self
        if not hasattr(self._of_thread, "handle"):
            self._of_thread.handle = None
            if not system.is_network_filesystem(self.device):  # where opening asks a server
                with suppress(OSError):
                    self._of_thread.handle = self.reopened()
        return self._of_thread.handle or self

    def check(self) -> None:
        if stamp_of(os.fstat(self.fd)) != self.version:
            raise SourceChangedError("the file was rewritten in place after it was opened; open it again")

    def read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for first in range(0, len(buffers), pages.MAX_BUFFERS):
            pending = buffers[first : first + pages.MAX_BUFFERS]
            end = offset + sum(map(len, pending))
            while offset < end:
                count = self._read_some(offset, pending)
                if not count:
                    raise SourceChangedError("the file has shrunk since it was opened")
                offset += count
                if offset < end:
                    pending = _after(pending, count)

    def _read_some(self, offset: int, buffers: Sequence[memoryview]) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.fd, buffers, offset)
        buffers = _after(buffers, 0)
        if hasattr(os, "pread"):
            data = os.pread(self.fd, len(buffers[0]), offset)
        else:
            with self._seek_lock:
                os.lseek(self.fd, offset, os.SEEK_SET)
                data = os.read(self.fd, len(buffers[0]))
        buffers[0][: len(data)] = data
        return len(data)


def _after(buffers: Sequence[memoryview], count: int) -> list[memoryview]:
    """The buffers without their first `count` bytes, which must not be all of them."""
    first = 0
    while count >= len(buffers[first]):
        count -= len(buffers[first])
        first += 1
    return [buffers[first][count:], *buffers[first + 1 :]]
