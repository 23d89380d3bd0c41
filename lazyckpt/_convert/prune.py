"""Removing the parts of a saved structure that `save` would refuse."""

import datetime
import decimal
import os
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from lazyckpt._base.errors import LimitError
from lazyckpt._base.limits import Limits
from lazyckpt._base.warnings import warn
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.nodes import (
    SCALARS,
    children,
    holds_only_scalars,
    is_module,
    is_wrapper_tensor,
    keyed_items,
    labelled,
)
from lazyckpt._tree.values import CONFIGS, Opaque, TorchSize, unwrapped
from lazyckpt._tree.walk import find_all, other_leaves, path_below, walk

_GONE = object()
_MAX_LISTED = 10_000
_MAX_PARTS_NAMED = 8
_AS_TEXT = (os.PathLike, datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, decimal.Decimal)


def _kind(value: Any) -> str:
    return value.name if isinstance(value, Opaque) else type(value).__name__


def _parts(wrapper: Opaque) -> list[str]:
    """The labels under which a wrapper tensor keeps tensors."""
    return [label for label, item in children(wrapper) or () if isinstance(item, LazyTensor) or _holds_parts(item)]


def _holds_parts(item: Any) -> bool:
    return is_wrapper_tensor(item) and next(find_all(item, LazyTensor), None) is not None


class _LeftOut(dict[str, str]):
    """The paths that are left out, each with its kind. Past a limit, the rest are only counted."""

    def __init__(self) -> None:
        super().__init__()
        self.more = 0
        #: For each class of wrapper tensor, the paths of those whose parts are written, and the first of them.
        self._wrappers: dict[str, tuple[list[str], Opaque]] = {}

    def add(self, path: str, value: Any) -> None:
        if is_wrapper_tensor(value) and _parts(value):
            self._wrappers.setdefault(value.name, ([], value))[0].append(path)
        elif len(self) < _MAX_LISTED:
            self[path or '""'] = _kind(value)
        else:
            self.more += 1

    def listed(self) -> dict[str, str]:
        """The result, after a warning for each class of wrapper tensor."""
        for kind, (paths, first) in self._wrappers.items():
            others = f" (as are {len(paths) - 1:,} more)" if len(paths) > 1 else ""
            parts = ", ".join(path_below(paths[0], part) for part in _parts(first)[:_MAX_PARTS_NAMED])
            warn(
                f"{paths[0] or 'the tensor'} is a {kind}{others}, whose values only that class can compute; its parts "
                f"are written as they are stored ({parts}), without the class and its settings"
            )
        return {**self, "…": f"{self.more:,} more"} if self.more else dict(self)


def left_out_of_flat(tree: Any) -> dict[str, str]:
    """The names and kinds of all but the tensors."""
    left_out = _LeftOut()
    for path, leaf in other_leaves(tree):
        left_out.add(path, leaf)
    return left_out.listed()


def _extras(node: Opaque) -> list[tuple[str, Any]]:
    """The attributes that a subclass of dict or list has beside its items. Many repeat each item as an attribute."""
    if node.name in CONFIGS:
        return []
    items = dict(children(node._collection()) or ())
    same = set(map(id, items.values()))
    return [
        (label, item)
        for label, item in children(node) or ()
        if not (label in items if type(item) in SCALARS else id(item) in same)
    ]


def _is_collection(node: Opaque) -> bool:
    """Whether a node can be written as a plain dict or list with no tensor lost or renamed."""
    if node._collection() is None or is_module(node) or (node._listitems and node.args):
        return False
    return next(find_all([item for _, item in _extras(node)], LazyTensor), None) is None


