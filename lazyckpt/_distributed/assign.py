"""Assigning reads to ranks. Every rank works out the same answer from what all of them want. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt._base.prefetch import batched
from lazyckpt._base.tuning import tuning
from lazyckpt._distributed.boxes import by_takers, hull
from lazyckpt._index.records import Box, Record
from lazyckpt._index.view import blocks


class RecordLayout(NamedTuple):
    """The facts about a record by which the ranks divide it."""

    place: tuple[str, int, int]  # sorts as the files do
    itemsize: int
    axes: tuple[int, ...]  # from the outermost in the file. The positions along that one are called rows
    max_elements: int  # elements in a piece
    is_small: bool  # so that readers of their own rows would read through the other ranks' as well

    @classmethod
    def of(cls, record: Record) -> "RecordLayout":
        first = record
        while first.encoding and first.encoding.parts:
            first = first.encoding.parts[0]
        blob, encoding, shape, strides = first.blob, record.encoding, record.shape, record.byte_strides
        place = (blob.source.name, blob.position(), first.offset) if blob else ("", 0, 0)
        axes = tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] == 1, -strides[axis])))
        max_elements = tuning.group_piece // record.dtype.itemsize
        if encoding:
            is_divided = encoding.divisible and not record.ordered_encodings()
            max_elements = max(1, encoding.batch_size(max_elements) if is_divided else math.prod(shape))
        is_small = record.blob is not None and record.nbytes <= 2 * record.blob.source.costs.gap
        return cls(place, record.dtype.itemsize, axes, max_elements, is_small)


class Want(NamedTuple):
    """A box that one rank wants. The number tells it from that rank's others."""

    rank: int
    number: int
    box: Box


class SharedRead(NamedTuple):
    """A box that one rank reads, for all the wants that it may touch."""

    identity: bytes
    box: Box
    wants: list[Want]
    nbytes: int


def assign(
    layouts: dict[bytes, RecordLayout], wants: dict[bytes, list[Want]], size: int
) -> list[list[list[SharedRead]]]:
    """For each rank, the pieces that it reads in each round. Records that are not worth sharing have none.

    Pieces that the same ranks want are cut into one run for each rank, so that requests stay long.
    """
    by_ranks: dict[tuple[int, ...], list[SharedRead]] = defaultdict(list)
    for identity in sorted(wants, key=lambda identity: layouts[identity].place):
        for piece in _pieces(identity, layouts[identity], wants[identity]):
            by_ranks[_ranks_of(piece.wants)].append(piece)
    shares: list[list[SharedRead]] = [[] for _ in range(size)]
    for ranks, pieces in by_ranks.items():
        total, before = sum(piece.nbytes for piece in pieces), 0
        for piece in pieces:
            shares[ranks[(before + piece.nbytes // 2) * len(ranks) // total]].append(piece)
            before += piece.nbytes
    return [list(batched(share, lambda piece: piece.nbytes, tuning.group_round)) for share in shares]


def _pieces(identity: bytes, layout: RecordLayout, wants: list[Want]) -> Iterator[SharedRead]:
    axes = layout.axes
    if len(_ranks_of(wants)) < 2:
        return
    if not axes or layout.is_small:
        regions = [(_hull_of(wants), wants)]
    else:
        regions = []
        for rows, numbers in by_takers([want.box[axes[0]] for want in wants]):
            takers = [wants[number] for number in numbers]
            regions.append((tuple(rows if n == axes[0] else index for n, index in enumerate(_hull_of(takers))), takers))
        if all(len(_ranks_of(takers)) == 1 for _, takers in regions):
            return  # each rank has rows of its own
    for region, takers in regions:
        for block in blocks(tuple(len(region[axis]) for axis in axes), layout.max_elements):
            box = tuple(index[block[place]] for index, place in zip(region, np.argsort(axes)))
            yield SharedRead(identity, box, takers, math.prod(map(len, box)) * layout.itemsize)


def _ranks_of(wants: Sequence[Want]) -> tuple[int, ...]:
    return tuple(sorted({want.rank for want in wants}))


def _hull_of(wants: Sequence[Want]) -> Box:
    return tuple(map(hull, zip(*(want.box for want in wants))))
