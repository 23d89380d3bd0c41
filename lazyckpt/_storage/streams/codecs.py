"""The one table of stream decompressors, for whole files, zip members and the chunks of arrays."""

import bz2
import lzma
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from lazyckpt._base.errors import require
from lazyckpt._base.sizes import MIB

_LZMA_MEMORY = 160 * MIB  # over twice what the highest preset needs; a header can ask for 4 GiB


class StreamCodec(NamedTuple):
    magic: bytes | None  # a pattern for the start of a file
    decompressor: Callable[..., Any]  # makes an object with `decompress(data, max_length)` and `eof`
    is_deflate: bool = False  # zlib's decompressors hand back unused input, which the others keep


CODECS = {
    "deflate": StreamCodec(None, partial(zlib.decompressobj, -zlib.MAX_WBITS), is_deflate=True),
    "gzip": StreamCodec(rb"\x1f\x8b\x08", partial(zlib.decompressobj, 16 + zlib.MAX_WBITS), is_deflate=True),
    "zlib": StreamCodec(rb"\x78[\x01\x5e\x9c\xda]", zlib.decompressobj, is_deflate=True),
    "bzip2": StreamCodec(rb"BZh[1-9]", bz2.BZ2Decompressor),
    "xz": StreamCodec(rb"\xfd7zXZ\0", partial(lzma.LZMADecompressor, format=lzma.FORMAT_XZ, memlimit=_LZMA_MEMORY)),
    "lzma": StreamCodec(rb"\x5d\0\0", partial(lzma.LZMADecompressor, format=lzma.FORMAT_ALONE, memlimit=_LZMA_MEMORY)),
    "lz4": StreamCodec(rb"\x04\x22\x4d\x18", lambda: require("lz4.frame", "lz4").LZ4FrameDecompressor()),
}
#: The errors that the decompressors raise for damaged data.
DAMAGE = (zlib.error, lzma.LZMAError, OSError, RuntimeError)
