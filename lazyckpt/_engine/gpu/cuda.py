"""CUDA: pinned buffers, a side stream and events."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lazyckpt._base.threads import Lock
from lazyckpt._engine.gpu.copier import DeviceCopier, StreamCopier
from lazyckpt._engine.gpu.pool import Event, Pool

_pinned = Pool()  # with unified addressing, memory that is pinned for one GPU is pinned for all


@functools.cache
def _side_stream(runtime: Any, index: int) -> Any:
    """Kept, because torch's allocator reuses a block only on the stream that it was made for."""
    return runtime.Stream(index)


class _DeviceEvent(NamedTuple):
    """An event that any thread may ask about, whatever its current device."""

    event: Event
    copier: DeviceCopier

    def query(self) -> bool:
        with self.copier.selected():
            return self.event.query()

    def synchronize(self) -> None:
        with self.copier.selected():
            self.event.synchronize()


class CudaCopier(StreamCopier):
    """Results belong to the caller's stream and are held until `drain`, so they need no `record_stream`."""

    is_async = True

    def __init__(self, device: torch.device, runtime: Any) -> None:
        super().__init__(device, runtime)
        self.pool = _pinned
        self._lock = Lock()

    @functools.cached_property
    def _side(self) -> Any:
        return _side_stream(self._runtime, self.device.index)

    def host_buffer(self, nbytes: int) -> torch.Tensor:
        with self.selected():
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def record_use(self, tensor: torch.Tensor) -> None:
        tensor.record_stream(self._home)

    def begin(self) -> None:
        # Kernels may still be using a target, or the tensor that had its memory before.
        with self.selected():
            self._side.wait_stream(self._home)

    def submit(self, work: Callable[[], None]) -> Event:
        event = self._runtime.Event(blocking=True)  # a thread that waits for it sleeps, and leaves its core to a reader
        with self._lock, self._on(self._side):  # in turn, so that one block of the device serves for all scattering
            work()
            event.record(self._side)
        return _DeviceEvent(event, self)

    def drain(self) -> None:
        with self.selected():
            self._side.synchronize()
