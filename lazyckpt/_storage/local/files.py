"""Files and folders on a mounted filesystem."""

import collections
import errno
import os
import random
import shutil
import stat
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from lazyckpt._errors import FormatError, SourceChangedError, blame
from lazyckpt._sizes import KIB, MIB
from lazyckpt._storage import pages
from lazyckpt._storage.base import Costs, Location, OpenState, Source
from lazyckpt._storage.local import writing
from lazyckpt._storage.output import OutputFile
from lazyckpt._threads import Lock

_BLOCK = 4096  # direct I/O wants offsets, lengths and addresses in whole blocks
_DIRECT_FROM = MIB  # smaller reads gain more from the kernel's read-ahead
_LEND_FROM = MIB  # smaller ranges are copied sooner than they are mapped
_SEPARATORS = "/" + os.sep
_IN_PLACE_FROM = 16 * _BLOCK  # a shorter buffer is not worth its own entry in a direct read
_MAX_BUFFERS = 1024  # IOV_MAX
_MAX_HELD = 48  # files of listed folders kept open, at two descriptors each: fits a limit of 256

Stamp = tuple[int, int, int]  # the version of a file: its inode, size and time

_bounce = pages.Scratch()
_sampler = random.Random()  # of our own, to leave the program's seeded sequence alone
_held: "collections.deque[weakref.ref[LocalFile]]" = collections.deque()
_held_lock = Lock()


def _version(status: os.stat_result) -> Stamp:
    # The device number is left out: it differs between machines that mount the same share.
    return status.st_ino, status.st_size, status.st_mtime_ns


