"""The calls of torch that need only a tensor's shape and type. This module imports torch."""

from collections.abc import Callable
from typing import Any

import torch

from lazyckpt._frameworks.torch.tensors import has_own_form
from lazyckpt._index.records import Record, Shape

_LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_FIRST = [getattr(torch, f"{kind}_like") for kind in _LIKE]
_FIRST += [getattr(torch.Tensor, f"new_{kind}") for kind in ("empty", "zeros", "ones", "full", "tensor")]
_FIRST += [torch.numel, torch.is_floating_point, torch.is_complex]
_SECOND = [getattr(torch.Tensor, name) for name in ("to", "type_as", "view_as", "reshape_as", "expand_as")]
#: The position and the keyword of the argument whose values a function does not use.
_UNREAD = dict.fromkeys(_FIRST, (0, "input")) | dict.fromkeys(_SECOND, (1, "other"))


def blank(shape: Shape, dtype: torch.dtype, device: Any = "cpu") -> torch.Tensor:
    """A tensor of this shape that takes the memory of one element."""
    return torch.empty(shape if 0 in shape else (), dtype=dtype, device=device).expand(shape)


def blank_like(record: Record, shape: Shape) -> torch.Tensor | None:
    """`None` unless torch holds the record as a dense tensor."""
    dtype = getattr(torch, record.dtype.name, None)
    return blank(shape, dtype) if isinstance(dtype, torch.dtype) and not has_own_form(record) else None


def with_blanks(function: Any, args: Any, kwargs: Any, blank_for: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
    """A call's arguments, with `blank_for` applied to the one whose values it does not use, if there is one."""
    position, keyword = _UNREAD.get(function, (None, None))
    return (
        tuple(blank_for(value) if number == position else value for number, value in enumerate(args)),
        {key: blank_for(value) if key == keyword else value for key, value in (kwargs or {}).items()},
    )
