"""The bytes of tensors in bounded chunks, read and cast while earlier ones are written."""

import hashlib
import math
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from lazyckpt._base import system
from lazyckpt._base.errors import blame
from lazyckpt._base.prefetch import Window, batched
from lazyckpt._base.threads import Background, check_cancelled
from lazyckpt._base.tuning import tuning
from lazyckpt._engine.checksums import Checker
from lazyckpt._engine.copies import Convert, Copy
from lazyckpt._engine.expansion import find_tiles
from lazyckpt._engine.fill import fill
from lazyckpt._engine.memory import as_bytes, empty
from lazyckpt._engine.reordering import Spill, runs_across
from lazyckpt._formats.writing import TensorStream, TensorToWrite
from lazyckpt._frameworks.bits import as_bits
from lazyckpt._index.casts import cast, spoils
from lazyckpt._index.encodings.elementwise import Elementwise
from lazyckpt._index.records import Encoding
from lazyckpt._index.view import View, blocks
from lazyckpt._save.tensor import GivenTensor
from lazyckpt._save.unchanged import UnchangedRun, copied_last, unchanged_runs
from lazyckpt._storage.output import OutputFile

_MAX_CHUNKS = 1024  # in a batch, since each costs some memory however small it is
_CAST_ELEMENTS = 1 << 18
_ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)


class _TensorChunk(NamedTuple):
    tensor: TensorToWrite
    block: tuple[slice, ...]
    shape: tuple[int, ...]
    sequential: bool  # whether it must wait until the chunks before it have been read
    spill: Spill | None = None  # where it is read from, if not from the tensor

    @property
    def size(self) -> int:
        """The room that it takes in a buffer, where each chunk is aligned."""
        nbytes = math.prod(self.shape) * self.tensor.dtype.itemsize
        return nbytes + -nbytes % _ALIGNMENT

    @property
    def scratch(self) -> int:
        """The bytes that are read into other memory first, to be cast, rearranged or decoded."""
        tensor, view = self.tensor, self.tensor.view
        if view is not None and isinstance(view.record.encoding, Elementwise):
            return math.prod(self.shape) * sum(part.dtype.itemsize for part in view.record.encoding.parts)
        is_direct = not tensor.is_cast
        if view is not None and is_direct:
            record = view.record
            is_decoded = record.encoding is not None and not record.encoding.is_transparent
            is_direct = not is_decoded and record.strides is None and list(view.axes) == sorted(view.axes)
        return 0 if is_direct else math.prod(self.shape) * tensor.source_dtype.itemsize


class _ChunkBatch:
    """Chunks that are read in one plan, into one buffer."""

    def __init__(self, chunks: list[_TensorChunk]) -> None:
        self.chunks = chunks
        *self._starts, self.size = accumulate((chunk.size for chunk in chunks), initial=0)
        self.scratch = sum(chunk.scratch for chunk in chunks)
        self.sequential = any(chunk.sequential for chunk in chunks)

    def within(self, buffer: np.ndarray) -> Iterator[tuple[_TensorChunk, np.ndarray]]:
        for chunk, start in zip(self.chunks, self._starts):
            yield chunk, np.ndarray(chunk.shape, chunk.tensor.stored_type, buffer, start)


