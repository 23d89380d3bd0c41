"""Files and folders of any `Store`: pinned to a version, resumed after faults, and cached."""

import errno
import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from lazyckpt._errors import blame
from lazyckpt._sizes import KIB, MIB
from lazyckpt._sources import faults
from lazyckpt._sources.base import Place, Source
from lazyckpt._sources.faults import Backoff, RemoteError, Transient, Unsupported
from lazyckpt._sources.sink import Sink
from lazyckpt._sources.store import Reply, Store, Version

_MOST_SKIPPED = 32 * MIB  # of a reply that starts before the range that was asked for


class RemotePlace(Place):
    def __init__(self, store: Store, path: str, version: Version | None = None, is_folder: bool = False) -> None:
        self.name = store.name(path)
        self.context = store.context
        self.store = store
        self.path = path
        self.version = version
        self._is_folder = is_folder or not path
        self._listing: Mapping[str, Place] | None = None
        self._parent: RemotePlace | None = None

    def open(self) -> "RemoteFile":
        if self.version is not None:
            file = RemoteFile(self)
            if self.context.cache:  # which may answer every read, so that no server would tell of a change
                file.confirm()
            return file
        if not self._is_folder:
            try:
                with blame(self.name):
                    version, head = faults.retried(self.name, self._first_bytes)
            except FileNotFoundError:
                if not self._has_entries():
                    raise
            else:
                pinned = RemotePlace(self.store, self.path, version)
                pinned._parent = self._parent
                return RemoteFile(pinned, head)
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)

    def _first_bytes(self) -> tuple[Version, bytearray]:
        """One request tells the size and the version, and brings what the formats look at first."""
        wanted = 1 if self.context.cache else self.store.costs.peek  # the cache may have the rest
        reply = self.store.get(self.path, 0, wanted, None)
        head = bytearray(0 if reply.start else min(wanted, reply.stop))
        sink = Sink(0, [memoryview(head)])
        with closing(reply.body), suppress(Transient):  # what is missing is fetched when it is read
            sink.pull(reply.body.readinto, len(head))
        self.context.count(sink.position, requests=0)
        return reply.version, head[: sink.position]

    def _has_entries(self) -> bool:
        try:
            return bool(self.listing())
        except (FileNotFoundError, PermissionError, Unsupported):
            return False

    def expect(self, spelled: str) -> None:
        """Take the hint in how the user spelled the path. With no extension, a listing is the better first try."""
        if not self._is_folder and "." not in posixpath.basename(spelled):
            self._is_folder = spelled.endswith("/") or self._has_entries()

    def listing(self) -> Mapping[str, Place] | None:
        """Taken once, so that an index and its shards are pinned at the same moment."""
        if self._listing is None:
            with blame(self.name):
                entries = faults.retried(self.name, partial(self.store.entries, self.path))
            if entries is None:
                return None
            self._listing = {name: self._entry(name, entries[name], entries[name] is None) for name in sorted(entries)}
        if not self._listing and self.path:
            raise faults.missing(self.name)
        return self._listing

    def parent(self) -> "RemotePlace":
        return self._parent or RemotePlace(self.store, posixpath.dirname(self.path), is_folder=True)

    def child(self, name: str) -> Place:
        first, _, rest = name.partition("/")
        if self._listing and first in self._listing:
            return self._listing[first].child(rest) if rest else self._listing[first]
        return self._entry(name)

    def _entry(self, name: str, version: Version | None = None, is_folder: bool = False) -> "RemotePlace":
        place = RemotePlace(self.store, posixpath.join(self.path, name), version, is_folder)
        place._parent = None if "/" in name else self
        return place

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePlace, (self.store, self.path, self.version, self._is_folder)


class RemoteFile(Source):
    def __init__(self, place: RemotePlace, head: bytes | bytearray = b"") -> None:
        assert place.version is not None
        super().__init__(place.name, place.version.size, place.context, place)
        self.costs = place.store.costs
        self._store, self._path, self._version = place.store, place.path, place.version
        self._head = head  # kept for the first read only: a folder can have thousands of files

    def release(self) -> None:
        self._head = b""

    def confirm(self) -> None:
        """Raise unless the server still has this version."""
        with blame(self.name):
            self._fetch(Sink(0, [memoryview(bytearray(1))]), min(1, self.size))

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        sink, stop = Sink(offset, buffers), offset + length
        head, self._head = self._head, b""
        sink.write(memoryview(head)[offset:stop])
        if self.context.cache and self._version.tag and sink.position < stop:
            key = f"{self._store.identity(self._path)}\n{self._version.tag}\n{self.size}"
            self.context.cache.fill(key, sink, stop, self._fetch)
        else:
            self._fetch(sink, stop)

    def _fetch(self, sink: Sink, stop: int) -> None:
        backoff = Backoff(self.name)
        while (start := sink.position) < stop:
            self._admit(start, 0)
            fault = None
            try:
                self._receive(self._store.get(self._path, start, stop, self._version), sink, stop)
            except FileNotFoundError:
                raise faults.changed("removed") from None
            except Transient as error:
                fault = error
            # A trickle does not count, or a server could keep a read going without end.
            if sink.position - start > min(64 * KIB, (stop - start) // 64):
                backoff.progressed()
            if fault and sink.position < stop:
                backoff.wait(fault)

    def _receive(self, reply: Reply, sink: Sink, stop: int) -> None:
        start, stop = sink.position, min(stop, reply.stop)
        unwanted = Sink(reply.start, [])
        try:
            if reply.version != self._version:
                raise faults.changed()
            if not 0 <= start - reply.start <= _MOST_SKIPPED or stop <= start:
                raise RemoteError("the server ignores requests for a range of the file; download the file first")
            if reply.start < start:
                scrap = memoryview(bytearray(64 * KIB))
                unwanted = Sink(reply.start, [scrap] * ((start - reply.start) // len(scrap) + 1))
                unwanted.pull(reply.body.readinto, start)
            if unwanted.position == start:
                sink.pull(reply.body.readinto, stop)
            if sink.position < stop:
                raise Transient("the connection was cut during the reply")
        finally:
            reply.body.close()
            self.context.count(unwanted.position - reply.start + sink.position - start, requests=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.place,)
