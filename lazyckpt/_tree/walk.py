"""Visiting the nodes of a structure, however deep, shared or cyclic it is."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lazyckpt._tree.nodes import SCALARS, children, contents, holds_only_scalars, is_tensor, keyed_items
from lazyckpt._tree.values import Opaque

T = TypeVar("T")
_MAX_PATH = 400


def find_all(root: Any, kind: type[T]) -> Iterator[T]:
    """Every node of a type, once each, including those in keys and attributes."""
    seen: dict[int, Any] = {}  # the nodes are kept, so that no id is used twice
    queue = deque([root])
    while queue:
        node = queue.popleft()
        if type(node) in SCALARS or (type(node) in (list, dict) and not node) or id(node) in seen:
            continue
        seen[id(node)] = node
        if isinstance(node, kind):
            yield node
        queue += contents(node)


def walk(root: Any, enter: Callable[[str, Any], bool], every_path: bool = False) -> Iterator[tuple[str, Any]]:
    """The dotted path and the value of each node below the root, depth first. `enter` chooses the containers to open.

    A container that is shared is opened once, and long paths are abbreviated, so that the work stays in step with
    the structure's size. With `every_path`, it is opened under each of its names. A cycle is never followed.
    """
    opened = {id(root): root}
    stack = [("", root, iter(children(root) or ()))]
    while stack:
        prefix, container, remaining = stack[-1]
        for label, node in remaining:
            if id(node) in opened:
                continue
            path = prefix + label if every_path else path_below(prefix[:-1], label)
            yield path, node
            if type(node) not in SCALARS and enter(path, node) and (items := children(node)) is not None:
                opened[id(node)] = node
                stack.append((path + ".", node, iter(items)))
                break
        else:
            stack.pop()
            if every_path:
                del opened[id(container)]


def other_leaves(root: Any, scalars: bool = True) -> Iterator[tuple[str, Any]]:
    """Each `Opaque`, and each leaf that is no tensor, with its path. `scalars` includes numbers, text and `None`."""

    def enter(path: str, node: Any) -> bool:
        return not isinstance(node, Opaque) and (scalars or not holds_only_scalars(node))

    for path, node in walk({"": root}, enter):
        if type(node) in SCALARS:
            if scalars:
                yield path, node
        elif not is_tensor(node) and (isinstance(node, Opaque) or children(node) is None):
            yield path, node


def pair(node: Any, target: Any, kind: type[T], what: str) -> Iterator[tuple[T, Any]]:
    """Each leaf of a type, with what is in its place in a matching structure. `None` there matches anything.

    `what` is the caller's word for the other structure, for errors.
    """
    above: set[int] = set()

    def visit(node: Any, target: Any, prefix: str) -> Iterator[tuple[T, Any]]:
        if target is None or id(node) in above:
            return
        if isinstance(node, kind):
            yield node, target
            return
        if (items := children(node)) is None:
            return
        items, offered = list(items), dict(children(target) or ())
        keys, by_key = keyed_items(node), keyed_items(target)
        if keys and by_key:  # a key that cannot be spelled has a label that depends on its position
            offered.update({label: by_key[key] for (label, _), key in zip(items, keys) if key in by_key})
        above.add(id(node))
        for label, item in items:
            if label in offered:
                yield from visit(item, offered.pop(label), f"{prefix}{label}.")
            elif next(find_all(item, kind), None) is not None:
                raise ValueError(f"{what} has nothing for {prefix + label!r}")
        above.remove(id(node))
        if unfilled := [label for label, item in offered.items() if hasattr(item, "shape")]:
            raise ValueError(f"{what} has {prefix + unfilled[0]!r}, and there is no tensor to fill it")

    return visit(node, target, "")


def path_below(path: str, label: str) -> str:
    """Where an item is, for a message. A long path loses its middle, since every item below would repeat it."""
    label = _abbreviated(label)
    return _abbreviated(f"{path}.{label}") if path else label


def _abbreviated(text: str) -> str:
    return text if len(text) <= _MAX_PATH else f"{text[: _MAX_PATH // 2]}…{text[-_MAX_PATH // 2 :]}"
