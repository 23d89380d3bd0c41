"""Streaming a file to an object store in parts, which go up while the next is being written."""

import io
import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from lazyckpt._base.prefetch import Window
from lazyckpt._base.sizes import GIB, MIB
from lazyckpt._storage.output import OutputFile

_PLANNED_PARTS = 9_000  # S3 allows 10,000, and the rest are for a file that outgrows its estimate
_PARTS_PER_DOUBLING = 100  # how fast those grow
_SMALLEST_PART, _LARGEST_PART = 8 * MIB, 5 * GIB
_MAX_IN_FLIGHT = 40 * MIB  # bounds the memory of an upload, except that two parts may always be in flight


def part_size(expected_size: int, number: int) -> int:
    """The size of a part, counting from 1. Parts are equal, as some stores insist, while the estimate holds."""
    planned = max(_SMALLEST_PART, math.ceil(expected_size / (_PLANNED_PARTS * MIB)) * MIB)
    doublings = max(0, math.ceil((number - _PLANNED_PARTS) / _PARTS_PER_DOUBLING))
    return min(_LARGEST_PART, planned << doublings)


class Upload(OutputFile):
    """Writes an object, which appears or replaces the old one only when complete. Use it once, through `writing`.

    A subclass makes the requests, and retries them.
    """

    max_parts: float = math.inf
    #: Whether the store takes a part only once it has those before it.
    in_order = False

    def __init__(self, expected_size: int) -> None:
        self._expected_size = expected_size
        self._part = io.BytesIO()  # it gives up its bytes without a copy, and botocore copies all but bytes
        self._count = self._offset = 0  # the parts and the bytes that have been handed over
        self._sending: Window[Any] = Window(_MAX_IN_FLIGHT)
        self._receipts: list[Any] = []

    @abstractmethod
    def _put_whole(self, data: bytes) -> None:
        """Make an object that needs no parts."""

    def _begin(self) -> None:
        """Called before the first part."""

    @abstractmethod
    def _put_part(self, number: int, offset: int, data: bytes, is_last: bool) -> Any:
        """Send a part and return its receipt for `_complete`. The first has the number 1, and none is empty."""

    @abstractmethod
    def _complete(self, receipts: list[Any]) -> None: ...

    def _abort(self) -> None:
        """Discard the parts, if there are any."""

    @contextmanager
    def writing(self) -> Iterator[OutputFile]:
        with self._aborted_on_error():
            yield self
            if not self._count:
                self._put_whole(self._part.getvalue())
                return
            self._send_part(is_last=True)
            self._complete(self._receipts + self._sending.drain())

    def _append(self, data: memoryview) -> None:
        while data:
            room = part_size(self._expected_size, self._count + 1) - self._part.tell()
            if not room:
                self._send_part(is_last=False)
                continue
            self._part.write(data[:room])
            data = data[room:]

    def _send_part(self, is_last: bool) -> None:
        if self._count == self.max_parts:
            raise OSError("the file is too large for one object of this store; set a maximum shard size")
        if not self._count:
            self._begin()
        data, self._part = self._part.getvalue(), io.BytesIO()
        while self._sending and (self.in_order or (len(self._sending) >= 2 and not self._sending.has_room(len(data)))):
            self._receipts.append(self._sending.take())
        self._count += 1
        self._sending.start(partial(self._put_part, self._count, self._offset, data, is_last), len(data))
        self._offset += len(data)

    @contextmanager
    def _aborted_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._sending.cancel()  # first, since a part that arrives after an abort may be kept and billed
            with suppress(Exception):  # the first error is the one to report
                self._abort()
            raise
