"""Views: a selection of the elements of a record, and their arrangement. No I/O."""

import functools
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from lazyckpt._index.records import MAX_RANK, AxisIndex, Box, Record, Shape, positions


class View(msgspec.Struct, eq=False, gc=False):
    """A box of a record, and the order in which its axes appear.

    An axis that is not in `axes` was indexed by an integer. Indices beyond the record's rank stand for
    axes that `None` added.
    """

    record: Record
    name: str
    box: Box
    axes: tuple[int, ...]

    @classmethod
    def whole(cls, record: Record, name: str) -> "View":
        box, axes = _all_of(record.shape)
        return cls(record, name, box, axes)

    @classmethod
    def all_whole(cls, records: Collection[Record], names: Iterable[str]) -> list["View"]:
        """`whole` of each record, without a loop in Python."""
        wholes = list(map(_all_of, map(operator.attrgetter("shape"), records)))
        return list(map(cls, records, names, map(operator.itemgetter(0), wholes), map(operator.itemgetter(1), wholes)))

    @classmethod
    def of_box(cls, record: Record, name: str, box: Box) -> "View":
        return cls(record, name, box, tuple(range(len(box))))

    @property
    def shape(self) -> Shape:
        return self.record.shape if self.is_untouched else tuple([len(self.box[axis]) for axis in self.axes])

    @property
    def is_untouched(self) -> bool:
        """A quick test that nearly all whole views pass."""
        box, axes = _all_of(self.record.shape)
        return self.box is box and self.axes is axes

    @property
    def size(self) -> int:
        return math.prod(map(len, self.box))

    @property
    def is_whole(self) -> bool:
        return self.axes == tuple(range(len(self.box))) and _frozen(self.box) == self.record.box

    def identity(self) -> Any:
        """Equal for views of the same stored elements in the same arrangement: tied tensors."""
        record = self.record
        # Empty tensors have no bytes to share, though their offsets may agree.
        holder = record if 0 in record.shape else record.encoding or record.blob
        return holder, record.offset, record.strides, record.shape, record.dtype, self.part()

    def part(self) -> Any:
        """Equal for views that take the same positions in the same arrangement. `None` for a whole one."""
        return None if self.is_untouched or self.is_whole else (_frozen(self.box), self.axes)

    def run(self) -> tuple[int, int] | None:
        """The offset within the record and the length, in bytes, if its elements lie end to end in the file."""
        record = self.record
        shape, itemsize = record.shape, record.dtype.itemsize
        if record.encoding or record.strides is not None:
            return None
        box, axes = _all_of(shape)
        if self.box is box and self.axes is axes:
            length = math.prod(shape) * itemsize
            return (0, length) if length else None
        if len(self.box) != len(shape) or (len(self.axes) > 1 and list(self.axes) != sorted(self.axes)):
            return None
        start, length, stride = 0, itemsize, itemsize
        for index, size in zip(reversed(self.box), reversed(shape)):
            if type(index) is not range or (len(index) != 1 and (length != stride or index.step != 1)):
                return None
            start, length, stride = start + index.start * stride, length * len(index), stride * size
        return (start, length) if length else None

    def check_readable(self) -> None:
        self.record.check_readable(self.name)

    def transposed(self) -> "View":
        return View(self.record, self.name, self.box, self.axes[::-1])

    def narrowed(self, indices: Box, name: str) -> "View":
        """A box of this view, under another name. The indices are within its shape, and their ranges run forward."""
        box = list(self.box)
        for axis, index in zip(self.axes, indices):
            box[axis] = (
                box[axis][index.start : index.stop : index.step]
                if type(index) is range
                else _take(box[axis], positions(index))
            )
        return View(self.record, name, tuple(box), self.axes)

    def in_box_order(self, array: np.ndarray) -> np.ndarray:
        """An array of this view's shape, seen with one axis for each index."""
        if self.axes == tuple(range(len(self.box))):
            return array
        dropped = [axis for axis in range(len(self.box)) if axis not in self.axes]
        return array[(..., *[None] * len(dropped))].transpose(np.argsort([*self.axes, *dropped]))

    def in_view_order(self, array: np.ndarray) -> np.ndarray:
        """The reverse of `in_box_order`."""
        dropped = [axis for axis in range(len(self.box)) if axis not in self.axes]
        return array.transpose([*self.axes, *dropped]).squeeze(tuple(range(len(self.axes), len(self.box))))

    def index(self, key: Any) -> "View":
        if type(key) is int and self.axes and -len(index := self.box[self.axes[0]]) <= key < len(index):
            box, position = list(self.box), int(index[key])  # one row, which a loop asks for very often
            box[self.axes[0]] = range(position, position + 1)
            return View(self.record, self.name, tuple(box), self.axes[1:])
        items = [_parse(item) for item in (key if isinstance(key, tuple) else (key,))]
        box, axes = list(self.box), []
        remaining = iter(self.axes)
        spare = len(self.axes) - sum(item is not None and item is not ... for item in items)
        if spare < 0:
            raise IndexError(f"too many indices for {self.name!r} of shape {self.shape}")
        if sum(item is ... for item in items) > 1:
            raise IndexError("an index can have only one ellipsis")
        for item in items:
            if item is None:
                axes.append(len(box))
                box.append(range(1))
            elif item is ...:
                axes += [next(remaining) for _ in range(spare)]
            elif isinstance(item, slice):
                axes.append(axis := next(remaining))
                box[axis] = box[axis][item]
            elif isinstance(item, int):
                axis = next(remaining)
                position = int(box[axis][self._checked(item, item, item, axis)])
                box[axis] = range(position, position + 1)
            else:
                _check_unambiguous(items, bool(axes))
                axes.append(axis := next(remaining))
                if item.size:
                    self._checked(item, int(item.min()), int(item.max()), axis)
                box[axis] = _take(box[axis], item.astype(np.int64))
        if len(box) > MAX_RANK:
            raise IndexError(f"an index cannot give more than {MAX_RANK} axes")
        return View(self.record, self.name, tuple(box), (*axes, *remaining))

    def _checked(self, item: Any, lowest: int, highest: int, axis: int) -> Any:
        length = len(self.box[axis])
        if lowest < -length or highest >= length:
            raise IndexError(
                f"index {highest if highest >= length else lowest} is out of bounds for "
                f"axis {self.axes.index(axis)} of {self.name!r}, whose shape is {self.shape}"
            )
        return item


