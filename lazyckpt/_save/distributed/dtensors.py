"""Tensors whose values are spread over the ranks, as records that a writer reads like any others."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.threads import wait_for
from lazyckpt._distributed.boxes import Overlap, Places, by_takers, overlap
from lazyckpt._distributed.group import Group, Part
from lazyckpt._frameworks.bits import as_bits
from lazyckpt._frameworks.torch.dtensors import is_distributed
from lazyckpt._index.records import Box, Encoding, Fetch, Record, as_numpy_index
from lazyckpt._index.view import View
from lazyckpt._save.distributed.agreement import check_agreement
from lazyckpt._save.distributed.parts import HeldPart
from lazyckpt._save.tensor import GivenTensor
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.nodes import TensorLeaf, tensor_types


class BoxRequest(NamedTuple):
    name: str
    box: Box


class Gathered(Encoding):
    """A tensor whose values are requested from the ranks that hold them."""

    parts = ()

    def __init__(self, name: str, ask: Callable[[BoxRequest], np.ndarray]) -> None:
        self.name = name
        self._ask = ask

    def batch_size(self, usual: int) -> int:
        return max(usual, 1 << 21)  # each one waits for a round of messages

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        return self._ask(BoxRequest(self.name, box))


class DistributedTensors:
    """The tensors of one save, on one rank. Writers ask for values in their threads, and one thread answers.

    With `plain`, dense tensors that are not distributed count too, as held by rank 0.
    """

    def __init__(self, obj: Any, group: Group, plain: bool, on_request: Callable[[], None]) -> None:
        self._group = group
        self._on_request = on_request
        self._asked: deque[tuple[BoxRequest, Future[np.ndarray]]] = deque()
        self._taken: list[tuple[BoxRequest, Future[np.ndarray]]] = []
        obj = Rebuilder(lambda leaf: leaf)(obj)
        tensors = name_leaves(obj, leaf=tensor_types())
        found = {name: _part_of(name, tensor, plain, group.rank) for name, tensor in tensors.items()}
        self._parts = {name: part for name, part in found.items() if part is not None}
        group.check_same("saving", {f"tensor {name!r}": _described(tensors[name], found[name]) for name in tensors})
        check_agreement(obj, tensors, group)

        # A tensor is tied to another if its part is so on every rank.
        firsts: dict[Any, str] = {}
        mine = {
            name: None if part.box is None else (part.box, firsts.setdefault(_memory_of(name, part), name))
            for name, part in self._parts.items()
        }
        by_rank = group.gather("describing shards", mine)
        #: The distinct boxes of each tensor, each with the ranks that hold it.
        self._holders: dict[str, list[tuple[Box, list[int]]]] = {}
        self.encodings: dict[str, Gathered] = {}
        by_tie: dict[Any, Gathered] = {}
        lazy = {}
        for name, part in self._parts.items():
            whole, held = part.whole, [each[name] for each in by_rank]
            self._holders[name] = _holders(name, whole, [each and each[0] for each in held])
            tie = whole.shape, *(each and (each[1], View.of_box(whole, name, each[0]).part()) for each in held)
            self.encodings[name] = Gathered(name, self._ask)
            encoding = by_tie.setdefault(tie if any(held) else name, self.encodings[name])
            lazy[id(tensors[name])] = LazyTensor(replace(whole, encoding=encoding), name)
        #: The structure, with a lazy tensor in place of each distributed one.
        self.tree = Rebuilder(lambda leaf: lazy.get(id(leaf), leaf), keys=True)(obj)

    def _ask(self, request: BoxRequest) -> np.ndarray:
        future: Future[np.ndarray] = Future()
        self._asked.append((request, future))
        self._on_request()
        return wait_for(future)

    def take_requests(self) -> list[BoxRequest]:
        """The requests that this rank's writer has made since the last call."""
        self._taken = [self._asked.popleft() for _ in range(len(self._asked))]
        return [request for request, _ in self._taken]

    def answer(self, requests: Sequence[Sequence[BoxRequest]]) -> None:
        """All ranks call this together, with what `take_requests` gave on each."""
        group = self._group
        sends: list[list[Part]] = [[] for _ in range(group.size)]
        receives: list[list[Part]] = [[] for _ in range(group.size)]
        results = []
        for receiver, theirs in enumerate(requests):
            for name, box in theirs:
                part = self._parts[name]
                storage_dtype = part.whole.dtype.storage_dtype
                if receiver == group.rank:
                    results.append(np.empty(tuple(map(len, box)), storage_dtype))
                for held, ranks in self._holders[name]:
                    sender = receiver if receiver in ranks else ranks[receiver % len(ranks)]
                    if group.rank in (receiver, sender) and (common := overlap(box, held)):
                        if sender == group.rank:
                            sends[receiver].append(
                                Part(common.shape, storage_dtype, partial(_take, part.values, common))
                            )
                        if receiver == group.rank:
                            put = partial(_put, results[-1], common.in_wanted)
                            receives[sender].append(Part(common.shape, storage_dtype, put))
        group.exchange(sends, receives)
        for (_, future), result in zip(self._taken, results):
            if future.set_running_or_notify_cancel():
                future.set_result(result)
        self._taken = []


def _part_of(name: str, tensor: Any, plain: bool, rank: int) -> HeldPart | None:
    if isinstance(tensor, HeldPart):
        return tensor
    if is_distributed(tensor):
        return HeldPart.of_distributed(name, tensor)
    if plain and not isinstance(tensor, TensorLeaf) and (whole := GivenTensor(name, tensor)).view is None:
        return HeldPart.of_plain(whole, is_held=rank == 0)
    return None


def _described(tensor: Any, part: HeldPart | None) -> str:
    return f"{part.whole.dtype.name} of shape {part.whole.shape}" if part else f"of shape {tuple(tensor.shape)}"


def _memory_of(name: str, part: HeldPart) -> Any:
    return GivenTensor(name, part.values).identity


def _holders(name: str, whole: Record, boxes: list[Box | None]) -> list[tuple[Box, list[int]]]:
    distinct: dict[Any, tuple[Box, list[int]]] = {}
    for rank, box in enumerate(boxes):
        if box is not None:
            distinct.setdefault(View.of_box(whole, name, box).part(), (box, []))[1].append(rank)
    held = [box for box, _ in distinct.values()]
    if sum(math.prod(map(len, box)) for box in held) != math.prod(whole.shape) or _any_overlap(held):
        raise ValueError(
            f"the ranks of the group do not hold each element of {name!r} once; pass a group that has all the ranks "
            "of its mesh, and place it alike on each"
        )
    return list(distinct.values())


def _any_overlap(boxes: list[Box]) -> bool:
    """Boxes are apart if, along each axis, any two indices are the same or have nothing in common."""
    for indices in zip(*boxes):
        distinct = {index if isinstance(index, range) else index.tobytes(): index for index in indices}
        if any(len(takers) > 1 for _, takers in by_takers(list(distinct.values()))):
            return True
    return False


def _take(values: Any, common: Overlap, out: np.ndarray) -> None:
    np.copyto(out, as_bits(values[as_numpy_index(common.in_held)]))


def _put(result: np.ndarray, places: Places, values: np.ndarray) -> None:
    result[as_numpy_index(places)] = values
