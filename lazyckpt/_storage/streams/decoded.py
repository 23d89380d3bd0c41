"""A compressed source as the source of what it holds, for any codec that can decode into a buffer."""

import bisect
import collections
import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Protocol

from lazyckpt._base import system
from lazyckpt._base.errors import FormatError, require
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._base.threads import Lock, check_cancelled
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.remote.scatter import ScatterBuffer
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.range import Derived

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

    def rewound(self, length: int) -> "CompressedInput":
        """A new reader, which starts so many bytes before this one's position."""
        other = CompressedInput(self._source)
        other._position = self._position - length
        return other


class Decoder(Protocol):
    compressed: CompressedInput

    def copy(self) -> "Decoder | None":
        """A decoder that goes on from the same place, if the codec can make one."""

    def readinto(self, buffer: memoryview) -> int:
        """Decode at most a buffer's worth. 0 means the end, and damage is a `FormatError`."""


class Zstd:
    def __init__(self, compressed: CompressedInput) -> None:
        zstandard = require("zstandard", "mega")
        self.compressed = compressed
        self._error = zstandard.ZstdError
        self._reader = zstandard.ZstdDecompressor().stream_reader(compressed, read_across_frames=True)

    def copy(self) -> None:
        return None

    def readinto(self, buffer: memoryview) -> int:
        try:
            return self._reader.readinto(buffer)
        except self._error as error:
            raise FormatError(f"its zstd stream is damaged ({error})") from None


class Bookmarks:
    """Copies of a decoder along its stream, so that a read need not decode from the start."""

    def __init__(self) -> None:
        self._marks: list[tuple[int, Decoder]] = []  # each with its position in the content
        self._spacing = tuning.bookmark_spacing

    def note(self, position: int, decoder: Decoder) -> None:
        last = self._marks[-1][0] if self._marks else 0
        if position - last >= self._spacing and (copy := decoder.copy()):
            self._marks.append((position, copy))
            if len(self._marks) > tuning.max_bookmarks:
                self._marks, self._spacing = self._marks[::2], 2 * self._spacing

    def resume(self, after: int, offset: int) -> tuple[int, Decoder] | None:
        """A new decoder with its position, which is past `after` and as near to `offset` as can be."""
        index = bisect.bisect(self._marks, offset, key=itemgetter(0)) - 1
        if index < 0 or self._marks[index][0] <= after:
            return None
        position, decoder = self._marks[index]
        return position, decoder.copy() or decoder

    def __reduce__(self) -> tuple[Any, ...]:
        return Bookmarks, ()


class Decoded(Derived):
    """Decodes in bounded memory. A read carries on where the last stopped, or from a bookmark, or from the start."""

    def __init__(
        self, stored: Source, size: int, codec: Callable[[CompressedInput], Decoder], bookmarks: Bookmarks | None = None
    ) -> None:
        workers = stored.costs.workers
        super().__init__(stored, size, sequential=True, piece=8 * MIB, workers=max(workers, system.cores()))
        self._codec = codec
        self._bookmarks = bookmarks or Bookmarks()
        self._lock = Lock()

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        with self._lock:
            state, self._state = self._state, None  # an error must not leave it half advanced
            if state is not None and state[0] > offset:  # a decoder cannot go back
                state = None
            state = self._bookmarks.resume(state[0] if state else 0, offset) or state
            position, decoder = state or (0, self._codec(CompressedInput(self._outer)))
            decoder.compressed.step = (offset + length - position) * self._outer.size // self.size + 128 * KIB
            if position < offset:
                self._decode(decoder, ScatterBuffer.discarding(position), offset)
            self._decode(decoder, ScatterBuffer(offset, buffers), offset + length)
            if offset + length < self.size:
                self._state = offset + length, decoder
            elif decoder.readinto(memoryview(bytearray(1))):
                raise FormatError("its compressed bytes hold more than the directory says")
        self._note_pause()

    def _decode(self, decoder: Decoder, scatter: ScatterBuffer, stop: int) -> None:
        while scatter.position < stop:
            check_cancelled()
            self._bookmarks.note(scatter.position, decoder)
            goal = min(stop, scatter.position + tuning.decode_step)
            scatter.pull(decoder.readinto, goal)
            if scatter.position < goal:
                raise FormatError("its compressed bytes hold less than the directory says")

    def _note_pause(self) -> None:
        """Bound the paused decoders, so that slicing thousands of tensors does not leave one behind for each."""
        key = weakref.ref(self)
        with _paused_lock:
            _paused.pop(key, None)
            if self._state is not None:
                _paused[key] = None
            oldest = _paused.popitem(last=False)[0]() if len(_paused) > tuning.max_paused_decoders else None
        if oldest is not None:
            oldest.release()
