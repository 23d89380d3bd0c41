"""Reading many tensors at once."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import msgspec

from lazyckpt._api.tensor import LazyTensor
from lazyckpt._batching import batched
from lazyckpt._engine.memory import check_room
from lazyckpt._frameworks.base import Framework, Order, carry_out
from lazyckpt._frameworks.placement import goes_by_name
from lazyckpt._frameworks.table import get_framework, orders_into
from lazyckpt._index.casts import CastRule
from lazyckpt._index.dtypes import DType
from lazyckpt._index.view import View
from lazyckpt._sizes import MIB
from lazyckpt._threads import Background
from lazyckpt._tree.copying import Rebuilder, copy_with_leaves
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.walk import pair

_MAX_BATCH = 256 * MIB  # enough to keep the readers busy, and the first tensor is not kept waiting


class Wanted(msgspec.Struct, gc=False):
    name: str
    view: View
    dtype: DType | None
    placed: Framework | None = None  # the framework for its device, where devices go by name


def wanted(tensors: Iterable[tuple[str, LazyTensor]], framework: Framework, dtype: Any = None) -> list[Wanted]:
    """Settle what type each tensor is to have, and on what device."""
    rule, items = CastRule(dtype), []
    for name, tensor in tensors:
        record = tensor._record
        current = None if framework.keeps_quantized and record.quantized else record.dtype
        items.append(Wanted(name, tensor._view, rule.target(name, tensor, current), framework.placing(name)))
    return items


def read(
    items: Sequence[Wanted], framework: Framework, progress: bool = False, also: Sequence[Order] = (), ties: bool = True
) -> list[Any]:
    """A result for each item, from one plan with the orders in `also`. With `ties`, tied tensors are one object."""
    distinct: dict[Any, int] = {}
    slots: list[int] = []
    firsts: list[Wanted] = []
    for item in items:
        key = (*item.view.identity(), item.dtype, item.placed) if ties else len(slots)
        slots.append(distinct.setdefault(key, len(firsts)))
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

    def size_of(item: Wanted) -> int:
        return framework.size(item.view, item.dtype)

    batches = list(batched(items, size_of, min(max_memory // 2, _MAX_BATCH)))
    ahead: Background[list[Any]] | None = None
    try:
        for batch, following in zip_longest(batches, batches[1:]):
            results = ahead.result() if ahead else read(batch, framework)
            ahead = None
            if following and sum(map(size_of, batch + following)) <= max_memory:
                ahead = Background(partial(read, following, framework))
            results.reverse()
            for item in batch:
                yield item.name, results.pop()
    finally:
        if ahead:
            ahead.cancel()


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
    obj, tensors = copy_with_leaves(obj, LazyTensor)
    names = {}
    if CastRule(dtype).function or goes_by_name(device):
        names = {tensor: name for name, tensor in reversed(name_leaves(obj, leaf=LazyTensor).items())}
    pairs = list(pair(obj, into, LazyTensor, "`into`"))
    targets = dict(reversed(pairs))
    fresh = [tensor for tensor in tensors if tensor not in targets]
    items = wanted(((names.get(tensor, tensor._name), tensor) for tensor in fresh), chosen, dtype)
    orders = orders_into((tensor._view, target) for tensor, target in pairs)
    results = dict(zip(fresh, read(items, chosen, progress, orders)))
    results.update(targets)
    return Rebuilder(lambda leaf: results[leaf] if isinstance(leaf, LazyTensor) else chosen.plain(leaf))(obj)
