"""A deflated range of one source, as a source of its own."""

import zlib
from collections.abc import Callable
from functools import partial

from lazyckpt._errors import FormatError, IntegrityError
from lazyckpt._sizes import KIB, MIB
from lazyckpt._storage.base import Source
from lazyckpt._streams.decoded import CompressedInput, Decoded
from lazyckpt._streams.derived import SubRange
from lazyckpt._threads import check_cancelled

_MAX_RATIO = 1032  # the most that deflate can achieve


def inflated(outer: Source, locate: Callable[[], int], stored_size: int, size: int, crc: int) -> Source:
    if size > (stored_size + 1) * _MAX_RATIO:
        raise FormatError(f"{stored_size:,} deflated bytes cannot hold the {size:,} that they claim")
    return Decoded(SubRange(outer, locate, stored_size), size, partial(_Deflate, size, crc))


class _Deflate:
    """Checks the CRC when it reaches the end."""

    def __init__(self, size: int, crc: int, compressed: CompressedInput) -> None:
        self._left = size
        self._expected, self._crc = crc, 0
        self._compressed = compressed
        self._decoder = zlib.decompressobj(-zlib.MAX_WBITS)
        self._input = memoryview(b"")

    def readinto(self, buffer: memoryview) -> int:
        data = self._next(min(len(buffer), MIB))
        buffer[: len(data)] = data
        self._left -= len(data)
        self._crc = zlib.crc32(data, self._crc)
        if not self._left and self._crc != self._expected:
            raise IntegrityError("a deflated zip member does not match its CRC; the file is damaged")
        return len(data)

    def _next(self, most: int) -> bytes:
        while not self._decoder.eof:
            check_cancelled()
            fed = self._input[: 256 * KIB]  # in small steps, since zlib copies whatever input it leaves over
            try:
                data = self._decoder.decompress(fed, most)
            except zlib.error as error:
                raise FormatError(f"a deflated zip member is damaged ({error})") from None
            self._input = self._input[len(fed) - len(self._decoder.unconsumed_tail) :]
            if data:
                return data
            if not self._input:
                self._input = memoryview(self._compressed.read())
                if not self._input:
                    break
        return b""
