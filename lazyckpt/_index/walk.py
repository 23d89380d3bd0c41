"""Visiting all of a saved structure, including what gives no name."""

import argparse
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from lazyckpt._index.records import Record
from lazyckpt._index.values import Opaque


def reachable(root: Any) -> Iterator[Record | Opaque]:
    """Every record and foreign object, once each, however deep, shared or cyclic the structure."""
    seen: set[int] = set()
    queue = deque([root])
    while queue:
        node = queue.popleft()
        if node is None or type(node) in (str, int, float) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Record):
            yield node
            queue.append(node.attributes)
        elif isinstance(node, Opaque):
            yield node
            queue += (node.args, node.kwargs, node.state, node.dictitems, node.listitems)
        elif isinstance(node, dict):
            queue += (*node, *node.values(), *getattr(node, "__dict__", {}).values())
        elif isinstance(node, list | tuple | deque | set | frozenset):
            queue += node
        elif isinstance(node, argparse.Namespace | SimpleNamespace):
            queue += vars(node).values()
