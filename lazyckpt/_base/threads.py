"""Running tasks concurrently, in a way that stops promptly and survives `fork`.

Threads live for one call, so a forked child inherits no pool that has lost its workers. A call whose thread was
left behind by a fork, or stopped at exit, is made again by whoever asks for its result.
"""

import atexit
import contextvars
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import length_hint
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

POLL = 0.1  # seconds between looks at whether a wait was cancelled
_WAIT_AT_EXIT = 2.0  # seconds
_THREAD_ROOM = 256 << 20  # bytes of address space: a stack, a heap of malloc's, and some to work in

T = TypeVar("T")
R = TypeVar("R")


class Lock:
    """A lock that is free again in a forked child, where its holder no longer exists."""

    def __init__(self) -> None:
        #: The underlying lock. Hot paths hold it directly, which saves two Python calls.
        self.plain = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self.plain.acquire()

    def __exit__(self, *_: object) -> None:
        self.plain.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()
_slots: "weakref.WeakSet[Slots]" = weakref.WeakSet()
_running: "set[Background[Any]]" = set()


def _after_fork() -> None:
    for lock in _locks:
        lock.plain = threading.Lock()
    for slots in _slots:
        slots._reset()
    while _running:
        _running.pop()._lose_thread()


def _before_exit() -> None:
    """Stop the calls that nobody waits for. Python is about to end their threads, which aborts some native code."""
    calls = [call for call in _running.copy() if not call._awaited]
    for call in calls:
        call._stop.set()
    deadline = time.monotonic() + _WAIT_AT_EXIT
    for call in calls:
        if call.done.wait(deadline - time.monotonic()):
            call._lose_thread()  # a later exit handler may still want the result


