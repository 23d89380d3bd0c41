"""The maps of one file that results are views of. A process can have only so many, so results share them."""

import weakref
from bisect import bisect

import numpy as np

from lazyckpt._base.threads import Lock
from lazyckpt._base.warnings import warn
from lazyckpt._storage import pages

_MAX_TRIED = 8  # of a file's private maps, for one that has not given the range away


class _PrivateMap:
    """A map of a whole file that gives each byte to one result at most, so that none sees another's writes."""

    def __init__(self, whole: np.ndarray) -> None:
        self._whole = weakref.ref(whole)
        self._starts: list[int] = []  # of the ranges that were given away, in order
        self._stops: list[int] = []

    def take(self, start: int, stop: int) -> np.ndarray | None:
        whole = self._whole()
        after = bisect(self._stops, start)
        if whole is None or (after < len(self._starts) and self._starts[after] < stop):
            return None
        self._starts.insert(after, start)
        self._stops.insert(after, stop)
        return whole[start:stop]


class FileMaps:
    """A file's maps. A map lasts as long as a result uses it, even if the file is closed and opened again."""

    def __init__(self, name: str, start: int, size: int) -> None:
        self._name, self._start, self._size = name, start, size
        self._shared: weakref.ref[np.ndarray] | None = None
        self._private: list[_PrivateMap] = []
        self._lock = Lock()

    def shared(self, fd: int) -> np.ndarray | None:
        """A map of the whole file, for results that are read-only."""
        whole = self._shared() if self._shared else None
        if whole is None:
            if (whole := pages.map_file(fd, self._start, self._size)) is None:
                self._warn()
                return None
            self._shared = weakref.ref(whole)
        return whole

    def private(self, fd: int, offset: int, length: int) -> np.ndarray | None:
        """A range that the result may write to."""
        with self._lock:
            for candidate in self._private:
                if (view := candidate.take(offset, offset + length)) is not None:
                    return view
            if (whole := pages.map_file(fd, self._start, self._size)) is not None:
                self._private = [_PrivateMap(whole), *self._private[: _MAX_TRIED - 1]]
                return self._private[0].take(offset, offset + length)
        # A limit on the address space may still leave room for the range alone.
        if (view := pages.map_file(fd, self._start + offset, length)) is None:
            self._warn()
        return view

    def _warn(self) -> None:
        if pages.can_map():
            warn(f"{self._name}: the system gives no more maps of this file, so its tensors are copied into memory")
