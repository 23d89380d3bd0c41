"""Streaming a file to an object store in parts, which go up while the next is being written."""

import base64
import hashlib
import math
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lazyckpt._base.sizes import GIB, KIB, MIB
from lazyckpt._base.threads import Background, Cancelled, grace
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.output import Bytes, OutputFile
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import OpenState

_PLANNED_PARTS = 9_000  # S3 allows 10,000, and the rest are for a file that outgrows its estimate
_PARTS_PER_DOUBLING = 100  # how fast those grow
_SMALLEST_PART, _LARGEST_PART = 5 * MIB, 5 * GIB  # that S3 takes
_JOINED_BELOW = 64 * KIB  # smaller writes are gathered, so that each does not cost a system call
_GRACE = 5.0  # seconds for which a cancelled upload goes on with a request that must not be left half done

#: The body of a request: these buffers, one after another.
Buffers = Sequence[Bytes]


class SourceRange(NamedTuple):
    """Bytes of an upload that have not been read."""

    source: Source
    offset: int
    length: int


def part_size(expected_size: int, number: int, usual: int) -> int:
    """The size of a part, counting from 1. Parts are equal, as some stores insist, while the estimate holds."""
    planned = (
        usual if expected_size <= usual * _PLANNED_PARTS else math.ceil(expected_size / (_PLANNED_PARTS * MIB)) * MIB
    )
    doublings = max(0, math.ceil((number - _PLANNED_PARTS) / _PARTS_PER_DOUBLING))
    return min(_LARGEST_PART, planned << doublings)


def content_md5(body: Buffers) -> str:
    """The value of the header Content-MD5."""
    digest = hashlib.md5(usedforsecurity=False)
    for buffer in body:
        digest.update(buffer)
    return base64.b64encode(digest.digest()).decode()


class Upload(OutputFile):
    """Writes an object, which appears or replaces the old one only when complete. Use it once, through `writing`.

    A subclass makes the requests, and retries them. The uploads of one `OpenState` share its `upload_slots`.
    """

    max_parts: float = math.inf
    #: Whether the store takes a part only once it has those before it.
    in_order = False

    def __init__(self, expected_size: int, open_state: OpenState) -> None:
        self._expected_size = expected_size
        self._slots = open_state.upload_slots
        self._usual_size = tuning.upload_part
        self._part: list[Bytes | SourceRange] = []
        self._filled = 0  # bytes of that part
        self._count = self._offset = 0  # the parts and the bytes that have been handed over
        self._sending: deque[Background[Any]] = deque()
        self._stop = threading.Event()  # set by the first part that fails
        self._receipts: list[Any] = []

    @abstractmethod
    def _put_whole(self, body: Buffers) -> None:
        """Make an object that needs no parts."""

    def _begin(self) -> None:
        """Called before the first part."""

    @abstractmethod
    def _put_part(self, number: int, offset: int, body: Buffers, is_last: bool) -> Any:
        """Send a part and return its receipt for `_complete`. The first has the number 1, and none is empty."""

    def _copy_part(self, number: int, stored: SourceRange) -> Any:
        """Have the server copy a part and return its receipt, or `None` if it will not."""

    @abstractmethod
    def _complete(self, receipts: list[Any]) -> None: ...

    def _abort(self) -> None:
        """Discard the parts, if there are any."""

    @contextmanager
    def writing(self) -> Iterator[OutputFile]:
        with self._aborted_on_error():
            yield self
            if not self._count:
                with self._slots.one(), grace(_GRACE):
                    self._put_whole(_read(self._part))
                return
            self._send_part(is_last=True)
            self._collect(wait=True)
            with grace(_GRACE):  # or the object could appear after its save has cleaned up
                self._complete(self._receipts)

    def write_borrowed(self, data: Bytes) -> None:
        view = memoryview(data)
        if view.nbytes:
            self._append(view.cast("B"), is_borrowed=True)
            self.position += view.nbytes

    def copy(self, source: Source, offset: int, length: int) -> None:
        """The server copies each part that lies within one range. The parts at a range's ends pass through here."""
        if not self._count and self._filled <= _SMALLEST_PART:
            self._usual_size = min(self._usual_size, _SMALLEST_PART)
        for start, stop in self._cut(length):
            new, last = SourceRange(source, offset + start, stop - start), self._part[-1] if self._part else None
            if isinstance(last, SourceRange) and last.source is source and last.offset + last.length == new.offset:
                self._part[-1] = last._replace(length=last.length + new.length)
            else:
                self._part.append(new)
        self.position += length

    def _append(self, data: memoryview, is_borrowed: bool = False) -> None:
        for start, stop in self._cut(len(data)):
            piece = data[start:stop]
            if len(piece) >= _JOINED_BELOW:
                self._part.append(piece if is_borrowed else np.array(piece).data)  # numpy copies without the GIL
            elif self._part and isinstance(last := self._part[-1], bytearray):
                last += piece
            else:
                self._part.append(bytearray(piece))

    def _cut(self, length: int) -> Iterator[tuple[int, int]]:
        """Divide so many bytes among parts. The caller adds each range to the current part before it takes the next."""
        start = 0
        while start < length:
            if room := part_size(self._expected_size, self._count + 1, self._usual_size) - self._filled:
                stop = min(length, start + room)
                yield start, stop
                self._filled += stop - start
                start = stop
            else:
                self._send_part(is_last=False)

    def _send_part(self, is_last: bool) -> None:
        if self._count == self.max_parts:
            raise OSError("the file is too large for one object of this store; set a maximum shard size")
        if not self._count:
            with grace(_GRACE):  # or there would be an upload that nobody can abort
                self._begin()
        self._collect(wait=self.in_order)
        # A part that is larger than usual takes more slots, which bounds the memory. Two can always be in flight.
        slots = min(math.ceil(self._filled / tuning.upload_part), max(1, self._slots.count // 2))
        self._count += 1
        send = partial(self._send, self._count, self._offset, self._part, is_last, slots)
        self._part, self._offset, self._filled = [], self._offset + self._filled, 0
        self._slots.take(slots)
        self._sending.append(Background(send, self._stop, awaited=True))

    def _send(self, number: int, offset: int, part: list[Bytes | SourceRange], is_last: bool, slots: int) -> Any:
        try:
            if len(part) == 1 and isinstance(part[0], SourceRange) and (receipt := self._copy_part(number, part[0])):
                return receipt
            return self._put_part(number, offset, _read(part), is_last)
        finally:
            part.clear()  # so that the memory is free before another part takes its place
            self._slots.give(slots)

    def _collect(self, wait: bool) -> None:
        """Take the receipts that have come, or wait for all. Raises the error of a part that has failed."""
        is_cancelled = False
        while self._sending and (wait or self._stop.is_set() or self._sending[0].done.is_set()):
            try:
                self._receipts.append(self._sending[0].result())
            except Cancelled:
                is_cancelled = True  # by the error of a later part, or from above
            self._sending.popleft()
        if is_cancelled:
            raise Cancelled

    @contextmanager
    def _aborted_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for call in self._sending:
                call.cancel()  # first, since a part that arrives after an abort may be kept and billed
            with suppress(Exception, Cancelled), grace(_GRACE):  # the first error is the one to report
                self._abort()
            raise


def _read(part: list[Bytes | SourceRange]) -> Buffers:
    return [each.source.read(each.offset, each.length) if isinstance(each, SourceRange) else each for each in part]
