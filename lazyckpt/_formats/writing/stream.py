"""The bytes of tensors in bounded chunks, read and cast while earlier ones are written."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from lazyckpt._batching import batched
from lazyckpt._engine.copies import Copy
from lazyckpt._engine.memory import empty
from lazyckpt._engine.reading import as_bytes, fill
from lazyckpt._errors import blame
from lazyckpt._formats.writing.tensor import TensorToWrite
from lazyckpt._frameworks.bits import as_bits
from lazyckpt._index.casts import cast, spoils
from lazyckpt._index.view import View, blocks
from lazyckpt._sizes import MIB
from lazyckpt._storage.output import OutputFile
from lazyckpt._threads import Background, check_cancelled

_BATCH = 8 * MIB  # read in one plan
_ACROSS = 48 * MIB  # each chunk of a transposed tensor touches all of its span, so these are few and large
_AHEAD = 56 * MIB
_MOST_CHUNKS = 1024  # in a batch, since each costs some memory however small it is
_CAST_ELEMENTS = 1 << 18
_ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)


class _Chunk(NamedTuple):
    tensor: TensorToWrite
    block: tuple[slice, ...]
    shape: tuple[int, ...]
    in_turn: bool  # whether it must wait until the chunks before it have been read

    @property
    def size(self) -> int:
        """The room that it takes in a buffer, where each chunk is aligned."""
        nbytes = math.prod(self.shape) * self.tensor.dtype.itemsize
        return nbytes + -nbytes % _ALIGNMENT

    @property
    def scratch(self) -> int:
        """The bytes that are read into other memory first, to be cast."""
        return math.prod(self.shape) * self.tensor.source_dtype.itemsize if self.tensor.is_cast else 0


class _Chunks:
    """Chunks that are read in one plan, into one buffer."""

    def __init__(self, chunks: list[_Chunk]) -> None:
        self.chunks = chunks
        *self._starts, self.size = accumulate((chunk.size for chunk in chunks), initial=0)
        self.scratch = sum(chunk.scratch for chunk in chunks)
        self.in_turn = any(chunk.in_turn for chunk in chunks)

    def within(self, buffer: np.ndarray) -> Iterator[tuple[_Chunk, np.ndarray]]:
        for chunk, start in zip(self.chunks, self._starts):
            yield chunk, np.ndarray(chunk.shape, chunk.tensor.dtype.carrier.newbyteorder("<"), buffer, start)


class TensorStream:
    """`stream(tensors)` gives each tensor with an iterator of its bytes. One stream serves one file."""

    def __init__(self, advance: Callable[[int], None] | None = None, hashing: bool = False) -> None:
        #: With `hashing`, the SHA-256 of each tensor that has been fed, by its identity.
        self.digests: dict[Any, str] = {}
        #: The tensors whose cast has ruined a finite value, as names and target types.
        self.spoiled: dict[str, str] = {}
        self._advance = advance
        self._hashing = hashing
        self._running: list[Generator[memoryview, None, None]] = []

    def __call__(
        self, tensors: Iterable[TensorToWrite], rehearsal: bool = False
    ) -> Iterator[tuple[TensorToWrite, Iterator[memoryview]]]:
        """Pass all of a file's tensors in one call, in the order of writing: that is what lets it read ahead.

        A chunk holds whole elements, little-endian and in C order, and **is valid only until the next is taken**.
        An empty tensor has no chunks. A rehearsal does not count as progress.
        """
        tensors = list(tensors)
        chunk_source = self._all_chunks(tensors)
        self._running.append(chunk_source)
        for tensor in tensors:
            chunks = self._chunks_of(tensor, chunk_source, rehearsal)
            yield tensor, chunks
            deque(chunks, maxlen=0)

    def write(self, output: OutputFile, header: bytes, tensors: Iterable[TensorToWrite]) -> None:
        """For a file that is a header and then its tensors, with nothing between them."""
        output.write(header)
        for _, chunks in self(tensors):
            for chunk in chunks:
                output.write(chunk)

    def close(self) -> None:
        """Stop reading ahead."""
        while self._running:
            self._running.pop().close()

    def _chunks_of(
        self, tensor: TensorToWrite, chunk_source: Iterator[memoryview], rehearsal: bool
    ) -> Iterator[memoryview]:
        digest = hashlib.sha256() if self._hashing and not rehearsal else None
        left = tensor.nbytes
        while left:
            chunk = next(chunk_source)
            left -= len(chunk)
            if digest:
                digest.update(chunk)
            yield chunk
            if self._advance and not rehearsal:
                self._advance(len(chunk))
        if digest:
            self.digests[tensor.identity] = digest.hexdigest()

    def _all_chunks(self, tensors: list[TensorToWrite]) -> Generator[memoryview, None, None]:
        groups = batched(_cut(tensors), lambda chunk: max(chunk.size, chunk.scratch), _BATCH, _MOST_CHUNKS)
        batches = map(_Chunks, groups)
        following = next(batches, None)
        reading: deque[tuple[_Chunks, np.ndarray, Background[None]]] = deque()
        spare: list[np.ndarray] = []

        def read_ahead(held: int) -> None:
            nonlocal following
            while following is not None:
                ahead = held + sum(len(buffer) + batch.scratch for batch, buffer, _ in reading)
                if reading and (following.in_turn or ahead + following.size + following.scratch > _AHEAD):
                    return
                if following.size > _BATCH:
                    spare.clear()
                with blame(None, following.chunks[0].tensor.name):
                    buffer = spare.pop() if spare else empty((max(following.size, _BATCH),), _BYTE)
                reading.append((following, buffer, Background(partial(self._read, following, buffer))))
                following = next(batches, None)

        try:
            read_ahead(0)
            while reading:
                check_cancelled()
                reading[0][2].result()
                batch, buffer, _ = reading.popleft()
                read_ahead(len(buffer))
                for chunk, values in batch.within(buffer):
                    data = as_bytes(values).data
                    step = _BATCH - _BATCH % chunk.tensor.dtype.itemsize or len(data)
                    yield from (data[start : start + step] for start in range(0, len(data), step))
                if len(buffer) == _BATCH:
                    spare.append(buffer)
        finally:
            for _, _, task in reading:
                task.cancel()

    def _read(self, batch: _Chunks, buffer: np.ndarray) -> None:
        copies = []
        for chunk, out in batch.within(buffer):
            tensor = chunk.tensor
            convert = partial(self._cast, tensor) if tensor.is_cast else None
            if tensor.view is not None:
                view = tensor.view if chunk.shape == tensor.shape else tensor.view.index(chunk.block)
                copies.append(Copy(view, out, convert))
                continue
            values = as_bits(tensor.value[chunk.block] if chunk.block else tensor.value)
            if convert is None:
                np.copyto(out, values)
                continue
            for block in blocks(chunk.shape, _CAST_ELEMENTS):
                part = np.require(values[(*block, ...)], tensor.source_dtype.carrier, ["C", "A"]).reshape(-1)
                result = np.empty(part.shape, tensor.dtype.carrier)
                convert(part, result)
                out[(*block, ...)] = result.reshape(out[(*block, ...)].shape)
        fill(copies)

    def _cast(self, tensor: TensorToWrite, values: np.ndarray, out: np.ndarray) -> None:
        cast(values, tensor.source_dtype, out, tensor.dtype)
        if tensor.name not in self.spoiled and spoils(values, tensor.source_dtype, out, tensor.dtype):
            self.spoiled[tensor.name] = tensor.dtype.name


def _cut(tensors: list[TensorToWrite]) -> Iterator[_Chunk]:
    for tensor in tensors:
        if tensor.nbytes:
            most, in_turn = _pace(tensor)
            for block in blocks(tensor.shape, max(1, most)):
                shape = tuple(len(range(length)[part]) for length, part in zip(tensor.shape, block))
                yield _Chunk(tensor, block, shape, in_turn)


def _pace(tensor: TensorToWrite) -> tuple[int, bool]:
    """The most elements in a chunk of a tensor, and whether its chunks must be read one after another."""
    view = tensor.view
    width = max(tensor.dtype.itemsize, tensor.source_dtype.itemsize)
    if view is None:
        return _BATCH // width, False
    if encoding := view.record.encoding:
        # Cutting up what is not divisible repeats the work. That is worth it only where little is stored.
        is_cut = encoding.divisible or view.record.sparse
        return (encoding.portion(_BATCH // width) if is_cut else view.size), True
    if view.size * width > _BATCH and _runs_across(view):
        return _ACROSS // width, True
    return _BATCH // width, any(source.costs.sequential for source in view.record.sources())


def _runs_across(view: View) -> bool:
    """Whether a run of the view in C order is spread all over its bytes."""
    strides = view.record.byte_strides
    steps = [strides[axis] for axis in view.axes if axis < len(strides) and len(view.box[axis]) > 1 and strides[axis]]
    return bool(steps) and steps[0] < max(steps)
