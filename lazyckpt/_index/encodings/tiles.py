"""A tensor that is made of rectangular tiles, each of which is a view of another. No I/O but finding a tile."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.transparent import Transparent
from lazyckpt._index.records import AxisIndex, Box, Fetch, Record, Shape
from lazyckpt._index.view import View

#: Where a tile's share of a box is in that box, and which of the tile's own positions it is.
Share = tuple[tuple[slice, ...], Box]

_MOST_PORTIONS = 4  # of the usual size, in one


class Tiled(Transparent):
    """Tiles at known places. A subclass says where each one's values are, and may read to find that out."""

    def __init__(self, dtype: DType, shape: Shape, parts: Sequence[Record], starts: np.ndarray, stops: np.ndarray):
        """`starts` and `stops` have a row for each tile and a column for each axis."""
        super().__init__(parts)
        self.dtype = dtype
        self.shape = shape
        self.starts = starts
        self.stops = stops

    @abstractmethod
    def tile(self, number: int) -> View:
        """Its values. This may read, the first time."""

    def at_hand(self, number: int, box: Box) -> View | None:
        """Its values for a read of this box of it, or `None` if `tile` would first have to read."""
        return self.tile(number)

    def workers(self) -> int:
        """How many tiles are worth finding at once."""
        return max(source.costs.workers for part in self.parts for source in part.sources())

    def batch_size(self, usual: int) -> int:
        """A few rows cost a read of every tile that they cross, so tiles that stand concurrently want more rows."""
        across = np.count_nonzero(self.starts[:, :1] == 0)
        return max(super().batch_size(usual), usual * min(int(across), _MOST_PORTIONS))

    def stored(self) -> tuple[Record, ...]:
        return ()

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        return fetch([(Record(self.dtype, self.shape, encoding=self), box)])[0]

    @cached_property
    def _is_one_tile(self) -> bool:
        return len(self.starts) == 1 and not self.starts.any() and tuple(self.stops[0]) == self.shape

    def shares(self, box: Box) -> dict[int, Share]:
        """The tiles that a box touches, by number. Its picks ascend. Raises unless each element is in just one."""
        if self._is_one_tile:
            return {0: ((slice(None),) * len(box), box)}
        firsts, stops = np.empty((2, *self.starts.shape), np.int64)
        for axis, pick in enumerate(box):
            firsts[:, axis] = _count_below(pick, self.starts[:, axis])
            stops[:, axis] = _count_below(pick, self.stops[:, axis])
        touched = np.flatnonzero((firsts < stops).all(axis=1))
        firsts, stops = firsts[touched], stops[touched]
        _check_cover(box, firsts, stops)
        shares = {}
        for number, start, first, stop in zip(*map(np.ndarray.tolist, (touched, self.starts[touched], firsts, stops))):
            place = tuple(map(slice, first, stop))
            shares[number] = place, tuple(_shifted(pick[part], by) for pick, part, by in zip(box, place, start))
        return shares


class _Listed(Tiled):
    """Tiles that are all known from the start."""

    def __init__(self, dtype: DType, shape: Shape, tiles: list[View], starts: np.ndarray, stops: np.ndarray) -> None:
        super().__init__(dtype, shape, list(dict.fromkeys(tile.record for tile in tiles)), starts, stops)
        self._tiles = tiles

    def tile(self, number: int) -> View:
        return self._tiles[number]


def tiled(shape: Shape, tiles: Sequence[View | Record], starts: Sequence[Shape]) -> Record:
    """A tensor with each tile at its start. To read where they leave a gap, or overlap, is a `FormatError`."""
    views = list(map(as_view, tiles))
    if not views or len(views) != len(starts):
        raise ValueError("a tensor needs at least one tile, and a start for each")
    dtype = views[0].record.dtype.native
    for view, start in zip(views, starts):
        if view.record.dtype.native != dtype:
            raise TypeError(f"{dtype.name} and {view.record.dtype.name} tensors cannot be joined; cast one of them")
        fits = all(0 <= first <= length - size for first, size, length in zip(start, view.shape, shape))
        if not fits or not len(start) == len(view.shape) == len(shape):
            raise ValueError(f"a piece of shape {view.shape} at {tuple(start)} does not fit the shape {tuple(shape)}")
    firsts = np.array(starts, np.int64)
    stops = firsts + np.array([view.shape for view in views], np.int64)
    return Record(dtype, tuple(shape), encoding=_Listed(dtype, tuple(shape), views, firsts, stops))


