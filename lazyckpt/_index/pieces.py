"""A tensor that was saved as rectangular pieces, each of which is found when it is first needed."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from lazyckpt._errors import FormatError
from lazyckpt._index.records import Box, Checksum, Encoding, Fetch, Pick, Record, Shape
from lazyckpt._threads import run_parallel

_SIDE_BY_SIDE = 16


class Tile(Protocol):
    start: Shape
    shape: Shape

    def record(self) -> Record:
        """Its values. This may read."""


class Tiles(Encoding):
    """`index` is the file that lists the pieces. It stands for them as the one part."""

    def __init__(self, index: Record, whole: Record, pieces: Sequence[Tile], divisible: bool) -> None:
        self.parts = (index,)
        self.divisible = divisible
        self._carrier = whole.dtype.carrier
        self._pieces = [piece for piece in pieces if 0 not in piece.shape]

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        starts = np.array([piece.start for piece in self._pieces], np.int64)
        return starts, starts + np.array([piece.shape for piece in self._pieces], np.int64)

    def stored(self) -> tuple[Record, ...]:
        return ()

    def checksums(self) -> tuple[Checksum, ...]:
        records = run_parallel(lambda piece: piece.record(), self._pieces, _SIDE_BY_SIDE)
        return tuple(checksum for record in records for checksum in record.checksums())

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        shape = tuple(map(len, box))
        touched = []
        for piece in self._near(box):
            cuts = [_within(pick, start, length) for pick, start, length in zip(box, piece.start, piece.shape)]
            if all(len(inner) for _, inner in cuts):
                touched.append((piece, [outer for outer, _ in cuts], tuple(inner for _, inner in cuts)))
        places = [_index(outer, shape) for _, outer, _ in touched]
        _check_tiling(shape, [inner for _, _, inner in touched], places)
        records = run_parallel(lambda each: each[0].record(), touched, _SIDE_BY_SIDE)
        arrays = fetch([(record, inner) for record, (_, _, inner) in zip(records, touched)])
        if len(arrays) == 1:
            return arrays[0]
        out = np.empty(shape, self._carrier)
        for place, array in zip(places, arrays):
            out[place] = array
        return out

    def _near(self, box: Box) -> list[Tile]:
        if not box or len(self._pieces) < 2:
            return self._pieces
        ends = [(pick[0], pick[-1]) if isinstance(pick, range) else (pick.min(), pick.max()) for pick in box]
        starts, stops = self._bounds
        near = ((starts <= np.max(ends, axis=1)) & (stops > np.min(ends, axis=1))).all(axis=1)
        return [self._pieces[number] for number in np.flatnonzero(near)]


def _within(pick: Pick, start: int, length: int) -> tuple[slice | np.ndarray, Pick]:
    """Where in a pick the positions that a piece holds are, and where in the piece."""
    if not isinstance(pick, range):
        (found,) = np.nonzero((pick >= start) & (pick < start + length))
        return found, pick[found] - start
    first, after = (start, start + length) if pick.step > 0 else (start + length - 1, start - 1)
    part = slice(len(range(pick.start, first, pick.step)), len(range(pick.start, after, pick.step)))
    inner = pick[part]
    return part, range(inner.start - start, inner.stop - start, inner.step)


def _index(places: list[slice | np.ndarray], shape: Shape) -> tuple[slice | np.ndarray, ...]:
    """The numpy index for their outer product."""
    if sum(isinstance(place, np.ndarray) for place in places) < 2:
        return tuple(places)
    return np.ix_(*(np.arange(length)[place] for place, length in zip(places, shape)))


def _check_tiling(shape: Shape, boxes: list[Box], places: list[tuple[slice | np.ndarray, ...]]) -> None:
    count = sum(math.prod(map(len, box)) for box in boxes)
    if count < math.prod(shape):
        raise FormatError("no piece of the checkpoint holds some of these values; a rank did not save its part")
    if len(boxes) > 1:
        covered = np.zeros(shape, bool)
        for place in places if count == covered.size else ():
            covered[place] = True
        if not covered.all():
            raise FormatError("the pieces of the checkpoint overlap")
