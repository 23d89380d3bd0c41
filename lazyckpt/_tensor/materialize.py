"""Reading many tensors at once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from lazyckpt._base.prefetch import batched, prefetch
from lazyckpt._base.sizes import MIB
from lazyckpt._distributed import execute_in, joining
from lazyckpt._engine.memory import check_room
from lazyckpt._engine.paging import page_in
from lazyckpt._frameworks.base import Framework, Mapped, ReadTask
from lazyckpt._frameworks.placement import goes_by_name
from lazyckpt._frameworks.registry import get_framework, kinds_of, rows_by, tasks_into
from lazyckpt._index.cast_rule import CastRule
from lazyckpt._index.dtypes import DType
from lazyckpt._index.view import View
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.copying import Rebuilder, copy_with_leaves
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.walk import pair

if TYPE_CHECKING:
    from lazyckpt._distributed.group import Group

_PLACE = ("record.offset", "record.blob")
_MAX_BATCH = 256 * MIB  # enough to keep the readers busy, and the first tensor is not kept waiting


class ReadSpec(NamedTuple):
    """The results of a load, as columns: each one's view, its type if it is cast, and the framework for its device."""

    views: list[View]
    dtypes: list[DType | None]
    frameworks: list[Framework]

    def take(self, rows: Sequence[int]) -> "ReadSpec":
        views, dtypes, frameworks = self
        return ReadSpec([views[row] for row in rows], [dtypes[row] for row in rows], [frameworks[row] for row in rows])


def wanted(
    tensors: Iterable[tuple[str, LazyTensor]], framework: Framework, dtype: Any = None, views: list[View] | None = None
) -> ReadSpec:
    """Decide each tensor's dtype and device. Pass the tensors' `views` if they are at hand."""
    rule = CastRule(dtype)
    if views is not None and dtype is None and not framework.goes_by_name:
        return ReadSpec(views, [None] * len(views), [framework] * len(views))
    items = ReadSpec([], [], [])
    tensors = list(tensors)
    records = (tensor._record for _, tensor in tensors)
    types = [None if framework.keeps_quantized and record.quantized else record.dtype for record in records]
    rule.look_at((name, current) for (name, _), current in zip(tensors, types))
    for (name, tensor), current in zip(tensors, types):
        items.views.append(tensor._view)
        items.dtypes.append(rule.target(name, tensor, current))
        items.frameworks.append(framework.placing(name))
    return items


def read(
    items: ReadSpec,
    progress: bool = False,
    also: Sequence[ReadTask] = (),
    ties: bool = True,
    group: "Group | None" = None,
    also_for: Iterable[View] = (),
    copy: bool = True,
) -> list[Any]:
    """A result for each item, from one plan with the tasks in `also`. With `ties`, tied tensors are one object.

    The ranks of a `group` share the reading, and must have the same items, and tasks for the same views, `also_for`.
    Without `copy`, the results that can be are maps of their files.

    A model has many tensors and few kinds of them, so Python decides how to read once for each kind.
    """
    kinds = [_Batch(items, rows, ties) for rows in rows_by(kinds_of(items.views), items.dtypes, items.frameworks)]
    for kind in kinds:
        kind.views[0].check_readable()
        if not copy:
            kind.map()
    copied = [kind for kind in kinds if kind.views]
    on_host = (kind for kind in copied if kind.framework.on_host)
    needs = [(kind.views[0], kind.framework.size(kind.views[0], kind.dtype), len(kind.views)) for kind in on_host]
    check_room(needs)
    tasks = [kind.framework.read_task(kind.views, kind.dtype) for kind in copied]
    if maps := [array for kind in kinds for _, array in kind.mapped.values()]:
        page_in(maps, sum(size * count for _, size, count in needs), progress)
        progress = progress and bool(tasks or also)
    copies = dict(zip(copied, execute_in(group, [*tasks, *also], chain(items.views, also_for), progress)))
    results: dict[int, Any] = {}
    for kind in kinds:
        results.update(kind.results(copies.get(kind, ())))
    return list(map(results.__getitem__, range(len(results))))


