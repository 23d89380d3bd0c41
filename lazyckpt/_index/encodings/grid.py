"""A tensor that is stored as a regular grid of chunks, each of which is compressed by itself."""

import heapq
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product, repeat
from operator import itemgetter

import msgspec
import numpy as np
from msgspec.structs import replace

from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.sizes import MIB
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import AxisIndex, Blob, Box, Encoding, Fetch, Record, Shape

#: A chunk's number along each axis.
Cell = tuple[int, ...]
#: Along one axis: where the positions that a chunk holds are in the index, and in the chunk.
Cut = tuple[slice | np.ndarray, AxisIndex]

# A chunk is decoded whole, however little of it is wanted. Beyond the first size, its tensor must be large too.
_ANY_CHUNK, _MAX_CHUNK = 128 * MIB, 4096 * MIB
_MAX_BATCH, _MAX_MAX_BATCH = 16 * MIB, 48 * MIB


class Chunk(msgspec.Struct, gc=False):
    """Where a chunk's bytes are. The format has checked that they lie within the blob, and that there are some."""

    blob: Blob
    offset: int
    size: int
    is_plain: bool = False  # they are the elements in C order, as the grid's type stores them
    skipped: int = 0  # for `decode_chunk`: a bit for each codec that this chunk was stored without


class Grid(Encoding):
    """A format says how to find chunks and how to decode one. The engine does the rest, in its own threads.

    A chunk on the edge is stored at full size. `index` is what describes the grid, and stands as the one part.
    """

    #: Whether every chunk is known to have been written, so that `find` raises for an absent one.
    is_complete = False

    def __init__(
        self,
        index: Record,
        dtype: DType,
        shape: Shape,
        chunk_shape: Shape,
        group_shape: Shape,
        fill_value: np.ndarray,
        limits: Limits,
    ) -> None:
        self.parts = (index,)
        self.dtype = dtype
        self.shape = shape
        self.chunk_shape = chunk_shape
        #: How many chunks along each axis are found together, as those of one shard are.
        self.group_shape = group_shape
        #: The fill value of absent chunks, in the type's storage dtype and with no axes.
        self.fill_value = fill_value
        self.limits = limits

    @abstractmethod
    def find(self, cells: Sequence[Cell]) -> Sequence[Chunk | None]:
        """Some chunks of one group, with `None` for those that are absent. It may read, and starts no threads."""

    @abstractmethod
    def decode_chunk(self, chunk: Chunk, data: np.ndarray) -> np.ndarray:
        """A chunk's values in their storage dtype, in either byte order, from bytes that it must leave as they are.

        It stops with a `FormatError` rather than make much more than `chunk_nbytes`.
        """

    def confirm(self) -> None:
        """After a read: raise if the chunks that were found, or missed, may no longer have been this tensor's."""

    @property
    def chunk_nbytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        return fetch([(Record(self.dtype, self.shape, encoding=self), box)])[0]

    def batch_size(self, usual: int) -> int:
        """Whole rows of chunks, so that no chunk is cut and decoded twice, unless one row takes too much memory."""
        shape, chunk, itemsize = self.shape, self.chunk_shape, self.dtype.itemsize
        row = max(1, math.prod(map(min, shape[:1], chunk[:1])) * math.prod(shape[1:]))
        if row * itemsize > _MAX_MAX_BATCH:
            return max(_MAX_MAX_BATCH // itemsize, math.prod(map(min, shape, chunk)))
        max_elements = min(4 * usual, _MAX_BATCH // itemsize)  # more than usual, to have chunks for several threads
        return max(1, max_elements // row) * row

    def stored(self) -> tuple[Record, ...]:
        return ()

    def check_readable(self) -> None:
        usual = min(max(_ANY_CHUNK, 4 * math.prod(self.shape) * self.dtype.itemsize), _MAX_CHUNK)
        limits = replace(self.limits, max_tensor_bytes=self.limits.max_tensor_bytes or usual)
        enforce(limits, "max_tensor_bytes", self.chunk_nbytes, "the size of a chunk")


class Touched:
    """The chunks that some boxes of one grid touch. They are listed as they are needed, since there may be millions."""

    def __init__(self, grid: Grid, boxes: Iterable[Box]) -> None:
        # For each box and axis: the cuts by the number of the group, and then by that of the chunk.
        self._cuts = [list(map(_cut_axis, box, grid.chunk_shape, grid.group_shape)) for box in boxes]
        #: A chunk counts once for each box that touches it.
        self.count = sum(math.prod(sum(map(len, axis.values())) for axis in axes) for axes in self._cuts)

    def groups(self) -> Iterator[tuple[Cell, list[int]]]:
        """Yield each group once, with the numbers of the boxes that touch it."""
        each = (zip(product(*axes), repeat(number)) for number, axes in enumerate(self._cuts))
        for group, pairs in groupby(heapq.merge(*each), itemgetter(0)):
            yield group, [number for _, number in pairs]

    def chunks(self, group: Cell, numbers: list[int]) -> dict[Cell, list[tuple[int, tuple[Cut, ...]]]]:
        """For each chunk of what `groups` gave: the boxes that touch it, each with a cut for each axis."""
        found: dict[Cell, list[tuple[int, tuple[Cut, ...]]]] = {}
        for number in numbers:
            axes = [axis[along] for axis, along in zip(self._cuts[number], group)]
            for cell, cuts in zip(product(*axes), product(*(axis.values() for axis in axes))):
                found.setdefault(cell, []).append((number, cuts))
        return found


def _cut_axis(index: AxisIndex, length: int, in_group: int) -> dict[int, dict[int, Cut]]:
    """The keys ascend."""
    cuts: Iterable[tuple[int, Cut]]
    if isinstance(index, range):
        forward = index if index.step > 0 else index[::-1]
        skips = forward.step > length
        numbers = (at // length for at in forward) if skips else range(forward[0] // length, forward[-1] // length + 1)
        cuts = ((number, _cut_range(index, number * length, length)) for number in numbers)
    else:
        order = np.argsort(index // length, kind="stable")
        found, starts = np.unique(index[order] // length, return_index=True)
        cuts = zip(found.tolist(), ((places, index[places] % length) for places in np.split(order, starts[1:])))
    groups: dict[int, dict[int, Cut]] = {}
    for number, cut in cuts:
        groups.setdefault(number // in_group, {})[number] = cut
    return groups


def _cut_range(index: range, start: int, length: int) -> Cut:
    first, after = (start, start + length) if index.step > 0 else (start + length - 1, start - 1)
    part = slice(
        len(range(index.start, first, index.step)), min(len(index), len(range(index.start, after, index.step)))
    )
    inner = index[part]
    return part, range(inner.start - start, inner.stop - start, inner.step)
