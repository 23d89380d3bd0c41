"""A tensor whose bytes are those of another, changed by one patch after another.

A patch is a stream that only goes forward. So a read goes on from where the last one stopped if it can, and the
checksums advance with the reads, however those are cut.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lazyckpt._base.errors import IntegrityError, blame
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._base.threads import Lock, check_cancelled
from lazyckpt._base.tuning import tuning
from lazyckpt._index.records import Box, Encoding, Fetch, Record, Shape, as_numpy_index, c_strides, positions
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.range import SubRange, new_hash

#: Patches a tensor's bytes in place, given where they start. Each call starts no earlier than the last one ended.
Patcher = Callable[[int, np.ndarray], None]

_HELD = 8 * MIB  # of the stored bytes of one tensor's patches, at a time
_MIN_READ = 128 * KIB
_REMOTE_GROWTH = 4  # times the usual batch, so that one batch is several requests
_MAX_PAUSED_SLICES = 4


class Patch(ABC):
    """One delta's change to one tensor."""

    #: Its stored bytes.
    parts: tuple[Record, ...]
    #: The algorithm and the digest of the tensor's bytes after the change, if the delta has them.
    checksum: tuple[str, str] | None = None

    @abstractmethod
    def start(self, sources: Sequence[Source], read_size: int) -> Patcher:
        """Begin at the tensor's first byte. There is a source for each part, to be read `read_size` bytes at a time."""


class _Paused:
    """The tensors that keep their patchers between reads. Each patcher holds a codec's window, so few may."""

    def __init__(self) -> None:
        self._lock = Lock()
        # Most slices are never followed by the next one, so they must not push out the tensors that are being walked.
        self._slices: OrderedDict[weakref.ref[Patched], None] = OrderedDict()
        self._walked: OrderedDict[weakref.ref[Patched], None] = OrderedDict()

    def note(self, tensor: "Patched", is_paused: bool, is_walked: bool) -> None:
        queue, limit = (self._walked, tuning.max_paused_decoders) if is_walked else (self._slices, _MAX_PAUSED_SLICES)
        key = weakref.ref(tensor)
        with self._lock:
            self._slices.pop(key, None)
            self._walked.pop(key, None)
            if is_paused:
                queue[key] = None
            oldest = queue.popitem(last=False)[0]() if len(queue) > limit else None
        if oldest is not None:
            oldest.release()


_paused = _Paused()


