"""Copying a nested structure with its leaves replaced."""

import copy
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lazyckpt._base.errors import LimitError
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._tree.nodes import NAMESPACES, SCALARS, holds_only_scalars, keyed_items
from lazyckpt._tree.unfolding import check_unfolded
from lazyckpt._tree.values import Opaque, TorchSize

T = TypeVar("T")
_MUTABLE = (dict, list)
_UNBOUNDED = Limits(max_depth=None)


class Rebuilder:
    """Copies containers and passes all else through `replace`. Types, sharing and cycles are kept.

    Without `shares`, what occurs twice is copied twice, and `replace` is called for each occurrence.
    With `limits`, the structure is a stranger's, and the copy is checked to be safe to print and to walk.
    """

    def __init__(
        self, replace: Callable[[Any], Any], keys: bool = False, limits: Limits = _UNBOUNDED, shares: bool = True
    ) -> None:
        self._shares = shares
        self._replace = replace
        self._keys = keys  # whether to replace within dict keys and set members too
        self._limits = limits
        self._depth, self._max_depth = 0, math.inf if limits.max_depth is None else limits.max_depth
        self._done: dict[int, Any] = {}
        self._originals: list[Any] = []  # kept alive, so that no id is used twice

    def __call__(self, root: Any) -> Any:
        return self.each([root])[0]

    def each(self, roots: list[Any]) -> list[Any]:
        """Copies of several structures. What they share is copied and checked once."""
        try:
            made = list(map(self._visit, roots))
            if self._limits is not _UNBOUNDED:
                self._done.clear()
                check_unfolded(made, self._limits)
            return made
        except RecursionError:
            raise LimitError("the structure is nested too deeply for Python's recursion limit") from None

    def _visit(self, node: Any) -> Any:
        if type(node) in SCALARS:
            return node
        key = id(node)
        if key in self._done:
            return self._done[key]
        self._originals.append(node)
        if self._depth > self._max_depth:
            enforce(self._limits, "max_depth", self._depth, "the depth of nesting")
        if type(node) in _MUTABLE and not node:
            return self._done.setdefault(key, type(node)())
        self._depth += 1
        # A tuple in a cycle is copied twice. The inner copy is the one that others already hold.
        new = self._done.setdefault(key, self._copy(node))
        self._depth -= 1
        if not self._shares:
            del self._done[key]
        return new

    def _copy(self, node: Any) -> Any:
        visit = self._visit
        new: Any
        if type(node) is tuple:
            return node if holds_only_scalars(node) else tuple(map(visit, node))
        if type(node) is list:
            new = self._done[id(node)] = []
            new.extend(node if holds_only_scalars(node) else map(visit, node))
            return new
        if isinstance(node, Opaque):
            new = self._done[id(node)] = Opaque(node.name, () if node._called else None)
            new.state, new._origin = visit(node.state), visit(node._origin)
            for field, value in node._contents().items():
                setattr(new, field, visit(value))
            return new
        if isinstance(node, tuple) and not isinstance(node, TorchSize):
            items = list(map(visit, node))
            return node._make(items) if hasattr(node, "_make") else type(node)(items)
        if isinstance(node, set | frozenset):
            return type(node)(map(visit, node)) if self._keys else node
        if isinstance(node, Mapping):
            new = self._done[id(node)] = _emptied(node) if isinstance(node, dict) else {}
            for key, value in node.items():
                new[visit(key) if self._keys else key] = visit(value)
            if isinstance(node, dict):  # such as a state dict's `_metadata`
                for name, value in getattr(node, "__dict__", {}).items():
                    vars(new)[name] = visit(value)
        elif isinstance(node, list | deque):
            new = self._done[id(node)] = _emptied(node)
            new.extend(map(visit, node))
        elif (attributes := keyed_items(node)) is not None:
            is_namespace = isinstance(node, NAMESPACES)
            new = self._done[id(node)] = type(node)() if is_namespace else copy.copy(node)
            for name, value in attributes.items():
                if is_namespace:  # not by `setattr`, since a pickle may name an attribute `__class__`
                    vars(new)[name] = visit(value)
                else:
                    object.__setattr__(new, name, visit(value))
        else:
            new = self._replace(node)
        return new


def copy_with_leaves(root: Any, kind: type[T]) -> tuple[Any, list[T]]:
    """A copy of the containers, and the leaves of a type that a `Rebuilder` of that copy will be asked about.

    The copy's leaves keep their identity, whereas a mapping such as a `Checkpoint` makes new ones on each access.
    """
    leaves: list[T] = []

    def collect(leaf: Any) -> Any:
        if isinstance(leaf, kind):
            leaves.append(leaf)
        return leaf

    return Rebuilder(collect)(root), leaves


def _emptied(container: Any) -> Any:
    if type(container) in (dict, list, OrderedDict):
        return type(container)()
    new = copy.copy(container)
    new.clear()
    return new
