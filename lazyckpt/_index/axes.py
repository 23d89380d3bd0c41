"""torch's shape operations, on views. No I/O."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.cast import as_type
from lazyckpt._index.encodings.reshape import reshaped
from lazyckpt._index.encodings.tiles import as_record, tiled
from lazyckpt._index.view import View

_MAX_DROPPED = 8  # axes that a view remembers; a long chain would else reach numpy's limit


def integers(arguments: Sequence[Any]) -> tuple[int, ...]:
    """The arguments of `f(2, 3)` or of `f((2, 3))`."""
    is_packed = len(arguments) == 1 and isinstance(arguments[0], Sequence)
    return tuple(map(operator.index, arguments[0] if is_packed else arguments))


def axis_of(view: View, dim: int, rank: int | None = None) -> int:
    """`dim` counted from the front, among the view's axes or else among `rank`."""
    rank = len(view.axes) if rank is None else rank
    if not -rank <= (dim := operator.index(dim)) < rank:
        raise IndexError(f"dimension {dim} is out of range for {view.name!r}, whose shape is {view.shape}")
    return dim % rank


def _axis_or_scalar(view: View, dim: int) -> int:
    """Some of torch's operations let a tensor of no axes pass for one of a single axis."""
    return axis_of(view, dim, max(len(view.axes), 1))


def along(view: View, axis: int, key: int | slice | None) -> View:
    return view.index((*[slice(None)] * axis, key))


def permute(view: View, dims: Sequence[int]) -> View:
    order = [axis_of(view, dim) for dim in dims]
    if sorted(order) != list(range(len(view.axes))):
        raise ValueError(f"{tuple(dims)} does not name each axis of {view.name!r} once; its shape is {view.shape}")
    return View(view.record, view.name, view.box, tuple(view.axes[axis] for axis in order))


def transpose(view: View, dim0: int, dim1: int) -> View:
    first, second = _axis_or_scalar(view, dim0), _axis_or_scalar(view, dim1)
    return permute(view, [{first: second, second: first}.get(axis, axis) for axis in range(len(view.axes))])


def narrow(view: View, dim: int, start: int, length: int) -> View:
    axis, start, length = axis_of(view, dim), operator.index(start), operator.index(length)
    size = view.shape[axis]
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise IndexError(f"axis {axis} of {view.name!r} has {size} positions, and so not {length} from {start} on")
    return along(view, axis, slice(first, first + length))


def split(view: View, sizes: int | Sequence[int], dim: int) -> list[View]:
    """Parts of one size, the last of which may be shorter, or parts of the sizes listed."""
    axis = axis_of(view, dim)
    total = view.shape[axis]
    if isinstance(sizes, Sequence):
        lengths = list(map(operator.index, sizes))
    elif (size := operator.index(sizes)) > 0:
        lengths = [min(size, total - start) for start in range(0, total, size)] or [0]
    else:
        lengths = [size]
    if sum(lengths) != total or min(lengths, default=0) < 0:
        raise ValueError(f"axis {axis} of {view.name!r} has {total} positions, which cannot be split by {sizes}")
    bounds = itertools.accumulate(lengths, initial=0)
    return [along(view, axis, slice(start, stop)) for start, stop in itertools.pairwise(bounds)]


def chunk(view: View, chunks: int, dim: int) -> list[View]:
    if operator.index(chunks) < 1:
        raise ValueError(f"the number of chunks must be positive, not {chunks}")
    total = view.shape[axis_of(view, dim)]
    return split(view, -(-total // chunks) if total else [0] * chunks, dim)


def squeeze(view: View, dims: Sequence[int] | None) -> View:
    axes = range(len(view.axes)) if dims is None else [_axis_or_scalar(view, dim) for dim in dims]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{dims} names an axis more than once")
    return view.index(tuple(0 if axis in axes and size == 1 else slice(None) for axis, size in enumerate(view.shape)))


def unsqueeze(view: View, dim: int) -> View:
    if len(view.box) - len(view.axes) > _MAX_DROPPED:
        view = View.whole(as_record(view), view.name)
    return along(view, axis_of(view, dim, len(view.axes) + 1), None)


def reshape(view: View, shape: Sequence[int]) -> View:
    return View.whole(reshaped(view, shape), view.name)


def flatten(view: View, start_dim: int, end_dim: int) -> View:
    first, last, shape = _axis_or_scalar(view, start_dim), _axis_or_scalar(view, end_dim), view.shape
    if first > last:
        raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(view, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def astype(view: View, dtype: DType) -> View:
    record = view.record
    if record.quantized:  # its type is float32 already, but torch would be given the codes
        record = tiled(record.shape, [record], [(0,) * len(record.shape)])
    return View(as_type(record, dtype), view.name, view.box, view.axes)
