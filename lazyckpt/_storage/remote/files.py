"""Files and folders of any `Backend`: pinned to a version, resumed after faults, and cached."""

import posixpath
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from typing import Any

from lazyckpt._base.errors import blame
from lazyckpt._base.sizes import KIB
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import retry
from lazyckpt._storage.location import Location
from lazyckpt._storage.locks import SaveLock, lock_name
from lazyckpt._storage.output import OutputFile
from lazyckpt._storage.remote.backend import Backend, RangeReply, Version, prefix_of
from lazyckpt._storage.remote.lease import Lease
from lazyckpt._storage.remote.scatter import ScatterBuffer
from lazyckpt._storage.remote.stall import is_slow_but_alive
from lazyckpt._storage.retry import Backoff, RemoteError, TransientError, Unsupported
from lazyckpt._storage.source import Source


class RemoteLocation(Location):
    def __init__(self, backend: Backend, path: str, version: Version | None = None, is_folder: bool = False) -> None:
        self.name = backend.name(path)
        self.open_state = backend.open_state
        self.backend = backend
        self.path = path
        self.version = version
        self._is_folder = is_folder or not path
        self._listing: Mapping[str, Location] | None = None
        self._parent: RemoteLocation | None = None

    @property
    def basename(self) -> str:
        return posixpath.basename(self.path)

    @property
    def replaces_atomically(self) -> bool:
        return self.backend.replaces_atomically

    def open(self) -> Source:
        if self.version is not None:
            file = RemoteFile(self)
            if self.open_state.cache:  # it may answer every read, and then a change would go unseen
                file.confirm()
            return file
        if not self._is_folder:
            try:
                version, head = retry.retried(self.name, self._first_bytes)
            except FileNotFoundError:
                if not self._has_entries():
                    raise
            else:
                pinned = type(self)(self.backend, self.path, version)
                pinned._parent = self._parent
                return RemoteFile(pinned, head)
        raise retry.is_a_folder(self.name)

    def is_dir(self) -> bool:
        return self.version is None and super().is_dir()  # only files are pinned

    def _first_bytes(self) -> tuple[Version, bytearray]:
        """Fetch the size, the version and the bytes that the formats look at first, in one request."""
        wanted = 1 if self.open_state.cache else self.backend.costs.peek  # the cache may have the rest
        with self.open_state.read_slots.one():
            reply = self.backend.get(self.path, 0, wanted, None)
            head = bytearray(0 if reply.start else min(wanted, reply.stop))
            scatter = ScatterBuffer(0, [memoryview(head)])
            with closing(reply.body), suppress(TransientError):  # what is missing is fetched when it is read
                scatter.pull(reply.body.readinto, len(head))
        self.open_state.count(scatter.position, requests=0)
        return reply.version, head[: scatter.position]

    def _has_entries(self) -> bool:
        try:
            return bool(self.listing())
        except (FileNotFoundError, PermissionError, Unsupported):
            return False

    def expect(self, spelled: str) -> None:
        """Take the hint in how the user spelled the path. With no extension, a listing is the better first try."""
        if not self._is_folder and "." not in posixpath.basename(spelled):
            self._is_folder = spelled.endswith("/") or self._has_entries()

    def listing(self) -> Mapping[str, Location] | None:
        """Taken once, so that an index and its shards are pinned at the same moment."""
        if self._listing is None:
            entries = self._entries()
            if entries is None:
                return None
            self._listing = {name: self._entry(name, entries[name], entries[name] is None) for name in sorted(entries)}
        if not self._listing and self.path:
            raise retry.missing(self.name)
        return self._listing

    def check_unchanged(self, neighbours: Mapping[str, Location]) -> None:
        listed = neighbours.get(self.basename)
        # A listing that disagrees proves nothing yet: some filesystems describe a file otherwise there.
        if self.version and not (isinstance(listed, RemoteLocation) and listed.version == self.version):
            RemoteFile(self).confirm()

    def lock(self, subject: str) -> SaveLock | None:
        if not self.backend.writes_conditionally:
            return None
        return Lease(self.backend, prefix_of(self.path) + lock_name(subject), self.name)

    def _entries(self) -> Mapping[str, Version | None] | None:
        return retry.retried(self.name, partial(self.backend.entries, self.path))

    def scan(self) -> dict[str, bool]:
        entries = self._entries()
        if entries is None:
            raise Unsupported(f"{self.name} cannot be listed, so there is no telling what a save would replace")
        return {name: version is None for name, version in entries.items()}

    def create(self, expected_size: int) -> AbstractContextManager[OutputFile]:
        return self.backend.create(self.path, expected_size)

    def copy_to(self, target: "RemoteLocation") -> None:
        self.backend.copy(self.path, target.path)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.backend.remove(self.path)

    def remove_folder(self) -> None:
        self.backend.remove_folder(self.path)

    def parent(self) -> "RemoteLocation":
        folder, slash, _ = self.path.rpartition("/")  # not `dirname`: in an object store, `a//b` is not `a/b`
        return self._parent or type(self)(self.backend, folder or slash, is_folder=True)

    def child(self, name: str) -> Location:
        first, _, rest = name.partition("/")
        if self._listing and first in self._listing:
            return self._listing[first].child(rest) if rest else self._listing[first]
        return self._entry(name)

    def _entry(self, name: str, version: Version | None = None, is_folder: bool = False) -> "RemoteLocation":
        location = type(self)(self.backend, prefix_of(self.path) + name, version, is_folder)
        location._parent = None if "/" in name else self
        return location

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.backend, self.path, self.version, self._is_folder)


