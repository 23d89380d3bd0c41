"""Reading many tensors at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from lazyckpt._api.tensor import LazyTensor
from lazyckpt._engine.memory import check_room
from lazyckpt._frameworks.base import Framework, Order, carry_out
from lazyckpt._frameworks.placement import goes_by_name
from lazyckpt._frameworks.table import get_framework, orders_into
from lazyckpt._index.dtypes import DType, parse_dtype
from lazyckpt._index.view import View
from lazyckpt._limits import Limits
from lazyckpt._sizes import MIB
from lazyckpt._threads import Background
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.names import children, name_leaves

_MAX_BATCH = 256 * MIB  # enough to keep the readers busy, and the first tensor is not kept waiting


class Wanted(msgspec.Struct, gc=False):
    name: str
    view: View
    dtype: DType | None
    placed: Framework | None = None  # the framework for its device, where devices go by name


def is_function(dtype: Any) -> bool:
    return callable(dtype) and not isinstance(dtype, type)


def wanted(tensors: Iterable[tuple[str, LazyTensor]], framework: Framework, dtype: Any) -> list[Wanted]:
    """Settle what type each tensor is to have, and on what device."""
    placing = framework.placing
    if is_function(dtype):
        chosen = ((name, tensor, dtype(name, tensor)) for name, tensor in tensors)
        return [Wanted(n, t._view, None if each is None else parse_dtype(each), placing(n)) for n, t, each in chosen]
    target = None if dtype is None else parse_dtype(dtype)
    return [
        Wanted(name, t._view, target if target and framework.is_castable_float(t._record) else None, placing(name))
        for name, t in tensors
    ]


def read(
    items: Sequence[Wanted], framework: Framework, progress: bool = False, also: Sequence[Order] = ()
) -> list[Any]:
    """A result for each item, from one plan with the orders in `also`. Tied tensors are read once, as one object."""
    distinct: dict[Any, int] = {}
    slots: list[int] = []
    firsts: list[Wanted] = []
    for item in items:
        slots.append(distinct.setdefault((*item.view.identity(), item.dtype, item.placed), len(firsts)))
        if slots[-1] == len(firsts):
            item.view.check_readable()
            firsts.append(item)
    del distinct
    sizes = [framework.size(each.view, each.dtype) if (each.placed or framework).on_host else 0 for each in firsts]
    check_room([item.view for item in firsts], sizes)
    orders = [(item.placed or framework).order(item.view, item.dtype) for item in firsts]
    results = carry_out([*orders, *also], progress)
    return [results[slot] for slot in slots]


def stream(items: Sequence[Wanted], framework: Framework, max_memory: int) -> Iterator[tuple[str, Any]]:
    """Hands out one batch while the next is read, provided that both fit in `max_memory`."""
    batches = _batches(items, framework, min(max_memory // 2, _MAX_BATCH))
    ahead: Background[list[Any]] | None = None
    try:
        for n, (batch, size) in enumerate(batches):
            results = ahead.result() if ahead else read(batch, framework)
            ahead = None
            if n + 1 < len(batches) and size + batches[n + 1][1] <= max_memory:
                ahead = Background(lambda following=batches[n + 1][0]: read(following, framework))  # type: ignore[misc]
            results.reverse()
            for item in batch:
                yield item.name, results.pop()
    finally:
        if ahead:
            ahead.cancel()


def _batches(items: Sequence[Wanted], framework: Framework, most: int) -> list[tuple[list[Wanted], int]]:
    batches: list[tuple[list[Wanted], int]] = []
    for item in items:
        size = framework.size(item.view, item.dtype)
        if batches and batches[-1][1] + size <= most:
            batches[-1][0].append(item)
            batches[-1] = batches[-1][0], batches[-1][1] + size
        else:
            batches.append(([item], size))
    return batches


def materialize(
    obj: Any,
    framework: str = "numpy",
    *,
    device: Any = None,
    dtype: Any = None,
    into: Any = None,
    progress: bool = False,
) -> Any:
    """A copy of a nested structure with every lazy tensor read, all in one plan.

    `into` is a matching structure of writable arrays or tensors, which are filled and take the lazy
    tensors' places in the result. Where it has `None`, new memory is used.
    """
    chosen = get_framework(framework, device)
    tensors: list[LazyTensor] = []

    def collect(leaf: Any) -> Any:
        if isinstance(leaf, LazyTensor):
            tensors.append(leaf)
        return leaf

    obj = Rebuilder(collect)(obj)  # a copy that holds still: a Checkpoint makes its tensors anew on each look
    names = {}
    if is_function(dtype) or goes_by_name(device):
        named = name_leaves(obj, Limits(max_depth=None, max_tensors=None), leaf=LazyTensor)
        names = {tensor: name for name, tensor in reversed(named.items())}
    pairs = [] if into is None else list(_pair(obj, into, "", set()))
    targets = dict(reversed(pairs))
    fresh = [tensor for tensor in tensors if tensor not in targets]
    items = wanted(((names.get(tensor, tensor._name), tensor) for tensor in fresh), chosen, dtype)
    orders = orders_into((tensor._view, target) for tensor, target in pairs)
    results = dict(zip(fresh, read(items, chosen, progress, orders)))
    results.update(targets)
    return Rebuilder(lambda leaf: results[leaf] if isinstance(leaf, LazyTensor) else chosen.plain(leaf))(obj)


def _pair(node: Any, target: Any, path: str, walking: set[int]) -> Iterator[tuple[LazyTensor, Any]]:
    if target is None or id(node) in walking:
        return
    if isinstance(node, LazyTensor):
        yield node, target
    elif (items := children(node)) is not None:
        offered = dict(children(target) or ())
        if isinstance(node, Mapping) and isinstance(target, Mapping):
            offered.update({label: target[key] for (label, _), key in zip(children(node) or (), node) if key in target})
        for label, item in items:
            if label in offered:
                yield from _pair(item, offered.pop(label), f"{path}{label}.", walking | {id(node)})
            elif name_leaves(item, Limits(max_depth=None, max_tensors=None), leaf=LazyTensor):
                raise ValueError(f"`into` has nothing for {path + label!r}")
        if unfilled := [label for label, item in offered.items() if hasattr(item, "shape")]:
            raise ValueError(f"`into` has {path + unfilled[0]!r}, and there is no tensor to fill it")
