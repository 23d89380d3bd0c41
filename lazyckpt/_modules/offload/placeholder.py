"""The tensor that a module holds in place of a weight that is not in memory.

A meta tensor would not do. Code that asks for its device would move its inputs there, and some of torch's kernels
take one beside real tensors, and give whatever their result's memory held.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyckpt._frameworks.torch.calls import blank, with_blanks
from lazyckpt._modules.offload.readonly import read_only_result, uncompiled
from lazyckpt._modules.offload.rows import BY_ROWS, linear
from lazyckpt._modules.offload.weights import Weight, refusal
from lazyckpt._tree.copying import Rebuilder, copy_with_leaves

_QUESTIONS = "size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point"
_QUESTIONS += " is_complex is_signed is_conj is_neg is_inference get_device requires_grad_ __len__ __hash__ __dir__"
_WITHOUT_VALUES = {getattr(Tensor, name) for name in _QUESTIONS.split()}
_PROPERTIES_WITH_VALUES = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag")}
_TENSOR: Any = Tensor
_ALIASES = {Tensor.detach, torch.detach, _TENSOR.data.__get__, torch.ops.aten.detach.default}
_CONVERSIONS = {
    getattr(Tensor, name) for name in ("to", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16")
}
_ADDRESSES = {Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage}
_COPYING = {Tensor.__reduce_ex__, Tensor.__deepcopy__}
_UNFREEZING = {Tensor.requires_grad_, _TENSOR.requires_grad.__set__}
_TRANSPOSES = {_TENSOR.T.__get__, _TENSOR.mT.__get__, Tensor.t, torch.t}
_PRODUCTS = {Tensor.matmul, Tensor.__matmul__, torch.matmul, Tensor.mm, torch.mm}


class Placeholder(Tensor):
    """A tensor with a weight's shape, type and device, and no memory. Passing it to a function reads the values."""

    weight: Weight
    is_transposed: bool

    @staticmethod
    def __new__(cls, weight: Weight, is_alias: bool = False, is_transposed: bool = False) -> "Placeholder":
        like = weight.template.t() if is_transposed else weight.template
        device = torch.device("cpu") if weight.device.type == "cpu" else weight.device  # with no number
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        self.weight, self.is_transposed = weight, is_transposed
        if not is_alias:
            # `_is_param` makes it an instance of `Parameter`.
            vars(self).update({**vars(like), **vars(self)}, _is_param=isinstance(like, torch.nn.Parameter))
        return self

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        """True, as it holds no values, though `device` is where it will have them."""
        return True

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<offloaded {self.weight.name!r}, {tuple(self.shape)}, {self.dtype}, for {self.device}>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return uncompiled(_call)(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For calls that do not come from Python, as in TorchScript. autograd has saved the placeholder by now."""
        if function in _ALIASES:
            return Placeholder(args[0].weight, True, args[0].is_transposed)
        with torch.no_grad():
            return _call_with_values(function, args, kwargs or {})


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    result = NotImplemented
    if args and isinstance(args[0], Placeholder):
        result = _without_values(function, args[0], args[1:], kwargs)
    if result is NotImplemented:
        result = _by_rows(function, args, kwargs)
    if result is NotImplemented:
        args, kwargs = with_blanks(function, args, kwargs, _blank_for)
        result = _call_with_values(function, args, kwargs, is_guarded=True)
    return result


def _without_values(function: Any, self: Placeholder, args: Any, kwargs: Any) -> Any:
    weight = self.weight
    if function in _ALIASES:
        return Placeholder(weight, True, self.is_transposed)
    if function in _CONVERSIONS and _changes_nothing(function, self, args, kwargs):
        return self
    if function in _COPYING or (function in _ADDRESSES and not weight.lender.is_running(weight)):
        raise refusal(weight, "has no memory of its own to point to, copy or pickle")
    if function in (_TENSOR.data.__set__, torch._has_compatible_shallow_copy_type):
        if args[0] is not self:
            raise refusal(weight, "cannot be replaced, cast or moved; offload takes dtype= and device=")
        return True
    if function in _UNFREEZING and next(iter((*args, *kwargs.values())), True):
        raise refusal(weight, "cannot be trained; to train it, freeze all the other weights before you offload them")
    if function in _UNFREEZING:
        weight.was_trainable = False
    is_transpose = function in _TRANSPOSES or (function in (Tensor.transpose, torch.transpose) and _are_both_axes(args))
    if is_transpose and weight.template.ndim == 2 and weight.lender.is_too_large(weight):
        return Placeholder(weight, True, not self.is_transposed)
    is_property = getattr(function, "__name__", "") in ("__get__", "__set__")
    if function in _WITHOUT_VALUES or (is_property and function not in _PROPERTIES_WITH_VALUES):
        with torch._C.DisableTorchFunctionSubclass():
            return function(self, *args, **kwargs)
    return NotImplemented


def _are_both_axes(args: Any) -> bool:
    return args in ((0, 1), (1, 0), (-1, -2), (-2, -1))


def _by_rows(function: Any, args: Any, kwargs: Any) -> Any:
    if function in _PRODUCTS and len(args) == 2 and not kwargs and getattr(args[1], "is_transposed", False):
        return linear(args[0], args[1].weight)
    if function not in BY_ROWS:
        return NotImplemented
    position, keyword, by_rows = BY_ROWS[function]
    table = args[position] if position < len(args) else kwargs.get(keyword)
    if not isinstance(table, Placeholder) or table.is_transposed or table.weight.is_resident or not table.weight.nbytes:
        return NotImplemented
    if not table.weight.template.ndim or (table.weight.values is not None and by_rows is not linear):
        return NotImplemented
    if position < len(args):
        return by_rows(*args[:position], table.weight, *args[position + 1 :], **kwargs)
    return by_rows(*args, **{**kwargs, keyword: table.weight})


def _blank_for(value: Any) -> Any:
    return blank(value.shape, value.dtype, value.device) if isinstance(value, Placeholder) else value


def _changes_nothing(function: Any, placeholder: Placeholder, args: Any, kwargs: Any) -> bool:
    if "memory_format" in kwargs:
        return False
    probe = blank((), placeholder.dtype, placeholder.device)
    return function(probe, *args, **kwargs) is probe


def _call_with_values(function: Any, args: Any, kwargs: Any, is_guarded: bool = False) -> Any:
    arguments, placeholders = copy_with_leaves((args, kwargs), Placeholder)
    if not placeholders:
        with torch._C.DisableTorchFunctionSubclass():  # one that is out of reach, as in a slice, goes to dispatch
            return function(*args, **kwargs)

    def values(leaf: Any) -> Any:
        if not isinstance(leaf, Placeholder):
            return leaf
        real = leaf.weight.values
        assert real is not None
        return real if leaf is leaf.weight.placeholder else real.detach().t() if leaf.is_transposed else real.detach()

    def call() -> Any:
        args, kwargs = Rebuilder(values)(arguments)
        return function(*args, **kwargs)

    # Two offloaded modules may meet in one call, and each provides its own weights.
    weights = list(dict.fromkeys(placeholder.weight for placeholder in placeholders))
    for lender in dict.fromkeys(weight.lender for weight in weights):
        call = partial(lender.run_function, [weight for weight in weights if weight.lender is lender], call)
    return (
        read_only_result(function, call()) if is_guarded and not all(each.is_permanent for each in weights) else call()
    )
