"""What every source of bytes offers."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from lazyckpt._errors import CheckpointError, FormatError, blame
from lazyckpt._threads import Lock

if TYPE_CHECKING:
    from lazyckpt._storage.cache import Cache


class Stats(msgspec.Struct, frozen=True):
    """What a checkpoint had read when `stats` was asked for."""

    requests: int = 0
    bytes_read: int = 0


class Costs(msgspec.Struct, frozen=True):
    """What the planner needs to know of a source."""

    gap: int  # reading this many unwanted bytes costs about as much as one more request
    piece: int  # the size of a request in a bulk read
    workers: int  # requests worth having in flight
    peek: int  # bytes worth reading at either end of a file in the hope that they hold the index
    sequential: bool = False  # requests must come one at a time, in order
    wide_gap: int = 0  # replaces `gap` within a slice that would take more requests than can be in flight
    ahead: int = 0  # bytes worth reading past the end of an index, where a small part of it may follow
    longest: int = 0  # what requests may grow to in a very large read


class OpenState:
    """What the sources of one `open` share: its options, its counters and its lifetime."""

    def __init__(
        self, mmap: bool = True, storage_options: Mapping[str, Any] | None = None, cache: "Cache | None" = None
    ) -> None:
        self.mmap = mmap
        self.storage_options = dict(storage_options or {})
        self.cache = cache
        self.stats = Stats()
        self.closed = False
        self._sources: weakref.WeakSet[Source] = weakref.WeakSet()
        self._lock = Lock()

    def count(self, nbytes: int, requests: int = 1) -> None:
        with self._lock:
            self.stats = Stats(self.stats.requests + requests, self.stats.bytes_read + nbytes)

    def adopt(self, source: "Source") -> None:
        with self._lock:
            self._sources.add(source)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            sources = list(self._sources)
        for source in sources:
            source.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenState, (self.mmap, self.storage_options, self.cache)


class Location(ABC):
    """Where a file or folder is. Once opened or listed, a file's place is pinned to that version."""

    name: str  # fit to show in a message
    open_state: OpenState

    @abstractmethod
    def open(self) -> "Source":
        """The file here. Raises `IsADirectoryError` for a folder."""

    @abstractmethod
    def listing(self) -> "Mapping[str, Location] | None":
        """This folder's entries by name, pinned; `None` where the filesystem cannot list."""

    def as_shard(self) -> "Location":
        """This place as one of many, whose files need not all stay open."""
        return self

    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def child(self, name: str) -> "Location":
        """The entry at a relative path, which the caller has checked."""


class Source(ABC):
    """One version of one file. Safe to share between threads."""

    costs: Costs
    may_map = False

    def __init__(self, name: str, size: int, open_state: OpenState, location: Location | None = None) -> None:
        self.name = name
        self.size = size
        self.open_state = open_state
        self.location = location
        open_state.adopt(self)

    def read(self, offset: int, length: int) -> bytearray:
        self._admit(offset, length)
        buffer = bytearray(length)
        self.read_into(offset, [memoryview(buffer)])
        return buffer

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the byte buffers, one after another, from one range that starts at `offset`."""
        length = sum(map(len, buffers))
        self._admit(offset, length)
        if length:
            with blame(self.name):
                self._fill(offset, length, buffers)

    def map(self, offset: int, length: int, alignment: int = 1, private: bool = False) -> np.ndarray | None:
        """The range as bytes that are paged in on use, or `None` where it has to be read.

        Their address is a multiple of `alignment`. Writes never reach the file. They may show in other
        maps, unless `private` is set.
        """
        return None

    def lend(self, offset: int, length: int, use: Callable[[np.ndarray], None]) -> bool:
        """Show the range to `use`, which only reads it, if that takes no copy and no wait. Else return False."""
        return False

    def release(self) -> None:  # noqa: B027
        """Let go of descriptors and buffers. Reads in flight finish."""

    @abstractmethod
    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        """Fill all the buffers or raise, and count what was read."""

    def _admit(self, offset: int, length: int) -> None:
        if self.open_state.closed:
            with blame(self.name):
                raise CheckpointError("the checkpoint is closed; read tensors before it closes")
        if offset < 0 or length < 0 or offset + length > self.size:
            with blame(self.name):
                raise cut_short(offset + length, self.size)


def cut_short(needed: int, size: int) -> FormatError:
    if needed <= size:
        return FormatError("the index points outside the file")
    return FormatError(
        f"truncated: it has {size:,} bytes, and at least {needed - size:,} more are missing; download or copy it again"
    )
