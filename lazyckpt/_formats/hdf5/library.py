"""h5py over one of our sources, with its errors as ours, and with checks on what would make it loop for ever."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import h5py

from lazyckpt._base.errors import CheckpointError, FormatError
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._index.records import Blob
from lazyckpt._storage.source import cut_short
from lazyckpt._storage.streams.files import Buffered, SourceFile

_SIGNATURE_SIZE = 8
_NO_FREE_BLOCK = 1  # ends the free list of a local heap


class File:
    """An HDF5 file. The library has it open only while an index is being read, so this object can be pickled."""

    def __init__(self, blob: Blob, limits: Limits) -> None:
        self.source = blob.source
        self.limits = limits
        self._start = blob.locate()
        self._buffered = Buffered(blob.source, self._start, blob.size)

    def blob(self, offset: int, size: int) -> Blob:
        if offset + size > self._buffered.size:
            raise cut_short(offset + size, self._buffered.size)
        return Blob(self.source, self._start + offset, size)

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, "Guarded"]]:
        """The id of the root group, and the file object that the library reads through."""
        reader = Guarded(self._buffered, self.limits)
        try:
            with h5py.File(reader, "r") as file:
                yield h5py.h5g.open(file.id, b"/"), reader
        except CheckpointError:
            raise
        except Exception as error:  # h5py reports damage with exceptions of every kind
            if reader.failure is None:
                cause = str(error)[:300] or type(error).__name__
                if "truncated file" in cause:
                    raise FormatError("truncated: the end of the file is missing; download or copy it again") from None
                raise FormatError(f"the HDF5 structure is damaged: {cause}") from None
        if reader.failure is not None:
            raise reader.failure from None


class Guarded(SourceFile):
    """Checks each heap as the library reads it. Heaps have no checksum, and the library trusts their lists to end."""

    #: The offsets of chunks that are not to be fetched when the library asks for them, and the last that it asked for.
    withheld: Container[int] = ()
    asked: int | None = None

    # From the superblock: where addresses count from, and the widths of an address and of a length.
    _base, _address, _length = 0, 8, 8

    def fill(self, offset: int, view: memoryview) -> None:
        if offset in self.withheld:
            self.asked = offset
            return
        super().fill(offset, view)
        start = bytes(view[:_SIGNATURE_SIZE])
        if start.startswith(b"GCOL\1"):
            self._check_global_heap(offset)
        elif start.startswith(b"HEAP\0"):
            self._check_local_heap(offset)
        elif start.startswith(b"\x89HDF") and len(view) == _SIGNATURE_SIZE:  # its search for the superblock
            fields = self.source.read(offset + _SIGNATURE_SIZE, 8)
            self._base = offset
            self._address, self._length = fields[5:7] if fields[0] < 2 else fields[1:3]

    def _number(self, offset: int, width: int) -> int:
        return int.from_bytes(self.source.read(offset, width), "little")

    def _check_global_heap(self, offset: int) -> None:
        """Check a heap of text. Each object has a header and is padded to 8 bytes, but for number 0, the free space."""
        size, header = self._number(offset + 8, self._length), _padded(8 + self._length)
        enforce(self._limits, "max_index_bytes", size, "the size of the index")
        data, at = self.source.read(offset, size), header
        while at + header <= size:
            stated = int.from_bytes(data[at + 8 : at + 8 + self._length], "little")
            step = header + _padded(stated) if any(data[at : at + 2]) else stated
            if not header <= step <= size - at:
                raise FormatError(f"the heap of text at byte {offset:,} is damaged")
            at += step

    def _check_local_heap(self, offset: int) -> None:
        """Check the heap of a group's names. Each free block starts with the offset of the next, and none may recur."""
        size, free = (self._number(offset + 8 + n * self._length, self._length) for n in range(2))
        data, seen = self._base + self._number(offset + 8 + 2 * self._length, self._address), set()
        enforce(self._limits, "max_index_bytes", size, "the size of the index")
        while free != _NO_FREE_BLOCK and free < size:
            if free in seen:
                raise FormatError(f"the heap of names at byte {offset:,} is damaged")
            seen.add(free)
            free = self._number(data + free, self._length)


def _padded(size: int) -> int:
    return -(-size // 8) * 8
