"""Memory for results."""

import functools
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from lazyckpt._errors import LimitError, blame
from lazyckpt._index.records import Shape
from lazyckpt._index.view import View
from lazyckpt._sizes import MIB, format_size
from lazyckpt._storage.pages import allocate


@functools.cache
def _capacity() -> float:
    """The most that this process could ever hold: its memory, or its container's, and swap."""
    bounds, swap = [math.inf], 0
    with suppress(AttributeError, ValueError, OSError):
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(ValueError, OSError):
            bounds.append(int(Path(path).read_text()))
    with suppress(ValueError, IndexError, OSError):
        swap = 1024 * int(Path("/proc/meminfo").read_text().partition("SwapTotal:")[2].split()[0])
    return min(bounds) + swap


def check_memory(nbytes: int) -> None:
    """Refuse now what the system would grant, and kill the process for later."""
    if nbytes > 64 * MIB and nbytes > _capacity():
        raise LimitError(
            f"this needs {format_size(nbytes)} of memory, and the machine has {format_size(_capacity())}; "
            "select fewer tensors, take slices, or use stream()"
        )


def check_room(views: Sequence[View], sizes: Sequence[int]) -> None:
    """`check_memory` for the results of one load. The error names a tensor that is most of it."""
    try:
        check_memory(sum(sizes))
    except LimitError:
        largest = views[sizes.index(max(sizes))]
        with blame(largest.record.file, largest.name if 2 * max(sizes) > sum(sizes) else None):
            raise


def empty(shape: Shape, dtype: np.dtype, phase: int = 0) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    check_memory(nbytes)
    return np.ndarray(shape, dtype, allocate(nbytes, phase))


def empty_for(view: View, dtype: np.dtype) -> np.ndarray:
    """Memory for a view's values, placed so that direct I/O can fill it where the file allows."""
    shape = view.shape
    return empty(shape, dtype, phase_of(view, math.prod(shape) * dtype.itemsize) or 0)


def phase_of(view: View, nbytes: int) -> int | None:
    """Where a view starts in its file, if `nbytes` are enough for direct I/O to care."""
    record = view.record
    if record.blob is None or nbytes < MIB:
        return None
    guess = record.blob.guess()
    start = (guess.offset if guess else record.blob.offset) + record.offset
    return start + sum(int(pick[0]) * stride for pick, stride in zip(view.box, record.byte_strides))
