"""Fetching the tensors that a loop over a remote checkpoint is about to ask for.

Two bounds hold. The prefetched bytes stay within `read_ahead`. And those, together with the bytes that were fetched
and never used, stay within the bytes that the loop has used, so the window grows with use.

An error in the background is dropped. If the loop comes that far, it reads the tensor itself and gets its own.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from lazyckpt._base.prefetch import batched
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import POLL, Background, Cancelled, Lock, check_cancelled
from lazyckpt._engine.copies import Copy
from lazyckpt._engine.memory import as_bytes, empty
from lazyckpt._engine.plan import Plan
from lazyckpt._frameworks.base import Framework, ReadTask, execute
from lazyckpt._frameworks.bits import record_in_memory
from lazyckpt._index.dtypes import DType
from lazyckpt._index.records import Deferred, Pending, Record
from lazyckpt._index.view import View
from lazyckpt._storage.state import OpenState
from lazyckpt._tensor.loops import LoopDetector, NameOrder

_BATCH = 32 * MIB  # a batch arrives as a whole, so the window is several of them
_MAX_TENSORS = 8192  # in one step, since each takes some memory and time however small it is
_OVERTAKEN = 64  # a tensor is given up once the loop is this many further on; threads overtake each other by fewer


def _index_cost() -> int:
    """A shard's index is looked for at both ends of its file."""
    from lazyckpt._storage.remote.backend import NETWORK  # not imported for local files, which then open sooner

    return 2 * NETWORK.peek


class ResultKind(NamedTuple):
    """The framework and dtype that a read asks for."""

    framework: Framework
    dtype: DType | None


class _Prefetched(msgspec.Struct):
    """A tensor that has arrived, or is on its way."""

    view: View
    position: int  # in the order of the loop
    kind: ResultKind | None  # of `result`; `None` if that is the stored elements
    stored: int  # bytes to fetch
    memory: int
    done: threading.Event | None = None  # of its batch
    result: Any = None


class ReadAhead:
    """Serves the loops over one checkpoint, or over one view of it. Safe to share between threads."""

    def __init__(self, entries: Mapping[str, object], open_state: OpenState) -> None:
        self._entries = entries
        self._open_state = open_state
        self._lock = Lock()
        self._start_afresh()

    def over(self, entries: Mapping[str, object]) -> "ReadAhead":
        """A new `ReadAhead` for a view of the same checkpoint."""
        return ReadAhead(entries, self._open_state)

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._detector = LoopDetector(self._entries)
        self._order: NameOrder | None = None
        self._frontier = 0  # the last position in `_order` that was dealt with
        self._kinds: deque[ResultKind] = deque(maxlen=16)  # of the last reads
        self._held: dict[str, _Prefetched] = {}
        self._memory = 0  # that the held tensors take
        self._credit = 0  # bytes used, less those that are held or were fetched in vain
        self._stop = threading.Event()
        self._running: list[Background[None]] = []
        self._shards: dict[Deferred, bool] = {}  # whether the index has arrived, for those that were asked for

    def take(self, view: View, kind: ResultKind) -> tuple[Any, View]:
        """Take note of a read of a whole tensor, and fetch ahead of it.

        Returns the result if it was prefetched, or else `None`, and the view to read, which may be in memory.
        """
        with self._lock:
            if self._process != os.getpid():  # the threads that were fetching stayed in the parent
                self._start_afresh()
            if self._open_state.closed or view.name not in self._entries:
                return None, view
            held = self._follow(view, kind)
        if held is None or held.done is None:
            return None, view
        while not held.done.wait(POLL):
            check_cancelled()
        result, held.result = held.result, None
        if result is None:
            return None, view
        with self._lock:
            self._credit += held.stored  # it was not fetched in vain
        return (None, _in_memory(view, result)) if held.kind is None else (result, view)

    def _follow(self, view: View, kind: ResultKind) -> _Prefetched | None:
        """Move the window along. Returns the prefetched tensor for this read, if it is usable."""
        if isinstance(entry := self._entries[view.name], Pending):
            self._shards[entry.group] = True
        self._kinds.append(kind)
        self._credit += min(view.record.nbytes, _stored_size(view.record))
        order = self._detector.follow(view.name)
        held = self._remove(view.name) if view.name in self._held else None
        if held:
            is_outdated = held.kind is not None and held.kind not in self._kinds  # the loop now wants another kind
            while self._held:
                oldest = next(iter(self._held.values()))
                if not is_outdated and oldest.position >= held.position - _OVERTAKEN:
                    break
                self._remove(oldest.view.name)
        if order and (not held or not self._held or order is not self._order):
            self._turn_to(order)
        if order or held:
            self._extend()
        return held if held and held.view.record is view.record and held.kind in (None, kind) else None

    def _remove(self, name: str) -> _Prefetched:
        held = self._held.pop(name)
        self._memory -= held.memory
        return held

    def _turn_to(self, order: NameOrder) -> None:
        """Go on from where the loop is, and drop what does not lie just ahead of it."""
        self._order, self._frontier = order, order.position
        coming = {name: position for position, name in islice(order.after(order.position), 2 * len(self._held))}
        for name, held in list(self._held.items()):
            if name in coming:
                held.position = coming[name]
            else:
                self._remove(name)

    def _extend(self) -> None:
        """Fetch more, once there is room for enough to be worth a request."""
        room = min(self._credit, self._open_state.read_ahead - self._memory)
        if room < min(self._memory, _BATCH) or len(self._held) > _MAX_TENSORS:
            return
        coming = self._coming()
        while True:
            batches = list(batched(coming, lambda held: held.stored, _BATCH))
            if (cost := sum(map(_cost_of, batches))) <= self._credit:
                break
            del coming[len(coming) * 3 // 4 :]  # the gaps between the tensors cost too much
        self._credit -= cost
        for batch in batches:
            done = self._start(partial(_fetch, batch))
            for held in batch:
                held.done, self._frontier = done, held.position
                self._held[held.view.name] = held
                self._memory += held.memory

    def _coming(self) -> list[_Prefetched]:
        """The next tensors in the loop, for as long as they fit both bounds."""
        assert self._order is not None
        # Results are made in place for a loop that always asks for the same kind. Any other gets the stored elements.
        last = self._kinds[-1]
        kind = last if last.framework.on_host and all(each == last for each in self._kinds) else None
        coming, stored, memory = [], 0, self._memory
        for position, name in islice(self._order.after(self._frontier), _MAX_TENSORS):
            record = self._record(name)
            if record is None:
                break
            if name in self._held or not _is_worth_fetching(record) or (record.encoding and kind is None):
                continue
            held = _Prefetched(
                View.whole(record, name), position, kind, _stored_size(record), _memory_size(record, kind)
            )
            stored, memory = stored + held.stored, memory + held.memory
            if stored > self._credit or memory > self._open_state.read_ahead:
                break
            coming.append(held)
        return coming

    def _record(self, name: str) -> Record | None:
        """The tensor's record, or `None` until its shard's index has arrived. Starts fetching that index."""
        entry = self._entries[name]
        if not isinstance(entry, Pending):
            return entry if isinstance(entry, Record) else None
        if entry.group not in self._shards and self._credit >= (cost := _index_cost()):
            self._credit -= cost
            self._shards[entry.group] = False
            self._start(partial(self._open_shard, entry.group))
        if self._shards.get(entry.group):
            with suppress(Exception):
                return entry.group.record(entry.name)
        return None

    def _open_shard(self, shard: Deferred) -> None:
        shard.prepare()
        self._shards[shard] = True

    def _start(self, work: Callable[[], None]) -> threading.Event:
        """Run `work` in a thread, and return the event that marks its end."""
        self._open_state.adopt(self)
        call = Background(partial(self._attempt, work), self._stop)
        self._running = [*(each for each in self._running if not each.done.is_set()), call]
        return call.done

    def _attempt(self, work: Callable[[], None]) -> None:
        """Run `work` and drop its errors. A method, so that this object lives while `release` has work to stop."""
        with suppress(Exception, Cancelled):
            work()

    def release(self) -> None:
        """Stop fetching, and free all that is held."""
        with self._lock:
            running = self._running
            self._start_afresh()
        for call in running:
            call.cancel()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._entries, self._open_state)


