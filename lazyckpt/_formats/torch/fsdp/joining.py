"""From the ranks' files to whole tensors."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._base.messages import listed
from lazyckpt._base.threads import run_parallel
from lazyckpt._base.warnings import warn
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.torch import ranks
from lazyckpt._formats.torch.fsdp.shares import Share, ShareReader, is_sharded, is_sharded_class
from lazyckpt._index.encodings.tiles import as_record, tiled
from lazyckpt._index.records import Blob, Index, Record, Shape
from lazyckpt._index.view import View
from lazyckpt._storage.location import Location
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.nodes import TensorLeaf
from lazyckpt._tree.values import Opaque

#: Entries beside the tensors that tell which step a file is of.
_COUNTERS = ("step", "global_step", "global_steps", "iteration", "epoch")


class _Sharded(TensorLeaf):
    """Takes the place of a DTensor or ShardedTensor in a tree, so that it gets one name and its insides get none."""

    def __init__(self, saved: Opaque) -> None:
        self.saved: Opaque | None = saved


class _Marker(Rebuilder):
    def _copy(self, node: Any) -> Any:
        return _Sharded(node) if is_sharded(node) else super()._copy(node)


class _Rank:
    """A file with sharded tensors in it."""

    def __init__(self, file: ranks.RankFile, limits: Limits) -> None:
        self.file = file
        file.tree = _Marker(lambda leaf: leaf)(file.tree)
        self.leaves: dict[str, Any] = name_leaves(file.tree, limits, file.pickle_size)
        self.shares: dict[str, Share] = {}
        read, done = ShareReader(), dict[_Sharded, Share]()
        for name, leaf in self.leaves.items():
            if isinstance(leaf, _Sharded):
                if leaf.saved is not None:
                    with blame(None, name), ranks.expecting("a DTensor or ShardedTensor as torch writes it"):
                        done[leaf] = read(leaf.saved)
                    leaf.saved = None  # hundreds of ranks' descriptions would take much memory
                self.shares[name] = done[leaf]
        positions = {id(each.position): each.position for each in self.shares.values() if each.position}.values()
        if len(numbers := {each.rank for each in positions}) != 1:
            raise FormatError("its tensors do not say which one rank it is of")
        (self.number,) = numbers
        self.worlds = {each.world for each in positions}

    def counters(self) -> dict[str, Any]:
        tree = self.file.tree if isinstance(self.file.tree, dict) else {}
        return {repr(key): tree[key] for key in _COUNTERS if type(tree.get(key)) is int}


def join_files(locations: Sequence[Location], limits: Limits) -> Index:
    by_number = _find_ranks(locations, limits)
    ordered = [by_number[number] for number in sorted(by_number)]
    holders = defaultdict(list)
    for rank in ordered:
        for name in rank.leaves:
            holders[name].append(rank)
    joiner, records = _Joiner(), {}
    for name, holding in holders.items():
        with blame(None, name):
            records[name] = joiner.join(name, holding)
    remarks: tuple[str, ...] = ()
    if joiner.unequal:
        names = listed(list(joiner.unequal))
        remarks = (f"the ranks hold different values of {names}; those of the lowest rank are given",)
        warn(f"{locations[0].parent().name}: {remarks[0]}")

    first = ordered[0]
    tree = msgspec.UNSET  # the stages of a pipeline each have their own names, and so no one structure
    if len(first.leaves) == len(records):
        wholes = {id(leaf): records[name] for name, leaf in first.leaves.items()}
        tree = Rebuilder(lambda leaf: wholes.get(id(leaf), leaf))(first.file.tree)
    files = [rank.file for rank in ordered]
    metadata = {"world_size": len(ordered)}
    return ranks.index_of("torch-ranks", records, files, tree=tree, metadata=metadata, remarks=remarks)


def _find_ranks(locations: Sequence[Location], limits: Limits) -> dict[int, _Rank]:
    """The model's files by rank, once it is certain that they are all there and belong together."""
    damaged: list[FormatError] = []

    def load(location: Location) -> _Rank | None:
        try:
            file = ranks.load(location, limits)
        except IsADirectoryError:
            return None
        except FormatError as error:
            damaged.append(error)  # which matters only if a rank turns out to be missing
            return None
        with blame(location.name):
            return _Rank(file, limits) if any(map(is_sharded_class, file.globals)) else None

    found = [rank for rank in run_parallel(load, locations, CONCURRENT_FILES) if rank]
    found = [rank for rank in found if not _is_optimizer(rank.file.tree)] or found
    if not found:
        raise damaged[0] if damaged else FormatError("no file in the folder has a DTensor or a ShardedTensor")
    by_number: dict[int, _Rank] = {}
    for rank in found:
        if (other := by_number.setdefault(rank.number, rank)) is not rank:
            difference = f"both are of rank {rank.number}; put each checkpoint in a folder of its own"
            raise ranks.of_different_runs(other.file.name, rank.file.name, difference)
    ranks.check_agree([(rank.file, rank.counters()) for rank in found])
    ranks.check_agree([(rank.file, _descriptions(rank)) for rank in found])
    try:
        for world in {world for rank in found for world in rank.worlds}:
            ranks.check_present(world, by_number)
    except FormatError as missing:
        if damaged:
            raise FormatError(f"{missing}, unless it is this one: {damaged[0]}") from None
        raise
    return by_number


