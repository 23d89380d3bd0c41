"""All that a summary of a checkpoint shows."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import msgspec

from lazyckpt._display.outline import Branch, outline
from lazyckpt._display.text import brief, clipped, plural
from lazyckpt._index.records import Record
from lazyckpt._sizes import format_size
from lazyckpt._tree.names import children
from lazyckpt._tree.values import Opaque
from lazyckpt._tree.walk import reachable

_MAX_VALUES = 200
_MAX_VISITS = 100_000


@dataclass
class Overview:
    title: str
    totals: str
    root: Branch
    values: list[tuple[str, str]]
    foreign: list[str]


def overview(checkpoint: Any) -> Overview:
    root = outline(checkpoint.items())
    elements = sum(tensor.numel() for tensor in checkpoint.values())
    totals = f"{plural(root.count, 'tensor')}, {plural(elements, 'element')}, {format_size(root.nbytes)}"
    values = islice(chain(_plain_values(checkpoint._saved_tree, checkpoint), checkpoint.metadata.items()), _MAX_VALUES)
    return Overview(
        checkpoint._name if checkpoint.format else "Checkpoint",
        f"{checkpoint.format}, {totals}" if checkpoint.format else totals,
        root,
        [(clipped(str(name), 60), brief(value)) for name, value in values],
        foreign_names(checkpoint),
    )


def foreign_names(checkpoint: Any) -> list[str]:
    """The classes and functions that its pickles name and that lazyckpt does not stand in for."""
    trees = [checkpoint._saved_tree, *(index.tree for index in checkpoint._open_shards())]
    return list(dict.fromkeys(node.name for node in reachable(trees) if isinstance(node, Opaque)))


def _plain_values(tree: Any, names: Any) -> Iterator[tuple[str, Any]]:
    """The items beside the tensors, the shallowest first. A container with no tensor in it is one value."""
    if tree is msgspec.UNSET:
        return
    holders = {name[:at] for name in names for at in _dots(name)}
    queue, visits = deque([("", tree)]), 0
    while queue:
        prefix, node = queue.popleft()
        for label, item in children(node) or ():
            if (visits := visits + 1) > _MAX_VISITS:
                return
            if isinstance(item, Record):
                continue
            if prefix + label in holders and children(item) is not None:
                queue.append((f"{prefix}{label}.", item))
            elif not (isinstance(node, Opaque) and isinstance(item, Opaque)):
                yield prefix + label, item


def _dots(name: str) -> list[int]:
    found, at = list[int](), name.find(".")
    while at >= 0 and len(found) < 6:
        found.append(at)
        at = name.find(".", at + 1)
    return found
