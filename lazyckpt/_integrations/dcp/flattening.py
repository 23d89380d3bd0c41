"""A checkpoint as the flat state dict that `torch.distributed.checkpoint` would have made of it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._tensor.tensor import LazyTensor, record_of
from lazyckpt._tree.nodes import children, holds_only_scalars, is_module
from lazyckpt._tree.unfolding import Unfolding
from lazyckpt._tree.values import Opaque

#: The keys that lead to an entry: text in a mapping, and a number in a list.
KeyPath = tuple[str | int, ...]


class FlatState:
    """Each entry by its dotted name. Torch's planner enters every mapping, and the lists that hold mappings or tensors.

    Anything else is one value, even a tuple of tensors. A pickled module counts as its state dict.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tensors: dict[str, LazyTensor] = {}
        self.values: dict[str, Any] = {}
        self.paths: dict[str, KeyPath] = {}
        self._has_numpy_values = (checkpoint.format or "").startswith("torch")
        self._unfolding = Unfolding(None)
        tree = checkpoint.tree
        for path, entry in self._entries(tree if self._items(tree) is not None else dict(checkpoint.items()), ()):
            name = ".".join(map(str, path))
            if self.paths.setdefault(name, path) is not path:
                raise ValueError(f"two of its entries have the name {name!r}")
            (self.tensors if self.is_torch_tensor(entry) else self.values)[name] = entry

    def is_torch_tensor(self, node: Any) -> bool:
        """In torch's own formats, a numpy array is a value, such as the state of a random generator."""
        if not isinstance(node, LazyTensor):
            return False
        record = record_of(node)
        is_numpy = self._has_numpy_values and record.kind == "numpy"
        return not is_numpy and record.dtype.in_torch and hasattr(torch, record.dtype.name)

    def _entries(self, node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
        if not self._unfolding.can_enter(node) or (items := self._items(node)) is None:
            yield path, node
            return
        self._unfolding.count(node)
        with self._unfolding.within(node):
            for key, item in items:
                yield from self._entries(item, (*path, key if path else str(key)))

    def _items(self, node: Any) -> Iterable[tuple[str | int, Any]] | None:
        if isinstance(node, list):
            return enumerate(node) if self._is_entered(node, set()) else None
        return children(node) if _is_mapping(node) else None

    def _is_entered(self, node: Any, seen: set[int]) -> bool:
        if not isinstance(node, list):
            return _is_mapping(node) or self.is_torch_tensor(node)
        if id(node) in seen or holds_only_scalars(node):
            return False
        seen.add(id(node))
        return any(self._is_entered(item, seen) for item in node)


def _is_mapping(node: Any) -> bool:
    if isinstance(node, Opaque):
        return is_module(node) or isinstance(node._collection(), dict)
    return isinstance(node, Mapping)
