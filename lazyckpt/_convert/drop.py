"""`convert`'s `drop`: a checkpoint without some of its subtrees."""

import copy
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec

from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of, with_table
from lazyckpt._checkpoint.patterns import UnknownName
from lazyckpt._tree.nodes import NAMESPACES, children, is_tensor, keyed_items, labelled, named_groups
from lazyckpt._tree.values import Opaque

FLATTENED = (
    "selecting by name gives a flat dict of tensors; to remove a part and keep the rest as it is, use --drop PATH"
)


def is_nested(tree: Any) -> bool:
    """Whether a saved tree is more than a dict of tensors."""
    return not isinstance(tree, dict) or not all(map(is_tensor, tree.values()))


def without(checkpoint: Checkpoint, paths: str | Iterable[str]) -> Checkpoint:
    """A view that lacks what is at or below each path. A path that leads to nothing is a `KeyError`."""
    for path in [paths] if isinstance(paths, str) else paths:
        path = path.removesuffix(".")
        below = (path + ".", path.removesuffix("/") + "/")
        kept = [name for name in checkpoint if name != path and not name.startswith(below)]
        tree = table_of(checkpoint).index.tree
        rest = tree if tree is msgspec.UNSET else _without(tree, path, {})
        if rest is tree and len(kept) == len(checkpoint):
            known = [*(label for label, _ in children(tree) or ()), *checkpoint]
            raise UnknownName(path, f"{table_of(checkpoint).provenance.name} has no {path!r} to drop", known)
        checkpoint = with_table(checkpoint, table_of(checkpoint).subset(kept, rest))
    return checkpoint


def _without(node: Any, path: str, done: dict[tuple[int, int], Any]) -> Any:
    """Remove `path` from a copy of the node, since other paths may share it. Returns the node if `path` is absent."""
    key = id(node), len(path)
    if key not in done:
        if isinstance(node, Opaque):
            done[key] = _object_without(node, path, done)
        elif isinstance(node, list | tuple | deque):
            # `None` takes an item's place, so that the others keep their names.
            new = [None if str(n) == path else _below(item, str(n), path, done) for n, item in enumerate(node)]
            is_same = all(label != path for label, _ in children(node) or ()) and all(map(_is, new, node))
            done[key] = node if is_same else type(node)(new)
        elif (items := keyed_items(node)) is not None:
            left = {
                name: _below(item, label, path, done)
                for name, (label, item) in zip(items, labelled(items))
                if label != path and not label.startswith((path + ".", path.removesuffix("/") + "/"))
            }
            is_same = len(left) == len(items) and all(map(_is, left.values(), items.values()))
            done[key] = node if is_same else _refilled(node, left)
        else:
            return node
    return done[key]


def _is(a: Any, b: Any) -> bool:
    return a is b


def _below(item: Any, label: str, path: str, done: dict[tuple[int, int], Any]) -> Any:
    return _without(item, path[len(label) + 1 :], done) if path.startswith(label + ".") else item


def _refilled(node: Any, items: dict[Any, Any]) -> Any:
    new = copy.copy(node)
    target = vars(new) if isinstance(node, NAMESPACES) else new
    target.clear()
    for key, item in items.items():
        target[key] = item
    return new


def _object_without(node: Opaque, path: str, done: dict[tuple[int, int], Any]) -> Opaque:
    """Remove `path` from each dict or list that gives an object its names, and swap those into a copy."""
    changed = {id(group): new for group in named_groups(node) if (new := _without(group, path, done)) is not group}
    return _swapped(node, changed, 4) if changed else node


def _swapped(node: Any, changed: dict[int, Any], depth: int) -> Any:
    """A copy with the changed containers in place of the old, which lie no deeper than `depth`."""
    if id(node) in changed or not depth:
        return changed.get(id(node), node)
    if isinstance(node, Opaque):
        fields = {name: _swapped(getattr(node, name), changed, depth - 1) for name in Opaque.__slots__}
        if all(value is getattr(node, name) for name, value in fields.items()):
            return node
        new = copy.copy(node)
        for name, value in fields.items():
            setattr(new, name, value)
        return new
    if isinstance(node, tuple):
        items = [_swapped(item, changed, depth - 1) for item in node]
        return node if all(map(_is, items, node)) else getattr(node, "_make", tuple)(items)
    if type(node) is dict:
        pairs = {key: _swapped(item, changed, depth - 1) for key, item in node.items()}
        return node if all(map(_is, pairs.values(), node.values())) else pairs
    return node
