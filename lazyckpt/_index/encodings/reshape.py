"""A tensor that has the elements of another, in C order, in a different shape. No I/O."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from lazyckpt._base.prefetch import batched
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._index.encodings.tiles import as_record
from lazyckpt._index.encodings.transparent import Transparent
from lazyckpt._index.records import MAX_RANK, AxisIndex, Box, Fetch, Record, Shape, c_strides, positions
from lazyckpt._index.view import View

_GAP = 32 * KIB  # a scattered slice skips what is wider
_AT_ONCE = 16 * MIB  # of the span of a scattered slice


def reshaped(tensor: View | Record, shape: Sequence[int]) -> Record:
    """Reshape as numpy does, with one length of -1 allowed. The result is strided where numpy would give a view."""
    record = as_record(tensor)
    new = _resolved(record.shape, tuple(map(operator.index, shape)))
    if new == record.shape:
        return record
    if isinstance(record.encoding, Reshaped):
        return reshaped(record.encoding.parts[0], new)
    if record.encoding is None and 0 not in new:
        strides = reshaped_strides(record.shape, record.byte_strides, new)
        if strides is not None:
            return record.restrided(new, strides)
    return Record(record.dtype.native, new, encoding=Reshaped(record, new))


def _resolved(old: Shape, new: Shape) -> Shape:
    size, known = math.prod(old), -math.prod(new)
    shape = tuple(size // known if length == -1 else length for length in new) if new.count(-1) == 1 and known else new
    if math.prod(shape) != size or min(shape, default=0) < 0 or len(shape) > MAX_RANK:
        raise ValueError(f"a tensor of shape {old} cannot take the shape {new}")
    return shape


def _groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cut two shapes of one size, not 0, into the shortest runs of axes that hold the same elements."""
    old_ends, new_ends = (
        {size: end for end, size in enumerate(itertools.accumulate(shape, operator.mul, initial=1))}
        for shape in (old, new)
    )
    ends = [(end, new_ends[size]) for size, end in old_ends.items() if size in new_ends]
    # Axes of length 1 at the very start make a group of their own, which is empty if there are none.
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise([(0, 0), *ends]) if (a, b) != (c, d)]


def reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    """Strides that give the same elements in a new shape, if there are any."""
    found: list[int] = []
    for before, after in _groups(old, new):
        axes = [(length, stride) for length, stride in zip(old[before], strides[before]) if length > 1]
        if any(outer != length * stride for (_, outer), (length, stride) in itertools.pairwise(axes)):
            return None
        found += c_strides(new[after], axes[-1][1] if axes else 0)
    return tuple(found)


class Reshaped(Transparent):
    """A reshape. Each group of new axes stands for a group of old ones, and can be treated as one flat axis."""

    def __init__(self, stored: Record, shape: Shape) -> None:
        super().__init__([stored])
        self.shape = shape

    @cached_property
    def _groups(self) -> list[tuple[slice, slice]]:
        return _groups(self.parts[0].shape, self.shape)

    def stored(self) -> tuple[Record, ...]:
        return ()

    def flat_shape(self, box: Box) -> Shape:
        """The shape of a box with each group made one axis."""
        return tuple(math.prod(map(len, box[new])) for _, new in self._groups)

    def shares(self, box: Box) -> list[tuple[tuple[slice, ...], Box]] | None:
        """The boxes of the other tensor that make up this box, each after its place in the `flat_shape`.

        `None` if the box is scattered over the other tensor, which leaves it to `decode`.
        """
        along = []
        for old, new in self._groups:
            if (cuts := _cuts(self.parts[0].shape[old], self.shape[new], box[new])) is None:
                return None
            along.append(cuts)
        return [
            (tuple(place for place, _ in cuts), tuple(index for _, indices in cuts for index in indices))
            for cuts in itertools.product(*along)
        ]

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        """Read the span of the box in each group, a few megabytes at a time, and take the elements out."""
        stored = self.parts[0]
        flat = reshaped(stored, [math.prod(self.shape[new]) for _, new in self._groups])
        wanted = [_flat_positions(self.shape[new], box[new]) for _, new in self._groups]
        spans = [range(each.min(), each.max() + 1) for each in wanted]
        # The first axis that leaves something out is cut where it leaves out much.
        axis = next((axis for axis, span in enumerate(spans) if len(span) > len(wanted[axis])), 0)
        row = math.prod(map(len, spans)) // len(spans[axis]) * stored.dtype.itemsize
        ordered, order = np.unique(wanted[axis], return_inverse=True)
        breaks = (np.diff(ordered) > 1 + _GAP // row) | (np.diff(ordered // max(1, _AT_ONCE // row)) > 0)
        runs = np.split(ordered, np.flatnonzero(breaks) + 1)
        indices = [each - span.start for each, span in zip(wanted, spans)]
        taken = []
        for batch in batched(runs, lambda run: int(run[-1] - run[0] + 1) * row, _AT_ONCE):
            boxes = [(*spans[:axis], range(run[0], run[-1] + 1), *spans[axis + 1 :]) for run in batch]
            for run, values in zip(batch, fetch([(flat, each) for each in boxes])):
                taken.append(values[np.ix_(*indices[:axis], run - run[0], *indices[axis + 1 :])])
        return np.concatenate(taken, axis).take(order, axis).reshape(tuple(map(len, box)))


def _flat_positions(shape: Shape, box: Box) -> np.ndarray:
    grids = np.ix_(*(positions(index) * stride for index, stride in zip(box, c_strides(shape, 1))))
    return np.ravel(sum(grids))


def _cuts(old: Shape, new: Shape, box: Box) -> list[tuple[slice, Box]] | None:
    """Within one group: the boxes of the old axes that make up a box of the new, each after its flat place."""
    size, count = math.prod(new), math.prod(map(len, box))
    if size > 1 and size in old and size in new:  # one axis on either side, so any index will do
        index = box[new.index(size)]
        return [(slice(None), tuple(index if length > 1 else range(1) for length in old))]
    strides = c_strides(new, 1)
    first, last = (sum(int(index[end]) * stride for index, stride in zip(box, strides)) for end in (0, -1))
    if last - first + 1 != count or not all(map(_ascends, box)):
        return None
    cuts, start = [], 0
    for part in _boxes_of_run(old, first, last + 1):
        cuts.append((slice(start, start := start + math.prod(map(len, part))), part))
    return cuts


def _ascends(index: AxisIndex) -> bool:
    return index[0] <= index[-1] if isinstance(index, range) else bool((np.diff(index) > 0).all())


def _boxes_of_run(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Elements `start` to `stop` in C order: the end of a row, whole rows, and the start of a row."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        number, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (range(number, number + rows), *map(range, shape[1:]))
            start += rows * row
        else:
            end = min(row, within + stop - start)
            yield from ((range(number, number + 1), *rest) for rest in _boxes_of_run(shape[1:], within, end))
            start += end - within
