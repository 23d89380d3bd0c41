"""Files and folders on a mounted filesystem."""

import collections
import errno
import os
import random
import shutil
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from operator import attrgetter
from typing import Any

import numpy as np

from lazyckpt._base import system
from lazyckpt._base.errors import FormatError, SourceChangedError, blame
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._base.threads import Lock
from lazyckpt._storage import pages
from lazyckpt._storage.local import direct, writing
from lazyckpt._storage.local.access import Access, access_of
from lazyckpt._storage.local.claims import FileClaim
from lazyckpt._storage.local.locks import FileLock
from lazyckpt._storage.local.maps import FileMaps
from lazyckpt._storage.location import Location
from lazyckpt._storage.locks import SaveLock, lock_name
from lazyckpt._storage.output import OutputFile
from lazyckpt._storage.source import Costs, Source
from lazyckpt._storage.state import OpenState

_LARGE = MIB  # a smaller read gains nothing from direct I/O, or from a descriptor of its own
_MAP_FROM = MIB  # smaller ranges are copied sooner than they are mapped
_SAMPLED_ROWS = 3  # of a list, to learn whether the page cache has them
_SEPARATORS = "/" + os.sep
_MANY_BUFFERS = 64  # from here on, making a memoryview of each takes longer than a look at the page cache
_MAX_HELD = 48  # files of listed folders kept open, at up to four descriptors each: fits a limit of 256

Stamp = tuple[int, int, int]  # the version of a file: its inode, size and time

_sampler = random.Random()  # of our own, to leave the program's seeded sequence alone
_held: "collections.deque[weakref.ref[LocalFile]]" = collections.deque()
_held_lock = Lock()


# The device number is left out: it differs between machines that mount the same share.
_version: Callable[[os.stat_result], Stamp] = attrgetter("st_ino", "st_size", "st_mtime_ns")


class _Removed(SourceChangedError, FileNotFoundError):
    """A file that was there when its folder was listed."""


class LocalLocation(Location):
    _access: Access | None = None  # for `create`; without it, the umask decides

    def __init__(self, name: str, open_state: OpenState, path: str = "", version: Stamp | None = None) -> None:
        self.name = name
        self.open_state = open_state
        # Not normalised: `link/..` is not the folder that holds the link.
        self.path = path or (name if os.path.isabs(name) else os.path.join(os.getcwd(), name))
        self.version = version

    @property
    def basename(self) -> str:
        return os.path.basename(self.name.rstrip(_SEPARATORS))

    @property
    def moves_freely(self) -> bool:
        return writing.can_rename(self.path, self.open_state)

    @property
    def replaces_atomically(self) -> bool:
        return self.parent().moves_freely

    def open(self) -> "LocalFile":
        handle = self.open_handle()
        pinned = LocalLocation(self.name, self.open_state, self.path, handle.version)
        return LocalFile(self.name, self.open_state, handle, pinned, listed=self.version is not None)

    def open_handle(self) -> "Handle":
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            fd = os.open(self.path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
        except OSError as error:
            if self.version is not None and error.errno == errno.ENOENT:
                with blame(self.name):
                    raise _Removed("the file was removed after the checkpoint was opened; open it again") from None
            number = errno.EISDIR if os.path.isdir(self.path) else error.errno or errno.EIO
            raise OSError(number, os.strerror(number), self.name) from None
        handle = Handle(fd, self.name)
        if self.version is not None and not handle.is_of(self.version):
            with blame(self.name):
                raise SourceChangedError("the file has changed since the checkpoint was opened; open it again")
        return handle

    def listing(self) -> dict[str, Location]:
        return {name: self.child(name).as_shard() for name in sorted(os.listdir(self.path))}

    def check_unchanged(self, neighbours: Mapping[str, Location]) -> None:
        self.open_handle()  # not the listing's word: it may have seen this file first, and the shards much later

    def lock(self, subject: str) -> SaveLock | None:
        return FileLock(self.child(lock_name(subject)).path) if self.moves_freely else None

    def claim(self) -> FileClaim:
        return FileClaim(self.path)

    def replacing(self, old: Iterable[Location]) -> "LocalLocation":
        location = LocalLocation(self.name, self.open_state, self.path)
        location._access = access_of(each.path for each in old if isinstance(each, LocalLocation))
        return location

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
        return writing.create(self.path, expected_size, self._access, in_place=not self.replaces_atomically)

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
        self.fd, self._name = fd, name
        weakref.finalize(self, os.close, fd).atexit = False
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        if not stat.S_ISREG(status.st_mode):
            with blame(name):
                raise FormatError("a pipe or device cannot be read by range; save it to a file first")
        self.version = _version(status)
        self.device = status.st_dev
        #: Keeps the file's shared map for as long as the file is open.
        self.map: np.ndarray | None = None
        #: Another map, which no caller sees and so none can have written to.
        self.map_for_rows: np.ndarray | None = None
        self.direct: Handle | None = None
        self._seek_lock = Lock()
        self._of_thread = threading.local()

    def is_of(self, version: Stamp) -> bool:
        """For a version that was seen earlier, perhaps on another machine. FUSE mounts make up their inode numbers."""
        return version == self.version or (version[1:] == self.version[1:] and system.is_fuse(self.device))

    def reopened(self, flags: int = 0) -> "Handle":
        """By descriptor, since the path may name another file by now. Only Linux can."""
        return Handle(os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY | flags), self._name)

    def for_this_thread(self, length: int) -> "Handle":
        """The one to read so many bytes from. The kernel keeps one read-ahead window for each opening of a file."""
        if length < _LARGE:
            return self
        if not hasattr(self._of_thread, "handle"):
            self._of_thread.handle = None
            if not system.is_network_filesystem(self.device):  # where opening asks a server
                with suppress(OSError):
                    self._of_thread.handle = self.reopened()
        return self._of_thread.handle or self

    def check(self) -> None:
        if _version(os.fstat(self.fd)) != self.version:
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
    """What is left of buffers once so many bytes, which are not all, have been filled."""
    first = 0
    while count >= len(buffers[first]):
        count -= len(buffers[first])
        first += 1
    return [buffers[first][count:], *buffers[first + 1 :]]


