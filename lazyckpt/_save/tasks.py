"""Writing the files of a save, here or on an executor."""

import math
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import closing
from functools import partial
from typing import NamedTuple

from lazyckpt._base.progress import progress_bar
from lazyckpt._base.threads import POLL, check_cancelled, run_parallel
from lazyckpt._base.tuning import tuning
from lazyckpt._engine.checksums import Checker
from lazyckpt._engine.fill import fill
from lazyckpt._formats.writing import FileWriter, FolderWriter, TensorToWrite, Writer
from lazyckpt._save.stream import ReadAheadStream, is_read_alone, read_ahead_for
from lazyckpt._storage.location import Location
from lazyckpt._storage.locks import SaveLock
from lazyckpt._storage.remote.files import RemoteLocation


class Outcome(NamedTuple):
    digests: dict[str, str]  # by tensor
    spoiled: dict[str, str]  # the tensors that lost values in a cast, each with its new type


class Task:
    """The writing of one file or folder. Lazy tensors are read in the process where the task runs."""

    def __init__(self, writer: Writer, location: Location, hashing: bool, lock: SaveLock | None = None) -> None:
        """`lock` must still be held when the file takes its name. A task that has one runs in this process."""
        self.writer = writer
        self.location = location
        self._hashing = hashing
        self._lock = lock
        self._token = secrets.token_hex(8)  # an executor that caches by content must not take it for an earlier one

    @property
    def nbytes(self) -> int:
        """The bytes of its tensors, counting once what the format stores once."""
        whole = self.writer.contents.nbytes
        return min(whole, self.writer.expected_size()) if isinstance(self.writer, FileWriter) else whole

    def run(
        self,
        checker: Checker | None,
        advance: Callable[[int], None] | None = None,
        after_reading: Callable[[], None] | None = None,
    ) -> Outcome:
        """Write it. `after_reading` is called once a file has been given all its bytes, which may still be going up.

        By default that step finishes the `checker`, so that damage is found before the file replaces another.
        """
        writer, digests = self.writer, {}
        with closing(ReadAheadStream(advance, self._hashing, checker)) as stream:
            if isinstance(writer, FolderWriter):
                writer.write(self.location, stream)
                stream.finish_checks()
            elif isinstance(writer, FileWriter):
                with self.location.create(writer.expected_size()) as output:
                    writer.write(output, stream)
                    digests = self._digests(stream)  # now, while a source that is being replaced is still there
                    stream.close()
                    (after_reading or stream.finish_checks)()
                    if self._lock:
                        self._lock.check()
        return Outcome(digests, stream.spoiled)

    def _digests(self, stream: ReadAheadStream) -> dict[str, str]:
        if not self._hashing:
            return {}
        tensors = self.writer.contents.tensors
        for _ in stream(tensor for tensor in tensors.values() if tensor.identity not in stream.digests):
            pass  # reading hashes those that were written in parts, such as a sparse tensor
        return {name: stream.digests[tensor.identity] for name, tensor in tensors.items()}


def run_all(tasks: Sequence[Task], executor: futures.Executor | None, progress: bool, check: bool) -> list[Outcome]:
    """Run the tasks. On return, or after an error, none is still writing."""
    started: dict[futures.Future[Outcome], Task] = {}
    try:
        with progress_bar(progress, "Writing", sum(task.nbytes for task in tasks)) as advance:
            if executor is None:
                return _run_here(tasks, Checker() if check else None, advance)
            for task in tasks:
                started[executor.submit(Task.run, task, Checker() if check else None)] = task
            for future in futures.as_completed(started):
                future.result()
                advance(started[future].nbytes)
    except BaseException as error:
        # Dask, for one, calls a running task cancelled and lets it write on, after the cleaning up.
        cancels_reliably = isinstance(executor, futures.ThreadPoolExecutor | futures.ProcessPoolExecutor)
        may_cancel = cancels_reliably or not isinstance(error, Exception)
        futures.wait([future for future in started if not (may_cancel and future.cancel())])
        raise
    return [future.result() for future in started]


def _run_here(tasks: Sequence[Task], checker: Checker | None, advance: Callable[[int], None]) -> list[Outcome]:
    if len(tasks) == 1:
        return [tasks[0].run(checker, advance)]
    location = tasks[0].location
    workers = min(location.backend.costs.workers, tuning.upload_workers) if isinstance(location, RemoteLocation) else 1
    outcomes = _ShardWriters(tasks, checker, advance).run(workers)
    if checker:
        checker.finish(fill)  # one checksum may cover tensors of several shards, and no index names those yet
    return outcomes


class _ShardWriters:
    """Writes shards concurrently, in the memory of one stream.

    They start reading in order, each when the earlier ones leave room for what it reads ahead. So small shards are
    read together, and a large one is read while the last parts of those before it go up.
    """

    def __init__(self, tasks: Sequence[Task], checker: Checker | None, advance: Callable[[int], None]) -> None:
        self._tasks, self._checker, self._advance = tasks, checker, advance
        self._max_bytes = read_ahead_for(tensor for task in tasks for tensor in task.writer.contents.tensors.values())
        self._changed = threading.Condition()
        self._reading: dict[int, int] = {}  # the room that each takes, by its number
        self._next = 0
        self._errors: list[Exception] = []

    def run(self, workers: int) -> list[Outcome]:
        outcomes = run_parallel(self._write, range(len(self._tasks)), workers)
        if self._errors:
            raise self._errors[0]
        return [outcome for outcome in outcomes if outcome is not None]

    def _write(self, number: int) -> Outcome | None:
        """Write one shard. An error stops the others between chunks, and not by cancelling their threads: a request
        that completes a shard would then be left to arrive after the cleaning up."""
        try:
            self._start_reading(number)
            return self._tasks[number].run(self._checker, self._progress, partial(self._stop_reading, number))
        except _Abandoned:
            return None
        except Exception as error:
            self._errors.append(error)
            return None

    def _start_reading(self, number: int) -> None:
        room = self._room_for(self._tasks[number])
        with self._changed:
            while number != self._next or sum(self._reading.values()) + room > self._max_bytes:
                self._check_running()
                self._changed.wait(POLL)
            self._check_running()
            self._reading[number] = room
            self._next += 1
            self._changed.notify_all()

    def _stop_reading(self, number: int) -> None:
        with self._changed:
            del self._reading[number]
            self._changed.notify_all()
        self._check_running()

    def _room_for(self, task: Task) -> int:
        """All the room, for a shard with a tensor that must be read alone, such as one of a compressed stream."""
        tensors = task.writer.contents.tensors.values()
        if any(map(is_read_alone, tensors)):
            return self._max_bytes
        return min(self._max_bytes, sum(map(_bytes_to_read, tensors)))

    def _progress(self, nbytes: int) -> None:
        self._check_running()
        self._advance(nbytes)

    def _check_running(self) -> None:
        check_cancelled()
        if self._errors:
            raise _Abandoned


def _bytes_to_read(tensor: TensorToWrite) -> int:
    """The memory that reading a whole tensor takes, before and after any cast."""
    return tensor.nbytes + (math.prod(tensor.shape) * tensor.source_dtype.itemsize if tensor.is_cast else 0)


class _Abandoned(Exception):
    """Unwinds the writing of a shard after another has failed."""
