"""The options, counters and lifetime that the files of one `open` share."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from lazyckpt._base.threads import Lock, Slots

if TYPE_CHECKING:
    from lazyckpt._storage.cache.ranges import Cache

CONNECTIONS = 32


class Stats(msgspec.Struct, frozen=True):
    """The amounts that a checkpoint had read when `stats` was asked for."""

    requests: int = 0
    bytes_read: int = 0


class Releasable(Protocol):
    """An object that holds descriptors, buffers or threads until its checkpoint is closed."""

    def release(self) -> None: ...


class OpenState:
    """The options, counters and lifetime that the locations and sources of one `open` or `save` share."""

    def __init__(
        self,
        mmap: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        cache: "Cache | None" = None,
        is_saving: bool = False,
        direct_io: bool | None = None,
        read_ahead: int = 0,
        connections: int = CONNECTIONS,
    ) -> None:
        if not isinstance(connections, int) or isinstance(connections, bool):
            raise TypeError(f"connections must be an int, not {type(connections).__name__}")
        if connections < 1:
            raise ValueError(f"connections must be at least 1, not {connections}")
        #: How many requests for data may be in flight.
        self.connections = connections
        self.read_slots, self.upload_slots = Slots(connections), Slots(connections)
        self.is_saving = is_saving
        self.mmap = mmap
        self.direct_io = direct_io
        self.read_ahead = read_ahead
        self.storage_options = dict(storage_options or {})
        self.cache = cache
        self._requests = self._bytes_read = 0
        self.closed = False
        self._holds, self._is_closing = 0, False
        #: Whether any of its files is on a server. A `Backend` sets it.
        self.is_remote = False
        self._adopted: weakref.WeakSet[Releasable] = weakref.WeakSet()
        self._lock = Lock()

    @property
    def stats(self) -> Stats:
        with self._lock:
            return Stats(self._requests, self._bytes_read)

    def count(self, nbytes: int, requests: int = 1) -> None:
        with self._lock.plain:
            self._requests += requests
            self._bytes_read += nbytes

    def adopt(self, holder: Releasable) -> None:
        with self._lock:
            self._adopted.add(holder)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A block until whose end `close` is put off."""
        with self._lock:
            self._holds += 1
        try:
            yield
        finally:
            with self._lock:
                self._holds -= 1
            if self._is_closing:
                self.close()

    def close(self) -> None:
        with self._lock:
            self._is_closing = True
            if self._holds:
                return
            self.closed = True
            adopted = list(self._adopted)
        for holder in adopted:
            holder.release()

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.mmap, self.storage_options, self.cache, self.is_saving, self.direct_io, self.read_ahead
        return OpenState, (*options, self.connections)
