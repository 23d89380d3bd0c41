"""Which entries a full cache drops, and which new ones it does not take.

The entries that were used longest ago go first. By itself that saves nothing in a cycle that is longer than the cache,
since each entry goes just before it is wanted again. So a range replaces only entries that have not been used since
that range was last fetched or, the first time, since its checkpoint was opened. An entry's time of modification is
the time of its last use.
"""

import functools
import heapq
import os
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress

from lazyckpt._base.threads import Lock

_ABANDONED = 3600 * 10**9  # nanoseconds after which an unfinished entry has no writer
_MAX_REMEMBERED = 2**16  # fetched ranges
_SHARE = 16  # the folder is measured again once this part of the bound has been written


@functools.cache
def room_in(root: str, bound: int) -> "Room":
    """The process's one account of the room in a folder."""
    return Room(root, bound)


class Room:
    """Hold `lock` from `claim` until the entry's file has its size."""

    def __init__(self, root: str, bound: int) -> None:
        self.lock = Lock()
        self._root, self._bound = root, bound
        self._allowance = 0  # bytes that may be written before the folder is measured again
        self._free = bound
        self._by_age: list[tuple[int, int, str]] = []  # a heap of the entries at the last measurement, if it was full
        self._fetched: OrderedDict[tuple[str, int], int] = OrderedDict()

    def claim(self, place: tuple[str, int], size: int, opened: int) -> int:
        """Make room for an entry of `size` bytes, for a checkpoint that was `opened` at that time.

        Returns how many of the bytes may be kept. A part is kept only if it is a fair share of the cache.
        """
        horizon = self._fetched.pop(place, opened)
        self._fetched[place] = time.time_ns()
        if len(self._fetched) > _MAX_REMEMBERED:
            self._fetched.popitem(last=False)
        if size > self._allowance:
            least = min(size, self._bound // _SHARE)
            if self._free < least and not self._has_older(horizon):
                return 0
            self._measure(min(size, self._bound), horizon)
            if self._free < least:
                return 0
        size = min(size, self._allowance)
        self._allowance -= size
        self._free -= size
        return size

    def _has_older(self, horizon: int) -> bool:
        """Whether an entry may be older than `horizon`, without a walk through a folder that is known to be full."""
        while self._by_age:
            used, size, path = self._by_age[0]
            try:
                if (latest := os.stat(path).st_mtime_ns) == used:
                    return used < horizon
            except OSError:  # another process has removed it
                return True
            heapq.heapreplace(self._by_age, (latest, size, path))
        return True

    def _measure(self, size: int, horizon: int) -> None:
        """Set the allowance. If `size` bytes do not fit, first remove the oldest entries from before `horizon`."""
        entries, kept = sorted(self._entries()), []
        wanted = max(size, self._bound // _SHARE)
        free = self._bound - sum(length for _, length, _ in entries)
        goal = wanted if free < size else 0
        for entry in entries:
            used, length, path = entry
            if (free < goal and used < horizon) or (path.endswith(".part") and time.time_ns() - used > _ABANDONED):
                remove(path)
                free += length
                with suppress(OSError):
                    os.rmdir(os.path.dirname(path))
            else:
                kept.append(entry)
        self._free, self._allowance = free, max(0, min(free, wanted))
        self._by_age = kept if free < wanted else []

    def _entries(self) -> Iterator[tuple[int, int, str]]:
        for folder, _, names in os.walk(self._root):
            for name in names:
                with suppress(OSError):  # another process has removed it
                    status = os.stat(path := os.path.join(folder, name))
                    yield status.st_mtime_ns, status.st_size, path


def mark_used(path: str) -> None:
    """Set the time from this process's clock, since the filesystem's own is too coarse to compare with it."""
    os.utime(path, ns=(now := time.time_ns(), now))


def remove(path: str) -> None:
    with suppress(OSError):
        os.remove(path)
