"""Checking a file's checksums with the bytes that pass through `fill`, so that nothing is read for them twice."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain
from operator import itemgetter

from lazyckpt._base.errors import IntegrityError, blame
from lazyckpt._base.prefetch import batched
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._base.threads import Lock
from lazyckpt._base.tuning import tuning
from lazyckpt._engine import geometry
from lazyckpt._engine.copies import Copy, RunCopies, store
from lazyckpt._engine.memory import as_bytes, empty
from lazyckpt._index.dtypes import BYTE
from lazyckpt._index.records import Blob, Checksum, Record, byte_record
from lazyckpt._index.view import View
from lazyckpt._storage.pages import memory_at
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.range import SubRange, layers, new_hash

_HEADER = 4 * KIB  # what a checksum may cover in front of a tensor, as in a member of an npz file
_BATCH = 16 * MIB
_REST_OF_FILE = 64 * MIB  # what a save reads of a zip's member beyond its tensors, however few those are

#: The checker that sees what this thread reads, and the threads that it starts.
_CHECKER: ContextVar["Checker | None"] = ContextVar("checker", default=None)


def mismatch(algorithm: str, found: str, expected: str, origin: str = "the file") -> str | None:
    return None if found == expected else f"its {algorithm} is {found}, and {origin} says {expected}"


class _RunningChecksum(ABC):
    """One checksum, computed from runs of its bytes. They may come in any order, from any thread, and repeat."""

    def __init__(self, checksum: Checksum, name: str) -> None:
        self.checksum, self.name, self.size = checksum, name, checksum.covers.nbytes
        #: How many of the covered bytes were read, whether or not they could be hashed.
        self.seen = 0
        #: Whether a tensor that was read takes all of its bytes but for a header.
        self.has_whole_tensor = False
        #: How many bytes that were not read are worth reading to complete it.
        self.slack = self.size // 8
        self._lock = Lock()

    @abstractmethod
    def take(self, start: int, data: memoryview) -> None: ...

    @abstractmethod
    def missing(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The ranges between two positions that have not been hashed."""

    def _conclude(self, found: str) -> None:
        if fault := mismatch(self.checksum.algorithm, found, self.checksum.digest.lower()):
            with blame(self.checksum.covers.file, self.name or None):
                raise IntegrityError(f"it is damaged: {fault}; to write it as it is, pass check=False or --no-check")


class _Crc(_RunningChecksum):
    """A CRC-32. The CRCs of separate runs can be joined, so no bytes are kept."""

    def __init__(self, checksum: Checksum, name: str) -> None:
        super().__init__(checksum, name)
        self._runs: list[tuple[int, int, int]] = []  # the start, stop and CRC of each, in order

    def take(self, start: int, data: memoryview) -> None:
        from zlib_ng import zlib_ng  # imported here, so that listing a checkpoint starts quickly

        with self._lock:
            runs = self._runs
            for first, stop in self.missing(start, start + len(data)):
                at = bisect.bisect(runs, first, key=itemgetter(0))
                runs.insert(at, (first, stop, zlib_ng.crc32(data[first - start : stop - start])))
                for n in (at, at - 1):
                    if 0 <= n < len(runs) - 1 and runs[n][1] == runs[n + 1][0]:
                        (low, middle, left), (_, high, right) = runs[n : n + 2]
                        runs[n : n + 2] = [(low, high, zlib_ng.crc32_combine(left, right, high - middle))]
            if runs[0][:2] == (0, self.size):
                self._conclude(f"{runs[0][2]:08x}")

    def missing(self, start: int, stop: int) -> list[tuple[int, int]]:
        runs, gaps = self._runs, []
        near = slice(bisect.bisect(runs, start, key=itemgetter(1)), bisect.bisect(runs, stop, key=itemgetter(0)))
        for low, high, _ in [*runs[near], (stop, stop, 0)]:
            if start < low:
                gaps.append((start, low))
            start = high
        return gaps


