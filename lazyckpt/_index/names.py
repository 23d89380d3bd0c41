"""How a saved structure gives its tensors names."""

import argparse
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from lazyckpt._errors import LimitError
from lazyckpt._index.records import Record
from lazyckpt._index.values import Opaque
from lazyckpt._limits import Limits, enforce

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SPELLED_KEYS = _SCALARS - {str, bytes, int}
_VISIT_COST = 64


def children(node: Any) -> Iterable[tuple[str, Any]] | None:
    """The labelled items of a container, or `None` for a leaf."""
    if isinstance(node, Mapping):
        return _labelled(node)
    if isinstance(node, list | tuple | deque | set | frozenset):
        return ((str(position), item) for position, item in enumerate(node))
    if isinstance(node, argparse.Namespace | SimpleNamespace):
        return _labelled(vars(node))
    if isinstance(node, Opaque):
        return _module_children(node.state) if _is_module(node.state) else _object_children(node)
    return None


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
    groups = ("_parameters", "_buffers", "_modules")
    return isinstance(state, dict) and all(children(state.get(group)) is not None for group in groups)


def _module_children(state: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    """What `state_dict()` would give, in its order."""
    transient = state.get("_non_persistent_buffers_set")
    for group in ("_parameters", "_buffers", "_modules"):
        for label, item in children(state[group]) or ():
            if item is not None and not (group == "_buffers" and type(transient) is set and label in transient):
                yield label, item


def _object_children(node: Opaque) -> Iterable[tuple[str, Any]]:
    yield from children([*node.args, *node.listitems]) or ()
    yield from _labelled(node.kwargs)
    yield from _labelled(node.dictitems)
    state = node.state
    if type(state) is tuple and len(state) == 2 and all(part is None or type(part) is dict for part in state):
        state = {**(state[0] or {}), **(state[1] or {})}  # an instance's dict, and its slots
    if state is not None and state is not node.dictitems:
        items = None if isinstance(state, Opaque) else children(state)
        yield from (("state", state),) if items is None else items


def name_leaves(root: Any, limits: Limits, size: int | None = None, leaf: type = Record) -> dict[str, Any]:
    """The leaves of a structure by name, in order. A cycle is not followed.

    Shared containers are named under each path to them, which a few bytes can make exponential.
    `size`, the length of the bytes that the structure came from, bounds that work.
    """
    named: dict[str, Any] = {}
    clashes: dict[str, int] = {}
    skipped: set[int] = set()  # the containers being walked, and those found to hold no leaf
    budget = float("inf") if size is None else (16 << 20) + _VISIT_COST * size

    def walk(node: Any, items: Iterable[tuple[str, Any]], prefix: str, depth: int) -> None:
        nonlocal budget
        enforce(limits, "max_depth", depth, "the depth of nesting")
        before = len(named)
        skipped.add(id(node))
        for label, item in items:
            name = prefix + label
            budget -= _VISIT_COST + len(name)
            if budget < 0:
                raise LimitError("the saved structure repeats itself so often that it cannot be listed")
            if isinstance(item, leaf):
                named[unique(name, named, clashes) if name in named else name] = item
            elif type(item) not in _SCALARS and id(item) not in skipped and (inner := children(item)):
                walk(item, inner, name + ".", depth + 1)
        if len(named) > before:
            skipped.remove(id(node))
            enforce(limits, "max_tensors", len(named), "the number of tensors")

    if isinstance(root, leaf):
        return {"": root}
    try:
        walk(root, children(root) or (), "", 1)
    except RecursionError:
        raise LimitError("the saved structure is nested too deeply for Python's recursion limit") from None
    finally:
        walk = None  # type: ignore[assignment]  # a cycle that would keep the file open until a collection
    return named


def unique(name: str, taken: Mapping[str, Any], clashes: dict[str, int]) -> str:
    candidate = name
    while candidate in taken:
        clashes[name] = clashes.get(name, 0) + 1
        candidate = f"{name}#{clashes[name]}"
    return candidate


def subtrees(node: Any, prefix: str) -> list[Any]:
    """The containers whose names lie below `prefix`. There can be several, since keys may hold dots."""
    found: list[Any] = []
    below: OrderedDict[str, Any] = OrderedDict()
    for label, item in children(node) or ():
        if label == prefix:
            found += [] if children(item) is None else [item]
        elif prefix.startswith(label + "."):
            found += subtrees(item, prefix[len(label) + 1 :])
        elif label.startswith(prefix + "."):
            below[unique(label[len(prefix) + 1 :], below, {})] = item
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
