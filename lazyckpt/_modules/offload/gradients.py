"""Keeping weights out of autograd's graph. It saves how to read one again, where it would save the values."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyckpt._modules.offload.reading import passing_weight
from lazyckpt._modules.offload.weights import Weight

_Layout = tuple[Any, Any, Any]  # the arguments of `as_strided`
_Saved = Callable[[], Tensor]


def rereading(in_use: Collection[Tensor]) -> AbstractContextManager[Any]:
    """A block in which no weight is saved that is not resident, and no cast of one of the tensors `in_use`."""
    if not torch.is_grad_enabled():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(partial(_save, in_use), lambda saved: saved())


def _save(in_use: Collection[Tensor], tensor: Tensor) -> _Saved:
    with torch._C.DisableTorchFunctionSubclass():
        if not tensor.requires_grad and torch._C._has_storage(tensor) and not tensor.is_meta:
            if (weight := passing_weight(tensor)) and _is_plain_view(tensor, weight):
                return partial(_read_again, weight, _layout(tensor))
            for source in in_use:
                if (weight := passing_weight(source)) and _is_plain_view(source, weight) and _is_cast(tensor, source):
                    return partial(_cast_again, weight, _layout(source), tensor.dtype, _layout(tensor))
        return partial(_unless_changed, tensor.detach(), tensor._version)


def _layout(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _is_plain_view(tensor: Tensor, weight: Weight) -> bool:
    return tensor.dtype == weight.template.dtype and not tensor.is_conj() and not tensor.is_neg()


def _is_cast(tensor: Tensor, source: Tensor) -> bool:
    """Whether the tensor is a view of `source` in another type. autocast makes such copies where no hook sees it."""
    if type(tensor) is not Tensor or tensor.dtype == source.dtype or tensor.device != source.device:
        return False
    size = source.numel()
    if not tensor.is_floating_point() or tensor.untyped_storage().nbytes() != size * tensor.element_size():
        return False
    return torch.equal(tensor.as_strided([size], [1], 0), source.to(tensor.dtype).as_strided([size], [1], 0))


def _read_again(weight: Weight, layout: _Layout) -> Tensor:
    return weight.lender.for_backward(weight).as_strided(*layout)


def _cast_again(weight: Weight, source: _Layout, dtype: torch.dtype, layout: _Layout) -> Tensor:
    return _read_again(weight, source).to(dtype).as_strided(*layout)


def _unless_changed(tensor: Tensor, version: int) -> Tensor:
    """autograd leaves this check to the hooks."""
    if tensor._version != version:
        raise RuntimeError("a tensor that is needed for gradient computation has been modified by an inplace operation")
    return tensor
