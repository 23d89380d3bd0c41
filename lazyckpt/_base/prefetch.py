"""Working through items in bounded memory: grouping them into batches, and running tasks ahead of their use."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Generic, TypeVar

from lazyckpt._base.threads import Background

T = TypeVar("T")
R = TypeVar("R")


def batched(
    items: Iterable[T], size_of: Callable[[T], int], max_size: int, max_count: float = math.inf
) -> Iterator[list[T]]:
    """The items in order, in lists that stay within both bounds. An item that exceeds `max_size` gets its own."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and (total + size > max_size or len(batch) >= max_count):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


class Window(Generic[R]):
    """Calls that run in threads within a budget, and whose results are taken in order.

    A call counts against `max_bytes` from `start` until `take`. Call `cancel` on every way out.
    """

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._calls: deque[tuple[float, Background[R]]] = deque()
        self._held = 0.0

    def __len__(self) -> int:
        return len(self._calls)

    def has_room(self, size: float) -> bool:
        """Whether a call of this size fits. An empty window has room for any, so an oversized call runs alone."""
        return not self._calls or self._held + size <= self._max_bytes

    def start(self, function: Callable[[], R], size: float) -> None:
        """Start the call, whether or not there is room."""
        size = min(size, self._max_bytes + 1)  # infinity could not be subtracted again
        self._calls.append((size, Background(function)))
        self._held += size

    def take(self) -> R:
        """Wait for the oldest call, and return its result."""
        result = self._calls[0][1].result()  # after Ctrl-C here, `cancel` must still find the call
        self._held -= self._calls.popleft()[0]
        return result

    def drain(self) -> list[R]:
        """Wait for all calls, and return their results."""
        return [self.take() for _ in range(len(self))]

    def cancel(self) -> None:
        """Stop the calls that have not been taken, and wait until they have stopped."""
        for _, call in self._calls:
            call.cancel()


def prefetch(
    function: Callable[[T], R], items: Iterable[T], size_of: Callable[[T], float], max_bytes: float
) -> Generator[R, None, None]:
    """Yield `function` of each item in order, while later ones are computed in threads. Close it to stop them.

    The items that have been started stay within `max_bytes`, counting the one whose result the caller is using. An
    item that is larger runs alone.
    """
    window: Window[R] = Window(max_bytes)
    try:
        for item in items:
            size = size_of(item)
            while not window.has_room(size):
                yield window.take()
            window.start(partial(function, item), size)
        while window:
            yield window.take()
    finally:
        window.cancel()