def _tensors_in_objects(tree: Any, limits: Limits) -> dict[int, dict[str, LazyTensor]]:
    """The tensors within each `Opaque`, by its id. One walk serves all objects, since they may share contents."""

    def is_open(path: str, node: Any) -> bool:
        return _is_collection(node) if isinstance(node, Opaque) else not holds_only_scalars(node)

    nodes = walk({"": tree}, is_open)
    objects = {id(node): node for path, node in nodes if isinstance(node, Opaque) and not is_open(path, node)}
    found: dict[int, dict[str, LazyTensor]] = {}
    for name, tensor in name_leaves(objects, replace(limits, max_depth=None), leaf=LazyTensor).items():
        owner, _, rest = name.partition(".")
        found.setdefault(int(owner), {})[rest] = tensor
    return found


def prune(tree: Any, limits: Limits) -> tuple[Any, dict[str, str]]:
    """A copy that holds only tensors and plain data, and the names and kinds of what is missing from it.

    An `Opaque` that stands for a dict or a list becomes that. Any other that holds tensors, as a pickled module does,
    becomes a dict of them, so they keep their names.
    """
    pruner = _Pruner(_tensors_in_objects(tree, limits))
    try:
        pruned = pruner.visit(tree, "", "")
    except RecursionError:
        raise LimitError("the structure is nested too deeply for Python's recursion limit") from None
    for kind, path in pruner.made_plain.items():
        warn(f"{path or 'the checkpoint'} is a {kind}, and is written as plain data")
    return {} if pruned is _GONE else pruned, pruner.left_out.listed()


class _Pruner:
    def __init__(self, held: dict[int, dict[str, LazyTensor]]) -> None:
        self.left_out = _LeftOut()
        #: The first path at which each class of dict or list was met.
        self.made_plain: dict[str, str] = {}
        self._held = held
        self._done: dict[int, Any] = {}

    def visit(self, node: Any, above: str, label: str) -> Any:
        kind = type(node)
        if kind in SCALARS or kind is LazyTensor or holds_only_scalars(node):
            return node
        if id(node) in self._done:
            return self._done[id(node)]
        path = path_below(above, label)
        if isinstance(node, Opaque) and _is_collection(node):
            return self._collection(node, path)
        if isinstance(node, Opaque | range | slice):
            self.left_out.add(path, node)
            return self._held.get(id(node), _GONE)
        if isinstance(node, _AS_TEXT):
            warn(f"{path} is a {_kind(node)}, and is written as text")
            return self._done.setdefault(id(node), str(node))
        if isinstance(node, TorchSize) or children(node) is None:
            return node
        if (keyed := keyed_items(node)) is not None:
            return self._mapping(node, keyed, path)
        new = self._sequence(node, node, path)
        if not isinstance(node, list | deque):
            self._done[id(node)] = tuple(new) if isinstance(node, tuple) else kind(new)
        return self._done[id(node)]

    def _mapping(self, node: Any, keyed: Mapping[Any, Any], path: str) -> Any:
        new: Any = type(node)() if type(node) in (OrderedDict, Counter) else {}
        self._done[id(node)] = new
        for key, (label, item) in zip(keyed, labelled(keyed)):
            if type(key) not in SCALARS:
                key = self.visit(key, "", f"the key of {path_below(path, label)}")
            if key is _GONE or isinstance(key, dict | list):  # its value keeps the name that it has
                key = label
            if (value := self.visit(unwrapped(item), path, label)) is not _GONE:
                new[key] = value
        if type(node) is OrderedDict:
            vars(new).update(self.visit(vars(node), "", path))
        return new

    def _sequence(self, node: Any, items: Iterable[Any], path: str) -> list[Any]:
        new = self._done[id(node)] = []
        for position, item in enumerate(items):
            value = self.visit(unwrapped(item), path, str(position))
            if value is not _GONE or not isinstance(node, set | frozenset):
                new.append(None if value is _GONE else value)  # the others keep their positions
        return new

    def _collection(self, node: Opaque, path: str) -> Any:
        self.made_plain.setdefault(node.name, path)
        items = node._collection()
        new = self._mapping(node, items, path) if isinstance(items, dict) else self._sequence(node, items or (), path)
        for label, item in _extras(node):
            self.left_out.add(path_below(path, label), item)
        return new
