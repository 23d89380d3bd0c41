"""A few host buffers, kept between loads because pinning is slow."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from lazyckpt._sizes import MIB
from lazyckpt._threads import Lock


class Copy(Protocol):
    """Work that a device has been given. A CUDA event is one."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Buffer:
    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self.array = memory.numpy()
        #: The copy that last read this buffer. Nothing may write to it until that is over.
        self.copy: Copy | None = None


class Pool:
    """Up to `count` buffers of `size` bytes for all the loads of a process, made as they are needed."""

    # torch rounds pinned memory up to a power of two.
    def __init__(self, size: int = 16 * MIB, count: int = 20) -> None:
        self.size = size
        self.count = count
        self._idle: deque[Buffer] = deque()  # the one whose copy began first is first
        self._lent: dict[object, int] = {}  # how many each borrower holds
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._idle) + sum(self._lent.values())

    @contextmanager
    def borrower(self) -> Iterator[object]:
        """Buffers that it still holds at the end are not used again, since a copy may be reading them."""
        borrower = object()
        try:
            yield borrower
        finally:
            with self._lock:
                self._lent.pop(borrower, None)

    def take(self, borrower: object, allocate: Callable[[int], torch.Tensor]) -> Buffer | None:
        """A buffer that no copy is reading, or `None` if all are lent."""
        with self._lock:
            may_grow = len(self) < self.count
            if not self._idle and not may_grow:
                return None
            self._lent[borrower] = self._lent.get(borrower, 0) + 1
            reuse = self._idle and (not may_grow or (copy := self._idle[0].copy) is None or copy.query())
            buffer = self._idle.popleft() if reuse else None
        if buffer is None:
            return Buffer(allocate(self.size))
        if buffer.copy is not None:
            buffer.copy.synchronize()
            buffer.copy = None
        return buffer

    def give_back(self, borrower: object, buffer: Buffer) -> None:
        with self._lock:
            self._lent[borrower] -= 1
            self._idle.append(buffer)

    def clear(self) -> None:
        """Let go of the buffers that are not lent."""
        with self._lock:
            self._idle.clear()

    def forget_loans(self) -> None:
        """For a forked child, in which the borrowers do not exist."""
        self._lent.clear()
