"""Making a stranger's codecs safe: only those that run nothing, and none that unpacks to more than its chunk."""

import asyncio
import bz2
import dataclasses
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numcodecs  # type: ignore[import-untyped, unused-ignore]
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import ShardingCodec

from lazyckpt._errors import FormatError
from lazyckpt._sizes import KIB

_STREAMS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "zlib": lambda config: zlib.decompressobj(),
    "gzip": lambda config: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "bz2": lambda config: bz2.BZ2Decompressor(),
    "lzma": lambda config: lzma.LZMADecompressor(
        config.get("format", lzma.FORMAT_XZ),
        filters=config.get("filters") if config.get("format") == lzma.FORMAT_RAW else None,
    ),
}
_COMPRESSORS = {*_STREAMS, "blosc", "lz4", "zstd"}
_WIDENING = {"astype", "delta", "fixedscaleoffset", "packbits", "quantize"}
_NUMBER = re.compile(r"[<>|=]?[biufcmM]\d\d?(\[\w+\])?|(u?int|float|complex|bool)\d*")
_WIDEST = 16  # bytes that a filter, or an entry in a shard's index, can add to an element
_MAX_WIDENING = 3  # each can multiply a chunk's size
_PLAIN = "adler32 bitround bytes crc32 crc32c fletcher32 jenkins_lookup3 sharding_indexed shuffle transpose"
#: numcodecs also has one that unpickles, and any package may register more.
_ALLOWED = {*_COMPRESSORS, *_WIDENING, *_PLAIN.split()}


def check_codecs(document: dict[str, Any]) -> None:
    """Before any codec is looked up or made."""
    widening = 0
    for name, config in _codecs(document):
        if name not in _ALLOWED:
            raise ValueError(f"lazyckpt does not run the codec {name!r}")
        widening += name in _WIDENING
        types = [value for key, value in config.items() if key.endswith("type") and value is not None]
        if widening > _MAX_WIDENING or not all(_NUMBER.fullmatch(str(each)) for each in types):
            raise ValueError("its filters could unpack a chunk to any size")


def _codecs(document: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    listed = [document.get("compressor")]
    for field in ("filters", "codecs", "index_codecs"):
        listed += document.get(field) or ()
    for codec in filter(None, listed):
        config = {**codec, **codec.get("configuration", {})}
        names = [each[key] for each in (codec, config) for key in ("id", "name") if key in each]
        yield from ((name, config) for name in {name.removeprefix("numcodecs.") for name in names})
        yield from _codecs(codec.get("configuration", {}))


def with_bounds(metadata: Any) -> Any:
    """The same array, with compressors that stop at the size which a chunk can have."""
    itemsize = metadata.dtype.to_native_dtype().itemsize
    if metadata.zarr_format == 3:
        codecs = _bound_all(metadata.codecs, metadata.chunk_grid.chunk_shape, itemsize)
        return dataclasses.replace(metadata, codecs=codecs)
    if metadata.filters:
        itemsize += _WIDEST
    most = _most(metadata.chunks, itemsize)
    *filters, compressor = [
        _BoundedV2(codec.get_config(), most) if codec and codec.codec_id in _COMPRESSORS else codec
        for codec in (*(metadata.filters or ()), metadata.compressor)
    ]
    return dataclasses.replace(metadata, filters=filters or None, compressor=compressor)


def _most(shape: tuple[int, ...], itemsize: int) -> int:
    # The slack is for checksums, an inner compressor's overhead, and zstd's last block, which is counted as full.
    return math.prod(shape) * itemsize * 65 // 64 + 256 * KIB


def _bound_all(codecs: Any, shape: tuple[int, ...], itemsize: int) -> tuple[Any, ...]:
    bounded = []
    for codec in codecs:
        described = codec.to_dict()
        name = described["name"].removeprefix("numcodecs.")
        if isinstance(codec, ShardingCodec):
            codec = dataclasses.replace(codec, codecs=_bound_all(codec.codecs, codec.chunk_shape, itemsize))
        elif name in _COMPRESSORS:
            codec = _BoundedV3({**described.get("configuration", {}), "id": name}, _most(shape, itemsize))
        if name in _WIDENING or isinstance(codec, ShardingCodec):
            itemsize += _WIDEST
        bounded.append(codec)
    return tuple(bounded)


class _BoundedV2:
    codec_id = "bounded"

    def __init__(self, config: dict[str, Any], most: int) -> None:
        self._config = config
        self._most = most

    def decode(self, buf: Any, out: Any = None) -> Any:
        return _decompress(self._config, numcodecs.compat.ensure_contiguous_ndarray(buf), self._most)

    def encode(self, buf: Any) -> Any:
        return numcodecs.get_codec(self._config).encode(buf)

    def get_config(self) -> dict[str, Any]:
        return self._config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return numcodecs.get_codec(config)


@dataclasses.dataclass(frozen=True, eq=False)
class _BoundedV3(BytesBytesCodec):
    config: dict[str, Any]
    most: int
    is_fixed_size = False

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = await asyncio.to_thread(_decompress, self.config, chunk_data.as_numpy_array(), self.most)
        return chunk_spec.prototype.buffer.from_bytes(data)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError("a compressed size is not known beforehand")


def _decompress(config: dict[str, Any], stored: Any, most: int) -> bytes:
    name, data = config["id"], memoryview(stored).cast("B")
    if name in _STREAMS:
        decoder = _STREAMS[name](config)
        decoded = decoder.decompress(data, most + 1)
        _check_size(len(decoded), most)
        if not decoder.eof:
            raise FormatError(f"a {name} chunk is cut short")
        return decoded
    if name == "zstd":
        _check_size(_zstd_size(data), most)
    elif name == "lz4":
        _check_size(_number(data, 0, 4), most)
    else:
        _check_size(_number(data, 4, 4), most)
        if not 16 <= _number(data, 12, 4) <= len(data):  # blosc trusts this, and would read past the end
            raise FormatError("a blosc chunk is cut short")
    return numcodecs.get_codec({"id": name}).decode(data)


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise FormatError("a chunk unpacks to more than its shape can hold")


def _number(data: memoryview, at: int, size: int) -> int:
    if at + size > len(data):
        raise FormatError("a compressed chunk is cut short")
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
