"""The contents of a checkpoint's summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from lazyckpt._base.sizes import format_size
from lazyckpt._display.outline import Branch, outline
from lazyckpt._display.values import plain_values
from lazyckpt._index.records import Index
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.printing import brief, clipped, plural, printable
from lazyckpt._tree.values import Opaque
from lazyckpt._tree.walk import find_all

_MAX_VALUES = 200


@dataclass
class Overview:
    title: str
    totals: str
    root: Branch
    values: list[tuple[str, str]]
    foreign: list[str]


def summarise(
    name: str,
    tensors: Mapping[str, LazyTensor],
    metadata: dict[str, Any],
    indexes: Sequence[Index],
    quantization: str | None,
) -> Overview:
    """`indexes` are the checkpoint's own, and then its shards'."""
    root, format = outline(tensors.items()), indexes[0].format
    elements = sum(tensor.numel() for tensor in tensors.values())
    totals = f"{plural(root.count, 'tensor')}, {plural(elements, 'element')}, {format_size(root.nbytes)}"
    if quantization:
        totals += f"; quantized: {printable(clipped(quantization, 200))}"
    values = islice(chain(plain_values(indexes[0].tree, tensors), metadata.items()), _MAX_VALUES)
    return Overview(
        name if format else "Checkpoint",
        f"{format}, {totals}" if format else totals,
        root,
        [(clipped(str(path), 400), brief(value)) for path, value in values],
        foreign_names_in(indexes),
    )


def foreign_names_in(indexes: Sequence[Index]) -> list[str]:
    """The classes and functions that their pickles name and that lazyckpt does not stand in for."""
    return list(dict.fromkeys(node.name for node in find_all([index.tree for index in indexes], Opaque)))
