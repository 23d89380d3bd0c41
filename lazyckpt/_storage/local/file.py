"""A local file as a source: ordinary reads, direct I/O and maps."""

import collections
import os
import random
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lazyckpt._base import system
from lazyckpt._base.errors import blame
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._base.threads import Lock
from lazyckpt._storage import pages
from lazyckpt._storage.local import direct
from lazyckpt._storage.local.handle import LARGE_READ, Handle
from lazyckpt._storage.local.maps import FileMaps
from lazyckpt._storage.source import Costs, Source
from lazyckpt._storage.state import OpenState

if TYPE_CHECKING:
    from lazyckpt._storage.local.location import LocalLocation

_MAP_FROM = MIB  # smaller ranges are copied sooner than they are mapped
_SAMPLED_ROWS = 3  # of a list, to learn whether the page cache has them
_MANY_BUFFERS = 64  # from here on, making a memoryview of each takes longer than a look at the page cache
_MAX_HELD = 48  # files of listed folders kept open, at up to four descriptors each: fits a limit of 256

_sampler = random.Random()  # of our own, to leave the program's seeded sequence alone
_held: "collections.deque[weakref.ref[LocalFile]]" = collections.deque()
_held_lock = Lock()


class LocalFile(Source):
    """A regular file from `start` on. Reads keep giving the old bytes if another file takes the name."""

    location: "LocalLocation | None"
    costs = Costs(gap=32 * KIB, piece=8 * MIB, workers=max(8, min(16, system.cores())), peek=512)

    def __init__(
        self,
        name: str,
        open_state: OpenState,
        handle: Handle | None,
        location: "LocalLocation | None",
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

    @property
    def local_file(self) -> "LocalFile":
        return self

    def read_to_addresses(self, offset: int, spans: np.ndarray) -> None:
        """`read_into` for buffers that are given as rows of an address and a length."""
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
        self.read_into(offset, [pages.memory_at(address, size) for address, size in spans.tolist()])

    def read_small(self, offset: int, buffer: memoryview) -> None:
        """`read_into` for one short buffer, where the time goes to Python and not to the bytes."""
        handle, length = self._handle, len(buffer)
        is_usual = hasattr(os, "preadv") and 0 <= offset <= self.size - length and not self.open_state.closed
        if handle and is_usual and os.preadv(handle.fd, (buffer,), self._start + offset) == length:
            handle.check()
            self.open_state.count(length)
        else:
            self.read_into(offset, [buffer])

    def take_rows(self, offset: int, length: int, rows: np.ndarray, target: np.ndarray) -> bool:
        """Copy some rows of a range to those of a matrix of bytes. Returns False if that would wait for the disk."""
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
        """The range as bytes that are paged in on use, or `None` where it has to be read.

        The address is a multiple of `alignment`. Writes never reach the file, but may show in other maps unless
        `private` is set.
        """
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
        """A private `map` that is read now, and stops counting as this process's memory once it is dropped."""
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
        """Raise `SourceChangedError` if the file was rewritten under its maps."""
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
        elif length >= LARGE_READ and self._may_go_direct(handle):
            with self._choice.timing_ordinary(length):
                handle.for_this_thread(length).read(offset, buffers)
        else:
            handle.for_this_thread(length).read(offset, buffers)
        handle.check()
        self.open_state.count(length)

    def _may_go_direct(self, handle: Handle) -> bool:
        return not self._refuses_direct and self._choice.is_allowed(handle.device)

    def _goes_direct(self, handle: Handle, offset: int, length: int) -> bool:
        if length < LARGE_READ or not self._may_go_direct(handle):
            return False
        return self._choice.pays() and self._is_cold(handle, offset, length)

    def _is_cold(self, handle: Handle, offset: int, length: int) -> bool:
        # Asking can bring the page in, so a fixed spot would look warm the next time.
        return not pages.is_cached(handle.fd, offset + _sampler.randrange(length), self.open_state.mmap)

    def _fill_direct(self, handle: Handle, offset: int, length: int, buffers: Sequence[memoryview]) -> bool:
        """Read with direct I/O. Returns False if the filesystem refuses."""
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
            assert self.location is not None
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
