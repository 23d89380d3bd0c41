"""Writing the files of a save, here or on an executor."""

import secrets
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import closing
from typing import NamedTuple

from lazyckpt._base.progress import progress_bar
from lazyckpt._engine.checksums import Checker
from lazyckpt._formats.writing import FileWriter, FolderWriter, Writer
from lazyckpt._save.stream import ReadAheadStream
from lazyckpt._storage.location import Location
from lazyckpt._storage.locks import SaveLock


class Outcome(NamedTuple):
    digests: dict[str, str]  # by tensor
    spoiled: dict[str, str]  # the tensors that lost values in a cast, each with its new type


class Task:
    """The writing of one file or folder. Lazy tensors are read in the process where the task runs."""

    def __init__(self, writer: Writer, location: Location, hashing: bool, lock: SaveLock | None = None) -> None:
        """`lock` must still be held when the file takes its name. A task that has one runs in this process."""
        self.writer = writer
        self._location = location
        self._hashing = hashing
        self._lock = lock
        self._token = secrets.token_hex(8)  # an executor that caches by content must not take it for an earlier one

    @property
    def nbytes(self) -> int:
        """The bytes of its tensors, counting once what the format stores once."""
        whole = self.writer.contents.nbytes
        return min(whole, self.writer.expected_size()) if isinstance(self.writer, FileWriter) else whole

    def run(self, checker: Checker | None, advance: Callable[[int], None] | None = None, last: bool = True) -> Outcome:
        """Write it. Consecutive tasks share a `checker`, since one checksum may cover tensors of several shards."""
        writer, digests = self.writer, {}
        with closing(ReadAheadStream(advance, self._hashing, checker)) as stream:
            if isinstance(writer, FolderWriter):
                writer.write(self._location, stream)
                stream.finish_checks()
            elif isinstance(writer, FileWriter):
                with self._location.create(writer.expected_size()) as output:
                    writer.write(output, stream)
                    if last:
                        stream.finish_checks()
                    digests = self._digests(stream)  # now, while a source that is being replaced is still there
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
                checker = Checker() if check else None
                return [task.run(checker, advance, last=task is tasks[-1]) for task in tasks]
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