class _Hash(_RunningChecksum):
    """A hash that needs its bytes in order. Early ones are held while there is room, and else read again at the end."""

    def __init__(self, checksum: Checksum, name: str, held: dict[tuple["_Hash", int], bytes]) -> None:
        super().__init__(checksum, name)
        self._hash, self._position, self._held = new_hash(checksum.algorithm), 0, held

    def take(self, start: int, data: memoryview | bytes) -> None:
        with self._lock:
            if (
                start > self._position
                and len(data) + sum(map(len, list(self._held.values()))) <= tuning.max_held_for_hashes
            ):
                self._held[self, start] = bytes(data)
            while start <= self._position < start + len(data):
                self._hash.update(data[self._position - start :])
                start = self._position = start + len(data)
                data = self._held.pop((self, start), b"")
            if self._position == self.size:
                self._conclude(self._hash.hexdigest())

    def missing(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [(max(start, self._position), stop)] if self._position < stop else []


class WatchedFile(SubRange):
    """A blob as a file of its own. A checker compares all that is read from it with the blob's checksum, if any."""

    def __init__(self, blob: Blob, name: str) -> None:
        super().__init__(blob.source, blob.locate, blob.size)
        self.name = name
        # A stream checks its own bytes.
        self.digests = [] if blob.source.costs.sequential else [(e.algorithm, e.digest) for e in blob.checksums()]

    def _fill(self, offset: int, length: int, buffers: Sequence[memoryview]) -> None:
        checker = _CHECKER.get()
        if checker is None or not self.digests:
            return super()._fill(offset, length, buffers)
        # Several buffers may be one piece of scratch memory, for bytes that are not wanted.
        data = buffers[0] if len(buffers) == 1 else empty((length,), BYTE.storage_dtype).data
        super()._fill(offset, length, [data])
        for each in checker.of_file(self):
            each.seen += length
            each.take(offset, data)
        for buffer in buffers if len(buffers) > 1 else ():
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]


