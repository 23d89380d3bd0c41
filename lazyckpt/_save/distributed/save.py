"""A save by all the ranks of a group.

Rank 0 plans it and commits it, as it would alone, with the group for its executor. The planning and the writing run in
threads. Each rank's own thread meanwhile goes through rounds, in which the ranks share updates and send one another the
values that their writers have asked for.
"""

import io
import pickle
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from lazyckpt._base.errors import CheckpointError
from lazyckpt._base.threads import Background, Cancelled, Lock
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._distributed.group import Group
from lazyckpt._save.distributed.agreement import check_agreement
from lazyckpt._save.distributed.dtensors import BoxRequest, DistributedTensors, Gathered

Texts = list[str]  # what a step gives: warnings, or the paths written

_UPDATE_WAIT = 0.01  # seconds for which a busy rank waits for an update of its own, while others may be waiting for it


class _RankUpdate(NamedTuple):
    requests: list[BoxRequest]
    outcomes: dict[int, Any]  # of the tasks that this rank has finished, by number
    tasks: list[tuple[int, int, bytes]]  # from rank 0: a rank, a task's number, and its pickle
    result: Texts | None  # from rank 0, at the end of a step


class Rounds(Executor):
    """One save, on one rank. All the ranks make it, and then `run` each of its steps."""

    def __init__(self, obj: Any, group: Group, is_sharded: bool) -> None:
        self._group = group
        self._has_update = threading.Event()
        # Rank 0 writes a single file, so only for shards must its plain tensors travel.
        is_lazy = isinstance(obj, Checkpoint)
        self._tensors = DistributedTensors({} if is_lazy else obj, group, is_sharded, self._has_update.set)
        if is_lazy:
            check_agreement({}, dict(obj.items()), group)
        #: The structure to save, which has no DTensors.
        self.tree = obj if is_lazy else self._tensors.tree
        self._waiting: deque[tuple[int, Callable[[], Any]]] = deque()
        self._running: tuple[int, Background[Any]] | None = None
        # The rest is used on rank 0.
        self._planner: Background[Texts] | None = None
        self._submitted: deque[tuple[int, Callable[[], Any], int]] = deque()
        self._futures: list[Future[Any]] = []
        self._loads = [0] * group.size
        self._lock = Lock()
        self._is_stopped = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue a call for the least loaded rank. The first argument is a `Task`."""
        with self._lock:
            if self._is_stopped:
                raise CheckpointError("the save has failed on another rank")
            self._futures.append(future := Future[Any]())
            self._submitted.append((len(self._futures) - 1, partial(fn, *args, **kwargs), args[0].nbytes))
        self._has_update.set()
        return future

    def run(self, step: Callable[[], Texts]) -> Texts:
        """Call `step` on rank 0, and give its result on all."""
        group = self._group
        try:
            if group.rank == 0:
                self._planner = Background(step, awaited=True)
            while (result := self._round()) is None:
                pass
            return result
        except BaseException as error:
            try:
                if self._running:
                    self._running[1].cancel()
                if isinstance(error, Exception):
                    group.report(error)
                    group.wait()  # until no rank is writing, so that rank 0 can remove what they have written
            finally:
                self._abandon()
            if isinstance(error, Exception):
                group.wait()
            raise

    def _round(self) -> Texts | None:
        if self._running or (self._planner and all(future.done() for future in self._futures)):
            self._has_update.wait(_UPDATE_WAIT)
        self._has_update.clear()
        by_rank = self._group.gather("writing", self._update())
        for rank, number, data in by_rank[0].tasks:
            if rank == self._group.rank:
                self._waiting.append((number, _TaskUnpickler(data, self._tensors).load()))
        if not self._running and self._waiting:
            number, task = self._waiting.popleft()
            self._running = number, Background(task, awaited=True)
        if self._group.rank == 0:
            for update in by_rank:
                for number, outcome in update.outcomes.items():
                    self._futures[number].set_result(outcome)
        if any(update.requests for update in by_rank):
            self._tensors.answer([update.requests for update in by_rank])
        return by_rank[0].result

    def _update(self) -> _RankUpdate:
        outcomes, tasks, result = {}, [], None
        if self._running and self._running[1].done.is_set():
            (number, call), self._running = self._running, None
            outcomes[number] = call.result()
        while self._submitted:
            number, task, nbytes = self._submitted.popleft()
            rank = self._loads.index(min(self._loads))
            self._loads[rank] += nbytes
            if rank == 0:
                self._waiting.append((number, task))
            else:
                _TaskPickler(file := io.BytesIO()).dump(task)
                tasks.append((rank, number, file.getvalue()))
        if self._planner and self._planner.done.is_set():
            planner, self._planner = self._planner, None
            result = planner.result()
        return _RankUpdate(self._tensors.take_requests(), outcomes, tasks, result)

    def _abandon(self) -> None:
        """Fail the tasks that are left, upon which the planner cleans up."""
        with self._lock:
            self._is_stopped = True
        for future in self._futures:
            if not future.done():
                future.set_exception(CheckpointError("the save has failed on another rank"))
        if self._planner:
            with suppress(Exception, Cancelled):  # the first error is the one to report
                self._planner.result()


class _TaskPickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> str | None:
        return obj.name if isinstance(obj, Gathered) else None


class _TaskUnpickler(pickle.Unpickler):
    """Of a task that rank 0 has made. Its tensors become this rank's."""

    def __init__(self, data: bytes, tensors: DistributedTensors) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, pid: str) -> Gathered:
        return self._tensors.encodings[pid]
