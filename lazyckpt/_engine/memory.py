"""Memory for results."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from lazyckpt._base import system
from lazyckpt._base.errors import LimitError, blame
from lazyckpt._base.sizes import MIB, format_size
from lazyckpt._index.records import Shape, c_strides
from lazyckpt._index.view import View
from lazyckpt._storage.pages import allocate

ALIGNMENT = 64
#: Smaller results of one shape and type share slabs of twice this size, which is a huge page.
SMALL = MIB


def check_memory(nbytes: int) -> None:
    """Refuse now what the system would grant, and kill the process for later."""
    if nbytes > 64 * MIB and nbytes > (capacity := system.memory() + system.swap()):
        raise LimitError(
            f"this needs {format_size(nbytes)} of memory, and this process can have {format_size(capacity)}; "
            "select fewer tensors, take slices, use stream(), or map a local file with copy=False"
        )


def check_room(needs: Sequence[tuple[View, int, int]]) -> None:
    """`check_memory` for one load, given views with the size and the number of the results that are like each.

    The error names a tensor that is most of it.
    """
    total = sum(size * count for _, size, count in needs)
    try:
        check_memory(total)
    except LimitError:
        largest, size, _ = max(needs, key=lambda need: need[1])
        with blame(largest.record.file, largest.name if 2 * size > total else None):
            raise


def empty(shape: Shape, dtype: np.dtype, phase: int = 0) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    check_memory(nbytes)
    return np.ndarray(shape, dtype, allocate(nbytes, phase))


def empty_for(view: View, dtype: np.dtype) -> np.ndarray:
    """Memory for a view's values, placed so that direct I/O can fill it where the file allows."""
    shape = view.shape
    return empty(shape, dtype, phase_of(view, math.prod(shape) * dtype.itemsize) or 0)


def empty_for_all(views: Sequence[View], dtype: np.dtype) -> tuple[list[np.ndarray], list[int]]:
    """Memory for views of one shape: arrays that have one more axis in front, and the address for each view."""
    shape = views[0].shape
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= SMALL:
        stacks = [empty_for(view, dtype)[None] for view in views]
        return stacks, [stack.ctypes.data for stack in stacks]
    step = nbytes + -nbytes % ALIGNMENT
    in_slab = 2 * SMALL // step
    stacks, addresses = [], list[int]()
    for first in range(0, len(views), in_slab):
        count = min(in_slab, len(views) - first)
        slab = allocate(count * step)
        stacks.append(np.ndarray((count, *shape), dtype, slab, 0, (step, *c_strides(shape, dtype.itemsize))))
        addresses += range(start := slab.ctypes.data, start + count * step, step)
    return stacks, addresses


def unstacked(stacks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The arrays along the first axis of each. Plain iteration would turn those of no axes into scalars."""
    return chain.from_iterable(
        stack if stack.ndim > 1 else (stack[n, ...] for n in range(len(stack))) for stack in stacks
    )


def phase_of(view: View, nbytes: int) -> int | None:
    """Where a view starts in its file, if `nbytes` are enough for direct I/O to care."""
    record = view.record
    if record.blob is None or nbytes < MIB:
        return None
    guess = record.blob.guess()
    start = (guess.offset if guess else record.blob.offset) + record.offset
    return start + sum(int(index[0]) * stride for index, stride in zip(view.box, record.byte_strides))


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A C-contiguous array's memory."""
    return array.reshape(-1).view(np.uint8)
