"""A tensor that is made of rectangular tiles, each of which is a view of another. No I/O but finding a tile."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import add
from typing import Any, NamedTuple

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.transparent import Transparent
from lazyckpt._index.records import AxisIndex, Box, Fetch, Record, Shape
from lazyckpt._index.view import View

#: Where a tile's share of a box is in that box, and which of the tile's own positions it is.
TilePart = tuple[tuple[slice, ...], Box]

_MAX_BATCH_GROWTH = 4  # times the usual size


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
        """The values of a tile. The first call may read."""

    def at_hand(self, number: int, box: Box) -> View | None:
        """The values of a tile for a read of `box` within it, or `None` if `tile` would first have to read."""
        return self.tile(number)

    def workers(self) -> int:
        """How many tiles are worth finding at once."""
        return max(source.costs.workers for part in self.parts for source in part.sources())

    def batch_size(self, usual: int) -> int:
        """A few rows cost a read of every tile that they cross, so tiles that lie side by side want more rows."""
        across = np.count_nonzero(self.starts[:, :1] == 0)
        return max(super().batch_size(usual), usual * min(int(across), _MAX_BATCH_GROWTH))

    def stored(self) -> tuple[Record, ...]:
        return ()

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        return fetch([(Record(self.dtype, self.shape, encoding=self), box)])[0]

    @cached_property
    def _is_one_tile(self) -> bool:
        return len(self.starts) == 1 and not self.starts.any() and tuple(self.stops[0]) == self.shape

    def shares(self, box: Box) -> dict[int, TilePart]:
        """The tiles that a box touches, by number. The box must ascend. Raises on a gap or an overlap."""
        if self._is_one_tile:
            return {0: ((slice(None),) * len(box), box)}
        firsts, stops = np.empty((2, *self.starts.shape), np.int64)
        for axis, index in enumerate(box):
            firsts[:, axis] = _count_below(index, self.starts[:, axis])
            stops[:, axis] = _count_below(index, self.stops[:, axis])
        touched = np.flatnonzero((firsts < stops).all(axis=1))
        firsts, stops = firsts[touched], stops[touched]
        _check_cover(box, firsts, stops)
        shares = {}
        for number, start, first, stop in zip(*map(np.ndarray.tolist, (touched, self.starts[touched], firsts, stops))):
            place = tuple(map(slice, first, stop))
            shares[number] = place, tuple(_shifted(index[part], by) for index, part, by in zip(box, place, start))
        return shares


class _Flattened(NamedTuple):
    tiles: list[View]
    parts: tuple[Record, ...]
    starts: np.ndarray
    stops: np.ndarray


class _KnownTiles(Tiled):
    """Tiles that are all known from the start.

    A loop such as `acc = concatenate([acc, t])` nests these as deep as it is long. So the largest tile that is itself
    all of one is replaced by its own tiles. That is done when first needed, which keeps the loop linear.
    """

    def __init__(self, dtype: DType, shape: Shape, tiles: list[View], starts: Sequence[Sequence[int]]) -> None:
        self.dtype = dtype
        self.shape = shape
        self._tiles = tiles
        self._starts = starts
        self._flattened: _Flattened | None = None
        records = [tile.record for tile in tiles]
        self._inherit_from(records)
        nested = {n: each.encoding for n, each in enumerate(records) if isinstance(each.encoding, _KnownTiles)}
        #: The number and encoding of the tile to replace. A repeated one stays, lest doubling give 2**n tiles.
        self._inlined: tuple[int, _KnownTiles] | None = None
        self._count: int = len(tiles)
        if nested:
            number, largest = max(nested.items(), key=lambda item: item[1]._count)
            if tiles[number].is_whole and records.count(records[number]) == 1:
                self._inlined = number, largest
                self._count += largest._count - 1

    def _flat(self) -> _Flattened:
        if self._flattened is None:
            tiles, starts = zip(*self._placed_tiles())
            firsts = np.array(starts, np.int64)
            stops = firsts + np.array([tile.shape for tile in tiles], np.int64)
            parts = tuple(dict.fromkeys(tile.record for tile in tiles))
            self._flattened = _Flattened(list(tiles), parts, firsts, stops)
        return self._flattened

    def _placed_tiles(self) -> list[tuple[View, Shape]]:
        """List the tiles with their starts, in the order given, and without recursion."""
        before: list[tuple[View, Shape]] = []
        after: list[tuple[View, Shape]] = []  # in reverse
        level, origin = self, (0,) * len(self.shape)
        while True:
            placed = [(tile, tuple(map(add, origin, start))) for tile, start in zip(level._tiles, level._starts)]
            if level._inlined is None:
                return before + placed + after[::-1]
            number, level = level._inlined
            origin = placed[number][1]
            before += placed[:number]
            after += placed[:number:-1]

    @property
    def parts(self) -> tuple[Record, ...]:  # type: ignore[override]
        return self._flat().parts

    @property
    def starts(self) -> np.ndarray:  # type: ignore[override]
        return self._flat().starts

    @property
    def stops(self) -> np.ndarray:  # type: ignore[override]
        return self._flat().stops

    def tile(self, number: int) -> View:
        return self._flat().tiles[number]

    def __reduce__(self) -> tuple[Any, ...]:
        return _KnownTiles, (self.dtype, self.shape, self._flat().tiles, self.starts.tolist())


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
    return Record(dtype, tuple(shape), encoding=_KnownTiles(dtype, tuple(shape), views, list(starts)))


def concatenated(tensors: Sequence[View | Record], axis: int = 0) -> Record:
    """Join tensors of one type along an axis, like `numpy.concatenate`."""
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
    """Join tensors of one type along a new axis, like `numpy.stack`."""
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
    if record.encoding or not tensor.size or not all(type(index) is range and index[0] <= index[-1] for index in box):
        return tiled(tensor.shape, [tensor], [(0,) * len(tensor.axes)])
    strides = record.byte_strides + (0,) * len(box)
    offset = sum(index[0] * stride for index, stride in zip(box, strides))
    steps = [(box[axis][1] - box[axis][0]) * strides[axis] if len(box[axis]) > 1 else 0 for axis in tensor.axes]
    return record.restrided(tensor.shape, steps, offset)


def part_of(array: np.ndarray, key: Iterable[Any]) -> np.ndarray:
    """Index an array and return a view, though numpy gives a scalar where an index leaves no axes."""
    index: tuple[Any, ...] = (*key, ...)
    return array[index]


def _count_below(index: AxisIndex, limits: np.ndarray) -> np.ndarray:
    """Count the positions of an ascending index that are below each limit."""
    if not isinstance(index, range):
        return np.searchsorted(index, limits)
    step = index.step if len(index) > 1 else 1  # an unused step can be too large for numpy
    counts: np.ndarray = np.minimum(np.maximum(-((index.start - limits) // step), 0), len(index))
    return counts


def _shifted(index: AxisIndex, by: int) -> AxisIndex:
    return range(index.start - by, index.stop - by, index.step) if isinstance(index, range) else index - by


def _check_cover(box: Box, firsts: np.ndarray, stops: np.ndarray) -> None:
    """Raise unless the places cover the box once. Their edges cut it into cells, and cells are marked, not elements."""
    if len(firsts) == 1 and math.prod((stops - firsts)[0].tolist()) == math.prod(map(len, box)):
        return
    edges = [np.unique([0, len(index), *firsts[:, axis], *stops[:, axis]]) for axis, index in enumerate(box)]
    first_cells, stop_cells = np.empty((2, *firsts.shape), np.int64)
    for axis, along in enumerate(edges):
        first_cells[:, axis], stop_cells[:, axis] = np.searchsorted(along, [firsts[:, axis], stops[:, axis]])
    covered = np.zeros([len(along) - 1 for along in edges], bool)

    def position(cell: Sequence[int]) -> Shape:
        return tuple(int(index[along[number]]) for index, along, number in zip(box, edges, cell))

    for first, stop in zip(first_cells.tolist(), stop_cells.tolist()):
        cells = part_of(covered, map(slice, first, stop))
        if cells.any():
            cell = np.add(first, np.unravel_index(cells.argmax(), cells.shape)).tolist()
            raise FormatError(f"its pieces overlap: more than one holds the value at {position(cell)}")
        cells[...] = True
    if not covered.all():
        gap = position(list(map(int, np.unravel_index(covered.argmin(), covered.shape))))
        raise FormatError(f"no piece holds the value at {gap}; a rank may not have saved its part")
