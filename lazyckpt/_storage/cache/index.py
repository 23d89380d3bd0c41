"""An index in memory of one cache folder's entries, so that a read does not list the folder.

It may be out of date, since other processes add and remove entries. That can cost a request, but never gives a wrong
byte: an entry that has gone fails to open.
"""

import functools
import os
import re
from bisect import bisect_left, bisect_right
from operator import itemgetter

from lazyckpt._base.sizes import KIB
from lazyckpt._base.threads import Lock

Range = tuple[int, int]

_NAME = re.compile(r"(\d+)-(\d+)")
_NAMES_PER_MISS = 16  # that may be listed for each miss, and one more for each KiB that it is for
_start, _stop = itemgetter(0), itemgetter(1)


class Zone:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._entries: list[Range] = []  # none lies within another, so both the starts and the stops ascend
        self._names_until_scan = 0
        self._lock = Lock()

    def path(self, start: int, stop: int) -> str:
        return os.path.join(self.folder, f"{start}-{stop}")

    def find(self, start: int, stop: int) -> list[Range]:
        """The entries that overlap a range, in order.

        A miss looks for what other processes have added. The longer the folder, the rarer a listing of it, so that
        the cost for each miss stays the same. An entry for this very range is always found.
        """
        with self._lock:
            found = self._overlapping(start, stop)
            if not holes(found, start, stop):
                return found
            self._names_until_scan -= _NAMES_PER_MISS + (stop - start) // KIB
            if self._names_until_scan <= 0:
                self._scan()
            elif os.path.exists(self.path(start, stop)):
                self._insert(start, stop)
            return self._overlapping(start, stop)

    def add(self, start: int, stop: int) -> list[Range]:
        """Take note of a new entry, and give those that it makes needless."""
        with self._lock:
            return self._insert(start, stop)

    def forget(self) -> None:
        """Have the next `find` list the folder."""
        with self._lock:
            self._entries, self._names_until_scan = [], 0

    def _overlapping(self, start: int, stop: int) -> list[Range]:
        entries = self._entries
        return entries[bisect_right(entries, start, key=_stop) : bisect_left(entries, stop, key=_start)]

    def _insert(self, start: int, stop: int) -> list[Range]:
        entries = self._entries
        if (before := bisect_right(entries, start, key=_start)) and entries[before - 1][1] >= stop:
            return []
        within = slice(bisect_left(entries, start, key=_start), bisect_right(entries, stop, key=_stop))
        needless, entries[within] = entries[within], [(start, stop)]
        return needless

    def _scan(self) -> None:
        try:
            names = os.listdir(self.folder)
        except OSError:
            names = []
        listed = [(int(match[1]), int(match[2])) for name in names if (match := _NAME.fullmatch(name))]
        entries: list[Range] = []
        for start, stop in sorted(listed, key=lambda entry: (entry[0], -entry[1])):
            if stop > (entries[-1][1] if entries else start) and stop > start:
                entries.append((start, stop))
        self._entries, self._names_until_scan = entries, len(names)


@functools.lru_cache(1024)
def zone_at(folder: str) -> Zone:
    return Zone(folder)


def holes(entries: list[Range], start: int, stop: int, gap: int = 0) -> list[Range]:
    """The parts of a range that no entry covers. Holes that are less than `gap` apart are merged."""
    found: list[Range] = []
    for first, last in [*entries, (stop, stop)]:
        if start < first:
            joins = found and start - found[-1][1] < gap
            found.append((found.pop()[0] if joins else start, first))
        start = last
    return found