class RemoteFile(Source):
    def __init__(self, location: RemoteLocation, head: bytes | bytearray = b"") -> None:
        assert location.version is not None
        super().__init__(location.name, location.version.size, location.open_state, location)
        self.costs = location.backend.costs
        self._backend, self._path, self._version = location.backend, location.path, location.version
        self._head = head  # kept for the first read only: a folder can have thousands of files

    def release(self) -> None:
        self._head = b""

    def confirm(self) -> None:
        """Raise unless the server still has this version."""
        with blame(self.name):
            self._fetch(ScatterBuffer(0, [memoryview(bytearray(1))]), min(1, self.size))

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        scatter, stop = ScatterBuffer(offset, buffers), offset + length
        head, self._head = self._head, b""
        scatter.write(memoryview(head)[offset:stop])
        if self.open_state.cache and self._version.tag and scatter.position < stop:
            key = f"{self._backend.identity(self._path)}\n{self._version.tag}\n{self.size}"
            self.open_state.cache.fill(key, scatter, stop, self._fetch)
        else:
            self._fetch(scatter, stop)

    def _fetch(self, scatter: ScatterBuffer, stop: int) -> None:
        backoff = Backoff(self.name)
        while (start := scatter.position) < stop:
            self._admit(start, 0)
            fault = None
            try:
                with self.open_state.read_slots.one():
                    began = time.monotonic()
                    self._receive(self._backend.get(self._path, start, stop, self._version), scatter, stop)
            except FileNotFoundError:
                raise retry.changed("removed") from None
            except TransientError as error:
                fault = error
            # A trickle does not count, or a server could keep a read going without end.
            count = scatter.position - start
            if count > min(64 * KIB, (stop - start) // 64) or is_slow_but_alive(count, time.monotonic() - began):
                backoff.progressed()
            if fault and scatter.position < stop:
                backoff.wait(fault)

    def _receive(self, reply: RangeReply, scatter: ScatterBuffer, stop: int) -> None:
        start, stop = scatter.position, min(stop, reply.stop)
        unwanted = ScatterBuffer(reply.start, [])
        try:
            if reply.version != self._version:
                raise retry.changed()
            if not 0 <= start - reply.start <= tuning.max_skipped or stop <= start:
                raise RemoteError("the server ignores requests for a range of the file; download the file first")
            if reply.start < start:
                unwanted = ScatterBuffer.discarding(reply.start)
                unwanted.pull(reply.body.readinto, start)
            if unwanted.position == start:
                scatter.pull(reply.body.readinto, stop)
            if scatter.position < stop:
                raise TransientError("the connection was cut during the reply")
        finally:
            reply.body.close()
            self.open_state.count(unwanted.position - reply.start + scatter.position - start, requests=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.location,)
