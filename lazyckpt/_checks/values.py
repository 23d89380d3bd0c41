"""Comparing what two checkpoints hold beside tensors: epochs, hyperparameters and the like."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from lazyckpt._base.errors import LimitError
from lazyckpt._base.tuning import tuning
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._tree.names import unique
from lazyckpt._tree.nodes import SCALARS, children, holds_only_scalars, is_tensor
from lazyckpt._tree.printing import brief
from lazyckpt._tree.values import Opaque
from lazyckpt._tree.walk import walk

_LONGEST_PATH = 4096


@dataclass(frozen=True)
class ValueChange:
    """Both values as short text. `None` means that the path is not there."""

    old: str | None
    new: str | None


def old_and_new(change: ValueChange) -> str:
    return f"{change.old or '(absent)'} -> {change.new or '(absent)'}"


def changed_values(first: dict[str, Any], second: dict[str, Any]) -> dict[str, ValueChange]:
    """The differences between two results of `values_by_path`."""
    changed = {}
    for path in first | second:
        if path not in first or path not in second:
            changed[path] = ValueChange(*(brief(side[path]) if path in side else None for side in (first, second)))
        elif not _same(first[path], second[path]):
            changed[path] = ValueChange(brief(first[path]), brief(second[path]))
    return changed


def _is_whole(node: Any) -> bool:
    """Whether a node is compared as one value, though it has items."""
    if isinstance(node, Opaque) and isinstance(node._collection(), list):
        node = list(node)
    return holds_only_scalars(node) or (isinstance(node, frozenset) and SCALARS.issuperset(map(type, node)))


def values_by_path(source: Any) -> dict[str, Any]:
    """The plain values of a checkpoint or a structure."""
    tree = table_of(source).index.tree if isinstance(source, Checkpoint) else source
    if tree is msgspec.UNSET:
        return {}
    found: dict[str, Any] = {}
    clashes: dict[str, int] = {}
    root = {"": tree} if _is_whole(tree) or children(tree) is None else tree
    nodes = walk(root, lambda path, node: not _is_whole(node), every_path=True)
    for path, node in islice(nodes, tuning.max_compared_nodes):
        if len(path) > _LONGEST_PATH:
            break
        # An object's class is a value too, unless it stands for a plain dict or list.
        is_object = isinstance(node, Opaque) and node._collection() is None
        if is_object or _is_whole(node) or (not is_tensor(node) and children(node) is None):
            found[unique(path, found, clashes)] = list(node) if isinstance(node, Opaque) and not is_object else node
    else:
        if next(nodes, None) is None:
            return found
    raise LimitError("the saved structure is too large for its plain values to be compared")


def _same(a: Any, b: Any) -> bool:
    """Compare as `==` does, but NaN equals NaN, a list equals its tuple, and objects are equal if their classes are."""
    if isinstance(a, Opaque) or isinstance(b, Opaque):
        return isinstance(a, Opaque) and isinstance(b, Opaque) and a.name == b.name
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.dtype) != isinstance(b, np.dtype):  # numpy would parse the other as a type
        return False
    a, b = (value.item() if isinstance(value, np.generic) else value for value in (a, b))
    try:
        return bool(a == b or (a != a and b != b))
    except (ArithmeticError, TypeError, ValueError):  # a signalling NaN, or what has no one truth value
        return repr(a) == repr(b)
