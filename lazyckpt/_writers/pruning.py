"""What `convert` does with the parts of a saved structure that `save` would refuse."""

import argparse
import datetime
import decimal
import os
import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from lazyckpt._api.tensor import LazyTensor
from lazyckpt._errors import LimitError
from lazyckpt._index.names import children, name_leaves
from lazyckpt._index.values import Opaque, TorchSize
from lazyckpt._limits import Limits
from lazyckpt._writers.gather import other_leaves

_GONE = object()
_AS_TEXT = (os.PathLike, datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, decimal.Decimal)


def _kind(value: Any) -> str:
    return value.name if isinstance(value, Opaque) else type(value).__name__


def left_out_of_flat(tree: Any) -> dict[str, str]:
    """The names and kinds of all but the tensors."""
    return {name or '""': _kind(leaf) for name, leaf in other_leaves(tree)}


def prune(tree: Any) -> tuple[Any, dict[str, str]]:
    """A copy that holds only tensors and plain data, and the names and kinds of what is missing from it.

    An `Opaque` that holds tensors, as a pickled module does, becomes a dict of them, so they keep their names.
    """
    left_out: dict[str, str] = {}
    done: dict[int, Any] = {}

    def visit(node: Any, name: str) -> Any:
        if isinstance(node, Opaque | range | slice):
            left_out[name or '""'] = _kind(node)
            if id(node) not in done:
                done[id(node)] = name_leaves(node, Limits(max_depth=None, max_tensors=None), leaf=LazyTensor) or _GONE
            return done[id(node)]
        if isinstance(node, _AS_TEXT):
            warnings.warn(f"{name} is a {_kind(node)}, and is written as text", stacklevel=1)
            return str(node)
        items = None if isinstance(node, TorchSize) else children(node)
        if items is None or id(node) in done:
            return done.get(id(node), node)
        below = ((f"{name}.{label}" if name else label, item) for label, item in items)
        if isinstance(node, Mapping | argparse.Namespace | SimpleNamespace):
            new: Any = type(node)() if type(node) in (OrderedDict, Counter) else {}
            done[id(node)] = new
            for key, (label, item) in zip(node if isinstance(node, Mapping) else vars(node), below):
                key = visit(key, f"the key of {label}")
                if key is _GONE or isinstance(key, dict):  # its value keeps the name that it has
                    key = label.rpartition(".")[2]
                if (value := visit(item, label)) is not _GONE:
                    new[key] = value
            if type(node) is OrderedDict:
                vars(new).update(visit(vars(node), name))
            return new
        new = done[id(node)] = []
        for label, item in below:
            if (value := visit(item, label)) is not _GONE or not isinstance(node, set | frozenset):
                new.append(None if value is _GONE else value)  # the others keep their positions
        if not isinstance(node, list | deque):
            done[id(node)] = tuple(new) if isinstance(node, tuple) else type(node)(new)
        return done[id(node)]

    try:
        pruned = visit(tree, "")
    except RecursionError:
        raise LimitError("the structure is nested too deeply for Python's recursion limit") from None
    return {} if pruned is _GONE else pruned, left_out
