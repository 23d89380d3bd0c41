"""A deflated range of one source, as a source of its own."""

import copy
import zlib
from collections.abc import Callable
from functools import partial

from lazyckpt._base.errors import FormatError, IntegrityError
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._base.threads import check_cancelled
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.codecs import CODECS
from lazyckpt._storage.streams.decoded import CompressedInput, Decoded
from lazyckpt._storage.streams.range import SubRange

MAX_RATIO = 1032  # the most that deflate can achieve


def inflated(outer: Source, locate: Callable[[], int], stored_size: int, size: int, crc: int) -> Source:
    if size > (stored_size + 1) * MAX_RATIO:
        raise FormatError(f"{stored_size:,} deflated bytes cannot hold the {size:,} that they claim")
    return Decoded(SubRange(outer, locate, stored_size), size, partial(_Deflate, size, crc))


class Inflater:
    """zlib's decompressor with the interface of bz2's and lzma's, which keep the input that they have not used."""

    def __init__(self, codec: str) -> None:
        self._decoder = CODECS[codec].decompressor()
        self._input = memoryview(b"")

    @property
    def eof(self) -> bool:
        return self._decoder.eof

    @property
    def needs_input(self) -> bool:
        return not self._input

    @property
    def unused_data(self) -> bytes:
        return self._decoder.unused_data + self._input

    def fork(self, compressed: CompressedInput) -> tuple["Inflater", CompressedInput]:
        """A copy in the same state, with an input of its own that is rewound over the unused bytes."""
        other = copy.copy(self)
        other._decoder, other._input = self._decoder.copy(), memoryview(b"")
        return other, compressed.rewound(len(self._input))

    def decompress(self, data: bytes, max_length: int) -> bytes:
        """Decode at most `max_length` bytes. `data` must be empty unless `needs_input` is true."""
        self._input = memoryview(data) if data else self._input
        while True:
            fed = self._input[: 256 * KIB]  # in small steps, since zlib copies whatever input it leaves over
            decoded = self._decoder.decompress(fed, max_length)
            self._input = self._input[len(fed) - (0 if self.eof else len(self._decoder.unconsumed_tail)) :]
            if decoded or self.eof or not self._input:
                return decoded


class _Deflate:
    """Decodes a zip member, and checks its CRC at the end."""

    def __init__(self, size: int, crc: int, compressed: CompressedInput) -> None:
        self._left = size
        self._expected, self._crc = crc, 0
        self.compressed = compressed
        self._decoder = Inflater("deflate")

    def copy(self) -> "_Deflate":
        other = copy.copy(self)
        other._decoder, other.compressed = self._decoder.fork(self.compressed)
        return other

    def readinto(self, buffer: memoryview) -> int:
        data = self._next(min(len(buffer), MIB))
        buffer[: len(data)] = data
        self._left -= len(data)
        self._crc = zlib.crc32(data, self._crc)
        if not self._left and self._crc != self._expected:
            raise IntegrityError("a deflated zip member does not match its CRC; the file is damaged")
        return len(data)

    def _next(self, max_bytes: int) -> bytes:
        while not self._decoder.eof:
            check_cancelled()
            fed = self.compressed.read() if self._decoder.needs_input else b""
            try:
                data = self._decoder.decompress(fed, max_bytes)
            except zlib.error as error:
                raise FormatError(f"a deflated zip member is damaged ({error})") from None
            if data or (self._decoder.needs_input and self.compressed.is_spent):
                return data
        return b""