def _fetch(batch: Sequence[_Prefetched]) -> None:
    """Give the tensors their results, from one plan. A tensor that cannot be read as it is wanted is left out."""
    readable, tasks = [], []
    for held in batch:
        with suppress(Exception):
            tasks.append(_task_for(held.view, held.kind))
            readable.append(held)
    for held, (result,) in zip(readable, execute(tasks)):
        held.result = result


def _task_for(view: View, kind: ResultKind | None) -> ReadTask:
    view.check_readable()
    if kind is not None:
        return kind.framework.placing(view.name).read_task([view], kind.dtype)
    elements = empty(view.shape, view.record.dtype.stored)
    return ReadTask([Copy(view, elements)], lambda: [elements])


def _is_worth_fetching(record: Record) -> bool:
    costs = [source.costs for source in record.sources()]
    return bool(record.nbytes and costs) and all(each.remote and not each.sequential for each in costs)


def _stored_size(record: Record) -> int:
    """The bytes from a record's first element to its last, or those of its parts."""
    if record.encoding:
        return sum(map(_stored_size, record.encoding.parts)) or record.nbytes
    if record.strides is None or not record.nbytes:
        return record.nbytes
    return record.dtype.itemsize + sum((length - 1) * stride for length, stride in zip(record.shape, record.strides))


def _memory_size(record: Record, kind: ResultKind | None) -> int:
    if kind is None or kind.dtype is None:
        return record.nbytes
    return record.nbytes // record.dtype.itemsize * kind.dtype.itemsize


def _cost_of(batch: Sequence[_Prefetched]) -> int:
    """The bytes that a plan for the tensors fetches, with the gaps that it reads through."""
    total = sum(held.stored for held in batch)
    ranges = [(record.blob, record.offset, held.stored) for held in batch if (record := held.view.record).blob]
    return total + Plan.of_ranges(*zip(*ranges)).overhead() if ranges else total


def _in_memory(view: View, elements: np.ndarray) -> View:
    """The same tensor, with its stored elements at hand."""
    assert view.record.blob is not None
    blob = record_in_memory(as_bytes(elements), view.record.blob.source.name).blob
    return View.whole(replace(view.record, blob=blob, offset=0, strides=None), view.name)
