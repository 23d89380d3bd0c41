"""The entries that are not tensors, as the bytes that a planner unpickles.

Those bytes are a new pickle of plain data that lazyckpt has made, and never the file's own.
"""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lazyckpt._base.errors import CheckpointError
from lazyckpt._frameworks.registry import get_framework
from lazyckpt._integrations.dcp.flattening import FlatState
from lazyckpt._tensor.materialize import materialize
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.values import Opaque
from lazyckpt._tree.walk import find_all


def pickled(state: FlatState, names: list[str]) -> Iterator[io.BytesIO]:
    """What `torch.save` writes for each of these values. All are checked, and their tensors read, before the first."""
    values = {name: _with_buffer(state.values[name]) for name in names}
    _check_plain(values)
    lazy = list(find_all(values, LazyTensor))
    results: dict[LazyTensor, Any] = {}
    for framework, is_torch in (("torch", True), ("numpy", False)):
        tensors = [tensor for tensor in lazy if state.is_torch_tensor(tensor) is is_torch]
        results.update(zip(tensors, materialize(tensors, framework)))
    plain = get_framework("torch").plain
    rebuild = Rebuilder(lambda leaf: results[leaf] if isinstance(leaf, LazyTensor) else plain(leaf), keys=True)
    return map(_saved, rebuild.each([values[name] for name in names]))


def _saved(value: Any) -> io.BytesIO:
    torch.save(value, buffer := io.BytesIO())
    buffer.seek(0)
    return buffer


def _with_buffer(value: Any) -> Any:
    """Make a saved `BytesIO`, which is how torch tells trainers to store bytes of their own."""
    match value:
        case Opaque(name="_io.BytesIO", state=(bytes(data), int(position), attributes)) if not attributes:
            if 0 <= position <= len(data):
                (value := io.BytesIO(data)).seek(position)
    return value


def _check_plain(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        for node in find_all(value, Opaque):
            if node.name == "missing" and node.args:
                raise FileNotFoundError(f"{name!r} is in {node.args[0]}, which is missing")
            raise CheckpointError(
                f"{name!r} holds a {node.name}, which only the file's pickle could make, and that is never run; "
                "leave it out of the state dict, and take what you need of it from Checkpoint.tree"
            )
