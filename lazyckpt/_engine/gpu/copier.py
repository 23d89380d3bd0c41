"""Allocating on a device, copying to it and waiting for it."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import repeat
from typing import Any

import torch

from lazyckpt._base.threads import Lock
from lazyckpt._engine.gpu.pool import Event, Pool


class DeviceCopier:
    """Copies to one device. The base class copies synchronously."""

    #: Whether copies are asynchronous, and the device is the cheaper place to cast and to scatter.
    is_async = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = _pageable

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, count: int = 1) -> list[torch.Tensor]:
        """`count` new tensors, each with memory of its own."""
        first = torch.empty(shape, dtype=dtype, device=self.device)
        return [first, *map(torch.empty_like, repeat(first, count - 1))]

    def host_buffer(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def selected(self) -> AbstractContextManager[Any]:
        """A block in which this is the thread's current device."""
        return nullcontext()

    def wait_for_caller(self) -> None:
        """Wait for what the caller has asked of the device so far. Any thread may then read the results."""

    def record_use(self, tensor: torch.Tensor) -> None:
        """Keep the tensor's memory, once it is freed, until the caller's stream has done the work that it has then."""

    def begin(self) -> None:
        """Make the copies that follow wait for what the caller has asked of the device so far."""

    def submit(self, work: Callable[[], None]) -> Event | None:
        """Start the torch operations in `work`, from any thread. `None` if they have already finished."""
        with _one_at_a_time.plain:
            work()
        return None

    def drain(self) -> None:
        """Wait for all that was submitted, even by a call that was interrupted."""


class StreamCopier(DeviceCopier):
    """For a device of which each thread has a current one, and a current stream. Make it in the caller's thread.

    `runtime` is torch's module for the kind of device, such as `torch.cuda`.
    """

    def __init__(self, device: torch.device, runtime: Any) -> None:
        index = runtime.current_device() if device.index is None else device.index
        super().__init__(torch.device(device.type, index))
        self._runtime = runtime
        self._home = runtime.current_stream(index)

    def selected(self) -> AbstractContextManager[Any]:
        # A new thread is on GPU 0, where even a call about another GPU may open a context of 500 MiB.
        return self._runtime.device(self.device)

    @contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        with self.selected(), self._runtime.stream(stream):
            yield

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, count: int = 1) -> list[torch.Tensor]:
        if self._runtime.current_stream(self.device) == self._home:
            return super().empty(shape, dtype, count)
        with self._on(self._home):
            return super().empty(shape, dtype, count)

    def wait_for_caller(self) -> None:
        with self.selected():
            self._home.synchronize()

    def submit(self, work: Callable[[], None]) -> Event | None:
        with self._on(self._home):
            return super().submit(work)


_pageable = Pool()
_one_at_a_time = Lock()  # not every backend may be called from several threads
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pageable.forget_loans)