class Checker:
    """Raises `IntegrityError` from the read that completes the bytes of a checksum, if they do not match it."""

    def __init__(self) -> None:
        self._by_blob: dict[Blob, list[_RunningChecksum]] = {}
        self._by_file: dict[WatchedFile, list[_RunningChecksum]] = {}
        self._all: dict[Checksum, _RunningChecksum] = {}
        self._held: dict[tuple[_Hash, int], bytes] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _CHECKER.set(self)
        try:
            yield
        finally:
            _CHECKER.reset(token)

    def watch(self, copy: Copy, afterwards: list[Callable[[], None]]) -> Copy:
        """The copy to plan in place of one in box order. Once it is read, `afterwards` hashes and delivers it."""
        view, record = copy.view, copy.view.record
        if not self._checksums(view):
            return copy
        stored = record.dtype.stored
        as_stored = copy.convert is None and copy.target.dtype == stored
        if as_stored and copy.target.flags.c_contiguous and (run := view.run()):
            afterwards.append(partial(self._take, view, record.offset + run[0], as_bytes(copy.target).data))
            return copy
        offset, axes, target = geometry.in_file_order(*geometry.lay_out(record, view.box), copy.target)
        if not geometry.is_dense(axes, stored.itemsize):
            span = geometry.measure(axes, stored.itemsize)[0]
            afterwards.append(partial(self._count, view, offset, span, min(span, target.size * stored.itemsize)))
            return copy
        # A cast or a gather would leave no trace of the stored bytes, so those are read first.
        values = target if as_stored and target.flags.c_contiguous else empty(target.shape, stored)
        afterwards.append(partial(self._take, view, offset, as_bytes(values).data))
        if values is not target:
            afterwards.append(partial(store, values, target, copy.convert))
        return Copy(View.whole(Record(record.dtype, values.shape, record.blob, offset), view.name), values)

    def watch_runs(self, runs: RunCopies, afterwards: list[Callable[[], None]]) -> None:
        for view, address in zip(runs.views, runs.addresses):
            if self._checksums(view):
                data = memory_at(address, runs.length)
                afterwards.append(partial(self._take, view, view.record.offset + runs.start, data))

    def of_file(self, file: WatchedFile) -> list[_RunningChecksum]:
        if file not in self._by_file:
            whole = byte_record(Blob(file, 0, file.size), 0, file.size)
            made = [self._new(Checksum(algorithm, digest, whole), "") for algorithm, digest in file.digests]
            for each in made:
                each.slack = max(each.slack, _REST_OF_FILE)
            self._by_file.setdefault(file, made)
        return self._by_file[file]

    def finish(self, fill: Callable[[list[Copy]], None]) -> None:
        """Complete the checksums of what was read all but whole, by reading the rest, such as headers and padding."""
        rest = [
            (each, first, min(_BATCH, stop - first))
            for each in chain(self._all.values(), *self._by_file.values())
            if each.seen + each.slack >= each.size or (each.has_whole_tensor and each.seen + _HEADER >= each.size)
            for start, stop in each.missing(0, each.size)
            for first in range(start, stop, _BATCH)
        ]
        for batch in batched(rest, itemgetter(2), _BATCH):
            copies = []
            for each, start, length in batch:
                covers = each.checksum.covers
                part = Record(BYTE, (length,), covers.blob, covers.offset + start)
                copies.append(Copy(View.whole(part, each.name), empty(part.shape, BYTE.storage_dtype)))
            fill(copies)
            for (each, start, _), copy in zip(batch, copies):
                each.take(start, copy.target.data)

    def _checksums(self, view: View) -> list[_RunningChecksum]:
        blob = view.record.blob
        assert blob is not None
        if blob not in self._by_blob:
            for layer in layers(blob.source):
                if isinstance(layer, WatchedFile):
                    self.of_file(layer)  # values that came with the index are not read from it again
            # A checksum of the bytes that a stream decodes is checked by that stream.
            wanted = (each for each in blob.checksums() if _is_direct(each, blob) or not blob.source.costs.sequential)
            self._by_blob[blob] = [self._all.setdefault(each, self._new(each, view.name)) for each in wanted]
        return self._by_blob[blob]

    def _new(self, checksum: Checksum, name: str) -> _RunningChecksum:
        return _Crc(checksum, name) if checksum.algorithm == "crc32" else _Hash(checksum, name, self._held)

    def _overlaps(self, view: View, offset: int, length: int) -> Iterator[tuple[_RunningChecksum, int, slice]]:
        """The checksums that overlap a range of the view's blob, with the overlap's place in each and in the range."""
        record = view.record
        for each in self._checksums(view):
            covers = each.checksum.covers
            assert record.blob is not None and covers.blob is not None
            if not _is_direct(each.checksum, record.blob):
                continue
            start = record.blob.offset + offset - covers.blob.offset - covers.offset
            part = slice(max(0, -start), min(length, each.size - start))
            if part.start < part.stop:
                yield each, max(0, start), part

    def _count(self, view: View, offset: int, span: int, nbytes: int) -> None:
        assert view.record.blob is not None
        for each in self._checksums(view):
            if not _is_direct(each.checksum, view.record.blob):  # the stored bytes are read again at the end
                each.seen += nbytes
        for each, _, _ in self._overlaps(view, offset, span):
            each.seen += nbytes
            if view.size * view.record.dtype.itemsize == view.record.nbytes:
                each.has_whole_tensor = True

    def _take(self, view: View, offset: int, data: memoryview) -> None:
        self._count(view, offset, len(data), len(data))
        for each, start, part in self._overlaps(view, offset, len(data)):
            each.take(start, data[part])


def _is_direct(checksum: Checksum, blob: Blob) -> bool:
    """Whether a blob's bytes are among those that the checksum covers, and not shuffled or decoded from them."""
    return checksum.covers.blob is not None and checksum.covers.blob.source is blob.source


def check_file(source: Source) -> None:
    """Raise `IntegrityError` if a file that is to be copied out of a zip does not match its CRC."""
    if isinstance(source, WatchedFile) and source.digests:
        with Checker().watching():
            for start in range(0, source.size, _BATCH):
                source.read(start, min(_BATCH, source.size - start))


def watch_whole(view: View, data: memoryview) -> None:
    """Check all the bytes of a view's blob, if a checker is active. No reference to the blob is kept."""
    if _CHECKER.get():
        Checker()._take(view, 0, data)


@contextmanager
def watched(copies: Iterable[Copy], runs: Sequence[RunCopies]) -> Iterator[Iterable[Copy]]:
    """The strided copies to read within the block, in place of those given, so that any checker sees their bytes."""
    checker = _CHECKER.get()
    afterwards: list[Callable[[], None]] = []
    if checker:
        copies = [checker.watch(copy, afterwards) for copy in copies]
        for each in runs:
            checker.watch_runs(each, afterwards)
    yield copies
    for task in afterwards:
        task()
