"""Reading a large view part by part, when its C order is not the order of its bytes in the file.

Each row of a transposed matrix is spread over all of its bytes, so reading it by rows would fetch those bytes
again for every part. It is read once instead, in the order of the file, into a temporary file.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.threads import Lock, run_parallel
from lazyckpt._base.tuning import tuning
from lazyckpt._engine.copies import Convert, Copy
from lazyckpt._engine.fill import fill
from lazyckpt._engine.memory import as_bytes, empty
from lazyckpt._index.records import Shape
from lazyckpt._index.view import View, blocks

_WORKERS = 4

Slab = tuple[slice, ...]


def _strides(view: View) -> list[int]:
    """For each axis of a view, how far apart its positions are stored. 0 if it has one, or only repeats."""
    record = view.record
    while record.encoding and record.encoding.parts and record.encoding.parts[0].shape == record.shape:
        record = record.encoding.parts[0]  # as for a cast, whose elements lie as those of its part do
    strides = record.byte_strides + (0,) * len(view.box)
    return [strides[axis] if len(view.box[axis]) > 1 else 0 for axis in view.axes]


def stored_order(view: View) -> list[int]:
    """A view's axes, from the one whose positions lie furthest apart in the file to the nearest."""
    strides = _strides(view)
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def permuted(view: View, order: list[int]) -> View:
    return replace(view, axes=tuple(view.axes[axis] for axis in order))


def runs_across(view: View, max_elements: int) -> bool:
    """Whether the view's `blocks` of `max_elements` are interleaved in the file."""
    encoding, shape = view.record.encoding, view.shape
    if view.size <= max_elements or (encoding and not encoding.divisible):
        return False
    strides = _strides(view)
    return any(
        0 < strides[axis] < max(strides[axis:]) for axis in range(len(shape)) if math.prod(shape[axis:]) > max_elements
    )


def _ranges(block: Slab, shape: Shape) -> list[range]:
    return [range(length)[part] for length, part in zip(shape, block)]


class Spill:
    """A view's values as `dtype`, in a temporary file that the first `read` makes.

    The file holds slabs: parts of the view that are each one run in the source. A slab is written in the view's
    own order, so what it shares with any of the view's `blocks` is one run of the temporary file.
    """

    def __init__(self, view: View, dtype: np.dtype, convert: Convert | None = None) -> None:
        self._view, self._dtype, self._convert = view, dtype, convert
        self._file: IO[bytes] | None = None
        self._slabs: list[tuple[int, list[range]]] = []  # each with its offset in the file
        self._is_written = False
        self._unread = view.size
        self._lock = Lock()

    def read(self, block: Slab, out: np.ndarray) -> None:
        """Put one of the view's `blocks` in `out`. Take them one at a time, each once: the last removes the file."""
        if not self._is_written:
            self._write()
        file = self._file
        assert file is not None
        wanted = _ranges(block, self._view.shape)
        for offset, slab in self._slabs:
            shared = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(slab, wanted)]
            if all(shared):
                first = np.ravel_multi_index([a.start - b.start for a, b in zip(shared, slab)], tuple(map(len, slab)))
                values = np.empty(tuple(map(len, shared)), self._dtype)
                file.seek(offset + int(first) * self._dtype.itemsize)
                file.readinto(as_bytes(values))  # type: ignore[attr-defined]
                out[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(shared, wanted))] = values
        self._unread -= out.size
        if not self._unread:
            self.close()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # from bytes that a full disk has already refused
                self._file.close()

    def _write(self) -> None:
        view, order = self._view, stored_order(self._view)
        max_elements = max(1, tuning.transpose_slab // max(self._dtype.itemsize, view.record.dtype.itemsize))
        if view.record.encoding:
            max_elements = view.record.encoding.batch_size(max_elements)
        self._slabs.clear()
        with self._explained():
            file = self._file = tempfile.TemporaryFile()  # noqa: SIM115

        def add_slab(stored: Slab) -> None:
            block = tuple(stored[order.index(axis)] for axis in range(len(order)))
            part = view.index(block)
            values = empty(part.shape, self._dtype)
            fill([Copy(part, values, self._convert)])
            with self._lock, self._explained():
                self._slabs.append((file.tell(), _ranges(block, view.shape)))
                file.write(as_bytes(values).data)
                file.flush()

        is_sequential = any(source.costs.sequential for source in view.record.sources())
        workers = 1 if is_sequential or view.record.ordered_encodings() else _WORKERS
        run_parallel(add_slab, list(blocks(permuted(view, order).shape, max_elements)), workers)
        self._is_written = True

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            size = self._view.size * self._dtype.itemsize
            need = f"rearranging tensor {self._view.name!r} takes a temporary file of {size:,} bytes"
            message = f"{error.strerror}; {need}, and TMPDIR chooses its folder"
            raise OSError(error.errno, message, tempfile.gettempdir()) from None
