"""Short paths to a single tensor, which make no plan: a map, one small read, a list of rows, and the stored bytes."""

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.errors import blame
from lazyckpt._base.sizes import MIB
from lazyckpt._engine import geometry
from lazyckpt._engine.copies import Copy
from lazyckpt._engine.fill import fill
from lazyckpt._engine.memory import ALIGNMENT, SMALL, as_bytes, empty
from lazyckpt._index.records import Record
from lazyckpt._index.view import View
from lazyckpt._storage.pages import memory_at

_MOST_TAKEN = 16 * MIB  # a longer list of rows is worth a plan and its threads


def small_run(view: View) -> tuple[int, int] | None:
    """Its offset in its source and its length, if one small read gives its values."""
    record, run = view.record, view.run()
    blob, dtype = record.blob, record.dtype
    if run is None or blob is None or run[1] >= SMALL:
        return None
    if (
        dtype.stored is not dtype.storage_dtype and dtype.stored != dtype.storage_dtype
    ):  # the first test is much the quicker
        return None
    if blob.guess() is None:
        return blob.offset + record.offset + run[0], run[1]
    if blob.source.costs.remote:  # a plan fetches the local header of the offset along with the data
        return None
    with blame(blob.source.name, view.name):
        return blob.locate() + record.offset + run[0], run[1]


def read_run(view: View, run: tuple[int, int], address: int) -> None:
    """Read what `small_run` found."""
    blob = view.record.blob
    assert blob is not None
    try:
        blob.source.read_small(run[0], memory_at(address, run[1]))
    except Exception:
        with blame(blob.source.name, view.name):
            raise


def take_rows(view: View) -> np.ndarray | None:
    """A list of whole rows in their storage dtype, if they can be copied straight from the page cache."""
    record, dtype, blob = view.record, view.record.dtype, view.record.blob
    rows = view.box[0] if view.box else None
    if (
        not isinstance(rows, np.ndarray)
        or blob is None
        or not blob.source.may_map
        or dtype.stored != dtype.storage_dtype
    ):
        return None
    all_rows = replace(view, box=(range(record.shape[0]), *view.box[1:])) if record.shape else view
    nbytes = view.size * dtype.itemsize
    if not 0 < nbytes <= _MOST_TAKEN or view.axes[0] or all_rows.run() != (0, record.nbytes):
        return None
    block = np.empty(nbytes + ALIGNMENT, np.uint8)  # from malloc, which hands a loop the same pages again
    start = -block.ctypes.data % ALIGNMENT
    taken = block[start : start + nbytes].reshape(len(rows), -1)
    with blame(blob.source.name, view.name):
        if not blob.source.take_rows(blob.locate() + record.offset, record.nbytes, rows, taken):
            return None
    return np.ndarray(view.shape, dtype.storage_dtype, taken)


def mapped(view: View, private: bool = False) -> np.ndarray | None:
    """The view's values within a map of the file, in their storage dtype, if the bytes allow."""
    record, dtype = view.record, view.record.dtype
    blob = record.blob
    if blob is None or not blob.source.may_map or not view.size or dtype.stored != dtype.storage_dtype:
        return None
    if not all(isinstance(pick, range) for pick in view.box):
        return None
    offset, axes = geometry.lay_out(record, view.box)
    lowest = offset + sum((axis.count - 1) * axis.stride for axis in axes if axis.stride < 0)
    forward = sorted((geometry.Axis(axis.count, abs(axis.stride)) for axis in axes), key=lambda axis: -axis.stride)
    span, gap = geometry.measure(tuple(forward), dtype.itemsize)
    if gap > blob.source.costs.gap:
        return None  # paging would read ahead into gaps that a planned read skips
    with blame(blob.source.name, view.name):
        data = blob.source.map(blob.locate() + lowest, span, dtype.storage_dtype.alignment, private)
    return (
        None if data is None else view.in_view_order(geometry.gather(data, offset - lowest, axes, dtype.storage_dtype))
    )


def paged_in(view: View) -> np.ndarray | None:
    """The view's values in their storage dtype, as a map of their own that is in memory now, if the bytes allow."""
    record, dtype, run = view.record, view.record.dtype, view.run()
    if run is None or record.blob is None or not record.blob.source.may_map or dtype.stored != dtype.storage_dtype:
        return None
    # The rounding of a matrix product in float32 depends on where its operands lie, so those must lie as copies do.
    source, alignment = record.blob.source, dtype.itemsize if dtype.itemsize <= 2 else ALIGNMENT
    with blame(source.name, view.name):
        data = source.page_in(record.blob.locate() + record.offset + run[0], run[1], alignment)
    return None if data is None else np.ndarray(view.shape, dtype.storage_dtype, data)


def check_unchanged(view: View) -> None:
    """Raise if a map of the view might no longer show the bytes that were opened."""
    if blob := view.record.blob:
        with blame(blob.source.name, view.name):
            blob.source.check_maps()


def stored_parts(view: View) -> list[View]:
    """What `raw()` reads."""
    record = view.record
    if record.encoding is None:
        return [view]
    with blame(record.file, view.name):
        parts = record.encoding.stored()
    if not parts:  # only a container's compression lies between the file and the elements
        return [view]
    if len(parts) == 1 and parts[0].shape == record.shape:
        return stored_parts(replace(view, record=parts[0]))
    if not view.is_whole:
        raise ValueError(f"the stored bytes of {view.name!r} cannot be sliced; call raw() on the whole tensor")
    return [inner for part in parts for inner in stored_parts(View.whole(part, view.name))]


def stored_size(view: View) -> int:
    """The bytes that a view takes in its file. For a slice that has no bytes of its own, its share."""
    record = view.record
    if record.encoding is None:
        repeated = [pick for pick, stride in zip(view.box, record.byte_strides + (0,) * len(view.box)) if not stride]
        return view.size and view.size * record.dtype.itemsize // int(np.prod([len(pick) for pick in repeated]))
    whole = _whole_size(record)
    return whole if view.is_whole else whole * view.size // max(1, View.whole(record, "").size)


def _whole_size(record: Record) -> int:
    assert record.encoding is not None
    if not any(part.nbytes for part in record.encoding.parts):
        return 0
    parts = record.encoding.stored()
    return sum(stored_size(View.whole(part, "")) for part in parts) if parts else record.nbytes


def raw(view: View) -> memoryview:
    parts = stored_parts(view)
    sizes = [part.size * part.record.dtype.itemsize for part in parts]
    with blame(view.record.file, view.name):
        data = empty((sum(sizes),), np.dtype(np.uint8))
    starts = np.cumsum([0, *sizes])
    outs = [np.ndarray(part.shape, part.record.dtype.stored, data, start) for part, start in zip(parts, starts)]
    fill([Copy(part, out) for part, out in zip(parts, outs)])
    return as_bytes(data).data.toreadonly()
