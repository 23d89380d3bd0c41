"""Visiting all of a saved structure, including what gives no name."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from lazyckpt._index.records import Record
from lazyckpt._tree.values import NAMESPACES, SCALARS, SEQUENCES, Opaque


def reachable(root: Any) -> Iterator[Record | Opaque]:
    """Every record and foreign object, once each, however deep, shared or cyclic the structure."""
    seen: set[int] = set()
    queue = deque([root])
    while queue:
        node = queue.popleft()
        if type(node) in SCALARS or (type(node) in (list, dict) and not node) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Record):
            yield node
            queue.append(node.attributes)
        elif isinstance(node, Opaque):
            yield node
            queue += (*node._contents().values(), node.state)
        elif isinstance(node, dict):
            queue += (*node, *node.values(), *getattr(node, "__dict__", {}).values())
        elif isinstance(node, SEQUENCES):
            queue += node
        elif isinstance(node, NAMESPACES):
            queue += vars(node).values()
