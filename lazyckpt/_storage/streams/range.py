"""Sources made of other sources: a range, a checked range, a concatenation, and byte planes put back together."""

import bisect
import copy
import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.errors import IntegrityError, blame, require
from lazyckpt._base.prefetch import batched
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import Lock, check_cancelled, run_parallel
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.source import Source


class Derived(Source):
    """A source computed from another, which counts the reads. Subclasses may keep `_state` between reads."""

    def __init__(self, outer: Source, size: int, **costs: Any) -> None:
        super().__init__(outer.name, size, outer.open_state)
        self.costs = replace(outer.costs, longest=0, **costs)
        self.origin = self._outer = outer
        self._state: Any = None

    def release(self) -> None:
        self._state = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": None}


def underlying(source: Source) -> Source:
    """The file from which a source's bytes come in the end."""
    return source if source.origin is None else underlying(source.origin)


def layers(source: Source) -> Iterator[Source]:
    """A source, and each that it is made of in turn, down to its file."""
    yield source
    if source.origin is not None:
        yield from layers(source.origin)


class SubRange(Derived):
    """A range of a source. `start` may be a function, for an offset that takes a read to find."""

    def __init__(self, outer: Source, start: int | Callable[[], int], size: int, **costs: Any) -> None:
        super().__init__(outer, size, **costs)
        self._start = start

    def _within_outer(self, offset: int) -> int:
        return offset + (self._start() if callable(self._start) else self._start)

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        self._outer.read_into(self._within_outer(offset), buffers)


class _Sum32:
    """One of zlib's checksums with hashlib's interface."""

    def __init__(self, function: Callable[..., int]) -> None:
        self._function, self._value = function, function(b"")

    def update(self, data: Any) -> None:
        self._value = self._function(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


def new_hash(algorithm: str) -> Any:
    if algorithm == "crc32":
        return _Sum32(zlib.crc32)
    if algorithm == "adler32":
        from zlib_ng import zlib_ng  # whose Adler-32 is several times as fast as zlib's

        return _Sum32(zlib_ng.adler32)
    if algorithm == "xxh3-128":
        return require("xxhash", "deltas").xxh3_128()
    return require("blake3", "deltas").blake3() if algorithm == "blake3" else hashlib.new(algorithm)


class Checked(SubRange):
    """A range that is hashed as reads advance from its start. The read that completes it fails on a mismatch.

    The verdict is kept: a sound range is hashed once, and a damaged one fails every later read.
    """

    def __init__(self, outer: Source, start: int | Callable[[], int], size: int, algorithm: str, digest: str) -> None:
        super().__init__(outer, start, size, sequential=True)
        self._algorithm = algorithm
        self._digest = digest
        self._found: str | None = None
        self._lock = Lock()

    @property
    def local_file(self) -> LocalFile | None:
        return self._outer.local_file

    def local_offset(self, offset: int, length: int) -> int | None:
        if self._found != self._digest and length == self.size:
            return None  # to be read and hashed, since another view may have written to the map
        self._advance(offset, ())
        return self._outer.local_offset(self._within_outer(offset), length)

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        super()._fill(offset, length, buffers)
        self._advance(offset, buffers)

    def _advance(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._lock:
            if self._found is None and buffers:
                state, self._state = self._state, None  # an interruption must not leave it half advanced
                hasher, position = state or (new_hash(self._algorithm), 0)
                for buffer in buffers:
                    if offset <= position < offset + len(buffer):
                        hasher.update(buffer[position - offset :])
                        position = offset + len(buffer)
                    offset += len(buffer)
                if position == self.size:
                    self._found = hasher.hexdigest()
                else:
                    self._state = hasher, position
        self._admit(0, 0)  # closing drops the hash, and the last piece must not then pass unchecked
        if self._found not in (None, self._digest):
            with blame(self.name):
                raise IntegrityError(f"its {self._algorithm} is {self._found} and not {self._digest}; it is damaged")


class Joined(Derived):
    """Sources end to end. None is empty."""

    _WORKERS = 4  # within one request, of which a bulk read has several in flight

    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(part.size for part in parts)]
        super().__init__(parts[0], self._starts[-1], sequential=any(part.costs.sequential for part in parts))

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        reads: dict[int, tuple[int, list[memoryview]]] = {}
        for buffer in buffers:
            while buffer:
                n = bisect.bisect_right(self._starts, offset) - 1
                share = buffer[: self._starts[n + 1] - offset]
                reads.setdefault(n, (offset - self._starts[n], []))[1].append(share)
                buffer, offset = buffer[len(share) :], offset + len(share)
        workers = min(self.costs.workers, self._WORKERS)
        run_parallel(lambda n: self._parts[n].read_into(*reads[n]), list(reads), workers)


class Unshuffled(Derived):
    """Elements that are stored as planes: the first byte of each, then the second byte of each, and so on.

    A part of a stream is read through a copy of its source for each plane. Each keeps its place in its own
    plane, so that reading in pieces does not start again for every piece.
    """

    def __init__(self, planes: Derived, width: int) -> None:
        # A stream is decoded once only if one request covers it.
        super().__init__(planes, planes.size, piece=128 * MIB if planes.costs.sequential else planes.costs.piece)
        self._width = width

    def _sources(self, length: int) -> list[Source]:
        if length == self.size or not self.costs.sequential:
            return [self._outer] * self._width
        copies = self._state = self._state or [copy.copy(self._outer) for _ in range(self._width)]
        return copies

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        width, max_size = self._width, self._outer.costs.piece
        for byte, source in enumerate(self._sources(length)):
            at = byte * (self.size // width) + (offset - byte + width - 1) // width
            for batch in batched(_plane_views(offset, buffers, byte, width, max_size), len, max_size):
                check_cancelled()
                data = np.frombuffer(source.read(at, sum(map(len, batch))), np.uint8)
                at += len(data)
                for view in batch:
                    view[:], data = data[: len(view)], data[len(view) :]


def _plane_views(
    offset: int, buffers: Sequence[memoryview], byte: int, width: int, max_size: int
) -> Iterator[np.ndarray]:
    """Where one plane's bytes go in the buffers, as strided views of at most `max_size` bytes."""
    for buffer in buffers:
        view = np.frombuffer(buffer, np.uint8)[(byte - offset) % width :: width]
        for start in range(0, len(view), max_size):
            yield view[start : start + max_size]
        offset += len(buffer)
