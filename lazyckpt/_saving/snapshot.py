"""A copy of a structure, in the host's memory, that training cannot change."""

import copy
import sys
from typing import Any

import numpy as np

from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._engine.memory import empty
from lazyckpt._formats.writing.tensor import TensorToWrite
from lazyckpt._frameworks.table import torch_module
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.nodes import TensorLeaf, is_tensor, is_torch_tensor, tensor_types


def snapshot(obj: Any, has_group: bool) -> Any:
    """Tied tensors are copied once, and stay tied. Lazy tensors never change, and are not read."""
    if isinstance(obj, Checkpoint):
        return obj
    obj = Rebuilder(lambda leaf: leaf)(obj)
    names = {id(tensor): name for name, tensor in reversed(name_leaves(obj, leaf=tensor_types()).items())}
    copies: dict[Any, Any] = {}

    def copied(leaf: Any) -> Any:
        if not is_tensor(leaf) or isinstance(leaf, TensorLeaf):
            return copy.copy(leaf) if isinstance(leaf, bytearray) else leaf
        name = names.get(id(leaf), "(unnamed)")
        if has_group and is_torch_tensor(leaf):
            from lazyckpt._frameworks.torch_shards import is_distributed
            from lazyckpt._saving.parts import HeldPart

            if is_distributed(leaf):
                part = HeldPart.of_distributed(name, leaf)
                return HeldPart(part.whole, part.box, values_of(TensorToWrite(name, part.values)))
        tensor = TensorToWrite(name, leaf)
        if not is_torch_tensor(leaf):
            return values_of(tensor)
        torch = sys.modules["torch"]
        new = values_of(tensor).detach()
        new = torch.nn.Parameter(new, tensor.requires_grad) if tensor.is_parameter else new
        vars(new).update(Rebuilder(lambda item: item)(vars(leaf)))
        return new.requires_grad_(True) if tensor.requires_grad else new

    def values_of(tensor: TensorToWrite) -> Any:
        if (identity := tensor.identity) not in copies:
            copies[identity] = tensor, _copy_values(tensor)  # the original is kept, so that no address is used twice
        return copies[identity][1]

    return Rebuilder(copied, keys=True)(obj)


def _copy_values(tensor: TensorToWrite) -> Any:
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
