"""The frameworks by name, each imported when it is asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from operator import attrgetter, methodcaller
from types import ModuleType
from typing import Any

import numpy as np

from lazyckpt._base.errors import require
from lazyckpt._frameworks import numpy
from lazyckpt._frameworks.base import Framework, ReadTask, execute
from lazyckpt._frameworks.overlaps import overwriting
from lazyckpt._frameworks.placement import Placed, goes_by_name
from lazyckpt._index.view import View, parts_of
from lazyckpt._tree.nodes import is_torch_tensor


@cache
def torch_module() -> ModuleType:
    require("torch", "torch")
    from lazyckpt._frameworks.torch import tensors

    return tensors


def get_framework(name: str, device: Any = None, resizable: bool = False) -> Framework:
    """`device` is one device, a function of a tensor's name, or a map from prefixes.

    With `resizable`, torch allocates its tensors' memory itself, which direct I/O cannot fill in place.
    """
    if name != "jax" and (device is None or (type(device) is str and device == "cpu")):
        return _on_cpu(name, resizable)
    return _make(name, device, resizable)


@cache
def _on_cpu(name: str, resizable: bool) -> Framework:
    """Cached, since a CPU framework has no state, and a loop over tensors asks for one on every iteration."""
    return _make(name, None, resizable)


def _make(name: str, device: Any, resizable: bool) -> Framework:
    make: Callable[[Any], Framework]
    if name in ("numpy", "np"):
        make = numpy.Numpy
    elif name in ("torch", "pt"):
        make = partial(torch_module().Torch, resizable=resizable)
    elif name == "jax":
        require("jax", "jax")
        from lazyckpt._frameworks.jax import Jax

        make = Jax
    else:
        raise ValueError(f"{name!r} is not a framework; use 'numpy', 'torch' or 'jax'")
    return Placed(make, device) if goes_by_name(device) else make(device)


def kinds_of(views: Sequence[View]) -> Iterator[Any]:
    """For each view, a value that is equal for those that differ only in where their records lie."""
    layouts = map(attrgetter("record.dtype", "record.shape", "record.strides", "record.encoding"), views)
    return zip(layouts, parts_of(views))


def rows_by(*columns: Iterable[Any]) -> Iterable[list[int]]:
    """The positions at which the columns agree, in groups."""
    groups = defaultdict(list)
    for row, key in enumerate(zip(*columns)):
        groups[key].append(row)
    return groups.values()


def tasks_into(pairs: Iterable[tuple[View, Any]]) -> list[ReadTask]:
    """Read each view into memory that the caller owns, casting to its type. Where targets overlap, the last wins.

    There is a task for each kind of view and target. Ignore their results.
    """
    pairs = list(pairs)
    views, targets = [view for view, _ in pairs], [target for _, target in pairs]
    for view, target in dict(zip(map(type, targets), pairs)).values():
        if not isinstance(target, np.ndarray) and not is_torch_tensor(target):
            raise TypeError(f"the target for {view.name!r} is a {type(target).__name__}, not an array or tensor")
    copiers: dict[Any, Any] = {}
    late = overwriting(targets)
    # The reads of one plan land in any order, so these wait for it, and then go one by one.
    afterwards = [
        ReadTask([], partial(execute, _tasks_for_kind([views[row]], [targets[row]], copiers))) for row in late
    ]
    for row in reversed(late):
        del views[row], targets[row]
    tasks = []
    for rows in rows_by(kinds_of(views), map(type, targets), map(attrgetter("dtype", "shape"), targets)):
        tasks += _tasks_for_kind([views[row] for row in rows], [targets[row] for row in rows], copiers)
    return tasks + afterwards


def _tasks_for_kind(views: list[View], targets: list[Any], copiers: dict[Any, Any]) -> list[ReadTask]:
    """The tasks for views of one kind, and targets of one class, type and shape."""
    is_numpy = isinstance(targets[0], np.ndarray)
    is_strided = not is_numpy and set(map(str, set(map(attrgetter("layout"), targets)))) == {"torch.strided"}
    is_contiguous = is_strided and all(map(methodcaller("is_contiguous"), targets))
    for view, target in zip(views[:1] if is_contiguous else views, targets):
        _check_target(view, target)
    if is_numpy:
        return list(map(numpy.task_into, views, targets))
    return [torch_module().task_into(views, targets, copiers)]


def _check_target(view: View, target: Any) -> None:
    view.check_readable()
    if tuple(target.shape) != view.shape:
        raise ValueError(f"{view.name!r} has the shape {view.shape}, and its target {tuple(target.shape)}")
    if not isinstance(target, np.ndarray) and str(target.layout) != "torch.strided":
        return
    strides = target.strides if isinstance(target, np.ndarray) else target.stride()
    if view.size and any(length > 1 and not stride for length, stride in zip(view.shape, strides)):
        raise ValueError(f"the target for {view.name!r} is broadcast: its elements share their memory")