class LocalFile(Source):
    """A regular file from `start` on. It keeps giving the old bytes if another file takes its name."""

    costs = Costs(gap=32 * KIB, piece=8 * MIB, workers=max(8, min(16, system.cores())), peek=512)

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
        self._maps = FileMaps(name, start, self.size)
        self._choice = direct.DirectChoice.of(open_state)
        self._refuses_direct = False
        if handle:
            self._take(handle)

    def read_to_addresses(self, offset: int, spans: np.ndarray) -> None:
        if len(spans) >= _MANY_BUFFERS:
            length = int(spans[:, 1].sum())
            self._admit(offset, length)
            handle, start = self._open(), self._start + offset
            reader = handle.for_this_thread(length)
            if not self._goes_direct(handle, start, length) and pages.read_to_addresses(reader.fd, start, spans):
                with blame(self.name):
                    handle.check()
                self.open_state.count(length)
                return
        super().read_to_addresses(offset, spans)

    def read_small(self, offset: int, buffer: memoryview) -> None:
        handle, length = self._handle, len(buffer)
        is_usual = hasattr(os, "preadv") and 0 <= offset <= self.size - length and not self.open_state.closed
        if handle and is_usual and os.preadv(handle.fd, (buffer,), self._start + offset) == length:
            handle.check()
            self.open_state.count(length)
        else:
            self.read_into(offset, [buffer])

    def take_rows(self, offset: int, length: int, rows: np.ndarray, target: np.ndarray) -> bool:
        self._admit(offset, length)
        handle, row_size = self._open(), target.shape[1]
        samples = _sampler.choices(rows, k=_SAMPLED_ROWS)
        if any(self._is_cold(handle, self._start + offset + int(row) * row_size, row_size) for row in samples):
            return False
        handle.check()
        if handle.map_for_rows is None:
            handle.map_for_rows = pages.map_file(handle.fd, self._start, self.size)
        if handle.map_for_rows is None:
            return False
        if not pages.copy_rows(handle.map_for_rows[offset : offset + length], rows, target):
            return False
        handle.check()
        self.open_state.count(row_size * (1 + int(np.count_nonzero(np.diff(np.sort(rows))))))
        return True

    def map(self, offset: int, length: int, alignment: int = 1, private: bool = False) -> np.ndarray | None:
        if not self.may_map or (self._start + offset) % alignment:
            return None
        self._admit(offset, length)
        handle = self._open()
        with blame(self.name):
            handle.check()
        if private:
            view = self._maps.private(handle.fd, offset, length)
        else:
            handle.map = self._maps.shared(handle.fd)
            view = None if handle.map is None else handle.map[offset : offset + length]
        if view is not None:
            self.open_state.count(length)
        return view

    def page_in(self, offset: int, length: int, alignment: int) -> np.ndarray | None:
        start = self._start + offset
        if length < _MAP_FROM or not self.may_map or start % alignment:
            return None
        self._admit(offset, length)
        handle = self._open()
        if system.is_network_filesystem(handle.device):  # a page that it fails to send again would kill the process
            return None
        if self._may_go_direct(handle) and self._choice.is_needed():
            return None
        view = pages.map_file(handle.fd, start, length)
        if view is None or not pages.populate(view):
            return None
        handle.check()
        self.open_state.count(length)
        return view

    def check_maps(self) -> None:
        if self.may_map:
            self._open().check()

    def release(self) -> None:
        self._handle = None

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        handle = self._open()
        offset += self._start
        started = time.perf_counter()
        if self._goes_direct(handle, offset, length) and self._fill_direct(handle, offset, length, buffers):
            self._choice.note_direct(length, time.perf_counter() - started)
        elif length >= _LARGE and self._may_go_direct(handle):
            with self._choice.timing_ordinary(length):
                handle.for_this_thread(length).read(offset, buffers)
        else:
            handle.for_this_thread(length).read(offset, buffers)
        handle.check()
        self.open_state.count(length)

    def _may_go_direct(self, handle: Handle) -> bool:
        return not self._refuses_direct and self._choice.is_allowed(handle.device)

    def _goes_direct(self, handle: Handle, offset: int, length: int) -> bool:
        if length < _LARGE or not self._may_go_direct(handle):
            return False
        return self._choice.pays() and self._is_cold(handle, offset, length)

    def _is_cold(self, handle: Handle, offset: int, length: int) -> bool:
        # Asking can bring the page in, so a fixed spot would look warm the next time.
        return not pages.is_cached(handle.fd, offset + _sampler.randrange(length), self.open_state.mmap)

    def _fill_direct(self, handle: Handle, offset: int, length: int, buffers: Sequence[memoryview]) -> bool:
        """False if the filesystem refuses."""
        try:
            if handle.direct is None:
                handle.direct = handle.reopened(os.O_DIRECT)
            if direct.read_blocks(handle.direct.fd, offset, length, buffers):
                return True
        except OSError:
            pass
        self._refuses_direct = True
        return False

    def _open(self) -> Handle:
        handle = self._handle
        if handle is None:
            self._admit(0, 0)
            assert isinstance(self.location, LocalLocation)
            handle = self._handle = self.location.open_handle()
            self._take(handle)
        return handle

    def _take(self, handle: Handle) -> None:
        inode, size, _ = handle.version
        self._choice.add_file(handle.device, inode, size)
        if self._listed:
            self._hold()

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
