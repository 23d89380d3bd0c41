"""The three ways in which a delta changes a tensor, each decoded as a stream."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lazyckpt._base.errors import FormatError, require
from lazyckpt._base.threads import check_cancelled
from lazyckpt._base.tuning import tuning
from lazyckpt._index.encodings.patched import Patch, Patcher
from lazyckpt._index.records import Record
from lazyckpt._storage.pages import Scratch
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.decoded import CompressedInput, Zstd

_MAX_FRAME_HEADER = 18
_COUNT = np.dtype("<u4")  # an overwrite's count, and each of its positions
_SCRATCH = Scratch()


class _FrameReader:
    """The content of a zstd frame, read forward."""

    def __init__(self, source: Source, read_size: int) -> None:
        zstandard = require("zstandard", "deltas")
        try:
            stated = zstandard.frame_content_size(source.read(0, min(source.size, _MAX_FRAME_HEADER)))
        except zstandard.ZstdError:
            raise FormatError("its delta is damaged: it does not start as a zstd frame does") from None
        #: The size of the content, if the frame's header has it.
        self.stated_size: int | None = None if stated == -1 else stated
        compressed = CompressedInput(source)
        compressed.step = read_size
        self._decoder = Zstd(compressed)
        self._position = 0

    def skip_to(self, start: int) -> None:
        while self._position < start:
            check_cancelled()
            self.fill(_SCRATCH.take(min(start - self._position, tuning.patch_step)))

    def fill(self, out: np.ndarray) -> np.ndarray:
        buffer = out.view(np.uint8).data
        while buffer:
            if not (count := self._decoder.readinto(buffer)):
                raise FormatError(f"its delta ends after {self._position:,} bytes; it is damaged, or of another base")
            buffer, self._position = buffer[count:], self._position + count
        return out

    def check_size(self, size: int) -> None:
        if self.stated_size not in (None, size):
            raise _misfit(f"{self.stated_size:,} bytes, and not to {size:,}")

    def check_end(self) -> None:
        if self._decoder.readinto(memoryview(bytearray(1))):
            raise _misfit(f"more than {self._position:,} bytes")


def _misfit(size: str) -> FormatError:
    return FormatError(f"its delta unpacks to {size}; it is damaged, or was made from another base")


class _FramePatch(Patch):
    def __init__(self, frame: Record, nbytes: int, checksum: tuple[str, str]) -> None:
        self.parts = (frame,)
        self.checksum = checksum
        self._nbytes = nbytes


class XorPatch(_FramePatch):
    """A frame of the old bytes XOR the new."""

    def start(self, sources: Sequence[Source], read_size: int) -> Patcher:
        frame, nbytes = _FrameReader(sources[0], read_size), self._nbytes
        frame.check_size(nbytes)

        def patch(start: int, data: np.ndarray) -> None:
            frame.skip_to(start)
            np.bitwise_xor(data, frame.fill(_SCRATCH.take(len(data))), out=data)
            if start + len(data) == nbytes:
                frame.check_end()

        return patch


class OverwritePatch(_FramePatch):
    """A frame of a count, that many positions of bytes, and the new bytes."""

    def start(self, sources: Sequence[Source], read_size: int) -> Patcher:
        positions, values = _FrameReader(sources[0], read_size), _FrameReader(sources[0], read_size)
        count = int(positions.fill(np.empty(1, _COUNT))[0])
        if count > self._nbytes:
            raise FormatError(f"its delta changes {count:,} bytes, and it has only {self._nbytes:,}")
        values_start = (1 + count) * _COUNT.itemsize
        positions.check_size(values_start + count)
        if not count:
            positions.check_end()

        def read(first: int, length: int) -> tuple[np.ndarray, np.ndarray]:
            values.skip_to(values_start)
            found = positions.fill(np.empty(length, _COUNT)), values.fill(np.empty(length, np.uint8))
            if first + length == count:
                values.check_end()
            return found

        return _Scatter(_batches(read, count, self._nbytes, read_size), 1)


class SparsePatch(Patch):
    """Flat indices of elements, and their new values."""

    def __init__(self, indices: Record, values: Record, index_size: int, tensor: Record) -> None:
        self.parts = (indices, values)
        self._index_size, self._itemsize = index_size, tensor.dtype.itemsize
        self._size = tensor.nbytes // self._itemsize

    def start(self, sources: Sequence[Source], read_size: int) -> Patcher:
        types = np.dtype(f"<i{self._index_size}"), np.dtype(f"<u{self._itemsize}")

        def read(first: int, length: int) -> tuple[np.ndarray, np.ndarray]:
            indices, values = (
                np.frombuffer(source.read(first * type.itemsize, length * type.itemsize), type)
                for source, type in zip(sources, types)
            )
            return indices, values

        count = sources[0].size // self._index_size
        return _Scatter(_batches(read, count, self._size, read_size), self._itemsize)


def _batches(
    read: Callable[[int, int], tuple[np.ndarray, np.ndarray]], count: int, size: int, read_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """`count` positions with their values, some at a time, checked to ascend and to stay below `size`."""
    last, at_once = -1, max(1, read_size // 8)
    for first in range(0, count, at_once):
        check_cancelled()
        positions, values = read(first, min(at_once, count - first))
        if int(positions[0]) <= last or (positions[1:] <= positions[:-1]).any():
            raise FormatError("its delta is damaged: the positions that it changes are negative or do not increase")
        if (last := int(positions[-1])) >= size:
            raise FormatError(f"its delta changes position {last:,} of {size:,}; it is damaged, or of another base")
        yield positions.astype(np.int64, copy=False), values


class _Scatter:
    """A patcher that puts values of `itemsize` bytes at ascending positions."""

    def __init__(self, batches: Iterator[tuple[np.ndarray, np.ndarray]], itemsize: int) -> None:
        self._batches, self._itemsize = batches, itemsize
        self._waiting: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, start: int, data: np.ndarray) -> None:
        first, stop = start // self._itemsize, (start + len(data)) // self._itemsize
        while batch := self._waiting or next(self._batches, None):
            positions, values = batch
            low, high = positions.searchsorted((first, stop))
            data.view(values.dtype)[positions[low:high] - first] = values[low:high]
            self._waiting = (positions[high:], values[high:]) if high < len(positions) else None
            if self._waiting:
                return
