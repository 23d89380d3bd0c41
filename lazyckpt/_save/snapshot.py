"""A copy of a structure, in the host's memory, that training cannot change."""

import sys
from typing import Any

import numpy as np

from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of, with_table
from lazyckpt._engine.memory import empty
from lazyckpt._frameworks.registry import torch_module
from lazyckpt._save.deferred import Freezer
from lazyckpt._save.tensor import GivenTensor
from lazyckpt._storage.state import OpenState
from lazyckpt._tensor.tensor import LazyTensor, record_of
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.nodes import TensorLeaf, is_tensor, is_torch_tensor, tensor_types


def snapshot(obj: Any, has_group: bool) -> tuple[Any, set[OpenState]]:
    """The copy, and the open states of the files that its lazy tensors read. Tied tensors stay tied."""
    copier = _Copier(has_group)
    freeze = Freezer(copier.tensor)
    if isinstance(obj, Checkpoint):
        tensors = dict(obj.items())
        frozen = {name: freeze(tensor) for name, tensor in tensors.items()}
        copied = (
            obj
            if all(frozen[name] is tensors[name] for name in tensors)
            else with_table(obj, table_of(obj).with_tensors(frozen))
        )
    else:
        copied = copier.structure(obj, freeze)
    return copied, {source.open_state for tensor in freeze.read for source in record_of(tensor).sources()}


class _Copier:
    def __init__(self, has_group: bool) -> None:
        self._has_group = has_group
        self._names: dict[int, str] = {}
        # The originals are kept, so that no id or address is used twice.
        self._tensors: dict[int, tuple[Any, Any]] = {}
        self._values: dict[Any, tuple[GivenTensor, Any]] = {}

    def structure(self, obj: Any, freeze: Freezer) -> Any:
        obj = Rebuilder(lambda leaf: leaf)(obj)
        self._names = {id(tensor): name for name, tensor in reversed(name_leaves(obj, leaf=tensor_types()).items())}
        return Rebuilder(lambda leaf: freeze(leaf) if isinstance(leaf, LazyTensor) else self._leaf(leaf), keys=True)(
            obj
        )

    def _leaf(self, leaf: Any) -> Any:
        if is_tensor(leaf):
            return leaf if isinstance(leaf, TensorLeaf) else self.tensor(leaf)
        is_metatensor = hasattr(leaf, "copy") and (hasattr(leaf, "blocks") or hasattr(leaf, "gradients"))
        return leaf.copy() if is_metatensor or isinstance(leaf, bytearray) else leaf

    def tensor(self, leaf: Any) -> Any:
        if id(leaf) in self._tensors:
            return self._tensors[id(leaf)][1]
        name = self._names.get(id(leaf), "(unnamed)")
        if self._has_group and is_torch_tensor(leaf):
            from lazyckpt._frameworks.torch.dtensors import is_distributed
            from lazyckpt._save.distributed.parts import HeldPart

            if is_distributed(leaf):
                part = HeldPart.of_distributed(name, leaf)
                return HeldPart(part.whole, part.box, self._values_of(GivenTensor(name, part.values)))
        tensor = GivenTensor(name, leaf)
        if not is_torch_tensor(leaf):
            return self._values_of(tensor)
        new = self._values_of(tensor).detach()
        new = sys.modules["torch"].nn.Parameter(new, tensor.requires_grad) if tensor.is_parameter else new
        self._tensors[id(leaf)] = leaf, new
        vars(new).update(Rebuilder(self._leaf)(vars(leaf)))
        return new.requires_grad_(True) if tensor.requires_grad else new

    def _values_of(self, tensor: GivenTensor) -> Any:
        if (identity := tensor.identity) not in self._values:
            self._values[identity] = tensor, _copy_values(tensor)
        return self._values[identity][1]


def _copy_values(tensor: GivenTensor) -> Any:
    value = tensor.value
    if not is_torch_tensor(value):
        array = np.asarray(value)  # of a JAX array too, whose memory a later step may be given to reuse
        new = empty(array.shape, array.dtype)
        np.copyto(new, array)
        return new
    if tensor.view is not None:  # sparse, quantized or meta
        return value.detach() if value.is_meta else value.detach().to("cpu", copy=True)
    blank = sys.modules["torch"].empty(value.shape, dtype=value.dtype, device="cpu")
    return torch_module().about_to_be_filled(blank).copy_(value.detach())