atexit.register(_before_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Cancelled(BaseException):
    """Unwinds a worker whose result is no longer wanted."""


_local = threading.local()


def _stops() -> tuple[threading.Event, ...]:
    """The events that cancel the work which this thread serves."""
    return getattr(_local, "stops", ())


def check_cancelled() -> None:
    """Raise if the work that this thread serves was abandoned. Slow tasks call it between steps."""
    for stop in _stops():
        if stop.is_set():
            raise Cancelled


class _GracePeriod(threading.Event):
    """Reads as set once a deadline has passed and one of some other events is set."""

    def __init__(self, events: tuple[threading.Event, ...], seconds: float) -> None:
        super().__init__()
        self._events, self._deadline = events, time.monotonic() + seconds

    def is_set(self) -> bool:
        return time.monotonic() > self._deadline and any(event.is_set() for event in self._events)


@contextmanager
def grace(seconds: float) -> Iterator[None]:
    """A block that is not cancelled in its first seconds, such as one that cleans up after a cancellation."""
    stops = _stops()
    _local.stops = (_GracePeriod(stops, seconds),)
    try:
        yield
    finally:
        _local.stops = stops


class Slots:
    """A bound on how much goes on at once. A wait for it can be cancelled, and all are free in a forked child."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._reset()
        _slots.add(self)

    def _reset(self) -> None:
        self._free, self._changed = self.count, threading.Condition()

    def take(self, count: int = 1) -> None:
        with self._changed:
            while self._free < count:
                check_cancelled()
                self._changed.wait(POLL)
            self._free -= count

    def give(self, count: int = 1) -> None:
        with self._changed:
            self._free += count
            self._changed.notify(count)

    @contextmanager
    def one(self) -> Iterator[None]:
        self.take()
        try:
            yield
        finally:
            self.give()


def pause(seconds: float) -> None:
    """Sleep, unless cancelled."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        check_cancelled()
        time.sleep(min(left, POLL))


def _wait(done: threading.Event, timeout: float = float("inf")) -> None:
    deadline = time.monotonic() + timeout
    while not done.wait(POLL):
        check_cancelled()
        if time.monotonic() > deadline:
            raise TimeoutError(f"no answer in {timeout:g} seconds")


def wait_for(future: "Future[R]") -> R:
    """The future's result, unless cancelled."""
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    try:
        _wait(done)
        return future.result()
    finally:
        future.cancel()  # which does nothing to one that is done


def interruptible(function: Callable[[], R], timeout: float = float("inf")) -> R:
    """Make a call that blocks, and leave it behind if cancelled. The call must not write to the caller's memory."""
    call = Background(function, awaited=True)
    _wait(call.done, timeout)
    return call.result()


def _check_can_start_thread() -> None:
    """Raise where starting a thread would hang or abort the process."""
    if sys.is_finalizing():
        raise RuntimeError("lazyckpt needs threads, and Python is shutting down; use atexit in place of __del__")
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            try:
                mmap.mmap(-1, _THREAD_ROOM, mmap.MAP_PRIVATE, prot=0).close()
            except OSError:
                raise MemoryError("too little address space is left to start a thread; raise `ulimit -v`") from None


class Background(Generic[R]):
    """A call in a thread of its own. Cancelling the call also cancels the threads that it starts.

    In a forked child, and in exit handlers, `done` is set and `result` makes an unfinished call again. So a function
    that can outlive its caller must bear being restarted. `awaited` says that the caller waits for the call, which is
    then not stopped at exit.
    """

    def __init__(
        self, function: Callable[[], R], stop: threading.Event | None = None, *, awaited: bool = False
    ) -> None:
        self._function: Callable[[], R] | None = function
        self._stop = stop or threading.Event()
        self._awaited = awaited
        self.done = threading.Event()
        self._outcome: list[Any] = []
        _check_can_start_thread()
        _running.add(self)
        try:
            context = contextvars.copy_context()  # so that the call runs as it would in the caller's thread
            threading.Thread(target=context.run, args=(self._run, _stops()), name="lazyckpt", daemon=True).start()
        except RuntimeError as error:
            _running.discard(self)
            raise RuntimeError(f"lazyckpt needs threads, and could not start one ({error}); see `ulimit -u`") from None
        except BaseException:  # Ctrl-C. The thread may have begun, and nobody else will be able to stop it
            self._stop.set()
            self.done.wait(_WAIT_AT_EXIT)
            _running.discard(self)
            raise

    def _run(self, stops_above: tuple[threading.Event, ...]) -> None:
        assert self._function is not None
        _local.stops = (*stops_above, self._stop)
        try:
            self._outcome += (self._function(), None)
            self._function = None
        except BaseException as error:
            self._outcome += (None, error)
            self._stop.set()
        finally:
            _local.stops = stops_above
            self.done.set()
            _running.discard(self)

    def _lose_thread(self) -> None:
        """Leave the call to `result`, unless it has succeeded. The events are new: that thread may hold theirs."""
        self._stop, self.done = threading.Event(), threading.Event()
        self.done.set()
        if self._function is not None:
            self._outcome.clear()

    def result(self) -> R:
        """Wait for the result and give it up, keeping no reference to it."""
        self.done.wait()
        if not self._outcome:
            self._run(_stops())
        value, error = self._outcome
        self._outcome.clear()
        self._function = None
        if error is not None:
            raise error
        return value

    def cancel(self) -> None:
        """Ask the call to stop, and wait until it has: nothing writes to a buffer afterwards."""
        if sys.is_finalizing():
            return  # its thread will never run again
        self._stop.set()
        # The garbage collector may close the generator that owns this call on one of the call's own threads.
        if self._stop not in _stops():
            self.done.wait()


def run_parallel(function: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """Map `function` over the items in threads, started in order. The first error, or Ctrl-C, stops the rest."""
    results: list[Any] = [None] * len(items)
    positions = iter(range(len(items)))
    lock = threading.Lock()

    def work() -> None:
        while True:
            check_cancelled()
            with lock:
                position = next(positions, None)
            if position is None:
                return
            results[position] = function(items[position])

    if min(workers, len(items)) <= 1:
        work()
        return results
    stop = threading.Event()
    threads: list[Background[None]] = []
    cancelled = False
    try:
        for _ in range(min(workers, len(items))):
            if not length_hint(positions):
                break  # those that have started have taken all the items
            threads.append(Background(work, stop, awaited=True))
        for thread in threads:
            try:
                thread.result()
            except Cancelled:
                cancelled = True  # by the error of a thread further on, or from above
    finally:
        for thread in threads:
            thread.cancel()
    if cancelled:
        raise Cancelled
    return results
