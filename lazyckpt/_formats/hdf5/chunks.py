"""A chunked HDF5 dataset as a grid. The library lists its chunks when one is first needed, and we decode them."""

import ctypes
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from h5py import h5o, h5p, h5s, h5z

from lazyckpt._base.errors import FormatError
from lazyckpt._base.limits import enforce
from lazyckpt._base.threads import Lock
from lazyckpt._formats.containers.codecs import damaged, decompress, unshuffle, with_slack, without_fletcher32
from lazyckpt._formats.hdf5.library import File, Guarded
from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.grid import Cell, Chunk, Grid
from lazyckpt._index.records import Shape, byte_record

FILTERS = (h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32)
_ALL_FILTERS = 0xFFFFFFFF  # as a mask of those that were skipped
_DONT_FILTER_PARTIAL_CHUNKS = 2
_IN_GROUP = 4096  # chunks that are planned together
_ENTRY_BYTES = 128  # what a listed chunk counts toward the size of the index


class ChunkedDataset(Grid):
    """A dataset's grid of chunks. `filters` are in the order in which they were applied, each with its settings."""

    def __init__(
        self,
        file: File,
        path: tuple[bytes, ...],
        dtype: DType,
        shape: Shape,
        chunk_shape: Shape,
        fill_value: np.ndarray,
        filters: list[tuple[int, tuple[int, ...]]],
    ) -> None:
        self._file = file
        self._path = path
        self._stored = dtype.stored
        self._filters = filters
        self._counts = tuple(-(-length // chunk) for length, chunk in zip(shape, chunk_shape))
        self._chunks: dict[Cell, Chunk] | None = None
        self._lock = Lock()
        group: Shape = ()
        for count in reversed(self._counts):
            group = (min(count, max(1, _IN_GROUP // math.prod(group))), *group)
        index = byte_record(file.blob(0, 0), 0, 0)
        super().__init__(index, dtype.native, shape, chunk_shape, group, fill_value, file.limits)

    def find(self, cells: Sequence[Cell]) -> Sequence[Chunk | None]:
        with self._lock:
            if self._chunks is None:
                self._chunks = self._list()
        return list(map(self._chunks.get, cells))

    def decode_chunk(self, chunk: Chunk, data: np.ndarray) -> np.ndarray:
        for number, (code, settings) in reversed(list(enumerate(self._filters))):
            if chunk.skipped >> number & 1:
                continue
            if code == h5z.FILTER_DEFLATE:
                data = decompress("zlib", data, with_slack(self.chunk_nbytes))
            elif code == h5z.FILTER_SHUFFLE:
                data = unshuffle(data, settings[0] if settings else self.dtype.itemsize)
            else:
                data = without_fletcher32(data)
        if len(data) != self.chunk_nbytes:
            raise damaged(f"it holds {len(data):,} bytes, and its shape takes {self.chunk_nbytes:,}")
        return data.view(self._stored).reshape(self.chunk_shape)

    def _list(self) -> dict[Cell, Chunk]:
        listed: dict[int, Any] = {}  # by offset

        def note(entry: Any) -> bool | None:
            is_damaged = entry.byte_offset in listed or not entry.size
            listed[entry.byte_offset] = entry
            return is_damaged or None  # which stops the library

        with self._file.opened() as (root, reader):
            dataset = h5o.open(root, b"/".join(self._path))
            if dataset.chunk_iter(note):
                raise FormatError("the index of its chunks is damaged")
            whole = self._file.blob(0, max((entry.byte_offset + entry.size for entry in listed.values()), default=0))
            max_shape = dataset.get_space().get_simple_extent_dims(maxdims=True)
            if max_shape.count(h5s.UNLIMITED) == 1 and max_shape[0] != h5s.UNLIMITED:
                cells = self._ask_for_each(dataset, reader, listed)
            else:
                cells = {self._cell(entry.chunk_offset): entry for entry in listed.values()}
            has_plain_edges = _leaves_edges_unfiltered(dataset.get_create_plist())
        if len(cells) != len(listed):
            raise FormatError("the index of its chunks is damaged")
        is_plain = not self._filters and self._stored == self.dtype.stored
        chunks = {}
        for cell, at in cells.items():
            skipped = _ALL_FILTERS if has_plain_edges and self._sticks_out(cell) else at.filter_mask
            chunks[cell] = Chunk(whole, at.byte_offset, at.size, is_plain, skipped)
        return chunks

    def _sticks_out(self, cell: Cell) -> bool:
        return any((at + 1) * chunk > length for at, chunk, length in zip(cell, self.chunk_shape, self.shape))

    def _cell(self, start: Shape) -> Cell:
        if any(at % chunk or at >= length for at, chunk, length in zip(start, self.chunk_shape, self.shape)):
            raise FormatError("the index of its chunks places one outside the dataset")
        return tuple(at // chunk for at, chunk in zip(start, self.chunk_shape))

    def _ask_for_each(self, dataset: Any, reader: Guarded, listed: dict[int, Any]) -> dict[Cell, Any]:
        """Find each chunk's cell by asking the library to read it, while the file object only notes the offset.

        If just one axis can grow, and not the first, HDF5 2.0 may list chunks at wrong positions, but reads right ones.
        """
        enforce(self.limits, "max_index_bytes", math.prod(self._counts) * _ENTRY_BYTES, "the size of the index")
        cells: dict[Cell, Any] = {}
        reader.withheld = listed
        for cell in product(*map(range, self._counts)):
            if len(cells) == len(listed):
                break
            reader.asked = None
            with suppress(RuntimeError, OSError):  # an absent chunk; the caller notices if a listed one is missed
                dataset.read_direct_chunk(tuple(at * chunk for at, chunk in zip(cell, self.chunk_shape)))
            if reader.asked is not None:
                cells[cell] = listed[reader.asked]
        return cells


def _leaves_edges_unfiltered(creation: Any) -> bool:
    """Whether edge chunks skip the filters. h5py does not wrap this rare option, so it goes unnoticed on Windows."""
    options = ctypes.c_uint()
    if get_options := getattr(ctypes.PyDLL(h5p.__file__), "H5Pget_chunk_opts", None):
        get_options(ctypes.c_int64(creation.id), ctypes.byref(options))
    return bool(options.value & _DONT_FILTER_PARTIAL_CHUNKS)
