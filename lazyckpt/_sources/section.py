"""A file within a file."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from lazyckpt._errors import blame
from lazyckpt._sources.base import Source, cut_short

_PEEK = 4096  # there are many sections, and each has a small index


class Section(Source):
    def __init__(self, outer: Source, start: int, size: int) -> None:
        if start + size > outer.size:
            with blame(outer.name):
                raise cut_short(start + size, outer.size)
        super().__init__(outer.name, size, outer.context)
        self.costs = replace(outer.costs, peek=_PEEK)
        self._outer = outer
        self._start = start

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        self._outer.read_into(self._start + offset, buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Section, (self._outer, self._start, self.size)
