"""The positions of a DTensor that a rank holds, from its placements and its coordinate in the mesh."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazyckpt._base.errors import FormatError
from lazyckpt._index.records import Shape

_MAX_RUNS = 4096  # that strided placements may cut one rank's share into


class Split(NamedTuple):
    """One dimension of the mesh divides one axis of the tensor.

    With a `factor` over 1, torch first cuts the axis into that many parts, and divides each of those.
    """

    mesh_dim: int
    axis: int
    factor: int


def splits_of(spec: dict[str, Any], mesh_shape: Shape, rank: int) -> list[Split]:
    """The splits, in the order in which they apply. `spec` is a `DTensorSpec`'s state, for a tensor of `rank` axes."""
    splits = []
    for mesh_dim, (placement, _) in enumerate(zip(spec["placements"], mesh_shape, strict=True)):
        kind = placement.name.rpartition(".")[2]
        if kind in ("Shard", "_StridedShard"):
            factor = placement.state["split_factor"] if kind == "_StridedShard" else 1
            if type(factor) is not int or factor < 1:
                raise ValueError
            splits.append(Split(mesh_dim, range(rank)[placement.state["dim"]], factor))
        elif "Partial" in kind:
            raise FormatError(
                f"its placement is {kind:.40}, so the ranks hold terms that were not yet reduced; "
                "redistribute it before saving"
            )
        elif kind != "Replicate":
            raise FormatError(f"its placement is {placement.name:.200}, which is not known")
    if math.prod(split.factor for split in splits) > _MAX_RUNS:
        raise FormatError(f"its strided placements cut a shard into more than {_MAX_RUNS:,} runs")
    if any(split.factor > 1 for split in splits):
        return (spec.get("use_strided_shard_as_shard_order", True) and _as_order(splits, mesh_shape)) or splits
    if order := [mesh_dim for entry in spec.get("shard_order") or () for mesh_dim in entry.args[1]]:
        splits.sort(key=lambda split: order.index(split.mesh_dim))
    return splits


def _as_order(splits: list[Split], mesh_shape: Shape) -> list[Split] | None:
    """Plain splits in another order, if the factors only say that later dimensions of the mesh were applied first.

    That is how FSDP marks a tensor that tensor parallelism had already divided.
    """
    orders: dict[int, list[Split]] = {}
    for split in reversed(splits):
        order = orders.setdefault(split.axis, [])
        parts = [math.prod(mesh_shape[each.mesh_dim] for each in order[:count]) for count in range(len(order) + 1)]
        if split.factor not in parts:
            return None
        order.insert(parts.index(split.factor), split._replace(factor=1))
    return list(itertools.chain.from_iterable(orders.values()))


def held_runs(shape: Shape, splits: Sequence[Split], mesh_shape: Shape, coordinate: Shape) -> list[list[range]]:
    """For each axis, the runs of positions that lie end to end in the rank's own tensor."""
    held = [[range(length)] if length else [] for length in shape]
    for mesh_dim, axis, factor in splits:
        everything = range(sum(map(len, held[axis])))
        parts = (_chunk(everything, factor, number) for number in range(factor))
        kept = [_chunk(part, mesh_shape[mesh_dim], coordinate[mesh_dim]) for part in parts]
        held[axis] = [run for part in kept if part for run in _taken(held[axis], part)]
    return held


def _chunk(positions: range, count: int, number: int) -> range:
    """Divide as `torch.chunk` does, so the last chunks may be short or empty."""
    size = -(-len(positions) // count)
    return positions[number * size : (number + 1) * size]


def _taken(runs: list[range], wanted: range) -> list[range]:
    """A slice of runs that lie end to end."""
    starts = itertools.accumulate(map(len, runs), initial=0)
    cut = (run[max(0, wanted.start - start) : max(0, wanted.stop - start)] for run, start in zip(runs, starts))
    return list(filter(None, cut))
