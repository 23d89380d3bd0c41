"""Walking a structure to write it as text, in which what is shared has to be written out each time."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lazyckpt._errors import LimitError

_FREE_VISITS = 100_000
_REPEATS = 16  # how often, on average, a part may be written
_CHARACTERS_A_VISIT = 32


class Unfolding:
    """Stops a walk that repeats itself out of all proportion, as a few bytes of pickle can make it."""

    def __init__(self) -> None:
        self._budget = _FREE_VISITS
        self._seen: dict[int, Any] = {}
        self._path: set[int] = set()

    @property
    def depth(self) -> int:
        return len(self._path)

    def is_within(self, node: Any) -> bool:
        """Whether a container is being walked, so that meeting it again closes a cycle."""
        return id(node) in self._path

    def count(self, node: Any) -> None:
        """Call this for every container, key and leaf."""
        if isinstance(node, str | bytes | bytearray):
            cost = len(node) // _CHARACTERS_A_VISIT
        elif isinstance(node, Mapping | list | tuple | set | frozenset | deque):
            cost = 1 + len(node)
        else:
            cost = 1 + len(getattr(node, "__dict__", ()))
        if cost and id(node) not in self._seen:
            self._seen[id(node)] = node
            self._budget += _REPEATS * cost
        self._budget -= cost
        if self._budget < 0:
            raise LimitError("the structure repeats itself so often that it cannot be written out as text")

    @contextmanager
    def within(self, node: Any) -> Iterator[None]:
        self._path.add(id(node))
        try:
            yield
        finally:
            self._path.remove(id(node))
