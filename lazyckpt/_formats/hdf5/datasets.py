"""From an HDF5 dataset to a record, by its type and its layout."""

from typing import Any

import numpy as np
from h5py import h5d, h5s, h5t

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.hdf5.chunks import FILTERS, ChunkedDataset
from lazyckpt._formats.hdf5.library import File
from lazyckpt._index.dtypes import DTYPES, DType, from_numpy
from lazyckpt._index.encodings.unreadable import Unreadable, unreadable
from lazyckpt._index.records import Blob, Record, Shape, byte_record, checked_shape, strided
from lazyckpt._storage.memory import BufferSource

_BFLOAT16 = DTYPES["bfloat16"]
_BFLOAT16_FIELDS = (15, 7, 8, 0, 7)  # the sign's place, and the place and width of the exponent and of the mantissa
_CLASS_NAMES = {h5t.STRING: "string", h5t.VLEN: "sequence", h5t.REFERENCE: "reference", h5t.ARRAY: "array"}


class Datasets:
    def __init__(self, file: File) -> None:
        self._file = file
        self._nothing = file.blob(0, 0)
        self._dtypes: dict[bytes, DType | None] = {}  # most datasets share a few

    def record(self, dataset: Any, path: tuple[bytes, ...], attributes: dict[str, Any]) -> Record:
        creation, stored = dataset.get_create_plist(), dataset.get_type()
        if creation.get_layout() == h5d.VIRTUAL:  # asked for its shape, the library might open the other files
            reason = "it is a virtual dataset, whose sources are never followed; open those themselves"
            return unreadable(reason, (), self._nothing, "virtual dataset")
        if (sizes := dataset.shape) is None:
            return unreadable("it is a null dataset, with no shape and no values", (), self._nothing, "null dataset")
        if (key := stored.encode()) not in self._dtypes:
            self._dtypes[key] = _dtype(stored)
        if (dtype := self._dtypes[key]) is None:
            name = _CLASS_NAMES.get(stored.get_class(), "custom")
            return unreadable(f"HDF5's {name} types are not read", checked_shape(sizes), self._nothing, name)
        if attributes.get("dtype") == "bfloat16" and dtype.storage_dtype == "V2":  # as Keras marks it
            dtype = _BFLOAT16
        record = self._laid_out(dataset, creation, path, dtype, checked_shape(sizes, dtype.itemsize))
        record.kind = "numpy"
        return record

    def _laid_out(self, dataset: Any, creation: Any, path: tuple[bytes, ...], dtype: DType, shape: Shape) -> Record:
        if 0 in shape:
            return Record(dtype, shape, self._nothing)
        if creation.get_external_count():
            return self._refused("its values are stored in another file, which is never followed", dtype, shape)
        layout = creation.get_layout()
        if layout == h5d.CHUNKED:
            return self._chunked(dataset, creation, path, dtype, shape)
        if not (size := dataset.get_storage_size()):  # it was never written
            fill = self._held(_fill_value(dataset, creation, dtype))
            return strided(dtype, shape, fill, strides=(0,) * len(shape))
        if size != (needed := Record(dtype, shape).nbytes):
            raise FormatError(f"it has {size:,} bytes, and its shape needs {needed:,}")
        if layout == h5d.CONTIGUOUS:
            return Record(dtype, shape, self._file.blob(dataset.get_offset(), size))
        # A compact dataset lies within its header, at an offset that the library does not tell.
        values = np.empty(shape, f"V{dtype.itemsize}")
        dataset.read(h5s.ALL, h5s.ALL, values, dataset.get_type())
        return Record(dtype, shape, self._held(values))

    def _chunked(self, dataset: Any, creation: Any, path: tuple[bytes, ...], dtype: DType, shape: Shape) -> Record:
        filters = []
        for code, _, settings, name in map(creation.get_filter, range(creation.get_nfilters())):
            if code not in FILTERS:
                named = f" ({name[:40].decode(errors='replace')})" if name else ""
                reason = f"its filter, number {code}{named}, is not read; only gzip, shuffle and fletcher32 are"
                return self._refused(reason, dtype, shape)
            filters.append((code, settings))
        chunk_shape = checked_shape(creation.get_chunk(), dtype.itemsize)
        if len(chunk_shape) != len(shape) or 0 in chunk_shape:
            raise FormatError(f"chunks of shape {chunk_shape} do not fit the shape {shape}")
        fill = _fill_value(dataset, creation, dtype).view(dtype.stored).astype(dtype.storage_dtype).reshape(())
        grid = ChunkedDataset(self._file, path, dtype, shape, chunk_shape, fill, filters)
        return Record(dtype.native, shape, encoding=grid)

    def _held(self, values: np.ndarray) -> Blob:
        return Blob(BufferSource.derived_from(self._file.source, values.tobytes()), 0, values.nbytes)

    def _refused(self, reason: str, dtype: DType, shape: Shape) -> Record:
        return Record(dtype.native, shape, encoding=Unreadable(reason, byte_record(self._nothing, 0, 0)))


def _dtype(stored: Any) -> DType | None:
    """The type whose bytes are exactly those in the file. h5py would also offer one that it can convert to."""
    kind, size = stored.get_class(), stored.get_size()
    if kind in _CLASS_NAMES:
        return None
    if kind == h5t.FLOAT and (size, stored.get_fields(), stored.get_ebias()) == (2, _BFLOAT16_FIELDS, 127):
        return _BFLOAT16.big_endian if stored.get_order() == h5t.ORDER_BE else _BFLOAT16
    try:
        dtype = stored.dtype
    except (TypeError, ValueError):  # numpy has nothing like it
        return None
    if dtype.hasobject or dtype.itemsize != size:
        return None
    if kind == h5t.INTEGER:
        is_exact = stored.get_precision() == 8 * size
    else:
        is_exact = kind in (h5t.OPAQUE, h5t.BITFIELD) or _is_complex(stored) or h5t.py_create(dtype, True) == stored
    return from_numpy(dtype if dtype.names else np.dtype(dtype.str)) if is_exact else None


def _is_complex(stored: Any) -> bool:
    """Whether a type is complex: one of HDF5 2's own, or the pair that h5py writes and `py_create` gives."""
    names = (f"COMPLEX_IEEE_F{bits}{order}" for bits in (32, 64) for order in ("LE", "BE"))
    return any(getattr(h5t, name, None) == stored for name in names)


def _fill_value(dataset: Any, creation: Any, dtype: DType) -> np.ndarray:
    """The bytes of one element, as the file would store them."""
    if creation.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED or creation.get_fill_time() == h5d.FILL_TIME_NEVER:
        return np.zeros(dtype.itemsize, np.uint8)
    value = np.zeros(1, dataset.dtype)
    creation.get_fill_value(value)
    if value.itemsize != dtype.itemsize:  # h5py widens bfloat16
        value = value.astype(dtype.numpy).view(dtype.storage_dtype).astype(dtype.stored)
    return value.view(np.uint8)