@functools.lru_cache(maxsize=1024)
def _all_of(shape: Shape) -> tuple[Box, tuple[int, ...]]:
    """A model has many tensors and few shapes."""
    return tuple(map(range, shape)), tuple(range(len(shape)))


def parts_of(views: Sequence[View]) -> Iterable[Any]:
    """`View.part` of each, without a loop in Python where all are whole."""
    wholes = list(map(_all_of, map(operator.attrgetter("record.shape"), views)))
    for position, field in enumerate(("box", "axes")):
        if not all(
            map(operator.is_, map(operator.attrgetter(field), views), map(operator.itemgetter(position), wholes))
        ):
            return map(View.part, views)
    return repeat(None)


def blocks(shape: Shape, max_elements: int) -> Iterator[tuple[Any, ...]]:
    """Cut an array into parts of up to `max_elements` elements, each one run in C order, in that order."""
    if math.prod(shape) <= max_elements:
        yield (slice(None),) * len(shape)
        return
    row = math.prod(shape[1:])
    step = max(1, max_elements // row)
    for start in range(0, shape[0], step):
        for rest in blocks(shape[1:], max_elements):
            yield (slice(start, start + step), *rest)


def _frozen(box: Box) -> tuple[Any, ...]:
    return tuple([index if type(index) is range else index.tobytes() for index in box])


def _take(index: AxisIndex, wanted: np.ndarray) -> AxisIndex:
    if isinstance(index, range):
        step = index.step if len(index) > 1 else 1  # an unused step can be too large for numpy
        return index.start + step * np.where(wanted < 0, wanted + len(index), wanted)
    return positions(index)[wanted]


def _parse(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if type(item) is int:
        return item
    array = np.asarray(item.cpu() if hasattr(item, "cpu") else item)
    if array.shape == (0,) and isinstance(item, list | range | tuple):
        return array.astype(np.int64)
    if array.dtype == np.uint8 and not isinstance(item, np.generic):
        raise IndexError("torch takes a uint8 index as a mask and numpy as positions; convert it to int64")
    if array.dtype.kind not in "iu" or array.ndim > 1:
        raise IndexError(
            "an index is made of integers, slices, ..., None, and one 1-D list or array of integers; "
            "for a mask, use numpy.flatnonzero(mask)"
        )
    return array if array.ndim else operator.index(array)


def _check_unambiguous(items: list[Any], has_axes_before: bool) -> None:
    if sum(isinstance(item, np.ndarray) for item in items) > 1:
        raise IndexError("an index can have only one list or array; for their outer product, index twice")
    advanced = [n for n, item in enumerate(items) if isinstance(item, int | np.ndarray)]
    if has_axes_before and advanced[-1] - advanced[0] >= len(advanced):
        raise IndexError(
            "with an integer apart from the list, numpy moves the list's axis to the front and torch does not; "
            "index with the integer first, and then with the list"
        )
