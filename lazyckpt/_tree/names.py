"""How a saved structure gives its tensors names."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from lazyckpt._errors import LimitError
from lazyckpt._index.records import Record
from lazyckpt._limits import Limits, enforce
from lazyckpt._sizes import MIB
from lazyckpt._tree.allowance import Allowance
from lazyckpt._tree.values import NAMESPACES, SCALARS, SEQUENCES, Opaque, is_row

_SPELLED_KEYS = SCALARS - {str, bytes, int}
_PLAIN = frozenset({list, tuple, set, dict})
_CONTAINERS = (dict, *SEQUENCES, *NAMESPACES)
_MAX_PATH = 400
_GROUPS = ("_parameters", "_buffers", "_modules")
_FLAT, _PER_BYTE, _PER_ITEM = 48 * MIB, 256, 4096


def children(node: Any) -> Iterable[tuple[str, Any]] | None:
    """The labelled items of a container, or `None` for a leaf."""
    if isinstance(node, SEQUENCES):
        return zip(map(str, range(len(node))), node)
    if isinstance(node, Opaque):
        return _module_children(node.state) if _is_module(node.state) else _object_children(node)
    if isinstance(node, (dict, Mapping)):
        return _labelled(node)
    if isinstance(node, NAMESPACES):
        return _labelled(vars(node))
    return None


def path_below(path: str, label: str) -> str:
    """Where an item is, for a message. A long path loses its middle, since every item below would repeat it."""
    if len(label) > _MAX_PATH:
        label = f"{label[: _MAX_PATH // 2]}…{label[-_MAX_PATH // 2 :]}"
    path = f"{path}.{label}" if path else label
    return path if len(path) <= _MAX_PATH else f"{path[: _MAX_PATH // 2]}…{path[-_MAX_PATH // 2 :]}"


def _breadth(node: Any) -> int:
    """How many items `children` looks at. Many objects may share them, so each pays for its own look."""
    if not isinstance(node, Opaque):
        return len(vars(node) if isinstance(node, NAMESPACES) else node)
    state = node.state
    inner = map(_group, map(state.get, _GROUPS)) if _is_module(state) else state if _has_slots(state) else (state,)
    parts = (*node._contents().values(), *inner)
    return 2 + sum(_breadth(part) for part in parts if part and isinstance(part, _CONTAINERS))


def _labelled(mapping: Mapping[Any, Any]) -> Iterable[tuple[str, Any]]:
    if set(map(type, mapping)) <= {str}:
        return mapping.items()
    return ((_label(key) if _is_plain(key) else str(n), value) for n, (key, value) in enumerate(mapping.items()))


def _is_plain(key: Any) -> bool:
    """Whether a key can be spelled. Others, such as an optimizer's parameters, go by their position."""
    if isinstance(key, tuple):
        return all(map(_is_plain, key))
    if isinstance(key, int):
        return key.bit_length() <= 1024
    return isinstance(key, str | bytes) or type(key) in _SPELLED_KEYS or hasattr(key, "is_integer")


def _label(key: Any) -> str:
    return key.decode(errors="backslashreplace") if isinstance(key, bytes) else str(key)


def _is_module(state: Any) -> bool:
    return isinstance(state, dict) and "_modules" in state and all(_group(state.get(n)) is not None for n in _GROUPS)


def _group(items: Any) -> dict[Any, Any] | None:
    """A module's parameters, buffers or submodules, which may be in a foreign subclass of dict."""
    return items.dictitems if isinstance(items, Opaque) else items if isinstance(items, dict) else None


def _has_slots(state: Any) -> bool:
    """Whether a state is an instance's dict, and its slots."""
    return type(state) is tuple and len(state) == 2 and all(part is None or type(part) is dict for part in state)


