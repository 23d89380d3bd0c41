"""The codecs that chunked formats share. Their output is bounded, and damage is a `FormatError`.

zlib, gzip, bz2, lzma, shuffle and fletcher32 need no other package. zstd, lz4 and blosc need numcodecs.
"""

import lzma
from collections.abc import Mapping
from typing import Any

import numpy as np

from lazyckpt._base.errors import FormatError, require
from lazyckpt._base.sizes import KIB
from lazyckpt._storage.streams.codecs import CODECS, DAMAGE

#: From numcodecs' names to those in `CODECS`. HDF5 calls zlib gzip. numcodecs' lz4 is a block and not a stream.
_STREAMS = {"zlib": "zlib", "gzip": "gzip", "bz2": "bzip2", "lzma": "xz"}
#: The compressors, by numcodecs' names.
COMPRESSORS = {*_STREAMS, "blosc", "lz4", "zstd"}
_SUMMED_WORDS = 1 << 16  # at a time, so that the sum of their running sums cannot overflow


def with_slack(nbytes: int) -> int:
    """The most bytes to allow a chunk, with room for checksums, an inner compressor, and zstd's last block."""
    return nbytes * 65 // 64 + 256 * KIB


def decompress(name: str, stored: np.ndarray, max_bytes: int, config: Mapping[str, Any] | None = None) -> np.ndarray:
    """Decompress a chunk, and raise if it has more than `max_bytes`."""
    data = stored.data
    try:
        if name in _STREAMS:
            decoder = CODECS[_STREAMS[name]].decompressor(**_lzma_options(config or {}) if name == "lzma" else {})
            decoded = decoder.decompress(data, max_bytes + 1)
            _check_size(len(decoded), max_bytes)
            if not decoder.eof:
                raise FormatError(f"a {name} chunk is cut short")
        else:
            _check_size(_claimed_size(name, data), max_bytes)
            decoded = require("numcodecs", "zarr").get_codec({"id": name}).decode(data)
    except FormatError:
        raise
    except (*DAMAGE, ValueError) as error:
        raise damaged(error) from None
    return np.frombuffer(decoded, np.uint8)


def _lzma_options(config: Mapping[str, Any]) -> dict[str, Any]:
    format = config.get("format", lzma.FORMAT_XZ)
    return {"format": format, "memlimit": None, "filters": config.get("filters") if format == lzma.FORMAT_RAW else None}


def damaged(cause: object) -> FormatError:
    return FormatError(f"a chunk is damaged ({str(cause)[:200] or type(cause).__name__})")


def unshuffle(data: np.ndarray, itemsize: int) -> np.ndarray:
    """Undo the shuffle, which stores all elements' first bytes, then their second. Spare bytes stay at the end."""
    if itemsize <= 1 or len(data) < itemsize:
        return data
    whole = len(data) - len(data) % itemsize
    out = np.empty_like(data)
    planes, elements = data[:whole].reshape(itemsize, -1), out[:whole].reshape(-1, itemsize)
    if itemsize <= planes.shape[1]:  # numpy is several times faster along the longer axis
        for number, plane in enumerate(planes):
            elements[:, number] = plane
    else:
        elements[...] = planes.T
    out[whole:] = data[whole:]
    return out


def without_fletcher32(data: np.ndarray) -> np.ndarray:
    """Check and drop the last four bytes, which are HDF5's checksum of the others."""
    stated, body = _number(data.data, max(0, len(data) - 4), 4), data[:-4]
    words = (np.append(body, np.uint8(0)) if len(body) % 2 else body).view(">u2")
    low = high = 0
    for start in range(0, len(words), _SUMMED_WORDS):
        sums = np.cumsum(words[start : start + _SUMMED_WORDS], dtype=np.uint64)
        low, high = low + int(sums[-1]), high + low * len(sums) + int(sums.sum())
    # A sum that is not zero folds to between 1 and 65535.
    if divmod(stated, 1 << 16) != tuple(total and (total - 1) % 65535 + 1 for total in (high, low)):
        raise damaged("it does not match its fletcher32 checksum")
    return body


def _claimed_size(name: str, data: memoryview) -> int:
    if name == "zstd":
        return _zstd_size(data)
    if name == "lz4":
        return _number(data, 0, 4)
    if not 16 <= _number(data, 12, 4) <= len(data):  # blosc trusts this, and would read past the end
        raise FormatError("a blosc chunk is cut short")
    return _number(data, 4, 4)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise FormatError("a chunk unpacks to more than its shape can hold")


def _number(data: memoryview, at: int, size: int) -> int:
    if at + size > len(data):
        raise FormatError("a chunk is cut short")
    return int.from_bytes(data[at : at + size], "little")


def _zstd_size(data: memoryview) -> int:
    """The most that zstd frames can unpack to, from their headers (RFC 8878)."""
    at = total = 0
    while at < len(data):
        if _number(data, at, 4) >> 4 == 0x184D2A5:  # a frame to be skipped
            at += 8 + _number(data, at + 4, 4)
            continue
        flags = _number(data, at + 4, 1)
        is_single = flags >> 5 & 1
        at += 6 - is_single + (0, 1, 2, 4)[flags & 3]
        width = (is_single, 2, 4, 8)[flags >> 6]
        declared = _number(data, at, width) + (256 if width == 2 else 0)
        at += width
        possible = header = 0
        while not header & 1:
            header = _number(data, at, 3)
            kind, size = header >> 1 & 3, header >> 3
            possible += 128 * KIB if kind == 2 else size
            at += 3 + (1 if kind == 1 else size)
        total += declared if width else possible
        at += 4 if flags & 4 else 0
    return total
