"""How a saved structure gives its tensors names."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import LimitError
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.sizes import MIB
from lazyckpt._tree.nodes import SCALARS, breadth, children, holds_only_scalars, tensor_types

#: For a structure that the caller made, and not a file.
_UNLIMITED = Limits(max_depth=None, max_tensors=None)
#: A number within a name. Its length is bounded, since `int` refuses a very long one.
DIGITS = re.compile(r"([0-9]{1,18})")
_PLAIN = frozenset({list, tuple, set, dict})

# Naming has a budget of its own, whose unit is a byte of memory or about 20 nanoseconds.
_FREE = 48 * MIB  # about a second, which any file may take
_EARNED_BY_BYTE = 256  # for each byte of a file's index after the first MiB
_EARNED_BY_ITEM = 4096  # for each item of a structure in memory, which has no such size
_COST_OF_REVISIT = 160  # of entering a shared container again
_COST_OF_ITEM = 32  # of looking at one item of a container
_COST_OF_SCALAR = 4  # of passing over one in a list of nothing else
_COST_OF_NAME = 50  # the size of an empty string


def name_leaves(
    root: Any,
    limits: Limits = _UNLIMITED,
    size: int | None = None,
    leaf: type | tuple[type, ...] | None = None,
    separator: str = ".",
) -> dict[str, Any]:
    """The tensors of a structure by name, in order, or its leaves of the type `leaf`. A cycle is not followed.

    Shared containers are named under each path to them, which a few bytes can make exponential. `size`, the
    length of the bytes that the structure came from, bounds that work; without it, the structure's own size
    does. A graph with cycles and too many paths has each container named once.
    """
    leaf = leaf or tensor_types()
    if isinstance(root, leaf):
        return {"": root}
    naming = _Naming(limits, size, leaf, separator)
    try:
        try:
            return naming.run(root, every_path=True)
        except LimitError:
            if not (naming.has_cycle and naming.budget.is_spent):
                raise
        return naming.run(root, every_path=False)
    except RecursionError:
        raise LimitError("the saved structure is nested too deeply for Python's recursion limit") from None


class _Naming:
    def __init__(self, limits: Limits, size: int | None, leaf: type | tuple[type, ...], separator: str) -> None:
        self._separator = separator
        self.has_cycle = False
        self._limits, self._size, self._leaf = limits, size, leaf
        self._max_depth = math.inf if limits.max_depth is None else limits.max_depth

    def run(self, root: Any, every_path: bool) -> dict[str, Any]:
        cause = "the saved structure repeats itself so often that it cannot be listed"
        self.budget = Budget(self._limits, free=_FREE, cause=cause)
        self.budget.earn(_EARNED_BY_BYTE * ((self._size or 0) - MIB))
        self._every_path = every_path
        self._named: dict[str, Any] = {}
        self._clashes: dict[str, int] = {}
        self._walking: set[int] = set()
        #: For each container seen, the labels and items that led to a leaf, to be walked if it comes again.
        self._with_leaves: dict[int, tuple[list[Any], ...]] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self._walk(root, "", 1)
        return self._named

    def _walk(self, node: Any, prefix: str, depth: int) -> None:
        named, spend, leaf = self._named, self.budget.spend, self._leaf
        items: Iterable[tuple[str, Any]] | None
        if id(node) in self._with_leaves:
            items = zip(*self._with_leaves[id(node)])
            spend(_COST_OF_REVISIT)
        elif holds_only_scalars(node):
            items = ()
            spend(_COST_OF_SCALAR * len(node) if self._size is not None else 0)
            self._alive.append(node)
        else:
            if (items := children(node)) is None:
                return
            count = breadth(node)  # many objects may share one state, so each pays for its own look at it
            if self._size is None:
                self.budget.earn(_EARNED_BY_ITEM * count)
            spend(_COST_OF_ITEM * count)
            self._alive.append(node)
        if depth > self._max_depth:
            enforce(self._limits, "max_depth", depth, "the depth of nesting")
        self._walking.add(id(node))
        # The pairs are not kept, since so many live tuples would set off the garbage collector.
        labels, values, cost = [], [], 0
        if isinstance(node, dict) and len(node) > 16 and self._name_at_once(node, prefix):
            labels, values, items = list(node), list(node.values()), ()
        for label, item in items:
            if isinstance(item, leaf):
                name = prefix + label
                named[unique(name, named, self._clashes) if name in named else name] = item
                labels.append(label)
                values.append(item)
                cost += name.__sizeof__()
                if cost > MIB:
                    spend(cost)
                    cost = 0
            elif type(item) in SCALARS or (type(item) in _PLAIN and not item):
                continue
            elif id(item) in self._walking:
                self.has_cycle = True
            elif self._with_leaves.get(id(item), True):
                before, inner = len(named), f"{prefix}{label}{self._separator}"
                spend(inner.__sizeof__() // 8)
                self._walk(item, inner, depth + 1)
                if len(named) > before:
                    labels.append(label)
                    values.append(item)
        self._walking.remove(id(node))
        self._with_leaves[id(node)] = (labels, values) if labels and self._every_path else ()
        if labels:
            spend(cost)
            enforce(self._limits, "max_tensors", len(named), "the number of tensors")

    def _name_at_once(self, node: dict[Any, Any], prefix: str) -> bool:
        """Name the items of a state dict without a loop in Python, if that is all that the node is."""
        if set(map(type, node)) != {str} or not all(
            issubclass(kind, self._leaf) for kind in set(map(type, node.values()))
        ):
            return False
        width = 1 if prefix.isascii() and all(map(str.isascii, node)) else 4
        self.budget.spend(len(node) * (_COST_OF_NAME + width * len(prefix)) + width * sum(map(len, node)))
        names = dict(zip(map(prefix.__add__, node), node.values())) if prefix else node
        if self._named and not self._named.keys().isdisjoint(names):
            return False
        self._named.update(names)
        return True


def natural_key(name: str) -> list[Any]:
    """A sort key by which layer 2 comes before layer 10."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(DIGITS.split(name))]


def unique(name: str, taken: Mapping[str, Any], clashes: dict[str, int]) -> str:
    candidate = name
    while candidate in taken:
        clashes[name] = clashes.get(name, 0) + 1
        candidate = f"{name}#{clashes[name]}"
    return candidate
