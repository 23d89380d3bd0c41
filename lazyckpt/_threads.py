"""Running tasks side by side, in a way that stops promptly and survives `fork`.

Threads live for one call, so a forked child inherits no pool that has lost its workers.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

POLL = 0.1  # seconds between looks at whether a wait was cancelled

T = TypeVar("T")
R = TypeVar("R")


class Lock:
    """A lock that is free again in a forked child, where its holder no longer exists."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


def _free_locks() -> None:
    for lock in _locks:
        lock._lock = threading.Lock()


_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)


class Cancelled(BaseException):
    """Unwinds a worker whose result is no longer wanted."""


_local = threading.local()


def check_cancelled() -> None:
    """Raise if the work that this thread serves was abandoned. Slow tasks call it between steps."""
    for stop in getattr(_local, "stops", ()):
        if stop.is_set():
            raise Cancelled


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
    """Make a call that blocks, and leave it behind if cancelled. It must not write to the caller's memory."""
    call = Background(function)
    _wait(call.done, timeout)
    return call.result()


class Background(Generic[R]):
    """One call in a thread of its own. Cancelling it also cancels the threads that it starts."""

    def __init__(self, function: Callable[[], R], stop: threading.Event | None = None) -> None:
        self._stop = stop or threading.Event()
        self.done = threading.Event()
        self._outcome: list[Any] = []
        stops = (*getattr(_local, "stops", ()), self._stop)
        threading.Thread(target=self._run, args=(function, stops), name="lazyckpt", daemon=True).start()

    def _run(self, function: Callable[[], R], stops: tuple[threading.Event, ...]) -> None:
        _local.stops = stops
        try:
            self._outcome += (function(), None)
        except BaseException as error:
            self._outcome += (None, error)
            self._stop.set()
        finally:
            self.done.set()

    def result(self) -> R:
        """Wait for the result and give it up, keeping no reference to it."""
        self.done.wait()
        value, error = self._outcome
        self._outcome.clear()
        if error is not None:
            raise error
        return value

    def cancel(self) -> None:
        """Ask the call to stop, and wait until it has: nothing writes to a buffer afterwards."""
        self._stop.set()
        self.done.wait()


def run_parallel(function: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """`function` of each item, started in order. The first error, or Ctrl-C, stops the rest."""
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
            threads.append(Background(work, stop))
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
