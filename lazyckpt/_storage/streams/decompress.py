"""A whole file that is compressed with gzip, zlib, bzip2, xz, lzma or lz4, as the source of its content."""

import bz2
import copy
import lzma
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from lazyckpt._base.errors import FormatError, LimitError, require
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.sizes import GIB, KIB, MIB
from lazyckpt._base.threads import check_cancelled
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.decoded import Bookmarks, CompressedInput, Decoded
from lazyckpt._storage.streams.inflate import Inflater

_PLAUSIBLE_RATIO = 100  # weights seldom shrink to half, and a bomb shrinks a thousandfold or more
_LZMA_MEMORY = 160 * MIB  # over twice what the highest preset needs; a header can ask for 4 GiB

#: How each kind of file starts, and a decompressor with the interface of `bz2.BZ2Decompressor`.
_CODECS: dict[str, tuple[bytes, Callable[[], Any]]] = {
    "gzip": (rb"\x1f\x8b\x08", lambda: Inflater(16 + zlib.MAX_WBITS)),
    "zlib": (rb"\x78[\x01\x5e\x9c\xda]", lambda: Inflater(zlib.MAX_WBITS)),
    "bzip2": (rb"BZh[1-9]", bz2.BZ2Decompressor),
    "xz": (rb"\xfd7zXZ\0", lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, _LZMA_MEMORY)),
    "lzma": (rb"\x5d\0\0", lambda: lzma.LZMADecompressor(lzma.FORMAT_ALONE, _LZMA_MEMORY)),
    "lz4": (rb"\x04\x22\x4d\x18", lambda: require("lz4.frame", "lz4").LZ4FrameDecompressor()),
}


def codec_of(head: bytes) -> str | None:
    """The compression that a file's first bytes show."""
    return next((name for name, (start, _) in _CODECS.items() if re.match(start, head)), None)


def peek(source: Source, codec: str, length: int) -> bytes:
    """The first bytes of the content: `length` of them, or as many as can be decoded."""
    buffer, filled = memoryview(bytearray(length)), 0
    decoder = _from_start(source, codec, source.costs.peek)
    try:
        while filled < length and (count := decoder.readinto(buffer[filled:])):
            filled += count
    except FormatError:
        pass  # it is for whoever reads the content to report that
    return bytes(buffer[:filled])


def decompressed(source: Source, codec: str, limits: Limits) -> Source:
    """None of these formats tells its content's size for certain, so it is decoded once now, which checks it too."""
    decoder = _from_start(source, codec, source.costs.piece)
    buffer, held, size, bookmarks = memoryview(bytearray(MIB)), bytearray(), 0, Bookmarks()
    while count := decoder.readinto(buffer):
        size += count
        check_unpacked(size, source.size, limits)
        bookmarks.note(size, decoder)
        if size <= tuning.max_decompressed_in_memory:
            held += buffer[:count]
        else:
            held.clear()
    return (
        BufferSource.derived_from(source, held)
        if size <= tuning.max_decompressed_in_memory
        else Decoded(source, size, partial(_Decoder, codec), bookmarks)
    )


def check_unpacked(size: int, packed: int, limits: Limits) -> None:
    """Refuse what unpacks to more than the limits allow or, where they say nothing, to more than a checkpoint would."""
    enforce(limits, "max_file_bytes", size, "the size that it unpacks to")
    plausible = max(GIB, _PLAUSIBLE_RATIO * packed)
    if size > plausible and limits.max_file_bytes is None:
        raise LimitError(
            f"its {packed:,} bytes unpack to over {plausible:,}; if you trust the file, "
            "pass limits=lazyckpt.Limits(max_file_bytes=...) or --limit max_file_bytes=..."
        )


def _from_start(source: Source, codec: str, step: int) -> "_Decoder":
    compressed = CompressedInput(source)
    compressed.step = max(step, 4 * KIB)
    return _Decoder(codec, compressed)


class _Decoder:
    """Streams that follow each other are one content, as `pigz` and `pbzip2` write them. Zeros may pad each."""

    def __init__(self, codec: str, compressed: CompressedInput) -> None:
        self._codec, self.compressed = codec, compressed
        self._new = _CODECS[codec][1]
        self._stream = self._new()

    def copy(self) -> "_Decoder | None":
        if not isinstance(self._stream, Inflater):
            return None
        other = copy.copy(self)
        other._stream, other.compressed = self._stream.fork(self.compressed)
        return other

    def readinto(self, buffer: memoryview) -> int:
        while True:
            check_cancelled()
            fed = b""
            if self._stream.eof:
                fed = (self._stream.unused_data or b"").lstrip(b"\0")
                while not fed and (more := self.compressed.read()):
                    fed = more.lstrip(b"\0")
                if not fed:
                    return 0
                self._stream = self._new()
            elif self._stream.needs_input:
                fed = self.compressed.read()
            try:
                data = self._stream.decompress(fed, min(len(buffer), MIB))
            except (zlib.error, lzma.LZMAError, OSError, RuntimeError) as error:
                raise FormatError(f"its {self._codec} stream is damaged ({error})") from None
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not fed and not self._stream.eof and self._stream.needs_input and self.compressed.is_spent:
                raise FormatError(f"truncated: its {self._codec} stream is cut short; download or copy the file again")
