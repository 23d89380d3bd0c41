"""A tensor's bytes as its file stores them: `raw()` and `stored_size`."""

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.errors import blame
from lazyckpt._engine.copies import Copy
from lazyckpt._engine.fill import fill
from lazyckpt._engine.memory import as_bytes, empty
from lazyckpt._index.records import Record
from lazyckpt._index.view import View


def stored_parts(view: View) -> list[View]:
    """The strided views that hold a view's stored bytes, in order."""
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
        repeated = [index for index, stride in zip(view.box, record.byte_strides + (0,) * len(view.box)) if not stride]
        return view.size and view.size * record.dtype.itemsize // int(np.prod([len(index) for index in repeated]))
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
