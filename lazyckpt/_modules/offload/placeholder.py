"""The tensor that a module holds in place of a weight that is not in memory.

A meta tensor would not do. Code that asks for its device would move its inputs there, and some of torch's kernels
take one beside real tensors, and give whatever their result's memory held.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyckpt._frameworks.torch.calls import blank, with_blanks
from lazyckpt._modules.offload.weights import Weight
from lazyckpt._tree.copying import Rebuilder, copy_with_leaves

#: Calls a function while these weights have their values. The other arguments tell whether it needs gradients.
Run = Callable[[Sequence[Weight], Any, Callable[[], Any]], Any]

_QUESTIONS = "size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point"
_QUESTIONS += " is_complex is_signed is_conj is_neg is_inference get_device requires_grad_ __len__ __hash__ __dir__"
_WITHOUT_VALUES = {getattr(Tensor, name) for name in _QUESTIONS.split()}
_PROPERTIES_WITH_VALUES = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag")}
_DATA: Any = Tensor.data
_ALIASES = {Tensor.detach, torch.detach, _DATA.__get__, torch.ops.aten.detach.default}
_CONVERSIONS = {getattr(Tensor, name) for name in ("to", "cpu", "cuda", "float", "double", "half", "bfloat16")}
_ADDRESSES = {Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__reduce_ex__, Tensor.__deepcopy__}


class Placeholder(Tensor):
    """A tensor with a weight's shape, type and device, and no memory. Passing it to a function reads the values."""

    weight: Weight
    run: Run

    @staticmethod
    def __new__(cls, weight: Weight, run: Run, is_alias: bool = False) -> "Placeholder":
        like = weight.template
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=weight.device)
        self.weight, self.run = weight, run
        if not is_alias:
            self.requires_grad = like.requires_grad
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
        kwargs = kwargs or {}
        self = args[0] if args and isinstance(args[0], Placeholder) else None
        if self is not None:
            if function in _ALIASES:
                return Placeholder(self.weight, self.run, is_alias=True)
            if function in _CONVERSIONS and _changes_nothing(function, self, args[1:], kwargs):
                return self
            if function in _ADDRESSES:
                raise refusal(self.weight, "has no memory of its own to point to, copy or pickle")
            if function in (_DATA.__set__, torch._has_compatible_shallow_copy_type):
                if args[1] is not self:
                    raise refusal(self.weight, "cannot be replaced, cast or moved; offload takes dtype= and device=")
                return True
            is_property = getattr(function, "__name__", "") in ("__get__", "__set__")
            if function in _WITHOUT_VALUES or (is_property and function not in _PROPERTIES_WITH_VALUES):
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
        return _call_with_values(function, *with_blanks(function, args, kwargs, _blank_for))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For calls that do not come from Python, as in TorchScript."""
        if function in _ALIASES:
            return Placeholder(args[0].weight, args[0].run, is_alias=True)
        with torch.no_grad():
            return _call_with_values(function, args, kwargs or {})


def refusal(weight: Weight, why: str) -> RuntimeError:
    return RuntimeError(f"{weight.name!r} is offloaded, and so {why}")


def _blank_for(value: Any) -> Any:
    return blank(value.shape, value.dtype, value.device) if isinstance(value, Placeholder) else value


def _changes_nothing(function: Any, placeholder: Placeholder, args: Any, kwargs: Any) -> bool:
    if "memory_format" in kwargs:
        return False
    probe = blank((), placeholder.dtype, placeholder.device)
    return function(probe, *args, **kwargs) is probe


def _call_with_values(function: Any, args: Any, kwargs: Any) -> Any:
    arguments, placeholders = copy_with_leaves((args, kwargs), Placeholder)
    if not placeholders:
        with torch._C.DisableTorchFunctionSubclass():  # one that is out of reach, as in a slice, goes to dispatch
            return function(*args, **kwargs)

    def values(leaf: Any) -> Any:
        if not isinstance(leaf, Placeholder):
            return leaf
        real = leaf.weight.values
        return real if real is None or leaf is leaf.weight.placeholder else real.detach()

    def call() -> Any:
        args, kwargs = Rebuilder(values)(arguments)
        return function(*args, **kwargs)

    # Two offloaded modules may meet in one call, and each provides its own weights.
    for run in dict.fromkeys(placeholder.run for placeholder in placeholders):
        weights = list(dict.fromkeys(each.weight for each in placeholders if each.run == run))
        call = partial(run, weights, arguments, call)
    return call()