def _module_children(state: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    """What `state_dict()` would give, in its order."""
    transient = state.get("_non_persistent_buffers_set")
    for group in _GROUPS:
        for label, item in _labelled(_group(state[group]) or {}):
            if item is not None and not (group == "_buffers" and type(transient) is set and label in transient):
                yield label, item


def _object_children(node: Opaque) -> Iterable[tuple[str, Any]]:
    if node.args or node._listitems:
        yield from children([*node.args, *(node._listitems or ())]) or ()
    for mapping in filter(None, (node._kwargs, node._dictitems)):
        yield from _labelled(mapping)
    state = node.state
    if _has_slots(state):
        for mapping in filter(None, state):
            yield from _labelled(mapping)
    elif state is not None and state is not node._dictitems:
        items = None if isinstance(state, Opaque) else children(state)
        yield from (("state", state),) if items is None else items


def name_leaves(root: Any, limits: Limits, size: int | None = None, leaf: type = Record) -> dict[str, Any]:
    """The leaves of a structure by name, in order. A cycle is not followed.

    Shared containers are named under each path to them, which a few bytes can make exponential. `size`, the
    length of the bytes that the structure came from, bounds that work; without it, the structure's own size
    does. A graph with cycles and too many paths has each container named once.
    """
    if isinstance(root, leaf):
        return {"": root}
    naming = _Naming(limits, size, leaf)
    try:
        try:
            return naming.run(root, every_path=True)
        except LimitError:
            if not (naming.has_cycle and naming.allowance.is_spent):
                raise
        return naming.run(root, every_path=False)
    except RecursionError:
        raise LimitError("the saved structure is nested too deeply for Python's recursion limit") from None


class _Naming:
    """Its units are bytes of memory, or about 20 nanoseconds."""

    def __init__(self, limits: Limits, size: int | None, leaf: type) -> None:
        self.has_cycle = False
        self._limits, self._size, self._leaf = limits, size, leaf
        self._max_depth = math.inf if limits.max_depth is None else limits.max_depth

    def run(self, root: Any, every_path: bool) -> dict[str, Any]:
        units = _FLAT + _PER_BYTE * max(0, (self._size or 0) - MIB)
        cause = "the saved structure repeats itself so often that it cannot be listed"
        self.allowance = Allowance(self._limits, units, cause)
        self._every_path = every_path
        self._named: dict[str, Any] = {}
        self._clashes: dict[str, int] = {}
        self._walking: set[int] = set()
        #: For each container seen, the labels and items that led to a leaf, to be walked if it comes again.
        self._fruitful: dict[int, tuple[list[Any], ...]] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self._walk(root, "", 1)
        return self._named

    def _walk(self, node: Any, prefix: str, depth: int) -> None:
        named, spend, leaf = self._named, self.allowance.spend, self._leaf
        items: Iterable[tuple[str, Any]] | None
        if id(node) in self._fruitful:
            items = zip(*self._fruitful[id(node)])
            spend(160)
        elif is_row(node):
            items = ()
            spend(4 * len(node) if self._size is not None else 0)
            self._alive.append(node)
        else:
            if (items := children(node)) is None:
                return
            breadth = _breadth(node)
            if self._size is None:
                self.allowance.earn(_PER_ITEM * breadth)
            spend(32 * breadth)
            self._alive.append(node)
        if depth > self._max_depth:
            enforce(self._limits, "max_depth", depth, "the depth of nesting")
        self._walking.add(id(node))
        # The pairs are not kept, since so many live tuples would set off the garbage collector.
        labels, fruit, cost = [], [], 0
        if isinstance(node, dict) and len(node) > 16 and self._name_at_once(node, prefix):
            labels, fruit, items = list(node), list(node.values()), ()
        for label, item in items:
            if isinstance(item, leaf):
                name = prefix + label
                named[unique(name, named, self._clashes) if name in named else name] = item
                labels.append(label)
                fruit.append(item)
                cost += name.__sizeof__()
                if cost > MIB:
                    spend(cost)
                    cost = 0
            elif type(item) in SCALARS or (type(item) in _PLAIN and not item):
                continue
            elif id(item) in self._walking:
                self.has_cycle = True
            elif self._fruitful.get(id(item), True):
                before, inner = len(named), f"{prefix}{label}."
                spend(inner.__sizeof__() // 8)
                self._walk(item, inner, depth + 1)
                if len(named) > before:
                    labels.append(label)
                    fruit.append(item)
        self._walking.remove(id(node))
        self._fruitful[id(node)] = (labels, fruit) if labels and self._every_path else ()
        if labels:
            spend(cost)
            enforce(self._limits, "max_tensors", len(named), "the number of tensors")

    def _name_at_once(self, node: dict[Any, Any], prefix: str) -> bool:
        """Name the items of a state dict without a loop in Python, if that is all that the node is."""
        if set(map(type, node.values())) != {self._leaf} or set(map(type, node)) != {str}:
            return False
        width = 1 if prefix.isascii() and all(map(str.isascii, node)) else 4
        self.allowance.spend(len(node) * (50 + width * len(prefix)) + width * sum(map(len, node)))
        names = dict(zip(map(prefix.__add__, node), node.values())) if prefix else node
        if self._named and not self._named.keys().isdisjoint(names):
            return False
        self._named.update(names)
        return True


def unique(name: str, taken: Mapping[str, Any], clashes: dict[str, int]) -> str:
    candidate = name
    while candidate in taken:
        clashes[name] = clashes.get(name, 0) + 1
        candidate = f"{name}#{clashes[name]}"
    return candidate


def subtrees(node: Any, prefix: str) -> list[Any]:
    """The containers whose names lie below `prefix`. There can be several, since keys may hold dots."""
    return list({id(tree): tree for tree in _subtrees(node, prefix, set())}.values())


def _subtrees(node: Any, prefix: str, seen: set[tuple[int, int]]) -> list[Any]:
    if (id(node), len(prefix)) in seen:
        return []
    seen.add((id(node), len(prefix)))
    found: list[Any] = []
    below: OrderedDict[str, Any] = OrderedDict()
    clashes: dict[str, int] = {}
    for label, item in children(node) or ():
        if label == prefix:
            found += [] if children(item) is None else [item]
        elif prefix.startswith(label + "."):
            found += _subtrees(item, prefix[len(label) + 1 :], seen)
        elif label.startswith(prefix + "."):
            below[unique(label[len(prefix) + 1 :], below, clashes)] = item
    versions = getattr(node, "_metadata", None)
    if below and isinstance(versions, dict):
        below._metadata = OrderedDict(  # type: ignore[attr-defined]
            (module[len(prefix) + 1 :], version)
            for module, version in versions.items()
            if isinstance(module, str) and f"{module}.".startswith(prefix + ".")
        )
    if below:
        found.append(below if isinstance(node, OrderedDict) else dict(below))
    return found
