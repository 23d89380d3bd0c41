"""A few host buffers, kept between loads because pinning is slow."""

import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

import torch

from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import Lock, check_cancelled


class Event(Protocol):
    """Work that a device has been given. A CUDA event is one."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class TypedViews(dict[torch.dtype, torch.Tensor]):
    """Some bytes as elements of each type that is asked for."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = memory

    def __missing__(self, dtype: torch.dtype) -> torch.Tensor:
        size = len(self._memory)
        self[dtype] = self._memory[: size - size % dtype.itemsize].view(dtype)
        return self[dtype]


class Buffer:
    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self.bytes = memory.numpy().data
        self.typed = TypedViews(memory)
        #: The copy that last read this buffer. Nothing may write to it until that is over.
        self.copy: Event | None = None


class Pool:
    """Up to `count` buffers of `size` bytes for all the loads of a process, made as they are needed."""

    # torch rounds pinned memory up to a power of two.
    def __init__(self, size: int = 16 * MIB, count: int = 20) -> None:
        self.size = size
        self.count = count
        self._idle: deque[Buffer] = deque()  # the one whose copy began first is first
        self._lent: set[object] = set()
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._idle) + len(self._lent)

    def lend(self, allocate: Callable[[int], torch.Tensor], use: Callable[[Buffer], Event | None]) -> None:
        """Give `use` a buffer that no copy is reading. It returns the copy that it starts.

        After an error the buffer is not used again, since a copy may still be reading it.
        """
        loan = object()
        try:
            buffer = self._take(loan) or Buffer(allocate(self.size))
            if buffer.copy is not None:
                buffer.copy.synchronize()
            buffer.copy = use(buffer)
            with self._lock.plain:
                self._lent.discard(loan)
                self._idle.append(buffer)
        finally:
            self._lent.discard(loan)

    def _take(self, loan: object) -> Buffer | None:
        """An idle buffer, or `None` if the pool has room and the caller should allocate one."""
        while True:
            with self._lock.plain:
                may_grow = len(self) < self.count
                if self._idle or may_grow:
                    self._lent.add(loan)
                    if self._idle and (not may_grow or (copy := self._idle[0].copy) is None or copy.query()):
                        return self._idle.popleft()
                    return None
            check_cancelled()
            time.sleep(0.001)  # only when several loads run at once

    def clear(self) -> None:
        """Let go of the buffers that are not lent."""
        with self._lock:
            self._idle.clear()

    def forget_loans(self) -> None:
        """For a forked child, in which the borrowers do not exist."""
        self._lent.clear()
