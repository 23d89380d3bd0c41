"""All that the transfer needs to know of a device."""

import os
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from lazyckpt._engine.copies import Convert
from lazyckpt._engine.devices.pool import Event, Pool
from lazyckpt._index.dtypes import DType
from lazyckpt._index.view import View
from lazyckpt._threads import Lock


class DeviceCopier:
    """The way to one device. This one makes plain copies, which are over when they return."""

    #: Whether copies run behind the host's back, and the device is the cheaper place to cast and to scatter.
    is_async = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = _pageable

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def host_buffer(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def begin(self) -> None:
        """Make the copies that follow wait for what the caller has asked of the device so far."""

    def submit(self, work: Callable[[], None]) -> Event | None:
        """Start the torch operations in `work`, from any thread. `None` if they have already finished."""
        with _one_at_a_time:
            work()
        return None

    def drain(self) -> None:
        """Wait for all that was submitted, even by a call that was interrupted."""


class Delivery(msgspec.Struct, gc=False):
    """A view, and a tensor of its shape to put it in. It crosses as `dtype`, after `convert` if there is one."""

    view: View
    target: Any  # a torch.Tensor that autograd does not track
    copier: DeviceCopier
    dtype: DType
    convert: Convert | None = None


_pageable = Pool()
_one_at_a_time = Lock()  # not every backend may be called from several threads
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pageable.forget_loans)
