"""Ranges of remote files, kept on disk by version.

The layout is `lazyckpt-v1/<digest of the file and its version>-<zone>/<start>-<stop>`. A zone is a stretch of the
file, which keeps each folder short. An entry is the range in blocks, each followed by a CRC-32 that also covers its
offset. It is written under another name and renamed when whole, and is never changed, so processes need no lock.
`index.py` finds the entries that a range needs, and `room.py` decides which are kept.
"""

import hashlib
import os
import time
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from lazyckpt._base.threads import check_cancelled
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.cache.index import Zone, holes, zone_at
from lazyckpt._storage.cache.room import mark_used, remove, room_in
from lazyckpt._storage.remote.scatter import ScatterBuffer
from lazyckpt._storage.retry import log

LAYOUT = "lazyckpt-v1"
_CRC_SIZE = 4

Download = Callable[[ScatterBuffer, int], None]


def cache_at(folder: str, bound: int) -> "Cache":
    """The cache in a folder, for a checkpoint that is being opened."""
    return Cache(folder, bound, time.time_ns())


class Cache:
    """One checkpoint's use of a cache's folder. `opened` is in nanoseconds since the epoch."""

    def __init__(self, folder: str, bound: int, opened: int) -> None:
        self._folder, self._bound, self._opened = folder, bound, opened
        self.root = os.path.join(folder, LAYOUT)
        self._room = room_in(self.root, bound)

    def make_folder(self) -> None:
        try:
            os.makedirs(self.root, exist_ok=True)
        except OSError as error:
            cause = f"The cache's folder cannot be made ({error.strerror}); name another, or use no cache"
            raise OSError(error.errno, cause, self._folder) from None

    def fill(self, key: str, scatter: ScatterBuffer, stop: int, fetch: Download) -> None:
        """Fill the buffers up to `stop`. `fetch` does the same for the parts that are not here, which are then kept."""
        digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:40]
        while scatter.position < stop:
            number = scatter.position // tuning.cache_zone
            zone, end = (
                zone_at(os.path.join(self.root, f"{digest}-{number}")),
                min(stop, (number + 1) * tuning.cache_zone),
            )
            # If an entry has gone, another process may have put a larger one in its place.
            if not self._fill_from(zone, scatter, end, fetch) and not self._fill_from(zone, scatter, end, fetch):
                self._fetch_and_keep(zone, scatter, end, fetch)

    def _fill_from(self, zone: Zone, scatter: ScatterBuffer, stop: int, fetch: Download) -> bool:
        """Read the entries and fetch the holes. Stops and returns False at an entry that is damaged or has gone."""
        entries = zone.find(scatter.position, stop)
        hole_ends = dict(holes(entries, scatter.position, stop, tuning.cache_gap))
        for first, last in entries:
            self._fetch_and_keep(zone, scatter, hole_ends.get(scatter.position, 0), fetch)
            if scatter.position < (end := min(last, stop)):
                _read(zone.path(first, last), first, last, scatter, end)
                if scatter.position < end:
                    zone.forget()
                    return False
        self._fetch_and_keep(zone, scatter, stop, fetch)
        return True

    def _fetch_and_keep(self, zone: Zone, scatter: ScatterBuffer, stop: int, fetch: Download) -> None:
        start = scatter.position
        if start >= stop:
            return
        file, end = self._create(zone, start, stop)
        if file is None:
            return fetch(scatter, stop)
        writer = _EntryWriter(file, start, end)
        try:
            scatter.tap = writer.write
            fetch(scatter, stop)
            with suppress(OSError):
                file.close()
                if not writer.failed:
                    mark_used(file.name)
                    os.replace(file.name, zone.path(start, end))
                    for needless in zone.add(start, end):
                        remove(zone.path(*needless))
        finally:
            scatter.tap = None
            with suppress(OSError):
                file.close()
            remove(file.name)

    def _create(self, zone: Zone, start: int, stop: int) -> tuple[BinaryIO | None, int]:
        """A file for as much of the range as there is room for, and where that part ends.

        The file has its final size, so that whoever measures the folder counts all of it.
        """
        with self._room.lock:
            size = _entry_size(stop - start)
            if (room := self._room.claim((zone.folder, start), size, self._opened)) < size:
                stop = start + room - (_entry_size(room) - room)
            if stop <= start:
                return None, start
            path = f"{zone.path(start, stop)}.{uuid.uuid4().hex}.part"
            try:
                os.makedirs(zone.folder, exist_ok=True)
                # The bytes may be of a private bucket.
                with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.truncate(_entry_size(stop - start))
                return open(path, "r+b"), stop
            except OSError as error:  # a full or read-only cache does not stop a read
                log.debug("not caching in %s: %s", self._folder, error)
                remove(path)
                return None, start

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._folder, self._bound, self._opened)


def _entry_size(length: int) -> int:
    return length + len(range(0, length, tuning.cache_block)) * _CRC_SIZE


class _EntryWriter:
    def __init__(self, file: BinaryIO, start: int, stop: int) -> None:
        self.failed = False
        self._file = file
        self._position, self._stop = start, stop
        self._begin_block()

    def _begin_block(self) -> None:
        self._crc = _seed(self._position)
        self._block_end = min(self._stop, self._position + tuning.cache_block)

    def write(self, data: memoryview) -> None:
        try:
            while data and self._position < self._stop and not self.failed:
                part, data = data[: self._block_end - self._position], data[self._block_end - self._position :]
                self._file.write(part)
                self._crc = zlib.crc32(part, self._crc)
                self._position += len(part)
                if self._position == self._block_end:
                    self._file.write(self._crc.to_bytes(_CRC_SIZE, "little"))
                    self._begin_block()
        except OSError:
            self.failed = True


def _read(path: str, first: int, last: int, scatter: ScatterBuffer, stop: int) -> None:
    """Fill the buffers with what an entry holds up to `stop`. A damaged one gives its sound blocks, and is removed."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        skipped = (scatter.position - first) // tuning.cache_block
        file.seek(skipped * (tuning.cache_block + _CRC_SIZE))
        for start in range(first + skipped * tuning.cache_block, stop, tuning.cache_block):
            check_cancelled()
            size = min(tuning.cache_block, last - start)
            block = memoryview(file.read(size + _CRC_SIZE))
            if block[size:] != zlib.crc32(block[:size], _seed(start)).to_bytes(_CRC_SIZE, "little"):
                log.debug("removing the damaged cache entry %s", path)
                return remove(path)
            scatter.write(block[scatter.position - start : min(size, stop - start)])
        mark_used(path)


def _seed(offset: int) -> int:
    return zlib.crc32(offset.to_bytes(8, "little"))
