"""From the ranks' flat partitions to whole parameters. No I/O."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._index.encodings.reshape import reshaped
from lazyckpt._index.encodings.tiles import Tiled, concatenated
from lazyckpt._index.records import Record, Shape
from lazyckpt._index.view import View

#: For each rank, its part of each group of parameters.
Partitions = Sequence[Sequence[Record]]
#: The number of a flat tensor, and some of its positions.
_RankSpan = tuple[int, range]


class Misfit(Exception):
    """The partitions are not of the size that the parameters need."""


def cut_by_group(
    partitions: Partitions, shapes: list[dict[str, Shape]], paddings: list[Shape] | None
) -> dict[str, Record]:
    """Stages 1 and 2: a group's parameters lie end to end, and the ranks have consecutive parts of that."""
    if len(partitions[0]) != len(shapes):
        raise Misfit(f"one has {len(shapes)} groups of parameters and the others have {len(partitions[0])}")
    records = {}
    # DeepSpeed pads a group to a multiple of this, and may or may not save the padding.
    multiple = 2 * len(partitions)
    for number, (parts, group) in enumerate(zip(zip(*partitions), shapes)):
        edges, sizes = _edges(parts), list(map(math.prod, group.values()))
        gaps = paddings[number] if paddings else (0,) * len(group)
        if len(gaps) != len(group) or min(gaps, default=0) < 0:
            raise Misfit(f"one has {len(group)} parameters in group {number} and the others have {len(gaps)}")
        needed = sum(sizes) + sum(gaps)
        if needed - sum(gaps[-1:]) > edges[-1] or -needed // multiple != -edges[-1] // multiple:
            raise Misfit(f"group {number} has {needed:,} elements in one and {edges[-1]:,} in the others")
        start = 0
        for (name, shape), size, gap in zip(group.items(), sizes, gaps):
            views = [View.of_box(parts[n], name, (run,)) for n, run in _runs(edges, start, start + size)]
            records[name] = _shaped(views, shape, parts[0])
            start += size + gap
    return records


def cut_by_parameter(partitions: Partitions, shapes: list[dict[str, Shape]]) -> dict[str, Record]:
    """Stage 3: each rank has an equal share of each parameter in turn, and its groups lie end to end."""
    edges = _edges(partitions[0])
    parameters = {name: shape for group in shapes for name, shape in group.items()}
    shares = [-(-math.prod(shape) // len(partitions)) for shape in parameters.values()]
    if sum(shares) != edges[-1]:
        raise Misfit(f"a rank has {sum(shares):,} elements in one and {edges[-1]:,} in the others")
    records = {}
    for (name, shape), share, stop in zip(parameters.items(), shares, itertools.accumulate(shares)):
        records[name] = _from_shares(partitions, _runs(edges, stop - share, stop), shape)
    return records


def from_fragments(fragments: Sequence[Record], shape: Shape) -> Record:
    """A frozen parameter of stage 3, whose shares are tensors of their own."""
    share = -(-math.prod(shape) // len(fragments))
    if any((each.shape, each.dtype.name) != ((share,), fragments[0].dtype.name) for each in fragments):
        raise FormatError(f"the ranks' fragments do not make up its shape {shape}; it may be quantized")
    return _from_shares([[each] for each in fragments], [(0, range(share))], shape)


def _from_shares(partitions: Partitions, runs: list[_RankSpan], shape: Shape) -> Record:
    if 0 in shape:
        return _shaped([], shape, partitions[0][0])
    shares = _Shares(partitions, runs, math.prod(shape))
    return reshaped(Record(shares.dtype, shares.shape, encoding=shares), shape)


class _Shares(Tiled):
    """The same runs of each rank in turn, without the padding at the end.

    A model has too many tiles on hundreds of ranks to make a view of each in advance.
    """

    def __init__(self, partitions: Partitions, runs: list[_RankSpan], size: int) -> None:
        parts = [groups[number] for groups in partitions for number, _ in runs]
        if len({partitions[0][number].dtype.name for number, _ in runs}) > 1:
            raise FormatError("a parameter lies in groups of different types")
        lengths = np.tile([len(run) for _, run in runs], len(partitions))
        edges = np.minimum(np.cumsum([0, *lengths]), size)[:, None]
        super().__init__(parts[0].dtype.native, (size,), parts, edges[:-1], edges[1:])
        self._runs = [run for _, run in runs]

    def tile(self, number: int) -> View:
        length = int(self.stops[number, 0] - self.starts[number, 0])
        return View.of_box(self.parts[number], "", (self._runs[number % len(self._runs)][:length],))


def _shaped(views: list[View], shape: Shape, like: Record) -> Record:
    if not views:
        return Record(like.dtype, shape, like.blob)
    return reshaped(concatenated(views) if len(views) > 1 else views[0], shape)


def _edges(parts: Sequence[Record]) -> list[int]:
    return [0, *itertools.accumulate(part.shape[0] for part in parts)]


def _runs(edges: list[int], start: int, stop: int) -> list[_RankSpan]:
    """Where the elements from `start` to `stop` are, among flat tensors that lie end to end between the edges."""
    numbers = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
    runs = [(n, range(max(start, edges[n]) - edges[n], min(stop, edges[n + 1]) - edges[n])) for n in numbers]
    return [(number, run) for number, run in runs if run]
