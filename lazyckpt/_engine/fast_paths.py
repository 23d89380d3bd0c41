"""Ways round the general read path. The names in brackets are the races in benchmarks/ that time them.

- `run_as_stored`: many tensors are planned as `RunCopies`, with no Python object for each (`small`).
- `small_run` and `read_run`: one small tensor is read with no plan (`small`).
- `take_rows`: a list of rows is copied from the page cache (`small`).
- `paged_in`: an offloaded weight is a map of the file, and nothing is copied (`offloading`).
- `mapped` and `mapped_run`: the same for `copy=False`, where the caller asks for a map (`loading`).
"""

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.errors import blame
from lazyckpt._base.sizes import MIB
from lazyckpt._engine import geometry
from lazyckpt._engine.memory import ALIGNMENT, SMALL
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Blob
from lazyckpt._index.view import View
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.pages import memory_at

_MAX_TAKEN = 16 * MIB  # a longer list of rows is worth a plan and its threads


def run_as_stored(view: View, dtype: DType | None) -> tuple[int, int] | None:
    """`View.run`, if those bytes are the wanted values with no cast or byte swap."""
    own = view.record.dtype
    return view.run() if own.stored == own.storage_dtype and (dtype is None or dtype.name == own.name) else None


def small_run(view: View) -> tuple[int, int] | None:
    """The view's offset in its source and its length, if one small read gives its values."""
    record, run = view.record, view.run()
    blob, dtype = record.blob, record.dtype
    if run is None or blob is None or run[1] >= SMALL:
        return None
    # The identity test is much quicker than the comparison.
    if dtype.stored is not dtype.storage_dtype and dtype.stored != dtype.storage_dtype:
        return None
    if blob.guess() is None:
        return blob.offset + record.offset + run[0], run[1]
    if blob.source.costs.remote:  # a plan fetches the zip member's local header along with the data
        return None
    with blame(blob.source.name, view.name):
        return blob.locate() + record.offset + run[0], run[1]


def read_run(view: View, run: tuple[int, int], address: int) -> None:
    """Read what `small_run` found."""
    blob = view.record.blob
    assert blob is not None
    try:
        if isinstance(blob.source, LocalFile):
            blob.source.read_small(run[0], memory_at(address, run[1]))
        else:
            blob.source.read_into(run[0], [memory_at(address, run[1])])
    except Exception:
        with blame(blob.source.name, view.name):
            raise


def _mappable(blob: Blob) -> LocalFile | None:
    return blob.source if isinstance(blob.source, LocalFile) and blob.source.may_map else None


def take_rows(view: View) -> np.ndarray | None:
    """A list of whole rows in their storage dtype, if they can be copied straight from the page cache."""
    record, dtype, blob = view.record, view.record.dtype, view.record.blob
    rows = view.box[0] if view.box else None
    if not isinstance(rows, np.ndarray) or blob is None or dtype.stored != dtype.storage_dtype:
        return None
    if not (file := _mappable(blob)):
        return None
    all_rows = replace(view, box=(range(record.shape[0]), *view.box[1:])) if record.shape else view
    nbytes = view.size * dtype.itemsize
    if not 0 < nbytes <= _MAX_TAKEN or view.axes[0] or all_rows.run() != (0, record.nbytes):
        return None
    block = np.empty(nbytes + ALIGNMENT, np.uint8)  # from malloc, which hands a loop the same pages again
    start = -block.ctypes.data % ALIGNMENT
    taken = block[start : start + nbytes].reshape(len(rows), -1)
    with blame(blob.source.name, view.name):
        if not file.take_rows(blob.locate() + record.offset, record.nbytes, rows, taken):
            return None
    return np.ndarray(view.shape, dtype.storage_dtype, taken)


def mapped(view: View, private: bool = False) -> np.ndarray | None:
    """The view's values within a map of the file, in their storage dtype, if the bytes allow."""
    record, dtype = view.record, view.record.dtype
    blob = record.blob
    if blob is None or not view.size or dtype.stored != dtype.storage_dtype:
        return None
    if not all(isinstance(index, range) for index in view.box):
        return None
    offset, axes = geometry.lay_out(record, view.box)
    lowest = offset + sum((axis.count - 1) * axis.stride for axis in axes if axis.stride < 0)
    forward = sorted((geometry.Axis(axis.count, abs(axis.stride)) for axis in axes), key=lambda axis: -axis.stride)
    span, gap = geometry.measure(tuple(forward), dtype.itemsize)
    if gap > blob.source.costs.gap:
        return None  # paging would read ahead into gaps that a planned read skips
    data = _map(view, lowest, span, private)
    return (
        None if data is None else view.in_view_order(geometry.gather(data, offset - lowest, axes, dtype.storage_dtype))
    )


def mapped_run(view: View, run: tuple[int, int], private: bool) -> np.ndarray | None:
    """`mapped` for what `run_as_stored` found. The result is contiguous, as a copy would be."""
    data = _map(view, view.record.offset + run[0], run[1], private)
    return None if data is None else np.ndarray(view.shape, view.record.dtype.storage_dtype, data)


def _map(view: View, offset: int, length: int, private: bool) -> np.ndarray | None:
    """A range of the view's blob as a map of bytes."""
    blob = view.record.blob
    if blob is None or not (file := blob.source.local_file) or not file.may_map:
        return None
    with blame(blob.source.name, view.name):
        start = blob.source.local_offset(blob.locate() + offset, length)
        return None if start is None else file.map(start, length, view.record.dtype.storage_dtype.alignment, private)


def paged_in(view: View) -> np.ndarray | None:
    """The view's values in their storage dtype, as a map of their own that is in memory now, if the bytes allow."""
    record, dtype, run = view.record, view.record.dtype, view.run()
    if run is None or record.blob is None or not (file := _mappable(record.blob)):
        return None
    if dtype.stored != dtype.storage_dtype:
        return None
    # The rounding of a matrix product in float32 depends on where its operands lie, so those must lie as copies do.
    alignment = dtype.itemsize if dtype.itemsize <= 2 else ALIGNMENT
    with blame(file.name, view.name):
        data = file.page_in(record.blob.locate() + record.offset + run[0], run[1], alignment)
    return None if data is None else np.ndarray(view.shape, dtype.storage_dtype, data)


def check_unchanged(view: View) -> None:
    """Raise if a map of the view might no longer show the bytes that were opened."""
    if (blob := view.record.blob) and isinstance(blob.source, LocalFile):
        with blame(blob.source.name, view.name):
            blob.source.check_maps()
