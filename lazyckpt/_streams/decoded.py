"""A compressed source as the source of what it holds, for any codec that can decode into a buffer."""

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

from lazyckpt import _machine
from lazyckpt._errors import FormatError, require
from lazyckpt._sizes import KIB, MIB
from lazyckpt._storage.base import Source
from lazyckpt._storage.scatter import ScatterBuffer
from lazyckpt._streams.derived import Derived
from lazyckpt._threads import Lock, check_cancelled

_STEP = 8 * MIB  # decoded between looks at whether the read was cancelled
_MAX_PAUSED = 64  # each holds its codec's window

_paused: "collections.OrderedDict[weakref.ref[Decoded], None]" = collections.OrderedDict()
_paused_lock = Lock()


class CompressedInput:
    """The compressed bytes, in order. `step` keeps a small read from fetching much."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0
        self.step = 0

    @property
    def is_spent(self) -> bool:
        return self._position == self._source.size

    def read(self, _: int = -1) -> bytes:
        length = min(self._source.size - self._position, self._source.costs.piece, self.step)
        self._position += length
        return bytes(self._source.read(self._position - length, length))


class Decoder(Protocol):
    def readinto(self, buffer: memoryview) -> int:
        """Decode at most a buffer's worth. 0 means the end, and damage is a `FormatError`."""


class Zstd:
    def __init__(self, compressed: CompressedInput) -> None:
        zstandard = require("zstandard", "mega")
        self._error = zstandard.ZstdError
        self._reader = zstandard.ZstdDecompressor().stream_reader(compressed, read_across_frames=True)

    def readinto(self, buffer: memoryview) -> int:
        try:
            return self._reader.readinto(buffer)
        except self._error as error:
            raise FormatError(f"its zstd stream is damaged ({error})") from None


class Decoded(Derived):
    """Decodes from the start, in bounded memory. Reads that go forward carry on where the last stopped."""

    def __init__(self, stored: Source, size: int, codec: Callable[[CompressedInput], Decoder]) -> None:
        workers = stored.costs.workers
        super().__init__(stored, size, sequential=True, piece=8 * MIB, workers=max(workers, _machine.cores()))
        self._codec = codec
        self._lock = Lock()

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        with self._lock:
            state, self._state = self._state, None  # an error must not leave it half advanced
            if state is None or state[0] > offset:  # a decoder cannot go back
                compressed = CompressedInput(self._outer)
                state = 0, compressed, self._codec(compressed)
            position, compressed, decoder = state
            compressed.step = (offset + length - position) * self._outer.size // self.size + 128 * KIB
            if position < offset:
                _decode(decoder, ScatterBuffer.discarding(position), offset)
            _decode(decoder, ScatterBuffer(offset, buffers), offset + length)
            if offset + length < self.size:
                self._state = offset + length, compressed, decoder
            elif decoder.readinto(memoryview(bytearray(1))):
                raise FormatError("its compressed bytes hold more than the directory says")
        self._note_pause()

    def _note_pause(self) -> None:
        """A slice of each of thousands of tensors must not leave a decoder behind for each."""
        key = weakref.ref(self)
        with _paused_lock:
            _paused.pop(key, None)
            if self._state is not None:
                _paused[key] = None
            oldest = _paused.popitem(last=False)[0]() if len(_paused) > _MAX_PAUSED else None
        if oldest is not None:
            oldest.release()


def _decode(decoder: Decoder, scatter: ScatterBuffer, stop: int) -> None:
    while scatter.position < stop:
        check_cancelled()
        goal = min(stop, scatter.position + _STEP)
        scatter.pull(decoder.readinto, goal)
        if scatter.position < goal:
            raise FormatError("its compressed bytes hold less than the directory says")
