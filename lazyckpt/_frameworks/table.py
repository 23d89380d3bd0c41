"""The frameworks by name, each imported when it is asked for."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from lazyckpt._errors import require
from lazyckpt._frameworks import numpy
from lazyckpt._frameworks.base import Framework, Order
from lazyckpt._frameworks.placement import Placed, goes_by_name
from lazyckpt._index.view import View
from lazyckpt._tree.nodes import is_torch_tensor


@cache
def torch_module() -> ModuleType:
    require("torch", "torch")
    from lazyckpt._frameworks import torch

    return torch


def get_framework(name: str, device: Any = None, resizable: bool = False) -> Framework:
    """`device` is one device, a function of a tensor's name, or a map from prefixes.

    With `resizable`, torch allocates its tensors' memory itself, which direct I/O cannot fill in place.
    """
    if name != "jax" and (device is None or (type(device) is str and device == "cpu")):
        return _on_cpu(name, resizable)
    return _make(name, device, resizable)


@cache
def _on_cpu(name: str, resizable: bool) -> Framework:
    """These have no state, and a loop over tensors asks for one at each turn."""
    return _make(name, None, resizable)


def _make(name: str, device: Any, resizable: bool) -> Framework:
    make: Callable[[Any], Framework]
    if name in ("numpy", "np"):
        make = numpy.Numpy
    elif name in ("torch", "pt"):
        make = partial(torch_module().Torch, resizable=resizable)
    elif name == "jax":
        require("jax", "jax")
        from lazyckpt._frameworks.jax import Jax

        make = Jax
    else:
        raise ValueError(f"{name!r} is not a framework; use 'numpy', 'torch' or 'jax'")
    return Placed(make, device) if goes_by_name(device) else make(device)


def orders_into(pairs: Iterable[tuple[View, Any]]) -> list[Order]:
    """Read each view into memory that the caller owns, casting to its type."""
    copiers: dict[Any, Any] = {}
    orders = []
    for view, target in pairs:
        _check_target(view, target)
        is_array = isinstance(target, np.ndarray)
        orders.append(numpy.order_into(view, target) if is_array else torch_module().order_into(view, target, copiers))
    return orders


def _check_target(view: View, target: Any) -> None:
    view.check_readable()
    if not isinstance(target, np.ndarray) and not is_torch_tensor(target):
        raise TypeError(f"the target for {view.name!r} is a {type(target).__name__}, not an array or tensor")
    if tuple(target.shape) != view.shape:
        raise ValueError(f"{view.name!r} has the shape {view.shape}, and its target {tuple(target.shape)}")
    if not isinstance(target, np.ndarray) and str(target.layout) != "torch.strided":
        return
    strides = target.strides if isinstance(target, np.ndarray) else target.stride()
    if view.size and any(length > 1 and not stride for length, stride in zip(view.shape, strides)):
        raise ValueError(f"the target for {view.name!r} is broadcast: its elements share their memory")
