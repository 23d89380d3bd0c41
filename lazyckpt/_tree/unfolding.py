"""How large a structure is to code that does not notice sharing, such as `repr`, `==` and `json.dumps`.

Sixty tuples, each holding the last one twice, take 120 bytes of a pickle and would never finish printing.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import LimitError
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.sizes import MIB
from lazyckpt._tree.nodes import SEQUENCES, breadth, keyed_items
from lazyckpt._tree.values import Opaque

_ITEM = 12  # the unit is a byte of the printed form
_FREE = 64 * MIB  # what any structure may unfold to
_GROWTH = 64  # how many times its own size a large one may
_COST_OF_PATH, _COST_OF_STEP = 256, 64  # the time of walking a container in a cycle again, and each of its items

_FREE_VISITS = 100_000
_REPEATS = 16  # how often, on average, a writer of text may write a part
_CHARACTERS_A_VISIT = 32

_EMPTY = _ITEM, 1
_SHORT = frozenset({type(None), bool, float})


def check_unfolded(structures: Iterable[Any], limits: Limits) -> None:
    """Raise if any of the structures is far larger or deeper unfolded than it is in memory."""
    measure = _Measure(limits)
    largest, roots = 0, measure.roots
    roots += structures
    while roots:
        size, depth = measure.visit(roots.pop())
        enforce(limits, "max_depth", depth, "the depth of nesting")
        largest = max(largest, size)
    measure.budget.earn(_GROWTH * (measure.folded - _ITEM * MIB))
    measure.budget.spend(min(largest, 2**100))


class _Measure:
    def __init__(self, limits: Limits) -> None:
        cause = "the saved structure repeats itself too often to be given as a tree"
        self.budget = Budget(limits, free=_FREE, cause=cause)
        #: An `Opaque` does not print what it holds, so each of its fields is measured by itself.
        self.roots: list[Any] = []
        self.folded = 0
        self._known: dict[int, tuple[int, int]] = {}
        self._walking: set[int] = set()
        self._in_cycles: set[int] = set()
        self._cycles_met = 0  # how often a walk has come back to where it was

    def visit(self, node: Any) -> tuple[int, int]:
        """A node's printed size, and its depth."""
        key = id(node)
        if known := self._known.get(key):
            return known
        if key in self._walking:
            self._cycles_met += 1
            return _ITEM, 0
        items: Iterable[Any]
        if isinstance(node, SEQUENCES):
            items, count = node, len(node)
        elif (mapping := keyed_items(node)) is not None:
            items, count = chain(mapping, mapping.values()), 2 * len(mapping)
        else:
            return self._known.setdefault(key, (self._leaf(node), 0))
        if not count:
            return _EMPTY
        if key in self._in_cycles:  # its size depends on the path to it, so each path is walked
            self.budget.spend(_COST_OF_PATH + _COST_OF_STEP * count)
        else:
            self.folded += _ITEM * count
        size, depth, cycles_met = _ITEM * (count + 1), 0, self._cycles_met
        self._walking.add(key)
        for item in items:
            kind = type(item)
            if kind is str or kind is bytes:
                size += len(item) if len(item) < 64 else self.visit(item)[0]
            elif kind not in _SHORT and (kind is not int or item.bit_length() > 64):
                inner_size, inner_depth = self.visit(item)
                size += inner_size
                if inner_depth > depth:
                    depth = inner_depth
        self._walking.remove(key)
        found = min(size, 2**100), depth + 1
        if cycles_met == self._cycles_met:
            self._known[key] = found
        else:
            self._in_cycles.add(key)
        return found

    def _leaf(self, node: Any) -> int:
        size = 64
        if isinstance(node, Opaque):
            size += 2 * len(node.name)
            self.roots += node._contents().values()
            if node.state is not None:
                self.roots.append(node.state)
        elif isinstance(node, str | bytes | bytearray):
            size = len(node) * (1 if isinstance(node, str) and node.isascii() and node.isprintable() else 4)
        elif isinstance(node, int):
            size = node.bit_length()
        else:
            with suppress(Exception):  # numpy cannot print every scalar that it can make
                size += len(repr(node))
        self.folded += min(size, MIB) // 4
        return size


class Unfolding:
    """Stops a writer of text that repeats shared parts out of proportion.

    `check_unfolded` does not cover such a writer, which enters objects and may be given the caller's own structure.
    """

    def __init__(self, max_depth: int | None) -> None:
        self._max_depth = max_depth
        self._budget = _FREE_VISITS
        self._seen: dict[int, Any] = {}
        self._path: set[int] = set()

    def can_enter(self, node: Any) -> bool:
        """False for a container that lies too deep, or that is being walked, so that it closes a cycle."""
        return id(node) not in self._path and len(self._path) != self._max_depth

    def count(self, node: Any) -> None:
        """Pay for a container, key or leaf that is about to be written."""
        is_text = isinstance(node, str | bytes | bytearray)
        cost = len(node) // _CHARACTERS_A_VISIT if is_text else 1 + breadth(node)
        if cost and id(node) not in self._seen:
            self._seen[id(node)] = node
            self._budget += _REPEATS * cost
        self._budget -= cost
        if self._budget < 0:
            raise LimitError("the structure repeats itself so often that it cannot be written out as text")

    @contextmanager
    def within(self, node: Any) -> Iterator[None]:
        self._path.add(id(node))
        try:
            yield
        finally:
            self._path.remove(id(node))
