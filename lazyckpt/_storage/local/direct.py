"""Direct I/O, which reads past the page cache: when it pays, and how it is done.

It can be much faster than an ordinary read of an uncached file. But it leaves the file uncached, so a restart, or
another rank, reads the disk again.
"""

import os
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from lazyckpt._base import system
from lazyckpt._base.threads import Lock
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import pages
from lazyckpt._storage.state import OpenState

_BLOCK = 4096  # direct I/O wants offsets, lengths and addresses in whole blocks
_IN_PLACE_FROM = 16 * _BLOCK  # a shorter buffer is not worth its own entry in a direct read
_WORTHWHILE = 2  # times as fast: direct I/O then wins even if the file is loaded twice

_bounce = pages.Scratch()
_choices: "weakref.WeakKeyDictionary[OpenState, DirectChoice]" = weakref.WeakKeyDictionary()


class _SpeedTrial:
    """The speed of one way of reading, over its first bytes."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._bytes = 0
        self._seconds = 0.0

    @property
    def is_over(self) -> bool:
        return self._bytes >= self._length

    @property
    def seconds_per_byte(self) -> float:
        return self._seconds / self._bytes

    def add(self, nbytes: int, seconds: float) -> None:
        if not self.is_over:
            self._bytes += nbytes
            self._seconds += seconds


class DirectChoice:
    """Decides how the uncached parts of one checkpoint's files are read.

    Files that are too large to cache go direct. For others it times ordinary reads, then a few direct ones, and
    goes on with those only if they are far faster.
    """

    def __init__(self, demanded: bool | None) -> None:
        self._demanded = demanded
        self._sizes: dict[tuple[int, int], int] = {}  # by device and inode
        self._total_size = 0
        self._has_other_ranks = system.has_other_ranks()
        self._ordinary, self._direct = _SpeedTrial(tuning.buffered_trial), _SpeedTrial(tuning.direct_trial)
        self._lock = Lock()

    @staticmethod
    def of(open_state: OpenState) -> "DirectChoice":
        return _choices.setdefault(open_state, DirectChoice(open_state.direct_io))

    def add_file(self, device: int, inode: int, size: int) -> None:
        with self._lock:
            self._total_size += size - self._sizes.get((device, inode), 0)
            self._sizes[device, inode] = size

    def is_allowed(self, device: int) -> bool:
        """Whether direct I/O comes into question for a file on this device."""
        if sys.platform != "linux" or not hasattr(os, "O_DIRECT") or not hasattr(os, "preadv"):
            return False
        if self._demanded is not None:
            return self._demanded
        return not self._has_other_ranks and not system.is_network_filesystem(device)

    def is_needed(self) -> bool:
        """Whether it is used, where it is allowed, however slow it is and however often the bytes are read."""
        # The page cache has to share the memory with the tensors that are read through it.
        return bool(self._demanded) or 2 * self._total_size > system.memory()

    def pays(self) -> bool:
        """Whether the next read of uncached bytes should be direct, where that is allowed."""
        if self.is_needed():
            return True
        if not self._ordinary.is_over:
            return False
        if not self._direct.is_over:
            return True
        return _WORTHWHILE * self._direct.seconds_per_byte <= self._ordinary.seconds_per_byte

    def note_direct(self, nbytes: int, seconds: float) -> None:
        with self._lock:
            self._direct.add(nbytes, seconds)

    @contextmanager
    def timing_ordinary(self, nbytes: int) -> Iterator[None]:
        """Time a read, and count it if most of it came from the disk. Asking first would disturb read-ahead."""
        before, started = _bytes_from_disk(), time.perf_counter()
        yield
        if 2 * (_bytes_from_disk() - before) >= nbytes:
            with self._lock:
                self._ordinary.add(nbytes, time.perf_counter() - started)


def _bytes_from_disk() -> int:
    """The number of bytes that this thread has made the disk read."""
    import resource  # which Windows lacks

    return 512 * resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def read_blocks(fd: int, offset: int, length: int, buffers: Sequence[memoryview]) -> bool:
    """Read the blocks that cover a range with one direct read. Returns False if the read came up short.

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
        has_room = len(vector) + 3 <= pages.MAX_BUFFERS  # for these two entries and the last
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