class _Batch:
    """Items that differ only in where their records lie. `views` has one for each result that is to be read."""

    def __init__(self, items: ReadSpec, rows: list[int], ties: bool) -> None:
        self.rows = rows
        self.dtype, self.framework = items.dtypes[rows[0]], items.frameworks[rows[0]]
        self.views = list(map(items.views.__getitem__, rows))
        self.mapped: Mapped = {}
        self.result_of_row: Sequence[int] = range(len(rows))
        if ties and len(rows) > 1 and self._may_be_tied():
            firsts: dict[Any, tuple[int, View]] = {}
            self.result_of_row = [firsts.setdefault(view.identity(), (len(firsts), view))[0] for view in self.views]
            self.views = [view for _, view in firsts.values()]

    def map(self) -> None:
        """Map what can be mapped, and leave the rest in `views`."""
        self.mapped = self.framework.map(self.views, self.dtype)
        self.views = [view for position, view in enumerate(self.views) if position not in self.mapped]

    def results(self, copies: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Each row with its result, given the results for `views`."""
        made = copies
        if self.mapped:
            rest, count = iter(copies), len(self.mapped) + len(copies)
            made = [self.mapped[n][0] if n in self.mapped else next(rest) for n in range(count)]
        return zip(self.rows, map(made.__getitem__, self.result_of_row))

    def _may_be_tied(self) -> bool:
        """In most files, either each tensor has a blob of its own, or each has its own offset in one."""
        return all(len(set(map(attrgetter(field), self.views))) < len(self.views) for field in _PLACE)


def stream(names: Sequence[str], items: ReadSpec, max_memory: int) -> Iterator[tuple[str, Any]]:
    """Yield one batch while the next is read, provided that both fit in `max_memory`. No arrays are tied."""
    sizes = [framework.size(view, dtype) for view, dtype, framework in zip(*items)]
    batches = list(batched(range(len(sizes)), sizes.__getitem__, min(max_memory // 2, _MAX_BATCH)))

    def size_of(batch: list[int]) -> int:
        # Over a third, so that at most two batches are held: one read already keeps the storage busy.
        return max(sum(sizes[row] for row in batch), max_memory // 3 + 1)

    with closing(prefetch(lambda batch: read(items.take(batch), ties=False), batches, size_of, max_memory)) as reads:
        for batch, results in zip(batches, reads):
            results.reverse()
            for row in batch:
                yield names[row], results.pop()


def materialize(
    obj: Any,
    framework: str = "numpy",
    *,
    device: Any = None,
    dtype: Any = None,
    into: Any = None,
    progress: bool = False,
    group: Any = None,
    copy: bool = True,
) -> Any:
    """A copy of a nested structure with every lazy tensor read, all in one plan.

    `into` is a matching structure of writable arrays or tensors, which are filled and take the lazy
    tensors' places in the result. Where it has `None`, new memory is used. With `copy=False`, the new results
    are maps of their files where they can be, as in `Checkpoint.load`.

    All ranks of the torch process `group` make the call, with the same tensors or any slices of them, and what several
    want is fetched by one.
    """
    with joining(group) as ranks:
        return _materialize(obj, framework, device, dtype, into, progress, ranks, copy)


def _materialize(
    obj: Any, framework: str, device: Any, dtype: Any, into: Any, progress: bool, group: "Group | None", copy: bool
) -> Any:
    chosen = get_framework(framework, device)
    obj, tensors = copy_with_leaves(obj, LazyTensor)
    names = {}
    if CastRule(dtype).function or goes_by_name(device):
        names = {tensor: name for name, tensor in reversed(name_leaves(obj, leaf=LazyTensor).items())}
    pairs = list(pair(obj, into, LazyTensor, "`into`"))
    targets = dict(reversed(pairs))
    fresh = [tensor for tensor in tensors if tensor not in targets]
    items = wanted(((names.get(tensor, tensor._name), tensor) for tensor in fresh), chosen, dtype)
    tasks = tasks_into((tensor._view, target) for tensor, target in pairs)
    filled = (each._view for each in targets)
    results = dict(zip(fresh, read(items, progress, tasks, group=group, also_for=filled, copy=copy)))
    results.update(targets)
    return Rebuilder(lambda leaf: results[leaf] if isinstance(leaf, LazyTensor) else chosen.plain(leaf))(obj)
