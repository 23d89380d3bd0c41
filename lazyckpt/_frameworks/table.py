"""The frameworks by name, each imported when it is asked for."""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from lazyckpt._errors import require
from lazyckpt._frameworks import numpy
from lazyckpt._frameworks.base import Framework, Order
from lazyckpt._reading.view import View


def torch_module() -> ModuleType:
    require("torch", "torch")
    from lazyckpt._frameworks import torch

    return torch


def is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def get_framework(name: str, device: Any = None) -> Framework:
    if name in ("numpy", "np"):
        return numpy.Numpy(device)
    if name in ("torch", "pt"):
        return torch_module().Torch(device)
    raise ValueError(f"{name!r} is not a framework; use 'numpy' or 'torch'")


def order_into(view: View, target: Any) -> Order:
    """Read into memory that the caller owns, casting to its type."""
    if not isinstance(target, np.ndarray) and not is_torch_tensor(target):
        raise TypeError(f"the target for {view.name!r} is a {type(target).__name__}, not an array or tensor")
    if tuple(target.shape) != view.shape:
        raise ValueError(f"{view.name!r} has the shape {view.shape}, and its target {tuple(target.shape)}")
    strides = target.strides if isinstance(target, np.ndarray) else target.stride()
    if view.size and any(length > 1 and not stride for length, stride in zip(view.shape, strides)):
        raise ValueError(f"the target for {view.name!r} is broadcast: its elements share their memory")
    return (numpy if isinstance(target, np.ndarray) else torch_module()).order_into(view, target)
