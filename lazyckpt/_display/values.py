"""Finding the values that a checkpoint holds beside its tensors, and writing them out in full."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import msgspec

from lazyckpt._base.tuning import tuning
from lazyckpt._index.records import Record
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.names import unique
from lazyckpt._tree.nodes import SEQUENCES, children
from lazyckpt._tree.prefixes import Subtrees
from lazyckpt._tree.printing import brief, format_shape
from lazyckpt._tree.values import Opaque

_MAX_LEVELS = 6  # of containers with tensors that are looked into

# Through shared parts, a small file can hold a structure that unfolds without end. Parts past these bounds are
# summarised, since `ls` and `show` must work on a structure that `check_unfolded` refuses.
_MAX_VISITS = 1_000_000
_MAX_DEPTH = 64
_SHORT_TEXT = 100  # shorter text, such as a key, may repeat freely


def plain_values(tree: Any, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """The items beside the tensors, the shallowest first. A container with no tensor in it is one value."""
    if tree is msgspec.UNSET or isinstance(tree, Record):
        return
    if children(tree) is None:
        yield "", tree
        return
    holders = {path for name in names for path in accumulate(name.split(".", _MAX_LEVELS)[:-1], "{}.{}".format)}
    queue, visits = deque([("", tree)]), 0
    while queue:
        prefix, node = queue.popleft()
        for label, item in children(node) or ():
            if isinstance(item, Record):
                continue
            if (visits := visits + 1 + (len(prefix) + len(label)) // _SHORT_TEXT) > _MAX_VISITS:
                yield "…", "there are more values than can be listed"
                return
            if prefix + label in holders and children(item) is not None:
                queue.append((f"{prefix}{label}.", item))
            else:
                yield prefix + label, item


def all_values(tree: Any, names: Iterable[str]) -> dict[str, Any]:
    """The `plain_values` by path, as data."""
    return as_data(_by_label(plain_values(tree, names)))


def values_at(path: str, tree: Any, tensors: Mapping[str, LazyTensor], metadata: dict[str, Any]) -> list[Any]:
    """The values or subtrees that a dotted path leads to. There can be several, since keys may hold dots."""
    for root in (dict(tensors.items()) if tree is msgspec.UNSET else tree, metadata):
        if not path:
            return [root]
        if found := Subtrees(root).below(path) or _leaves_at(root, path):
            return found
    return []


def _leaves_at(root: Any, path: str) -> list[Any]:
    """The leaves at a path, which is split into a container and a key at the last dot that finds any."""
    subtrees = Subtrees(root)
    for at in reversed([-1, *(at for at, char in enumerate(path) if char == ".")]):
        parents = [root] if at < 0 else subtrees.below(path[:at])
        if found := [item for parent in parents for label, item in children(parent) or () if label == path[at + 1 :]]:
            return found
    return []


def as_data(value: Any) -> Any:
    """The value in dicts and lists. A tensor becomes a description, and an unknown object a dict with its class."""
    seen: dict[int, Any] = {}  # the nodes are kept, so that no id is used twice
    above: set[int] = set()
    repeated = 0

    def may_write(node: Any, size: int) -> bool:
        nonlocal repeated
        if id(node) not in seen:
            seen[id(node)] = node
            return True
        repeated += size
        return repeated <= tuning.max_shown_repeats

    def text(node: Any) -> Any:
        return node if len(node) <= _SHORT_TEXT or may_write(node, len(node)) else brief(node)

    def convert(node: Any) -> Any:
        if isinstance(node, Record | LazyTensor):
            return f"<tensor {format_shape(node.shape)} {node.stored_as}>"
        if isinstance(node, str | bytes | bytearray):
            return text(node)
        if (found := children(node)) is None:
            return node
        if id(node) in above or len(above) >= _MAX_DEPTH or (repeated > tuning.max_shown_repeats and id(node) in seen):
            return brief(node, depth=0)
        items = list(found)
        may_write(node, 1 + len(items))
        kind = node._collection() if isinstance(node, Opaque) else node
        if kind is None:
            if not items:
                return f"<{text(node.name)}>"
            items.insert(0, ("__class__", node.name))
        above.add(id(node))
        converted = [(text(label), convert(item)) for label, item in items]
        above.remove(id(node))
        return [item for _, item in converted] if isinstance(kind, SEQUENCES) else _by_label(converted)

    return convert(value)


def _by_label(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    clashes: dict[str, int] = {}
    for label, item in items:
        found[unique(label, found, clashes)] = item
    return found


def indented(data: Any) -> Iterator[str]:
    """The lines of what `as_data` gives. Text that stands alone has no quotes, so that a script can use it."""
    if isinstance(data, str):
        yield from data.split("\n")
    elif _is_one_line(data):
        yield _one_line(data)
    else:
        for label, item in children(data) or ():
            if _is_one_line(item):
                yield f"{label}: {_one_line(item)}"
            else:
                yield f"{label}:"
                yield from (f"  {line}" for line in indented(item))


def _is_one_line(data: Any) -> bool:
    if isinstance(data, list):
        return not any(isinstance(item, dict | list) and item for item in data)
    return not (isinstance(data, dict) and data)


def _one_line(data: Any) -> str:
    if isinstance(data, list):
        return f"[{', '.join(map(_one_line, data))}]"
    if isinstance(data, str):
        return data if data.startswith("<") and data.endswith(">") else repr(str(data))
    try:
        return str(data)
    except ValueError:  # Python refuses to spell a huge integer
        return brief(data)
