"""Noticing changes to a weight that is only passing through, which would be lost."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyckpt._modules.offload.gradients import rereading
from lazyckpt._modules.offload.reading import check_unchanged, passing_weight
from lazyckpt._modules.offload.weights import lost_change
from lazyckpt._tree.copying import copy_with_leaves

_COPYING = {Tensor.__deepcopy__, Tensor.__reduce_ex__}
_TO_NUMPY = {Tensor.numpy, Tensor.__array__}


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which `torch.compile` then runs as it is. Dynamo takes seconds to import, so that is left to it."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


class ReadOnly(Tensor):
    """A view of a weight that is not resident. Its own views are of this class too, and other results are plain."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # such as a placeholder, which calls the function again with its values
        return uncompiled(_call_guarded)(function, args, kwargs or {})


def guarded(result: Any) -> Any:
    """A function's result, with `ReadOnly` for each view of a weight that is not resident."""
    if type(result) in (tuple, list) and result and isinstance(result[0], Tensor):
        return type(result)(map(guarded, result))
    if isinstance(result, Tensor) and type(result) is not ReadOnly and passing_weight(result):
        return Tensor._make_subclass(ReadOnly, result)  # `as_subclass` would give it a `_base`, and that one another
    return result


def _call_guarded(function: Any, args: Any, kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        if function in _COPYING:
            return function(args[0].clone(), *args[1:], **kwargs)
        views = copy_with_leaves((args, kwargs), ReadOnly)[1]
        lent = [(view, weight, view._version) for view in views if (weight := passing_weight(view))]
        with rereading(views):
            result = function(*args, **kwargs)
        for view, weight, version in lent:
            if view._version != version:
                weight.values = None
                raise lost_change(weight)
        check_unchanged(weight for _, weight, _ in lent)
        return read_only_result(function, result)


def read_only_result(function: Any, result: Any) -> Any:
    """`guarded`, for a torch function that was given a weight that is not resident."""
    if function in _TO_NUMPY:
        result.flags.writeable = False
    return guarded(result)


@functools.cache
def counting_changes(own: type[Tensor]) -> type[Tensor]:
    """The same class, but a change through `.data` counts in the tensor's version, as any other does."""

    def set_data(self: Tensor, values: Tensor) -> None:
        if _memory(values) != _memory(self):  # `weight.data = weight.data.to(device)` changes nothing
            torch.autograd.graph.increment_version(self)  # the pass ends in an error, so it need not be made

    members: dict[str, Any] = {"__slots__": (), "data": property(Tensor.detach, set_data)}
    if own is Tensor:  # or the results of its operations would have the new class too
        members["__torch_function__"] = torch._C._disabled_torch_function_impl
    return type(own.__name__, (own,), members)


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
