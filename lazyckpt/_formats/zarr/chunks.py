"""A zarr array as an encoding: the zarr package picks and decodes the chunks, and lazyckpt's sources fetch them."""

import asyncio
import math
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import zarr
from msgspec.structs import replace
from zarr.abc import store as zarr_abc
from zarr.core.array import parse_array_metadata
from zarr.storage import StorePath

from lazyckpt._errors import CheckpointError, FormatError
from lazyckpt._formats.zarr import codecs
from lazyckpt._formats.zarr.lookup import ChunkLookup
from lazyckpt._index.dtypes import BYTE, DTYPES, DType, from_numpy
from lazyckpt._index.encodings import Unreadable
from lazyckpt._index.records import Blob, Box, Encoding, Fetch, Record, byte_record, checked_shape
from lazyckpt._limits import Limits, enforce
from lazyckpt._sizes import MIB
from lazyckpt._tree.values import Opaque

# A chunk is decoded whole, however little of it is wanted. Beyond the first size, its array must be large too.
_ANY_CHUNK, _MAX_CHUNK = 128 * MIB, 4096 * MIB
_PORTION, _MAX_PORTION = 16 * MIB, 48 * MIB
_OBJECT_TYPES = ("|O", "string", "bytes", "variable_length_bytes")


def array_leaf(
    lookup: ChunkLookup,
    path: str,
    document: dict[str, Any],
    attributes: dict[str, Any],
    blob: Blob,
    limits: Limits,
) -> Record | Opaque:
    """An array that the zarr package cannot or must not decode blocks no other."""
    shape = checked_shape(document.get("shape"))
    declared = document.get("data_type", document.get("dtype"))
    if declared in _OBJECT_TYPES:
        return Opaque("zarr.Array", (shape, declared))
    chunks, dtype = Chunks(lookup, path, document, blob, limits), BYTE
    if isinstance(declared, str):
        dtype = DTYPES.get(declared, BYTE)
    encoding: Encoding = chunks
    try:
        dtype = chunks.element_type()
    except Exception as error:  # it validates with exceptions of every kind
        reason = f"the array cannot be decoded: {str(error)[:300] or type(error).__name__}"
        encoding = _Refused(reason, chunks.parts[0], str(declared)[:40])
    shape = checked_shape(shape, dtype.itemsize)
    return Record(dtype, shape, kind="numpy", encoding=encoding, attributes=attributes or None)


class _Refused(Unreadable):
    def stored(self) -> tuple[Record, ...]:
        return ()