def _is_optimizer(tree: Any) -> bool:
    return isinstance(tree, dict) and "state" in tree and "param_groups" in tree


def _descriptions(rank: _Rank) -> dict[str, str]:
    described = {}
    for name, leaf in rank.leaves.items():
        share = rank.shares.get(name)
        whole, layout = (share, f", as {share.layout}") if share else (leaf, "")
        described[f"tensor {name!r}"] = f"{whole.dtype.name} {whole.shape}{layout}"
    return described


class _Joiner:
    def __init__(self) -> None:
        #: The names of tensors that several ranks hold, with values that differ though nothing says that they cannot.
        self.unequal: dict[str, None] = {}
        self._made: dict[Any, Record] = {}  # by their tiles, so that tied tensors stay tied

    def join(self, name: str, holders: list[_Rank]) -> Record:
        first = holders[0]
        if (share := first.shares.get(name)) is None:
            plain: Record = first.leaves[name]
            if any(_differ(plain, other.leaves[name]) for other in holders[1:]):
                self.unequal[name] = None
            return plain
        tiles: dict[tuple[Shape, Shape], tuple[_Rank, View]] = {}
        for rank in holders:
            for start, view in rank.shares[name].tiles:
                owner, kept = tiles.setdefault((start, view.shape), (rank, view))
                if kept is not view and _differ(kept.record, view.record):
                    if share.has_replicas:
                        raise ranks.of_different_runs(owner.file.name, rank.file.name, "their replicas of it differ")
                    self.unequal[name] = None
        views, starts = [view for _, view in tiles.values()], [start for start, _ in tiles]
        if 0 in share.shape:
            return Record(share.dtype, share.shape, Blob(first.file.source, 0, 0))
        if sum(view.size for view in views) < math.prod(share.shape):
            names = listed([rank.file.name for rank in holders])
            raise FormatError(f"only a part of it is in {names}; the other files are of different runs")
        key = (share.shape, *starts, *(view.identity() for view in views))
        if key not in self._made:
            with ranks.expecting("made of shards that fit its shape"):
                is_whole = len(views) == 1 and views[0].shape == share.shape
                self._made[key] = as_record(views[0]) if is_whole else tiled(share.shape, views, starts)
        return self._made[key]


def _differ(first: Record, second: Record) -> bool:
    """Whether the zips' checksums prove that two tensors of one shape differ. No data is read."""
    if first.strides != second.strides or not all(
        each.blob and each.blob.size == each.nbytes for each in (first, second)
    ):
        return False
    return any(one.digest != other.digest for one, other in zip(first.checksums(), second.checksums()))
