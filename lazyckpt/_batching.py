"""Grouping consecutive items under a bound on their total size."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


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
