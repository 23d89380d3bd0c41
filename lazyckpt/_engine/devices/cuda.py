"""CUDA: pinned buffers, a side stream and events."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lazyckpt._engine.devices.copier import DeviceCopier
from lazyckpt._engine.devices.pool import Event, Pool
from lazyckpt._threads import Lock

_pinned = Pool()  # with unified addressing, memory that is pinned for one GPU is pinned for all


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """Kept, because torch's allocator reuses a block only on the stream that it was made for."""
    return torch.cuda.Stream(index)


class CudaCopier(DeviceCopier):
    """Made in the caller's thread, since the current device and stream are a thread's own.

    Results belong to the caller's stream and are held until `drain`, so they need no `record_stream`.
    """

    is_async = True

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self.pool = _pinned
        self._home = torch.cuda.current_stream(index)
        self._side = _side_stream(index)
        self._lock = Lock()

    @contextmanager
    def _on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        # The device comes first. A new thread is on GPU 0, and to restore its stream would start a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            yield

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, count: int = 1) -> list[torch.Tensor]:
        if torch.cuda.current_stream(self.device) == self._home:
            return super().empty(shape, dtype, count)
        with self._on(self._home):
            return super().empty(shape, dtype, count)

    def host_buffer(self, nbytes: int) -> torch.Tensor:
        with torch.cuda.device(self.device):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def begin(self) -> None:
        # Kernels may still be using a target, or the tensor that had its memory before.
        with torch.cuda.device(self.device):
            self._side.wait_stream(self._home)

    def submit(self, work: Callable[[], None]) -> Event:
        event = torch.cuda.Event(blocking=True)  # a thread that waits for it sleeps, and leaves its core to a reader
        with self._lock, self._on(self._side):  # in turn, so that one block of the device serves for all scattering
            work()
            event.record(self._side)
        return event

    def drain(self) -> None:
        self._side.synchronize()
