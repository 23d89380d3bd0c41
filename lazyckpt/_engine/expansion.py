"""Seeing through tensors that are made of tensors: a copy of one becomes copies of its parts, into the same memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lazyckpt._base.errors import blame
from lazyckpt._base.threads import run_parallel
from lazyckpt._engine.copies import Convert, Copy
from lazyckpt._engine.memory import empty
from lazyckpt._index.casts import cast
from lazyckpt._index.encodings.cast import Cast
from lazyckpt._index.encodings.patched import Patched
from lazyckpt._index.encodings.reshape import Reshaped, reshaped_strides
from lazyckpt._index.encodings.tiles import Tiled, TilePart, part_of
from lazyckpt._index.records import as_numpy_index, positions
from lazyckpt._index.view import View, blocks

_SCATTER_ELEMENTS = 1 << 20  # at a time, which bounds the temporary that numpy's indexing makes


class Expansion:
    """Copies that do the work of the given ones, with nothing transparent left. Call `finish` once they are done.

    The only reads are those that locate tiles, and they run concurrently.
    """

    def __init__(self, copies: Iterable[Copy], workers: int | None = None) -> None:
        #: Copies of strided records, in box order. Their lists of positions ascend.
        self.strided: list[Copy] = []
        #: Copies of records that must be decoded, in box order.
        self.encoded: list[Copy] = []
        self._afterwards: list[Callable[[], None]] = []
        self._waiting: list[tuple[Copy, Tiled, int, TilePart, View | None]] = []  # until all their tiles are found
        for copy in copies:
            self._add(copy)
        while self._waiting:
            waiting, self._waiting = self._waiting, []
            _find([(copy.view, tiling, n) for copy, tiling, n, _, tile in waiting if tile is None], workers)
            for copy, tiling, number, (place, box), tile in waiting:
                view = (tile or tiling.tile(number)).narrowed(box, copy.view.name)
                self._add(Copy(view, part_of(copy.target, place), copy.convert))

    def finish(self) -> None:
        """Move what went to temporaries on to its targets, the innermost first."""
        while self._afterwards:
            self._afterwards.pop()()

    def _add(self, copy: Copy) -> None:
        copy.view.check_readable()
        if not copy.target.size:
            return
        copy, encoding = copy.in_box_order(), copy.view.record.encoding
        if encoding is None:
            self.strided.append(self._ascending(copy))
        elif isinstance(encoding, Cast):
            view = View.of_box(encoding.parts[0], copy.view.name, copy.view.box)
            self._add(Copy(view, copy.target, partial(_cast_then, encoding, copy.convert)))
        elif isinstance(encoding, Tiled):
            copy = _forward(self._ascending(copy))
            with blame(copy.view.record.file, copy.view.name):
                for number, share in encoding.shares(copy.view.box).items():
                    self._waiting.append((copy, encoding, number, share, encoding.at_hand(number, share[1])))
        elif isinstance(encoding, Reshaped):
            self._add_reshaped(_forward(self._ascending(copy)), encoding)
        elif isinstance(encoding, Patched):
            self.encoded.append(_forward(self._ascending(copy)))
        else:
            self.encoded.append(copy)

    def _add_reshaped(self, copy: Copy, encoding: Reshaped) -> None:
        view, target = copy.view, copy.target
        if (shares := encoding.shares(view.box)) is None:
            self.encoded.append(copy)
            return
        shape = encoding.flat_shape(view.box)
        if (strides := reshaped_strides(target.shape, target.strides, shape)) is None:
            flat = empty(shape, target.dtype)
            self._afterwards.append(partial(np.copyto, target, flat.reshape(target.shape)))
        else:
            flat = as_strided(target.view(f"V{target.itemsize}"), shape, strides).view(target.dtype)
        for place, box in shares:
            into = part_of(flat, place).reshape(tuple(map(len, box)))  # which only splits axes, and so copies nothing
            self._add(Copy(View.of_box(encoding.parts[0], view.name, box), into, copy.convert))

    def _ascending(self, copy: Copy) -> Copy:
        """Sort a copy's lists of positions for the planner. Each is read once, and scattered to the target later."""
        view = copy.view
        if all(type(index) is range or (np.diff(index) > 0).all() for index in view.box):
            return copy
        box, order = list(view.box), []
        for axis, index in enumerate(box):
            if isinstance(index, range):
                order.append(positions(range(len(index))))
            else:
                box[axis], inverse = np.unique(index, return_inverse=True)
                order.append(inverse)
        ordered = empty(tuple(map(len, box)), copy.target.dtype)
        self._afterwards.append(partial(_scatter, ordered, order, copy.target))
        return Copy(View.of_box(view.record, view.name, tuple(box)), ordered, copy.convert)


def _scatter(ordered: np.ndarray, order: list[np.ndarray], target: np.ndarray) -> None:
    for block in blocks(target.shape, _SCATTER_ELEMENTS):
        target[block] = ordered[as_numpy_index([along[part] for along, part in zip(order, block)])]


def _forward(copy: Copy) -> Copy:
    """The same copy, with no range that runs backward and none of the axes that `None` added."""
    view = copy.view
    box = view.box[: len(view.record.shape)]
    turns = [slice(None, None, -1 if type(index) is range and index.step < 0 else 1) for index in box]
    box = tuple(index[turn] for index, turn in zip(box, turns))
    target = part_of(copy.target, (*turns, *[0] * (len(view.box) - len(box))))
    return Copy(View.of_box(view.record, view.name, box), target, copy.convert)


def _cast_then(encoding: Cast, convert: Convert | None, values: np.ndarray, out: np.ndarray) -> None:
    between = out if convert is None else np.empty(values.shape, encoding.target.storage_dtype)
    cast(values, encoding.parts[0].dtype, between, encoding.target)
    if convert is not None:
        convert(between, out)


def find_tiles(views: Iterable[View]) -> None:
    """Find concurrently the tiles that reads of these views will need, for a reader that takes a few at a time."""
    _find([tile for view in views for tile in _unfound(view)], None)


def _unfound(view: View) -> Iterator[tuple[View, Tiled, int]]:
    encoding, rank = view.record.encoding, len(view.record.shape)
    if encoding is None or not encoding.is_transparent or not view.size:
        return
    box = tuple(
        index[:: 1 if index.step > 0 else -1] if type(index) is range else np.unique(index) for index in view.box
    )
    if isinstance(encoding, Tiled):
        with blame(view.record.file, view.name):
            shares = encoding.shares(box[:rank])
        for number, (_, part) in shares.items():
            if tile := encoding.at_hand(number, part):
                yield from _unfound(tile.narrowed(part, view.name))
            else:
                yield view, encoding, number
    elif isinstance(encoding, Reshaped):
        for _, part in encoding.shares(box[:rank]) or ():
            yield from _unfound(View.of_box(encoding.parts[0], view.name, part))
    else:
        yield from _unfound(View.of_box(encoding.parts[0], view.name, box))


def _find(tiles: Sequence[tuple[View, Tiled, int]], workers: int | None) -> None:
    views = {(tiling, number): view for view, tiling, number in tiles}

    def find(tile: tuple[Tiled, int]) -> None:
        with blame(views[tile].record.file, views[tile].name):
            tile[0].tile(tile[1])

    if views:
        run_parallel(find, list(views), workers or max(tiling.workers() for tiling in {tiling for tiling, _ in views}))
