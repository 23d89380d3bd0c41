"""The part of a tensor that one rank holds. This module imports torch, so it is itself imported on demand."""

from typing import Any

import torch

from lazyckpt._frameworks.torch.dtensors import local_part
from lazyckpt._index.records import Box, Record
from lazyckpt._index.view import View
from lazyckpt._save.tensor import GivenTensor
from lazyckpt._tree.nodes import TensorLeaf


class HeldPart(TensorLeaf):
    """`whole` has the type and shape of the tensor, and `values` the elements of `box`, which is `None` for none."""

    def __init__(self, whole: Record, box: Box | None, values: Any) -> None:
        self.whole = whole
        self.box = box
        self.values = values

    @classmethod
    def of_distributed(cls, name: str, tensor: Any) -> "HeldPart":
        local, key = local_part(tensor, name)
        held = GivenTensor(name, local)
        if held.view is not None:
            raise TypeError(
                f"{name!r} is a DTensor that is sparse, quantized or on the meta device; it cannot be saved"
            )
        whole = Record(held.dtype, tuple(tensor.shape), requires_grad=tensor.requires_grad)
        whole.kind = "parameter" if isinstance(tensor, torch.nn.Parameter) else "tensor"
        view = View.whole(whole, name)
        for step in key or ():
            view = view.index(step)
        return cls(whole, None if key is None else view.box, local.detach())

    @classmethod
    def of_plain(cls, tensor: GivenTensor, is_held: bool) -> "HeldPart":
        whole = Record(tensor.dtype, tensor.shape, requires_grad=tensor.requires_grad)
        whole.kind = "parameter" if tensor.is_parameter else "tensor"
        whole.attributes = vars(tensor.value) if isinstance(tensor.value, torch.Tensor) else None
        return cls(whole, whole.box if is_held and tensor.nbytes else None, tensor.value)
