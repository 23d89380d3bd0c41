"""Reads the ends of a rank's zips, which hold their indexes. The zips lie end to end, so one request serves two."""

from typing import Any

import msgspec

from lazyckpt._base.sizes import KIB
from lazyckpt._base.threads import Lock
from lazyckpt._storage.source import Source

#: The bytes read on each side of a seam. All of a zip of one tensor but its values takes about 1,600.
REACH = 2 * KIB
_MAX_KEPT = 2048  # enough for one in each rank's file


class _Seam(msgspec.Struct):
    lock: Lock
    data: bytes | None = None


class Seams:
    """Keeps what was read around the end of one item, or the start of one, until its neighbour asks."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Source, int], _Seam] = {}
        self._lock = Lock()

    def ends(self, file: Source, start: int, stop: int) -> tuple[bytes, bytes]:
        """The first and the last bytes of an item."""
        head = self._around(file, start)[min(start, REACH) :][: stop - start]
        return head, head if len(head) == stop - start else self._around(file, stop)[:REACH]

    def _around(self, file: Source, position: int) -> bytes:
        with self._lock:
            if (seam := self._kept.pop((file, position), None)) is None:
                seam = self._kept[file, position] = _Seam(Lock())
                if len(self._kept) > _MAX_KEPT:
                    del self._kept[next(iter(self._kept))]
        with seam.lock:
            if seam.data is None:
                first = max(0, position - REACH)
                seam.data = bytes(file.read(first, min(file.size, position + REACH) - first))
            return seam.data

    def __reduce__(self) -> tuple[Any, ...]:
        return Seams, ()