class Patched(Encoding):
    """The engine reads a box of `base`, straight into the result if it can, and then calls `patch`."""

    in_order = True

    def __init__(self, base: Record, patches: Sequence[Patch]) -> None:
        self.base, self.patches = base, tuple(patches)
        self._stored = [part for patch in patches for part in patch.parts]
        self._stored_size = sum(part.nbytes for part in self._stored)
        # Readers follow the order in which the first part is stored, and patches are in C order.
        self.parts = (base, *self._stored) if base.strides is None else (*self._stored, base)
        self.divisible = base.encoding is None or base.encoding.divisible
        self.is_same_everywhere = base.encoding is None or base.encoding.is_same_everywhere
        self._lock = Lock()
        self._patchers: list[Patcher] | None = None
        self._position = 0  # where the last read ended
        self._hashes: list[Any] = []  # one for each patch, of the first `_hashed` bytes
        self._hashed = 0
        self._fault: tuple[str | None, str] | None = None  # a file and a message, which every later read raises

    def __reduce__(self) -> tuple[Any, ...]:
        return Patched, (self.base, self.patches)

    def release(self) -> None:
        self._patchers = None

    def stored(self) -> tuple[Record, ...]:
        return ()

    def checksums(self) -> tuple[()]:
        """None that could stand in for a read, since only patching shows whether the patches fit."""
        return ()

    @property
    def checks_itself(self) -> bool:  # type: ignore[override]
        return self.patches[-1].checksum is not None

    def batch_size(self, usual: int) -> int:
        size = self.base.encoding.batch_size(usual) if self.base.encoding else usual
        return max(size, _REMOTE_GROWTH * usual) if any(each.costs.remote for each in self.base.sources()) else size

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        return fetch([(Record(self.base.dtype.native, self.base.shape, encoding=self), box)])[0]

    def needs(self, box: Box) -> list[Record]:
        """The patches' parts, if they are best fetched whole, along with the base. If not, they are streamed."""
        is_whole = tuple(map(len, box)) == self.base.shape
        return self._stored if is_whole and self._stored_size <= _HELD else []

    def first_of(self, box: Box) -> int:
        """The flat position of an ascending box's first element."""
        return _flat(self.base.shape, box, 0)

    def patch(self, box: Box, values: np.ndarray, fetched: Sequence[np.ndarray]) -> None:
        """Patch the base's values in an ascending box, which are contiguous. `fetched` has the bytes of `needs`."""
        shape, first = self.base.shape, self.first_of(box)
        is_run = _flat(shape, box, -1) - first + 1 == values.size
        with self._lock:
            # Taken out, so that an error cannot leave them half advanced.
            patchers, self._patchers = self._patchers, None
            self._raise_fault()
            is_walked = 0 < self._position <= first * values.itemsize
            if patchers is None or not is_walked:
                patchers = self._start(fetched)
            if is_run:
                self._patch_run(patchers, first * values.itemsize, values.reshape(-1).view(np.uint8))
            else:
                for start, window in _windows(shape, box, values, 0):
                    self._patch_step(patchers, start, window.reshape(-1).view(np.uint8), None)
            if is_paused := self._position < self.base.nbytes:
                self._patchers = patchers
        _paused.note(self, is_paused, is_walked)

    def _start(self, fetched: Sequence[np.ndarray]) -> list[Patcher]:
        sources: list[Source] = []
        for n, part in enumerate(self._stored):
            assert part.blob is not None
            if fetched:
                sources.append(BufferSource.derived_from(part.blob.source, fetched[n].data))
            else:
                sources.append(SubRange(part.blob.source, part.blob.locate() + part.offset, part.nbytes))
        remaining, read_size, patchers = iter(sources), max(_MIN_READ, _HELD // 2 // len(sources)), []
        for patch in self.patches:
            with blame(patch.parts[0].file):
                patchers.append(patch.start([next(remaining) for _ in patch.parts], read_size))
        return patchers

    def _patch_run(self, patchers: list[Patcher], start: int, data: np.ndarray) -> None:
        for offset in range(0, len(data), tuning.patch_step):
            step = data[offset : offset + tuning.patch_step]
            seen = self._hashed - (start + offset)  # how many of the step's bytes are hashed already
            self._patch_step(patchers, start + offset, step, step[seen:] if 0 <= seen < len(step) else None)
        if self._hashed == self.base.nbytes:
            self._hashed = 0
            self._conclude()

    def _patch_step(self, patchers: list[Patcher], start: int, data: np.ndarray, to_hash: np.ndarray | None) -> None:
        """Apply all the patches to bytes that stay in the processor's cache. `to_hash` is the end of those bytes."""
        check_cancelled()
        if to_hash is not None:
            if not self._hashed:
                self._hashes = [patch.checksum and new_hash(patch.checksum[0]) for patch in self.patches]
            self._hashed = 0  # until every hash has taken them
        for n, (patch, patcher) in enumerate(zip(self.patches, patchers)):
            with blame(patch.parts[0].file):
                patcher(start, data)
            if to_hash is not None and self._hashes[n] is not None:
                self._hashes[n].update(to_hash.data)
        self._position = start + len(data)
        if to_hash is not None:
            self._hashed = self._position

    def _conclude(self) -> None:
        hashes, self._hashes = self._hashes, []
        for patch, running in zip(self.patches, hashes):
            if patch.checksum and (found := running.hexdigest()) != patch.checksum[1]:
                algorithm, expected = patch.checksum
                cause = "the base is not the one that the delta was made from, or one of them is damaged"
                message = f"once it is patched its {algorithm} is {found}, and the delta says {expected}; {cause}"
                self._fault = patch.parts[0].file, message
                self._raise_fault()

    def _raise_fault(self) -> None:
        if self._fault:
            with blame(self._fault[0]):
                raise IntegrityError(self._fault[1])


def _flat(shape: Shape, box: Box, end: int) -> int:
    return sum(int(index[end]) * stride for index, stride in zip(box, c_strides(shape, 1)))


def _windows(shape: Shape, box: Box, values: np.ndarray, start: int) -> Iterator[tuple[int, np.ndarray]]:
    """Short runs of a tensor that cover a box, each after its offset. The box's values are put in, and taken back."""
    row, rows = math.prod(shape[1:]) * values.itemsize, positions(box[0])
    if row > tuning.patch_step and len(shape) > 1:
        for number, part in zip(rows.tolist(), values):
            yield from _windows(shape[1:], box[1:], part, start + number * row)
        return
    at_once, done = max(1, tuning.patch_step // row), 0
    while done < len(rows):
        first = int(rows[done])
        stop = int(np.searchsorted(rows, first + at_once))
        window = np.empty((int(rows[stop - 1]) - first + 1, *shape[1:]), values.dtype)
        index = as_numpy_index((rows[done:stop] - first, *box[1:]))
        window[index] = values[done:stop]
        yield start + first * row, window
        values[done:stop], done = window[index], stop
