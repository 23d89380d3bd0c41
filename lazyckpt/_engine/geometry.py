"""Where a box of a strided record lies in its file, and how to cut it into pieces worth a read each."""

from collections.abc import Iterator

import msgspec
import numpy as np

from lazyckpt._index.records import Box, Record, Shape
from lazyckpt._storage.source import Costs


class Axis(msgspec.Struct, frozen=True, gc=False):
    """`count` positions `stride` bytes apart. With `index`, only those, which ascend from 0 to `count - 1`."""

    count: int
    stride: int
    index: np.ndarray | None = None


Axes = tuple[Axis, ...]


def lay_out(record: Record, box: Box) -> tuple[int, Axes]:
    """The offset in the blob of a box's first element, and an axis for each index. Arrays must ascend."""
    offset, axes = record.offset, []
    for index, stride in zip(box, record.byte_strides + (0,) * len(box)):
        first = int(index[0])
        offset += first * stride
        if len(index) == 1 or not stride:
            axes.append(Axis(len(index), 0))
        elif isinstance(index, range):
            axes.append(Axis(len(index), index.step * stride))
        else:
            axes.append(Axis(int(index[-1]) - first + 1, stride, index - first))
    return offset, tuple(axes)


def in_file_order(offset: int, axes: Axes, out: np.ndarray) -> tuple[int, Axes, np.ndarray]:
    """The same elements with axes that run forward, the widest first, and `out` turned to match."""
    offset += sum((axis.count - 1) * axis.stride for axis in axes if axis.stride < 0)
    flips = (0 if axis.count == 1 else slice(None, None, -1 if axis.stride < 0 else 1) for axis in axes)
    kept = [Axis(axis.count, abs(axis.stride), axis.index) for axis in axes if axis.count > 1]
    order = sorted(range(len(kept)), key=lambda n: -kept[n].stride)
    return offset, tuple(kept[n] for n in order), out[(*flips, ...)].transpose(order)


def measure(axes: Axes, itemsize: int) -> tuple[int, int]:
    """The bytes that axes in file order span, and the widest gap within them."""
    span, gap = itemsize, 0
    for axis in reversed(axes):
        if axis.count > 1:
            step = 1 if axis.index is None else int(np.diff(axis.index).max())
            gap = max(gap, step * axis.stride - span)
            span += (axis.count - 1) * axis.stride
    return span, gap


def is_dense(axes: Axes, itemsize: int) -> bool:
    """Whether the elements are one run of bytes, in C order."""
    for axis in reversed(axes):
        if axis.count > 1 and (axis.stride != itemsize or (axis.index is not None and len(axis.index) < axis.count)):
            return False
        itemsize *= axis.count
    return True


def split_at_runs(axes: Axes, target_strides: Shape, itemsize: int) -> tuple[Axes, int]:
    """The outer axes, and the length in bytes of the run that the others make in both the file and the target."""
    count, run = len(axes), itemsize
    while (
        count
        and is_dense(axes[count - 1 : count], run)
        and (target_strides[count - 1] == run or axes[count - 1].count == 1)
    ):
        count -= 1
        run *= axes[count].count
    return axes[:count], run


def cut(
    offset: int, axes: Axes, out: np.ndarray, itemsize: int, costs: Costs
) -> Iterator[tuple[int, int, Axes, np.ndarray]]:
    """Parts that have no gap worth skipping and fit a request: the offset, span, axes and `out` of each."""
    span, gap = measure(axes, itemsize)
    if gap <= costs.gap and span <= max(costs.piece, itemsize):
        yield offset, span, axes, out
        return
    outer, inner = axes[0], axes[1:]
    row, gap = measure(inner, itemsize)
    index = range(outer.count) if outer.index is None else outer.index
    if gap > costs.gap or row > costs.piece:
        for n, position in enumerate(index):
            yield from cut(offset + int(position) * outer.stride, inner, out[n, ...], itemsize, costs)
        return
    for first, stop in _groups(outer, row, costs):
        start, count = int(index[first]), int(index[stop - 1] - index[first]) + 1
        part = Axis(count, outer.stride, None if outer.index is None else outer.index[first:stop] - start)
        yield offset + start * outer.stride, row + (count - 1) * outer.stride, (part, *inner), out[first:stop]


def _groups(axis: Axis, row: int, costs: Costs) -> Iterator[tuple[int, int]]:
    """The ranges of an axis's rows that are read together. Each row spans `row` bytes."""
    max_rows = (costs.piece - row) // axis.stride + 1
    if axis.index is None:
        parts = axis.count if axis.stride - row > costs.gap else -(-axis.count // max_rows)
        for n in range(parts):
            yield n * axis.count // parts, (n + 1) * axis.count // parts
        return
    first = 0
    breaks = np.flatnonzero(np.diff(axis.index) * axis.stride - row > costs.gap) + 1
    for end in (*breaks.tolist(), len(axis.index)):
        while first < end:
            stop = min(end, int(np.searchsorted(axis.index, axis.index[first] + max_rows)))
            yield first, stop
            first = stop


def gather(data: np.ndarray, start: int, axes: Axes, dtype: np.dtype) -> np.ndarray:
    """The elements within bytes that were read or mapped: a view of them, unless an axis has an index."""
    values: np.ndarray = np.ndarray([axis.count for axis in axes], dtype, data, start, [axis.stride for axis in axes])
    for n, axis in enumerate(axes):
        if axis.index is not None:
            values = values.swapaxes(0, n)[axis.index].swapaxes(0, n)
    return values
