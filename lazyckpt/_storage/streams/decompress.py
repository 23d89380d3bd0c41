"""A whole file that is compressed with gzip, zlib, bzip2, xz, lzma or lz4, as the source of its content."""

import copy
import re
from functools import partial
from typing import Any

from lazyckpt._base.errors import FormatError, LimitError
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._base.threads import check_cancelled
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.codecs import CODECS, DAMAGE
from lazyckpt._storage.streams.decoded import Bookmarks, CompressedInput, Decoded
from lazyckpt._storage.streams.inflate import Inflater

_PLAUSIBLE_RATIO = 100  # weights seldom shrink to half, and a bomb shrinks a thousandfold or more


def codec_of(head: bytes) -> str | None:
    """The name of the codec that a file's first bytes show."""
    return next((name for name, codec in CODECS.items() if codec.magic and re.match(codec.magic, head)), None)


def peek(source: Source, codec: str, length: int) -> bytes:
    """The first bytes of the content: `length` of them, or as many as can be decoded."""
    buffer, filled = memoryview(bytearray(length)), 0
    decoder = _from_start(source, codec, source.costs.peek)
    try:
        while filled < length and (count := decoder.readinto(buffer[filled:])):
            filled += count
    except FormatError:
        pass  # reading the content reports the damage
    return bytes(buffer[:filled])


def decompressed(source: Source, codec: str, limits: Limits) -> Source:
    """A file's content as a source. No codec states the size for certain, so the file is decoded and checked now."""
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
        else Decoded(source, size, partial(_FileDecoder, codec), bookmarks)
    )


def check_unpacked(size: int, packed: int, limits: Limits) -> None:
    """Refuse what unpacks to more than the limits allow or, where they say nothing, to more than a checkpoint would."""
    enforce(limits, "max_file_bytes", size, "the size that it unpacks to")
    plausible = max(tuning.min_unpacked_allowance, _PLAUSIBLE_RATIO * packed)
    if size > plausible and limits.max_file_bytes is None:
        raise LimitError(
            f"its {packed:,} bytes unpack to over {plausible:,}; if you trust the file, "
            "pass limits=lazyckpt.Limits(max_file_bytes=...) or --limit max_file_bytes=..."
        )


def _from_start(source: Source, codec: str, step: int) -> "_FileDecoder":
    compressed = CompressedInput(source)
    compressed.step = max(step, 4 * KIB)
    return _FileDecoder(codec, compressed)


class _FileDecoder:
    """Decodes consecutive streams as one content, as `pigz` and `pbzip2` write them. Zeros may pad each."""

    def __init__(self, codec: str, compressed: CompressedInput) -> None:
        self._codec, self.compressed = codec, compressed
        self._stream = self._new()

    def _new(self) -> Any:
        return Inflater(self._codec) if CODECS[self._codec].is_deflate else CODECS[self._codec].decompressor()

    def copy(self) -> "_FileDecoder | None":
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
            except DAMAGE as error:
                raise FormatError(f"its {self._codec} stream is damaged ({error})") from None
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not fed and not self._stream.eof and self._stream.needs_input and self.compressed.is_spent:
                raise FormatError(f"truncated: its {self._codec} stream is cut short; download or copy the file again")