def concatenated(tensors: Sequence[View | Record], axis: int = 0) -> Record:
    """As `numpy.concatenate`, for tensors of one type."""
    if not tensors:
        raise ValueError("there are no tensors to concatenate")
    first = tensors[0].shape
    if not -len(first) <= axis < len(first):
        raise ValueError(f"tensors of shape {first} have no axis {axis}")
    axis %= len(first)
    before, after, starts, length = first[:axis], first[axis + 1 :], [], 0
    for shape in (tensor.shape for tensor in tensors):
        if len(shape) != len(first) or (shape[:axis], shape[axis + 1 :]) != (before, after):
            raise ValueError(f"the shapes {first} and {shape} cannot be concatenated along axis {axis}")
        starts.append((0,) * len(before) + (length,) + (0,) * len(after))
        length += shape[axis]
    return tiled((*before, length, *after), tensors, starts)


def stacked(tensors: Sequence[View | Record], axis: int = 0) -> Record:
    """As `numpy.stack`, for tensors of one type."""
    if len(shapes := list(dict.fromkeys(tensor.shape for tensor in tensors))) != 1:
        raise ValueError(f"tensors to stack need one shape, and these have {shapes[:2]}")
    rank = len(shapes[0]) + 1
    if not -rank <= axis < rank:
        raise ValueError(f"a stack of tensors of shape {shapes[0]} has no axis {axis}")
    key = (*[slice(None)] * (axis % rank), None)
    return concatenated([as_view(tensor).index(key) for tensor in tensors], axis)


def as_view(tensor: View | Record) -> View:
    return tensor if isinstance(tensor, View) else View.whole(tensor, "")


def as_record(tensor: View | Record) -> Record:
    """A record of just a view's elements: plain strides where they can say it, and else a single tile."""
    if isinstance(tensor, Record):
        return tensor
    record, box = tensor.record, tensor.box
    if tensor.is_whole:
        return record
    if record.encoding or not tensor.size or not all(type(pick) is range and pick[0] <= pick[-1] for pick in box):
        return tiled(tensor.shape, [tensor], [(0,) * len(tensor.axes)])
    strides = record.byte_strides + (0,) * len(box)
    offset = sum(pick[0] * stride for pick, stride in zip(box, strides))
    steps = [(box[axis][1] - box[axis][0]) * strides[axis] if len(box[axis]) > 1 else 0 for axis in tensor.axes]
    return record.restrided(tensor.shape, steps, offset)


def part_of(array: np.ndarray, key: Iterable[Any]) -> np.ndarray:
    """Always a view, though numpy gives a scalar where an index leaves no axes."""
    index: tuple[Any, ...] = (*key, ...)
    return array[index]


def _count_below(pick: AxisIndex, limits: np.ndarray) -> np.ndarray:
    """How many of a pick's positions, which ascend, are below each limit."""
    if not isinstance(pick, range):
        return np.searchsorted(pick, limits)
    step = pick.step if len(pick) > 1 else 1  # an unused step can be too large for numpy
    counts: np.ndarray = np.minimum(np.maximum(-((pick.start - limits) // step), 0), len(pick))
    return counts


def _shifted(pick: AxisIndex, by: int) -> AxisIndex:
    return range(pick.start - by, pick.stop - by, pick.step) if isinstance(pick, range) else pick - by


def _check_cover(box: Box, firsts: np.ndarray, stops: np.ndarray) -> None:
    """Raise unless the places cover the box once. Their edges cut it into cells, and cells are marked, not elements."""
    if len(firsts) == 1 and math.prod((stops - firsts)[0].tolist()) == math.prod(map(len, box)):
        return
    edges = [np.unique([0, len(pick), *firsts[:, axis], *stops[:, axis]]) for axis, pick in enumerate(box)]
    first_cells, stop_cells = np.empty((2, *firsts.shape), np.int64)
    for axis, along in enumerate(edges):
        first_cells[:, axis], stop_cells[:, axis] = np.searchsorted(along, [firsts[:, axis], stops[:, axis]])
    covered = np.zeros([len(along) - 1 for along in edges], bool)

    def position(cell: Sequence[int]) -> Shape:
        return tuple(int(pick[along[number]]) for pick, along, number in zip(box, edges, cell))

    for first, stop in zip(first_cells.tolist(), stop_cells.tolist()):
        cells = part_of(covered, map(slice, first, stop))
        if cells.any():
            cell = np.add(first, np.unravel_index(cells.argmax(), cells.shape)).tolist()
            raise FormatError(f"its pieces overlap: more than one holds the value at {position(cell)}")
        cells[...] = True
    if not covered.all():
        gap = position(list(map(int, np.unravel_index(covered.argmin(), covered.shape))))
        raise FormatError(f"no piece holds the value at {gap}; a rank may not have saved its part")
