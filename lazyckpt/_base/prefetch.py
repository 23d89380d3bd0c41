"""Working through items in bounded memory: grouping them into batches, and running tasks ahead of their use."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import TypeVar

from lazyckpt._base.threads import Background

T = TypeVar("T")
R = TypeVar("R")


def batched(
    items: Iterable[T], size_of: Callable[[T], int], max_size: int, max_count: float = math.inf
) -> Iterator[list[T]]:
    """The items in order, in lists that stay within both bounds. An item that exceeds `max_size` is alone in its."""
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


def prefetch(
    function: Callable[[T], R], items: Iterable[T], size_of: Callable[[T], float], max_bytes: float
) -> Generator[R, None, None]:
    """Yield `function` of each item in order, while later ones are computed in threads. Close it to stop them.

    The items that have been started stay within `max_bytes`, counting the one whose result the caller is using. An
    item that is larger runs alone.
    """
    started: deque[tuple[float, Background[R]]] = deque()
    held = 0.0
    try:
        for item in items:
            size = min(size_of(item), max_bytes + 1)
            while started and held + size > max_bytes:
                yield started[0][1].result()
                held -= started.popleft()[0]
            started.append((size, Background(partial(function, item))))
            held += size
        while started:
            yield started[0][1].result()
            started.popleft()
    finally:
        for _, call in started:
            call.cancel()
