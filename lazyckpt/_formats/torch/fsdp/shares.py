"""Reads a pickled DTensor or ShardedTensor: the whole tensor's shape, this rank, and where its values belong."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers.pickle.standard import only
from lazyckpt._formats.torch.fsdp.placements import held_runs, splits_of
from lazyckpt._index.dtypes import DTYPES, DType
from lazyckpt._index.records import Record, Shape, checked_shape
from lazyckpt._index.view import View
from lazyckpt._tree.values import Opaque


class Position(NamedTuple):
    """A rank, and all the ranks that it knows of."""

    rank: int
    world: Sequence[int]


class Share(NamedTuple):
    """One rank's part of one tensor."""

    dtype: DType
    shape: Shape  # of the whole
    #: How the whole is divided, in words on which all of its ranks agree.
    layout: str
    #: Whether the layout says that several ranks hold equal values.
    has_replicas: bool
    tiles: list[tuple[Shape, View]]  # each after its start
    position: Position | None  # `None` for a rank that is not in the tensor's mesh


class _Mesh(NamedTuple):
    shape: Shape
    coordinate: Shape
    position: Position | None


def is_sharded(node: Any) -> bool:
    return type(node) is Opaque and is_sharded_class(node.name) and bool(node.args)


def is_sharded_class(name: str) -> bool:
    return name.startswith("torch.distributed.") and name.endswith((".DTensor", ".ShardedTensor"))


class ShareReader:
    """Reads the shares of one file's tensors, which have a few meshes in common."""

    def __init__(self) -> None:
        self._meshes: dict[Opaque, _Mesh] = {}

    def __call__(self, saved: Opaque) -> Share:
        dtype = DTYPES[str.__str__(saved.args[0])]
        shape = checked_shape(saved.args[1], dtype.itemsize)
        if saved.name.endswith(".DTensor"):
            return self._of_dtensor(_fields(saved), dtype, shape)
        shards, _, group = saved.state[:3]
        tiles = []
        for shard in map(_fields, shards):
            about = _fields(shard["metadata"])
            local = _local(shard["tensor"], dtype, checked_shape(about["shard_sizes"]))
            if local.nbytes:
                tiles.append((checked_shape(about["shard_offsets"], what="offset"), View.whole(local, "")))
        rank, world_size = checked_shape([group.state["global_rank"], group.state["global_world_size"]], what="rank")
        layout = f"a ShardedTensor on {world_size} ranks"
        return Share(dtype, shape, layout, False, tiles, Position(rank, range(world_size)))

    def _of_dtensor(self, fields: dict[str, Any], dtype: DType, shape: Shape) -> Share:
        spec = _fields(fields["_spec"])
        if spec["mesh"] not in self._meshes:
            self._meshes[spec["mesh"]] = _mesh(_fields(spec["mesh"]))
        mesh = self._meshes[spec["mesh"]]
        splits = splits_of(spec, mesh.shape, len(shape))
        words = [f"axis {each.axis}" + (f" in {each.factor} strides" if each.factor > 1 else "") for each in splits]
        words = [f"{text} by dimension {each.mesh_dim}" for text, each in zip(words, splits)]
        layout = f"{', '.join(words) or 'a replica on each rank'} of a mesh of shape {mesh.shape}"
        has_replicas = math.prod(mesh.shape) > math.prod(mesh.shape[each.mesh_dim] for each in splits)
        tiles = []
        if mesh.position is not None and all(held := held_runs(shape, splits, mesh.shape, mesh.coordinate)):
            local = _local(fields["_local_tensor"], dtype, tuple(sum(map(len, runs)) for runs in held))
            for cell in itertools.product(*map(_with_local_runs, held)):
                start, box = tuple(run.start for run, _ in cell), tuple(run for _, run in cell)
                tiles.append((start, View.of_box(local, "", box)))
        return Share(dtype, shape, layout, has_replicas, tiles, mesh.position)


def _with_local_runs(runs: list[range]) -> list[tuple[range, range]]:
    stops = itertools.accumulate(map(len, runs))
    return [(run, range(stop - len(run), stop)) for run, stop in zip(runs, stops)]


def _local(saved: Any, dtype: DType, shape: Shape) -> Record:
    if type(saved) is Opaque:
        raise FormatError(f"its shard is a {saved.name:.200}, and only that class knows its values")
    only(Record, saved)
    if (saved.dtype.name, saved.shape) != (dtype.name, shape):
        raise FormatError(
            f"its shard is {saved.dtype.name} of shape {saved.shape}, "
            f"where its placement calls for {dtype.name} of shape {shape}"
        )
    record: Record = saved
    return record


def _fields(instance: Any) -> dict[str, Any]:
    """An object's attributes, whether they are in a dict or in slots."""
    if type(state := instance.state) is tuple:
        return {**(state[0] or {}), **(state[1] or {})}
    only(dict, state)
    fields: dict[str, Any] = state
    return fields


def _mesh(fields: dict[str, Any]) -> _Mesh:
    """A mesh may be a slice of a root mesh. Up to torch 2.9 it lists its own ranks, and since then the root's."""
    root = _fields(fields["_root_mesh"]) if fields.get("_root_mesh") else fields
    shape = _mesh_shape(fields)
    if fields["_coordinate_on_dim"] is None:
        return _Mesh(shape, (), None)
    coordinate = checked_shape(fields["_coordinate_on_dim"], what="coordinate")
    np.ravel_multi_index(coordinate, shape)  # which raises unless it lies within
    lister = root if "_flatten_rank_map" in root else fields
    world = tuple(lister["_flatten_rank_map" if "_flatten_rank_map" in root else "_flatten_mesh_list"])
    rank = fields.get("_rank")
    if rank is None:
        rank = world[np.ravel_multi_index(tuple(lister["_coordinate_on_dim"]), _mesh_shape(lister))]
    only(int, rank, *world)
    return _Mesh(shape, coordinate, Position(rank, world))


def _mesh_shape(fields: dict[str, Any]) -> Shape:
    if isinstance(ranks := fields.get("mesh", fields.get("_mesh")), Record):
        return ranks.shape
    layout = _fields(fields["_layout"])
    sizes = [_fields(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    # A dimension that was flattened from several may keep their sizes.
    sizes = sizes if isinstance(sizes, tuple | list) else [sizes]
    return checked_shape([size if type(size) is int else math.prod(checked_shape(size)) for size in sizes])