class ReadAheadStream(TensorStream):
    """Reads and casts later chunks in threads while the writer is busy with earlier ones.

    A tensor that is already in memory as it is to be written is not copied. A `checker` sees all that is
    read from the tensors' sources.
    """

    def __init__(
        self, advance: Callable[[int], None] | None = None, hashing: bool = False, checker: Checker | None = None
    ) -> None:
        #: With `hashing`, the SHA-256 of each tensor that has been fed, by its identity.
        self.digests: dict[Any, str] = {}
        #: The tensors whose cast has ruined a finite value, as names and target types.
        self.spoiled: dict[str, str] = {}
        self._advance = advance
        self._hashing = hashing
        self._checker = checker
        self._running: list[Generator[memoryview, None, None]] = []

    def __call__(
        self, tensors: Iterable[TensorToWrite], rehearsal: bool = False
    ) -> Iterator[tuple[TensorToWrite, Iterator[memoryview]]]:
        tensors = list(tensors)
        in_memory = [tensor.own_bytes() for tensor in tensors]
        chunk_source = self._all_chunks([tensor for tensor, data in zip(tensors, in_memory) if data is None])
        self._running.append(chunk_source)
        for tensor, data in zip(tensors, in_memory):
            chunks = self._chunks_of(tensor, chunk_source if data is None else _pieces(tensor, data), rehearsal)
            yield tensor, chunks
            deque(chunks, maxlen=0)

    def write(self, output: OutputFile, header: bytes, tensors: Iterable[TensorToWrite]) -> None:
        tensors = list(tensors)
        runs = [] if self._hashing else unchanged_runs(tensors, output, check=bool(self._checker))
        starts = {run.tensors[0]: run for run in runs}
        copied = {tensor for run in runs for tensor in run.tensors}
        read = self(tensor for tensor in tensors if tensor not in copied)
        output.write(header)
        for tensor in tensors:
            if run := starts.get(tensor):
                self._copy(run, output)
            elif tensor not in copied:
                for chunk in next(read)[1]:
                    output.write_borrowed(chunk)

    def arrange(self, output: OutputFile, tensors: list[TensorToWrite]) -> list[TensorToWrite]:
        return tensors if self._hashing else copied_last(tensors, output, check=bool(self._checker))

    def _copy(self, run: UnchangedRun, output: OutputFile) -> None:
        offset = run.offset
        for tensor in run.tensors:
            output.copy(run.source, offset, tensor.nbytes)
            offset += tensor.nbytes
            if self._advance:
                self._advance(tensor.nbytes)

    def finish_checks(self) -> None:
        """Compare the remaining checksums. Call it after the last tensor, before the new file replaces another."""
        if self._checker:
            self._checker.finish(fill)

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
            check_cancelled()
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
        spills: list[Spill] = []
        groups = batched(
            self._cut(tensors, spills), lambda chunk: max(chunk.size, chunk.scratch), tuning.save_batch, _MAX_CHUNKS
        )
        batches = map(_ChunkBatch, groups)
        following = next(batches, None)
        reading: Window[tuple[_ChunkBatch, np.ndarray]] = Window(read_ahead_for(tensors))
        spare: list[np.ndarray] = []

        def read_ahead(held: int) -> None:
            nonlocal following
            while following is not None:
                fits = reading.has_room(held + following.size + following.scratch)
                if not fits or (reading and following.sequential):
                    return
                if following.size > tuning.save_batch:
                    spare.clear()
                with blame(None, following.chunks[0].tensor.name):
                    buffer = spare.pop() if spare else empty((max(following.size, tuning.save_batch),), _BYTE)
                reading.start(partial(self._read, following, buffer), len(buffer) + following.scratch)
                following = next(batches, None)

        # Finding tiles early only saves the reads a wait. A read finds any that are missing, and raises the errors.
        views = [tensor.view for tensor in tensors if tensor.view is not None and tensor.view.record.encoding]
        finding = Background(lambda: find_tiles(chain.from_iterable(map(_transparent_parts, tensors))))
        try:
            if any(source.costs.sequential for view in views for source in view.record.sources()):
                finding.result()  # two readers would send a compressed stream back and forth
            read_ahead(0)
            while reading:
                check_cancelled()
                batch, buffer = reading.take()
                read_ahead(len(buffer))
                for chunk, values in batch.within(_lent(buffer, spare) if len(buffer) == tuning.save_batch else buffer):
                    yield from _pieces(chunk.tensor, as_bytes(values).data)
        finally:
            finding.cancel()
            reading.cancel()
            for spill in spills:
                spill.close()

    def _cut(self, tensors: list[TensorToWrite], spills: list[Spill]) -> Iterator[_TensorChunk]:
        begun: set[Encoding] = set()  # that are read in order, and of which there has been a chunk
        for tensor in tensors:
            if not tensor.nbytes:
                continue
            width, (max_elements, sequential) = _width(tensor), _chunking(tensor)
            view, spill = tensor.view, None
            if view is not None and runs_across(view, max_elements):
                max_elements, sequential = view.size, True
                if view.size * width > tuning.max_transposed_in_memory:
                    spill = Spill(view, tensor.stored_type, self._converter(tensor))
                    spills.append(spill)
                    # Half, since one chunk is written while the next is read.
                    max_elements = max(1, tuning.max_transposed_in_memory // 2 // width)
            ordered = set() if view is None else view.record.ordered_encodings()
            for block in blocks(tensor.shape, max_elements):
                shape = tuple(len(range(length)[part]) for length, part in zip(tensor.shape, block))
                yield _TensorChunk(tensor, block, shape, sequential or not begun.isdisjoint(ordered), spill)
                begun |= ordered

    def _read(self, batch: _ChunkBatch, buffer: np.ndarray) -> tuple[_ChunkBatch, np.ndarray]:
        with self._checker.watching() if self._checker else nullcontext():
            self._fill(batch, buffer)
        return batch, buffer

    def _fill(self, batch: _ChunkBatch, buffer: np.ndarray) -> None:
        copies = []
        for chunk, out in batch.within(buffer):
            tensor = chunk.tensor
            if chunk.spill:
                chunk.spill.read(chunk.block, out)
                continue
            convert = self._converter(tensor)
            if tensor.view is not None:
                view = tensor.view if chunk.shape == tensor.shape else tensor.view.index(chunk.block)
                copies.append(Copy(view, out, convert))
                continue
            assert isinstance(tensor, GivenTensor)
            values = as_bits(tensor.value[chunk.block] if chunk.block else tensor.value)
            if convert is None:
                np.copyto(out, values)
                continue
            for block in blocks(chunk.shape, _CAST_ELEMENTS):
                part = np.require(values[(*block, ...)], tensor.source_dtype.storage_dtype, ["C", "A"]).reshape(-1)
                result = np.empty(part.shape, tensor.dtype.storage_dtype)
                convert(part, result)
                out[(*block, ...)] = result.reshape(out[(*block, ...)].shape)
        fill(copies, workers=_workers_for(batch, copies))

    def _converter(self, tensor: TensorToWrite) -> Convert | None:
        return partial(self._cast, tensor) if tensor.is_cast else None

    def _cast(self, tensor: TensorToWrite, values: np.ndarray, out: np.ndarray) -> None:
        cast(values, tensor.source_dtype, out, tensor.dtype)
        if tensor.name not in self.spoiled and spoils(values, tensor.source_dtype, out, tensor.dtype):
            self.spoiled[tensor.name] = tensor.dtype.name


def _workers_for(batch: _ChunkBatch, copies: list[Copy]) -> int | None:
    """Batches that are computed from local files share the cores. More threads would only contend for the GIL."""
    records = [copy.view.record for copy in copies]
    if batch.sequential or not all(isinstance(record.encoding, Elementwise) for record in records):
        return None
    if any(source.costs.remote for record in records for source in record.sources()):
        return None
    return math.ceil(system.cores() / max(1, tuning.save_read_ahead // (tuning.save_batch + batch.scratch)))


def read_ahead_for(tensors: Iterable[TensorToWrite]) -> int:
    """The bytes that a stream of these tensors holds. A server needs many requests in flight, and a disk few."""
    costs = (source.costs for tensor in tensors if tensor.record for source in tensor.record.sources())
    connections = max((each.workers for each in costs if each.remote and not each.sequential), default=0)
    return max(tuning.save_read_ahead, connections * tuning.save_read_ahead_per_connection)


def is_read_alone(tensor: TensorToWrite) -> bool:
    """Whether a tensor must wait until those before it have been read."""
    max_elements, sequential = _chunking(tensor)
    return sequential or (tensor.view is not None and runs_across(tensor.view, max_elements))


def _lent(buffer: np.ndarray, spare: list[np.ndarray]) -> np.ndarray:
    """The buffer's memory. The buffer joins the `spare` ones when nothing refers to that any more."""
    lent = np.frombuffer(buffer.data, _BYTE)  # its views refer to it, and not to the buffer
    weakref.finalize(lent, spare.append, buffer)
    return lent


def _pieces(tensor: TensorToWrite, data: memoryview) -> Iterator[memoryview]:
    """Bytes of a tensor in pieces of whole elements, none larger than a batch."""
    step = tuning.save_batch - tuning.save_batch % tensor.dtype.itemsize or len(data)
    return (data[start : start + step] for start in range(0, len(data), step))


def _width(tensor: TensorToWrite) -> int:
    return max(tensor.dtype.itemsize, tensor.source_dtype.itemsize)


def _transparent_parts(tensor: TensorToWrite) -> Iterable[View]:
    """The chunks of a tensor that may have tiles. A tile that one chunk takes whole may need no finding."""
    view = tensor.view
    if view is None or not view.size or not view.record.encoding or not view.record.encoding.is_transparent:
        return ()
    return map(view.index, blocks(view.shape, _chunking(tensor)[0]))


def _chunking(tensor: TensorToWrite) -> tuple[int, bool]:
    """The most elements in a chunk of a tensor, and whether its chunks must be read one after another."""
    view, usual = tensor.view, max(1, tuning.save_batch // _width(tensor))
    if view is None:
        return usual, False
    encoding = view.record.encoding
    if encoding and not encoding.divisible:
        # Cutting it up repeats the work. That is worth it only where little is stored.
        return (usual if view.record.sparse else view.size), True
    sequential = any(source.costs.sequential for source in view.record.sources())
    return (max(1, encoding.batch_size(usual)) if encoding else usual), sequential
