"""The engine's input: views, and the host memory that their elements go to."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from lazyckpt._index.view import View, blocks

#: Casts the first array into the second. Both are C-contiguous, aligned, and in native byte order.
Convert = Callable[[np.ndarray, np.ndarray], None]
#: Is told of the bytes that have just been written, from any thread.
Advance = Callable[[int], None]

_CAST_ELEMENTS = 1 << 18  # a cast's temporaries stay in the processor's cache


class Copy(msgspec.Struct, gc=False):
    """A view, and an array of its shape to put it in."""

    view: View
    target: np.ndarray
    convert: Convert | None = None

    def in_box_order(self) -> "Copy":
        """The same copy, with a target that has one axis for each index of the view's box."""
        view = self.view
        if view.axes == tuple(range(len(view.box))):
            return self
        return Copy(View.of_box(view.record, view.name, view.box), view.in_box_order(self.target), self.convert)


class RunCopies(msgspec.Struct, gc=False):
    """Views that are each the same run of bytes of their own record, and an address for each.

    A fast path: with a `Copy` for each, a load of many small tensors takes about twice as long.
    """

    views: Sequence[View]
    start: int  # within a record
    length: int
    addresses: Sequence[int]
    owner: Any  # keeps the memory at those addresses alive


def store(values: np.ndarray, target: np.ndarray, convert: Convert | None) -> None:
    """Put values in their target, whatever the strides and byte order of either."""
    if convert is None:
        np.copyto(target, values)
        return
    values = np.broadcast_to(values, target.shape) if values.shape != target.shape else values
    for block in blocks(target.shape, _CAST_ELEMENTS):
        part = np.require(values[(*block, ...)], values.dtype.newbyteorder("="), ["C", "A", "W"]).reshape(-1)
        into = target[(*block, ...)]
        ready = into.flags.c_contiguous and into.flags.aligned and into.dtype.isnative
        result = into if ready else np.empty(into.shape, into.dtype.newbyteorder("="))
        # `frombuffer` resets the stride of an axis of length 1, which is arbitrary, and which torch may refuse.
        convert(np.frombuffer(part, part.dtype), np.frombuffer(result.reshape(-1), result.dtype))
        if not ready:
            into[...] = result
