"""A zarr array as a grid. The zarr package parses its document, and a chunk is a file or a range of a shard."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from zarr.codecs import ShardingCodec
from zarr.core.array import parse_array_metadata

from lazyckpt._base.errors import FormatError
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._formats.zarr import codecs
from lazyckpt._formats.zarr.completeness import ALL_CHUNKS, lost
from lazyckpt._formats.zarr.lookup import ChunkLookup
from lazyckpt._index.dtypes import BYTE, DTYPES, from_numpy
from lazyckpt._index.encodings.grid import Cell, Chunk, Grid
from lazyckpt._index.encodings.unreadable import Unreadable
from lazyckpt._index.records import Blob, Encoding, Record, byte_record, checked_shape
from lazyckpt._tree.values import Opaque

_OBJECT_TYPES = ("|O", "string", "bytes", "variable_length_bytes")


def array_leaf(
    lookup: ChunkLookup,
    path: str,
    document: dict[str, Any],
    attributes: dict[str, Any],
    blob: Blob,
    limits: Limits,
    is_complete: bool = False,
) -> Record | Opaque:
    """An array's leaf in the tree. An array that cannot or must not be decoded blocks no other."""
    shape = checked_shape(document.get("shape"))
    declared = document.get("data_type", document.get("dtype"))
    if declared in _OBJECT_TYPES:
        return Opaque("zarr.Array", (shape, declared))
    dtype = DTYPES.get(declared, BYTE) if isinstance(declared, str) else BYTE
    encoding: Encoding
    try:
        encoding = ZarrGrid(lookup, path, document, blob, limits, is_complete)
        dtype = encoding.dtype
    except Exception as error:  # the zarr package validates with exceptions of every kind
        reason = f"the array cannot be decoded: {str(error)[:300] or type(error).__name__}"
        encoding = _Refused(reason, byte_record(blob, 0, blob.size), str(declared)[:40])
    shape = checked_shape(shape, dtype.itemsize)
    return Record(dtype, shape, kind="numpy", encoding=encoding, attributes=attributes or None)


class _Refused(Unreadable):
    def stored(self) -> tuple[Record, ...]:
        return ()


def _parse(document: dict[str, Any]) -> Any:
    declared = document.get("data_type", document.get("dtype"))
    if isinstance(declared, str) and declared in DTYPES and DTYPES[declared].in_ml_dtypes:
        from lazyckpt._formats.zarr import types

        types.register()
    codecs.check_codecs(document)
    return parse_array_metadata(document)


class ZarrGrid(Grid):
    """A group of chunks is one file: a shard, or else a single chunk."""

    def __init__(
        self, lookup: ChunkLookup, path: str, document: dict[str, Any], blob: Blob, limits: Limits, is_complete: bool
    ) -> None:
        self.is_complete = is_complete
        self._lookup = lookup
        self._path = path
        self._document = {key: value for key, value in document.items() if key != "attributes"}
        self._blob = blob
        self._metadata = metadata = _parse(self._document)
        stored = metadata.dtype.to_native_dtype()
        has_no_chunks = 0 in metadata.chunks and 0 not in metadata.shape
        if stored.hasobject or stored.subdtype or not stored.itemsize or has_no_chunks:
            raise ValueError("its elements or chunks have no fixed size")
        dtype = from_numpy(stored).native
        in_file = metadata.chunks if metadata.zarr_format == 2 else metadata.chunk_grid.chunk_shape
        spec = codecs.chunk_spec(in_file, metadata.dtype, metadata.fill_value)
        self._shards = None
        if metadata.zarr_format == 2:
            self._decoder = codecs.v2_decoder(metadata)
        elif len(metadata.codecs) == 1 and isinstance(metadata.codecs[0], ShardingCodec):
            self._shards = codecs.Shards(metadata.codecs[0], spec)
            self._decoder = self._shards.decoder
        else:
            self._decoder = codecs.v3_decoder(metadata.codecs, spec)
        plain = self._decoder.plain
        self._is_plain = plain is not None and plain == dtype.numpy
        group_shape = self._shards.counts if self._shards else (1,) * len(in_file)
        fill_value = np.asarray(spec.fill_value, dtype.numpy).view(dtype.storage_dtype)
        index = byte_record(blob, 0, blob.size)
        super().__init__(index, dtype, metadata.shape, metadata.chunks, group_shape, fill_value, limits)

    def __reduce__(self) -> tuple[Any, ...]:
        return ZarrGrid, (self._lookup, self._path, self._document, self._blob, self.limits, self.is_complete)

    def check_readable(self) -> None:
        super().check_readable()
        if self._shards:
            enforce(self.limits, "max_index_bytes", self._shards.index_size, "the size of a shard's index")

    def find(self, cells: Sequence[Cell]) -> Sequence[Chunk | None]:
        key = self._metadata.encode_chunk_key(tuple(at // count for at, count in zip(cells[0], self.group_shape)))
        chunks = self._find_in(key, cells)
        if self.is_complete and any(chunk is None for chunk in chunks):
            raise lost(f"a chunk in {self._path}{key}", ALL_CHUNKS)
        return chunks

    def _find_in(self, key: str, cells: Sequence[Cell]) -> Sequence[Chunk | None]:
        blob = self._lookup.find(self._path + key)
        if blob is None:
            return [None] * len(cells)
        enforce(self.limits, "max_file_bytes", blob.size, "the size of a chunk's file")
        if not blob.size:
            raise FormatError(f"the file of the chunk {key} is cut short")
        if self._shards is None:
            return [Chunk(blob, 0, blob.size, self._is_plain)]
        ranges = self._shards.ranges(blob.size, partial(_read, blob), cells)
        return [Chunk(blob, *found, self._is_plain) if found else None for found in ranges]

    def decode_chunk(self, chunk: Chunk, data: np.ndarray) -> np.ndarray:
        return np.asarray(self._decoder(data), self.dtype.numpy).view(self.dtype.storage_dtype)

    def confirm(self) -> None:
        """Raise if the store was removed or rewritten, or its chunks would pass for fill values or this array's."""
        name = "zarr.json" if self._metadata.zarr_format == 3 else ".zarray"
        self._lookup.confirm(self._path + name, self._blob)


def _read(blob: Blob, offset: int, size: int) -> bytearray:
    return blob.source.read(blob.locate() + offset, size)
