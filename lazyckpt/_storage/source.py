"""One version of one file, read by range."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from lazyckpt._base.errors import CheckpointError, FormatError, blame
from lazyckpt._storage.location import Location
from lazyckpt._storage.state import OpenState

if TYPE_CHECKING:
    from lazyckpt._storage.local.file import LocalFile


class Costs(msgspec.Struct, frozen=True):
    """The costs of reading a source, by which the planner sizes and merges requests."""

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


class Source(ABC):
    """One version of one file. Safe to share between threads."""

    costs: Costs
    #: The source that this one's bytes come from, and that counts them when they are read. `None` for a file.
    origin: "Source | None" = None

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

    @property
    def local_file(self) -> "LocalFile | None":
        """The local file that holds this source's bytes as they are, and from which they can be mapped."""
        return None

    def local_offset(self, offset: int, length: int) -> int | None:
        """Where a range starts in `local_file`, or `None` if the range has to be read through this source."""
        return offset

    def stream_position(self) -> "tuple[Source, int]":
        """The stream that a sequential source shares with others, if any, and the source's offset in it."""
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
