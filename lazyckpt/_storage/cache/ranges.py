"""Ranges of remote files, kept on disk by version.

The layout is `lazyckpt-v1/<digest of the file and its version>-<zone>/<start>-<stop>`. A zone is a stretch of the
file, which keeps each folder short. An entry is the range in blocks, each followed by a CRC-32 that also covers its
offset. It is written under another name and renamed when whole, and is never changed, so processes need no lock.
`zones.py` finds the entries that a range needs.
"""

import functools
import hashlib
import os
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from lazyckpt._base.threads import Lock, check_cancelled
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.cache.index import Zone, holes, zone_at
from lazyckpt._storage.remote.scatter import ScatterBuffer
from lazyckpt._storage.retry import log

LAYOUT = "lazyckpt-v1"
_CRC_SIZE = 4
_ABANDONED = 3600  # seconds after which an unfinished entry has no writer

Fetch = Callable[[ScatterBuffer, int], None]


@functools.cache
def cache_at(folder: str, bound: int) -> "Cache":
    """The process's one cache object for a folder, which tracks how much room is left there."""
    return Cache(folder, bound)


class Cache:
    def __init__(self, folder: str, bound: int) -> None:
        self._folder, self._bound = folder, bound
        self.root = os.path.join(folder, LAYOUT)
        self._allowance = 0  # bytes that may be written before the folder is measured again
        self._lock = Lock()

    def make_folder(self) -> None:
        try:
            os.makedirs(self.root, exist_ok=True)
        except OSError as error:
            cause = f"The cache's folder cannot be made ({error.strerror}); name another, or use no cache"
            raise OSError(error.errno, cause, self._folder) from None

    def fill(self, key: str, scatter: ScatterBuffer, stop: int, fetch: Fetch) -> None:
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

    def _fill_from(self, zone: Zone, scatter: ScatterBuffer, stop: int, fetch: Fetch) -> bool:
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

    def _fetch_and_keep(self, zone: Zone, scatter: ScatterBuffer, stop: int, fetch: Fetch) -> None:
        start = scatter.position
        if start >= stop:
            return
        path = zone.path(start, stop)
        blocks = len(range(start, stop, tuning.cache_block))
        file = self._create(f"{path}.{uuid.uuid4().hex}.part", stop - start + blocks * _CRC_SIZE)
        if file is None:
            return fetch(scatter, stop)
        writer = _EntryWriter(file, start, stop)
        try:
            scatter.tap = writer.write
            fetch(scatter, stop)
            with suppress(OSError):
                file.close()
                if not writer.failed:
                    os.replace(file.name, path)
                    for needless in zone.add(start, stop):
                        _remove(zone.path(*needless))
        finally:
            scatter.tap = None
            with suppress(OSError):
                file.close()
            _remove(file.name)

    def _create(self, path: str, size: int) -> BinaryIO | None:
        """A file of its final size, so that whoever measures the folder counts all of it."""
        if size > self._bound:
            return None
        with self._lock:
            try:
                if size > self._allowance:
                    self._allowance = max(size, self._bound // 16)
                    self._shrink(self._bound - self._allowance, self._bound - size)
                self._allowance -= size
                os.makedirs(os.path.dirname(path), exist_ok=True)
                # The bytes may be of a private bucket.
                with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.truncate(size)
                return open(path, "r+b")
            except OSError as error:  # a full or read-only cache does not stop a read
                log.debug("not caching in %s: %s", self._folder, error)
                _remove(path)
                return None

    def _shrink(self, goal: int, needed: int) -> None:
        """Remove the entries that were used longest ago, down to `goal` bytes, if there are over `needed`."""
        entries = sorted(self._entries())
        total = sum(size for _, size, _ in entries)
        if total <= needed:
            self._allowance, goal = min(self._allowance, self._bound - total), needed
        for used, size, path in entries:
            if total > goal or (path.endswith(".part") and time.time() - used > _ABANDONED):
                _remove(path)
                total -= size
                with suppress(OSError):
                    os.rmdir(os.path.dirname(path))

    def _entries(self) -> Iterator[tuple[float, int, str]]:
        for folder, _, names in os.walk(self.root):
            for name in names:
                with suppress(OSError):  # another process has removed it
                    status = os.stat(path := os.path.join(folder, name))
                    yield status.st_mtime, status.st_size, path

    def __reduce__(self) -> tuple[Any, ...]:
        return cache_at, (self._folder, self._bound)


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
            while data and not self.failed:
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
                return _remove(path)
            scatter.write(block[scatter.position - start : min(size, stop - start)])
        os.utime(path)


def _seed(offset: int) -> int:
    return zlib.crc32(offset.to_bytes(8, "little"))


def _remove(path: str) -> None:
    with suppress(OSError):
        os.remove(path)
