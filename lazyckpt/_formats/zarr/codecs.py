"""From an array's list of codecs to a function that decodes a chunk. Only codecs that run nothing are let in."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import google_crc32c
import numcodecs  # type: ignore[import-untyped, unused-ignore]
import numpy as np
from zarr.abc.codec import ArrayArrayCodec
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec
from zarr.core.array_spec import ArrayConfig, ArraySpec
from zarr.core.buffer import default_buffer_prototype
from zarr.core.dtype import UInt64

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers.codecs import (
    COMPRESSORS,
    damaged,
    decompress,
    unshuffle,
    with_slack,
    without_fletcher32,
)
from lazyckpt._index.records import Shape

CodecStep = Callable[[np.ndarray], np.ndarray]

_ABSENT = 2**64 - 1  # for both numbers of an entry in a shard's index
_WIDENING = {"astype", "delta", "fixedscaleoffset", "packbits", "quantize"}
_NUMBER = re.compile(r"[<>|=]?[biufcmM]\d\d?(\[\w+\])?|(u?int|float|complex|bool)\d*")
_WIDEST = 16  # bytes that a filter, or an entry in a shard's index, can add to an element
_MAX_WIDENING = 3  # each can multiply a chunk's size
_PLAIN = "adler32 bitround bytes crc32 crc32c fletcher32 jenkins_lookup3 sharding_indexed shuffle transpose"
#: numcodecs also has one that unpickles, and any package may register more.
_ALLOWED = {*COMPRESSORS, *_WIDENING, *_PLAIN.split()}


def check_codecs(document: dict[str, Any]) -> None:
    """Refuse codecs that are not allowed, before any is looked up or made."""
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


def chunk_spec(shape: Shape, dtype: Any, fill_value: Any) -> ArraySpec:
    """How the zarr package describes a chunk to a codec."""
    fill_value = dtype.default_scalar() if fill_value is None else fill_value
    return ArraySpec(shape, dtype, fill_value, ArrayConfig("C", False), default_buffer_prototype())


class ChunkDecoder:
    """Undoes the steps by which a chunk was stored, the last one first."""

    def __init__(self, steps: Sequence[CodecStep], plain: np.dtype | None) -> None:
        self._steps = steps[::-1]
        #: The type of the elements, if the stored bytes are just those, in C order.
        self.plain = plain

    def __call__(self, data: np.ndarray) -> np.ndarray:
        try:
            for step in self._steps:
                data = step(data)
        except (FormatError, MemoryError):
            raise
        except Exception as error:  # numcodecs raises every kind
            raise damaged(error) from None
        return data


def v2_decoder(metadata: Any) -> ChunkDecoder:
    dtype, filters = metadata.dtype.to_native_dtype(), metadata.filters or ()
    max_bytes = with_slack(math.prod(metadata.chunks) * (dtype.itemsize + _WIDEST * bool(filters)))
    steps: list[CodecStep] = [partial(_elements, dtype, metadata.chunks, metadata.order)]
    steps += [_bytes_step(codec.get_config(), max_bytes) for codec in (*filters, metadata.compressor) if codec]
    return ChunkDecoder(steps, dtype if len(steps) == 1 and metadata.order == "C" else None)


def v3_decoder(codecs: Sequence[Any], spec: ArraySpec) -> ChunkDecoder:
    steps: list[CodecStep] = []
    itemsize, count, dtype = spec.dtype.to_native_dtype().itemsize, math.prod(spec.shape), None
    for codec in codecs:
        described = codec.to_dict()
        config = {**described.get("configuration", {}), "id": described["name"].removeprefix("numcodecs.")}
        if isinstance(codec, TransposeCodec):
            steps.append(partial(np.transpose, axes=np.argsort(codec.order).tolist()))
        elif isinstance(codec, ArrayArrayCodec):
            steps.append(partial(_unfiltered, numcodecs.get_codec(config), spec.shape))
        elif isinstance(codec, BytesCodec):
            stored: Any = spec.dtype
            if config.get("endian") and hasattr(stored, "endianness"):
                stored = dataclasses.replace(stored, endianness=config["endian"])
            dtype = stored.to_native_dtype()
            steps.append(partial(_elements, dtype, spec.shape, "C"))
        elif isinstance(codec, ShardingCodec):
            steps.append(Shards(codec, spec).decode_whole)
        elif described["name"] == "crc32c":
            steps.append(_without_crc32c)
        else:
            if config["id"] == "shuffle" and config.get("elementsize") is None:
                config["elementsize"] = spec.dtype.to_native_dtype().itemsize
            steps.append(_bytes_step(config, with_slack(count * itemsize)))
        if config["id"] in _WIDENING or isinstance(codec, ShardingCodec):
            itemsize += _WIDEST
        spec = codec.resolve_metadata(spec)
    return ChunkDecoder(steps, dtype if len(steps) == 1 else None)


class Shards:
    """The layout of files that each hold many chunks, and an index of where those are."""

    def __init__(self, codec: ShardingCodec, spec: ArraySpec) -> None:
        self._spec = spec
        self.chunk_shape = codec.chunk_shape
        if any(whole % part for whole, part in zip(spec.shape, codec.chunk_shape, strict=True)):
            raise ValueError("its shards are not made of whole chunks")
        #: The chunks along each axis.
        self.counts = tuple(whole // part for whole, part in zip(spec.shape, codec.chunk_shape))
        self.decoder = v3_decoder(codec.codecs, dataclasses.replace(spec, shape=codec.chunk_shape))
        index = chunk_spec((*self.counts, 2), UInt64(endianness="little"), _ABSENT)
        self._index_decoder = v3_decoder(codec.index_codecs, index)
        self._index_is_first = codec.to_dict()["configuration"]["index_location"] == "start"  # type: ignore[index, call-overload, unused-ignore]
        self.index_size = 16 * math.prod(self.counts)
        for each in codec.index_codecs:
            self.index_size = each.compute_encoded_size(self.index_size, index)

    def ranges(
        self, size: int, read: Callable[[int, int], Any], cells: Sequence[Shape]
    ) -> Iterator[tuple[int, int] | None]:
        """The offset and size of some chunks in a shard of that size, or `None` for one that is absent."""
        if size < self.index_size:
            raise FormatError("a shard is cut short")
        stored = read(0 if self._index_is_first else size - self.index_size, self.index_size)
        index = self._index_decoder(np.frombuffer(stored, np.uint8))
        for cell in cells:
            offset, length = index[tuple(at % count for at, count in zip(cell, self.counts))].tolist()
            if offset == length == _ABSENT:
                yield None
            elif not length or offset + length > size:
                raise FormatError("a shard is cut short, or its index is damaged")
            else:
                yield offset, length

    def decode_whole(self, data: np.ndarray) -> np.ndarray:
        """Decode a shard that cannot be read in parts, since it lies within another codec."""
        values = np.full(self._spec.shape, self._spec.fill_value, self._spec.dtype.to_native_dtype())
        cells = list(np.ndindex(self.counts))
        for cell, found in zip(cells, self.ranges(len(data), lambda at, size: data[at : at + size], cells)):
            if found:
                place = tuple(slice(at * length, (at + 1) * length) for at, length in zip(cell, self.chunk_shape))
                values[place] = self.decoder(data[found[0] : sum(found)])
        return values


def _bytes_step(config: dict[str, Any], max_bytes: int) -> CodecStep:
    name = config["id"]
    if name in COMPRESSORS:
        return partial(decompress, name, max_bytes=max_bytes, config=config)
    if name == "shuffle":
        return partial(unshuffle, itemsize=config["elementsize"])
    if name == "fletcher32":
        return without_fletcher32
    codec = numcodecs.get_codec(config)
    return lambda data: numcodecs.compat.ensure_contiguous_ndarray(codec.decode(data)).view(np.uint8)


def _elements(dtype: np.dtype, shape: Shape, order: Any, data: np.ndarray) -> np.ndarray:
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        raise damaged(f"it holds {len(data):,} bytes, and its shape takes {needed:,}")
    return data.view(dtype).reshape(shape, order=order)


def _unfiltered(codec: Any, shape: Shape, values: np.ndarray) -> np.ndarray:
    return codec.decode(np.ascontiguousarray(values, values.dtype.newbyteorder("="))).reshape(shape)


def _without_crc32c(data: np.ndarray) -> np.ndarray:
    if google_crc32c.value(data[:-4]).to_bytes(4, "little") != data[-4:].tobytes():  # type: ignore[no-untyped-call, unused-ignore]
        raise damaged("it does not match its crc32c checksum")
    return data[:-4]
