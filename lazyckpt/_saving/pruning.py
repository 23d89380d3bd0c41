"""What `convert` does with the parts of a saved structure that `save` would refuse."""

import datetime
import decimal
import os
import warnings
from collections import Counter, OrderedDict, deque
from typing import Any

from msgspec.structs import replace

from lazyckpt._api.tensor import LazyTensor
from lazyckpt._errors import LimitError
from lazyckpt._limits import Limits
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.nodes import SCALARS, children, holds_only_scalars, keyed_items
from lazyckpt._tree.values import Opaque, TorchSize
from lazyckpt._tree.walk import other_leaves, path_below

_GONE = object()
_MOST_LISTED = 10_000
_AS_TEXT = (os.PathLike, datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, decimal.Decimal)


def _kind(value: Any) -> str:
    return value.name if isinstance(value, Opaque) else type(value).__name__


class _LeftOut(dict[str, str]):
    """Paths to kinds. Past a limit, the rest are only counted."""

    more = 0

    def add(self, path: str, value: Any) -> None:
        if len(self) < _MOST_LISTED:
            self[path or '""'] = _kind(value)
        else:
            self.more += 1

    def listed(self) -> dict[str, str]:
        return {**self, "…": f"{self.more:,} more"} if self.more else dict(self)


def left_out_of_flat(tree: Any) -> dict[str, str]:
    """The names and kinds of all but the tensors."""
    left_out = _LeftOut()
    for path, leaf in other_leaves(tree):
        left_out.add(path, leaf)
    return left_out.listed()


def _tensors_in_objects(tree: Any, limits: Limits) -> dict[int, dict[str, LazyTensor]]:
    """By the id of each `Opaque` that has any. One walk serves them all, since they may share what they hold."""
    objects = {id(leaf): leaf for _, leaf in other_leaves(tree, scalars=False) if isinstance(leaf, Opaque)}
    found: dict[int, dict[str, LazyTensor]] = {}
    for name, tensor in name_leaves(objects, replace(limits, max_depth=None), leaf=LazyTensor).items():
        owner, _, rest = name.partition(".")
        found.setdefault(int(owner), {})[rest] = tensor
    return found


def prune(tree: Any, limits: Limits) -> tuple[Any, dict[str, str]]:
    """A copy that holds only tensors and plain data, and the names and kinds of what is missing from it.

    An `Opaque` that holds tensors, as a pickled module does, becomes a dict of them, so they keep their names.
    """
    left_out, held = _LeftOut(), _tensors_in_objects(tree, limits)
    done: dict[int, Any] = {}

    def visit(node: Any, above: str, label: str) -> Any:
        kind = type(node)
        if kind in SCALARS or kind is LazyTensor or holds_only_scalars(node):
            return node
        if id(node) in done:
            return done[id(node)]
        path = path_below(above, label)
        if isinstance(node, Opaque | range | slice):
            left_out.add(path, node)
            return held.get(id(node), _GONE)
        if isinstance(node, _AS_TEXT):
            warnings.warn(f"{path} is a {_kind(node)}, and is written as text", stacklevel=1)
            return done.setdefault(id(node), str(node))
        items = None if isinstance(node, TorchSize) else children(node)
        if items is None:
            return node
        if (keys := keyed_items(node)) is not None:
            new: Any = kind() if kind in (OrderedDict, Counter) else {}
            done[id(node)] = new
            for key, (label, item) in zip(keys, items):
                if type(key) not in SCALARS:
                    key = visit(key, "", f"the key of {path_below(path, label)}")
                if key is _GONE or isinstance(key, dict):  # its value keeps the name that it has
                    key = label
                if (value := visit(item, path, label)) is not _GONE:
                    new[key] = value
            if kind is OrderedDict:
                vars(new).update(visit(vars(node), "", path))
            return new
        new = done[id(node)] = []
        for label, item in items:
            if (value := visit(item, path, label)) is not _GONE or not isinstance(node, set | frozenset):
                new.append(None if value is _GONE else value)  # the others keep their positions
        if not isinstance(node, list | deque):
            done[id(node)] = tuple(new) if isinstance(node, tuple) else kind(new)
        return done[id(node)]

    try:
        pruned = visit(tree, "", "")
    except RecursionError:
        raise LimitError("the structure is nested too deeply for Python's recursion limit") from None
    return {} if pruned is _GONE else pruned, left_out.listed()