class Chunks(Encoding):
    def __init__(self, lookup: ChunkLookup, path: str, document: dict[str, Any], blob: Blob, limits: Limits) -> None:
        self.parts = (byte_record(blob, 0, blob.size),)
        self._lookup = lookup
        self._path = path
        self._document = {key: value for key, value in document.items() if key != "attributes"}
        self._blob = blob
        self._limits = limits

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_metadata"}

    @cached_property
    def _metadata(self) -> Any:
        declared = self._document.get("data_type", self._document.get("dtype"))
        if isinstance(declared, str) and declared in DTYPES and DTYPES[declared].in_ml_dtypes:
            from lazyckpt._formats.zarr import types

            types.register()
        codecs.check_codecs(self._document)
        return codecs.with_bounds(parse_array_metadata(self._document))

    def element_type(self) -> DType:
        dtype = self._metadata.dtype.to_native_dtype()
        has_no_chunks = 0 in self._metadata.chunks and 0 not in self._metadata.shape
        if dtype.hasobject or dtype.subdtype or not dtype.itemsize or has_no_chunks:
            raise ValueError("its elements or chunks have no fixed size")
        return from_numpy(dtype).native

    def portion(self, usual: int) -> int:
        """Whole rows of chunks, so that no chunk is cut and decoded twice, unless one row takes too much memory."""
        shape, chunk, itemsize = self._metadata.shape, self._metadata.chunks, self.element_type().itemsize
        row = max(1, math.prod(map(min, shape[:1], chunk[:1])) * math.prod(shape[1:]))
        if row * itemsize > _MAX_PORTION:
            return max(_MAX_PORTION // itemsize, math.prod(map(min, shape, chunk)))
        return max(1, _PORTION // itemsize // row) * row

    def stored(self) -> tuple[Record, ...]:
        return ()

    def check_readable(self) -> None:
        itemsize = self.element_type().itemsize
        usual = min(max(_ANY_CHUNK, 4 * math.prod(self._metadata.shape) * itemsize), _MAX_CHUNK)
        limits = replace(self._limits, max_tensor_bytes=self._limits.max_tensor_bytes or usual)
        enforce(limits, "max_tensor_bytes", math.prod(self._metadata.chunks) * itemsize, "the size of a chunk")

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        selection, orders = zip(*map(_ascending, box)) if box else ((), ())
        # A share of what the source takes, since the engine decodes several boxes at once.
        threads = ThreadPoolExecutor(max(2, self._blob.source.costs.workers // 4), "lazyckpt")
        bridge = _Bridge(self._lookup, self._path, threads, self._limits)
        try:
            array = zarr.Array(zarr.AsyncArray(self._metadata, StorePath(bridge)))
            found = array.get_orthogonal_selection(selection) if box else array.get_basic_selection(())
        except Exception as error:
            if error is bridge.failure or isinstance(error, CheckpointError):
                raise
            self._confirm()
            raise FormatError(f"a chunk is damaged ({str(error)[:200] or type(error).__name__})") from None
        finally:
            threads.shutdown(cancel_futures=True)
        # The chunks of a store that was removed or rewritten would pass for fill values, or for this array's.
        self._confirm()
        dtype = self.element_type()
        values = np.asarray(found, dtype.numpy).view(dtype.carrier)
        for axis, order in enumerate(orders):
            values = values[(slice(None),) * axis + (order,)]
        return values

    def _confirm(self) -> None:
        name = "zarr.json" if self._metadata.zarr_format == 3 else ".zarray"
        self._lookup.confirm(self._path + name, self._blob)


def _ascending(pick: range | np.ndarray) -> tuple[Any, Any]:
    """What to ask zarr for, which goes forward only, and how to put its answer in the order wanted."""
    if not isinstance(pick, range):
        return np.unique(pick, return_inverse=True)
    forward = pick if pick.step > 0 else pick[::-1]
    step = forward.step if len(pick) > 1 else 1
    return slice(forward[0], forward[-1] + 1, step), slice(None, None, 1 if pick.step > 0 else -1)


class _Bridge(zarr_abc.Store):
    """The chunks of one array, for the length of one read."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, lookup: ChunkLookup, path: str, threads: Executor, limits: Limits) -> None:
        super().__init__(read_only=True)
        #: The first error from a source, to be told apart from a codec's.
        self.failure: Exception | None = None
        self._lookup = lookup
        self._path = path
        self._threads = threads
        self._limits = limits
        self._shards: dict[str, Blob | None] = {}  # so that a shard's index and chunks are of one version

    def _read(self, key: str, wanted: Any) -> bytearray | None:
        blob = self._shards[key] if key in self._shards else self._lookup.find(self._path + key)
        if wanted is not None:
            blob = self._shards.setdefault(key, blob)
        if blob is None:
            return None
        enforce(self._limits, "max_file_bytes", blob.size, "the size of a chunk's file")
        match wanted:
            case zarr_abc.RangeByteRequest(start, end):
                start, stop = int(start), int(end)
            case zarr_abc.OffsetByteRequest(offset):
                start, stop = offset, blob.size
            case zarr_abc.SuffixByteRequest(suffix):
                start, stop = blob.size - suffix, blob.size
            case _:
                start, stop = 0, blob.size
        if not 0 <= start < stop <= blob.size:  # zarr would take an empty answer for a chunk never written
            raise FormatError(f"the file of the chunk {key} is cut short")
        return blob.source.read(blob.locate() + start, stop - start)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            data = await asyncio.wrap_future(self._threads.submit(self._read, key, byte_range))
        except Exception as error:
            self.failure = self.failure or error
            raise self.failure from None
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, wanted) for key, wanted in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.wrap_future(self._threads.submit(self._lookup.find, self._path + key)) is not None

    def __eq__(self, other: object) -> bool:
        return self is other

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("this store only reads chunks")

    set = delete = list = list_dir = list_prefix = _refuse