class LocalLocation(Location):
    moves_freely = True

    def __init__(self, name: str, open_state: OpenState, path: str = "", version: Stamp | None = None) -> None:
        self.name = name
        self.open_state = open_state
        # Not normalised: `link/..` is not the folder that holds the link.
        self.path = path or (name if os.path.isabs(name) else os.path.join(os.getcwd(), name))
        self.version = version

    @property
    def basename(self) -> str:
        return os.path.basename(self.name.rstrip(_SEPARATORS))

    def open(self) -> "LocalFile":
        handle = self.open_handle()
        pinned = LocalLocation(self.name, self.open_state, self.path, handle.version)
        return LocalFile(self.name, self.open_state, handle, pinned, listed=self.version is not None)

    def open_handle(self) -> "Handle":
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            fd = os.open(self.path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
        except OSError as error:
            number = errno.EISDIR if os.path.isdir(self.path) else error.errno or errno.EIO
            raise OSError(number, os.strerror(number), self.name) from None
        handle = Handle(fd, self.name)
        if self.version not in (None, handle.version):
            with blame(self.name):
                raise SourceChangedError("the file has changed since the checkpoint was opened; open it again")
        return handle

    def listing(self) -> dict[str, Location]:
        return {name: self.child(name).as_shard() for name in sorted(os.listdir(self.path))}

    def as_shard(self) -> "LocalLocation":
        with suppress(OSError):  # a broken link fails when it is opened
            return LocalLocation(self.name, self.open_state, self.path, _version(os.stat(self.path)))
        return self

    def parent(self) -> "LocalLocation":
        name, path = (os.path.dirname(each.rstrip(_SEPARATORS) or each) for each in (self.name, self.path))
        return LocalLocation(name, self.open_state, path)

    def child(self, name: str) -> "LocalLocation":
        return LocalLocation(os.path.join(self.name, name), self.open_state, os.path.join(self.path, name))

    def scan(self) -> dict[str, bool]:
        try:
            with os.scandir(self.path) as entries:
                return {entry.name: entry.is_dir() for entry in entries}
        except FileNotFoundError:
            return {}

    def create(self, expected_size: int) -> AbstractContextManager[OutputFile]:
        return writing.create(self.path, expected_size)

    def copy_to(self, target: "LocalLocation") -> None:
        writing.copy(self.path, target.path)

    def move_to(self, target: "LocalLocation") -> None:
        writing.rename(self.path, target.path)

    def remove(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(self.path)

    def remove_folder(self) -> None:
        if os.path.islink(self.path):
            self.remove()
        elif os.path.lexists(self.path):
            shutil.rmtree(self.path)


class Handle:
    """An open file. It closes when the last reader lets go, so none ever uses a recycled descriptor."""

    def __init__(self, fd: int, name: str) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        if not stat.S_ISREG(status.st_mode):
            with blame(name):
                raise FormatError("a pipe or device cannot be read by range; save it to a file first")
        self.version = _version(status)
        self.map: np.ndarray | None = None
        self.direct: Handle | None = None
        self._seek_lock = Lock()

    def check(self) -> None:
        if _version(os.fstat(self.fd)) != self.version:
            raise SourceChangedError("the file was rewritten in place after it was opened; open it again")

    def read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        pending = [buffer for buffer in buffers if buffer]
        first = 0
        while first < len(pending):
            count = self._read_some(offset, pending[first : first + _MAX_BUFFERS])
            if not count:
                raise SourceChangedError("the file has shrunk since it was opened")
            offset += count
            while first < len(pending) and count >= len(pending[first]):
                count -= len(pending[first])
                first += 1
            if count:
                pending[first] = pending[first][count:]

    def _read_some(self, offset: int, buffers: list[memoryview]) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.fd, buffers, offset)
        if hasattr(os, "pread"):
            data = os.pread(self.fd, len(buffers[0]), offset)
        else:
            with self._seek_lock:
                os.lseek(self.fd, offset, os.SEEK_SET)
                data = os.read(self.fd, len(buffers[0]))
        buffers[0][: len(data)] = data
        return len(data)


class LocalFile(Source):
    """A regular file from `start` on. It keeps giving the old bytes if another file takes its name."""

    costs = Costs(gap=32 * KIB, piece=8 * MIB, workers=max(8, min(16, os.cpu_count() or 1)), peek=512)

    def __init__(
        self,
        name: str,
        open_state: OpenState,
        handle: Handle | None,
        location: LocalLocation | None,
        start: int = 0,
        listed: bool = False,
    ) -> None:
        version = handle.version if handle else location and location.version
        assert version
        super().__init__(name, max(0, version[1] - start), open_state, location)
        self.may_map = open_state.mmap
        self._start = start
        self._handle = handle
        self._listed = listed
        self._may_go_direct = hasattr(os, "O_DIRECT") and hasattr(os, "preadv")
        if handle and listed:
            self._hold()

    def map(self, offset: int, length: int, alignment: int = 1, private: bool = False) -> np.ndarray | None:
        if not self.may_map or (self._start + offset) % alignment:
            return None
        self._admit(offset, length)
        handle = self._open()
        with blame(self.name):
            handle.check()
        if private:
            view = pages.map_file(handle.fd, self._start + offset, length)
        else:
            if handle.map is None:
                handle.map = pages.map_file(handle.fd, self._start, self.size)
            view = None if handle.map is None else handle.map[offset : offset + length]
        if view is not None:
            self.open_state.count(length)
        return view

    def lend(self, offset: int, length: int, use: Callable[[np.ndarray], None]) -> bool:
        if length < _LEND_FROM or not self.may_map:
            return False
        self._admit(offset, length)
        handle = self._open()
        if self._is_cold(handle, self._start + offset, length):
            return False
        # A map of its own, so that its pages stop counting as this process's when it goes.
        if (view := self.map(offset, length, private=True)) is None:
            return False
        use(view)
        with blame(self.name):
            handle.check()
        return True

    def release(self) -> None:
        self._handle = None

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        handle = self._open()
        offset += self._start
        direct = self._may_go_direct and length >= _DIRECT_FROM and self._is_cold(handle, offset, length)
        if not (direct and self._fill_direct(handle, offset, length, buffers)):
            handle.read(offset, buffers)
        handle.check()
        self.open_state.count(length)

    def _is_cold(self, handle: Handle, offset: int, length: int) -> bool:
        # Asking can bring the page in, so a fixed spot would look warm the next time.
        return not pages.is_cached(handle.fd, offset + _sampler.randrange(length), self.open_state.mmap)

    def _fill_direct(self, handle: Handle, offset: int, length: int, buffers: Sequence[memoryview]) -> bool:
        """Read past the page cache, which is faster when it has nothing to give. False if that is refused."""
        try:
            if handle.direct is None:
                # By descriptor, since the path may name another file by now.
                handle.direct = Handle(os.open(f"/proc/self/fd/{handle.fd}", os.O_RDONLY | os.O_DIRECT), self.name)
            if _read_blocks(handle.direct.fd, offset, length, buffers):
                return True
        except OSError:
            pass
        self._may_go_direct = False
        return False

    def _open(self) -> Handle:
        handle = self._handle
        if handle is None:
            self._admit(0, 0)
            assert isinstance(self.location, LocalLocation)
            handle = self._handle = self.location.open_handle()
            if self._listed:
                self._hold()
        return handle

    def _hold(self) -> None:
        """A folder can have more shards than a process has descriptors: close the oldest, to reopen on use."""
        with _held_lock:
            _held.append(weakref.ref(self))
            oldest = _held.popleft()() if len(_held) > _MAX_HELD else None
        if oldest is not None:
            oldest.release()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.location is None:
            raise TypeError(f"{self.name} was opened from a file object and cannot be pickled; open it by path")
        return LocalFile, (self.name, self.open_state, None, self.location, self._start, True)


def _read_blocks(fd: int, offset: int, length: int, buffers: Sequence[memoryview]) -> bool:
    """One direct read of the blocks that cover a range. False if it came up short.

    Whole blocks land in place where a buffer is in step with the file. The rest, which is little more
    than the buffers' ragged ends, goes through a bounce buffer.
    """
    first, end = offset - offset % _BLOCK, offset + length
    bounce = _bounce.take(end - first + -end % _BLOCK)
    vector: list[Any] = []
    copies: list[tuple[memoryview, int]] = []
    covered, used = first, 0  # how far the vector reaches, in the file and in the bounce buffer
    for buffer in buffers:
        lead = -offset % _BLOCK
        body = (len(buffer) - lead) // _BLOCK * _BLOCK
        copy_from = used + offset - covered
        has_room = len(vector) + 3 <= _MAX_BUFFERS  # for these two entries and the last
        if body >= _IN_PLACE_FROM and (pages.address(buffer) + lead) % _BLOCK == 0 and has_room:
            vector += (bounce[used : copy_from + lead], buffer[lead : lead + body])
            covered, used = offset + lead + body, copy_from + lead
            copies += ((buffer[:lead], copy_from), (buffer[lead + body :], used))
        else:
            copies.append((buffer, copy_from))
        offset += len(buffer)
    vector.append(bounce[used : used + end - covered + -end % _BLOCK])
    if os.preadv(fd, [part for part in vector if len(part)], first) < end - first:
        return False
    for buffer, start in copies:
        np.frombuffer(buffer, np.uint8)[:] = bounce[start : start + len(buffer)]
    return True
