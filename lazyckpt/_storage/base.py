"""What all storage offers: a `Location` to list, open and write, and a `Source` of bytes to read."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
import numpy as np

from lazyckpt._errors import CheckpointError, FormatError, blame
from lazyckpt._storage.claims import Claim, TimedClaim
from lazyckpt._storage.locks import SaveLock
from lazyckpt._storage.output import Bytes, OutputFile
from lazyckpt._storage.pages import memory_at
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
    remote: bool = False  # a request waits for a server
    longest: int = 0  # what requests may grow to in a very large read

    @property
    def header_gap(self) -> int:
        """`gap` next to a header. With more, reading headers would turn into reading the data between them."""
        return min(self.gap, self.peek)


class Releasable(Protocol):
    """What holds descriptors, buffers or threads until its checkpoint is closed."""

    def release(self) -> None: ...


class OpenState:
    """What the locations and sources of one `open`, or of one `save`, share: options, counters and a lifetime."""

    def __init__(
        self,
        mmap: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        cache: "Cache | None" = None,
        is_saving: bool = False,
        direct_io: bool | None = None,
        read_ahead: int = 0,
    ) -> None:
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
        return OpenState, (self.mmap, self.storage_options, self.cache, self.is_saving, self.direct_io, self.read_ahead)


class Location(ABC):
    """Where a file or folder is, or is to be. It pickles, and any thread may use it.

    `open` and `listing` give locations that are pinned to the version of the file that they found.
    """

    name: str  # fit to show in a message
    open_state: OpenState

    @property
    def replaces_atomically(self) -> bool:
        """Whether a file that is being replaced stays whole until the new one is."""
        return True

    @property
    def moves_freely(self) -> bool:
        """Whether `move_to` costs nothing, as against a copy."""
        return False

    @property
    @abstractmethod
    def basename(self) -> str:
        """The last part of the path. Empty for a root, such as a bucket."""

    @abstractmethod
    def open(self) -> "Source":
        """The file here. Raises `IsADirectoryError` for a folder."""

    @abstractmethod
    def listing(self) -> "Mapping[str, Location] | None":
        """This folder's entries by name, pinned; `None` where the filesystem cannot list."""

    def check_unchanged(self, neighbours: "Mapping[str, Location]") -> None:  # noqa: B027
        """Raise `SourceChangedError` unless this pinned file outlasted a later listing of its folder.

        A save replaces an index before it touches the shards which that names. So if the index is the same after
        the listing as before, the listing has pinned the index's own shards.
        """

    def lock(self, subject: str) -> SaveLock | None:
        """The lock, not yet held, on what is called `subject` in this folder. `None` if this storage has no locks."""
        return None

    def claim(self) -> Claim:
        """A new claim, not yet held, on temporary names in this folder."""
        return TimedClaim(self)

    def replacing(self, old: "Iterable[Location]") -> "Location":
        """This location, such that the file which `create` makes is open to nobody whom the `old` files keep out."""
        return self

    def as_shard(self) -> "Location":
        """This location as one of many files, which may be closed and reopened to save descriptors."""
        return self

    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def child(self, name: str) -> "Location":
        """The entry at a relative path, which the caller has checked."""

    @abstractmethod
    def scan(self) -> dict[str, bool]:
        """The names in this folder, each with whether it is a folder. Empty if this folder does not exist.

        Unlike `listing`, it asks anew each time and pins nothing, so it suits a folder that is being written.
        """

    @abstractmethod
    def create(self, expected_size: int) -> AbstractContextManager[OutputFile]:
        """A file that is complete and durable when the block ends, and leaves no trace if the block raises."""

    @abstractmethod
    def copy_to(self, target: Any) -> None:
        """Give a location of the same storage this file's content, in one step."""

    def move_to(self, target: Any) -> None:
        self.copy_to(target)
        self.remove()

    @abstractmethod
    def remove(self) -> None:
        """Remove this file, if it exists."""

    @abstractmethod
    def remove_folder(self) -> None:
        """Remove this folder and all within it, if it exists."""

    def read_start(self, most: int) -> bytes:
        """The first bytes of this file."""
        source = self.open()
        return bytes(source.read(0, min(most, source.size)))

    def put(self, path: str, data: Bytes) -> None:
        """Make or replace a small file within this folder, in one step."""
        if not {"", ".", ".."}.isdisjoint(path.replace("\\", "/").split("/")):
            raise ValueError(f"{path!r} is not a path within the destination")
        with self.child(path).create(len(data)) as output:
            output.write(data)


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

    def read_to_addresses(self, offset: int, spans: np.ndarray) -> None:
        """`read_into` for buffers that are given as rows of an address and a length."""
        self.read_into(offset, [memory_at(start, length) for start, length in spans.tolist()])

    def read_small(self, offset: int, buffer: memoryview) -> None:
        """`read_into` for one short buffer, where the time goes to Python and not to the bytes."""
        self.read_into(offset, [buffer])

    def take_rows(self, offset: int, length: int, rows: np.ndarray, target: np.ndarray) -> bool:
        """Copy some rows of a range to those of a matrix of bytes, if that takes no wait. Else return False."""
        return False

    def map(self, offset: int, length: int, alignment: int = 1, private: bool = False) -> np.ndarray | None:
        """The range as bytes that are paged in on use, or `None` where it has to be read.

        Their address is a multiple of `alignment`. Writes never reach the file. They may show in other
        maps, unless `private` is set.
        """
        return None

    def page_in(self, offset: int, length: int, alignment: int) -> np.ndarray | None:
        """As a private `map`, but it is read now, and stops counting as this process's memory once it is dropped."""
        return None

    def check_maps(self) -> None:  # noqa: B027
        """Raise `SourceChangedError` if the file was rewritten under its maps."""

    def stream_position(self) -> "tuple[Source, int]":
        """For a source that is read in order: the stream that it shares with others, if any, and where it starts."""
        return self, 0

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
