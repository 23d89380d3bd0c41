"""All that a load needs to know of a device."""

import os
from collections.abc import Callable
from itertools import repeat

import torch

from lazyckpt._engine.devices.pool import Event, Pool
from lazyckpt._threads import Lock


class DeviceCopier:
    """The way to one device. This one makes plain copies, which are over when they return."""

    #: Whether copies run behind the host's back, and the device is the cheaper place to cast and to scatter.
    is_async = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = _pageable

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, count: int = 1) -> list[torch.Tensor]:
        """So many new tensors, each with memory of its own."""
        first = torch.empty(shape, dtype=dtype, device=self.device)
        return [first, *map(torch.empty_like, repeat(first, count - 1))]

    def host_buffer(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def begin(self) -> None:
        """Make the copies that follow wait for what the caller has asked of the device so far."""

    def submit(self, work: Callable[[], None]) -> Event | None:
        """Start the torch operations in `work`, from any thread. `None` if they have already finished."""
        with _one_at_a_time.plain:
            work()
        return None

    def drain(self) -> None:
        """Wait for all that was submitted, even by a call that was interrupted."""


_pageable = Pool()
_one_at_a_time = Lock()  # not every backend may be called from several threads
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pageable.forget_loans)
