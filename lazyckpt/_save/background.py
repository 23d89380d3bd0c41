"""Saves that run while the program goes on, and that it does not exit without."""

import importlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

from lazyckpt._base.threads import Lock

T = TypeVar("T")

_lock = Lock()
#: For each resource that a save has to itself, such as its destination, the event of its end.
_in_use: dict[Hashable, threading.Event] = {}
#: The errors that nobody has asked for, oldest first.
_unseen: "dict[Future[Any], BaseException]" = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_use.clear)
    os.register_at_fork(after_in_child=_unseen.clear)


class DestinationLock:
    """A lock within this process on a save's destination or group. Creating it waits until all of them are free."""

    def __init__(self, resources: Collection[Hashable]) -> None:
        self._things = resources
        self._over = threading.Event()
        while True:
            with _lock:
                earlier = next((_in_use[resource] for resource in resources if resource in _in_use), None)
                if earlier is None:
                    _in_use.update(dict.fromkeys(resources, self._over))
                    return
            earlier.wait()

    def release(self, *_: object) -> None:
        with _lock:
            for resource in self._things:
                if _in_use.get(resource) is self._over:
                    del _in_use[resource]
        self._over.set()


def wait_for_saves(resources: Collection[Hashable]) -> None:
    DestinationLock(resources).release()


class _Saving(Future[T]):
    """A future that knows whether its error has been asked for."""

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unseen.pop(self, None)
        return error


def raise_unseen_error() -> None:
    """Raise the error of an earlier save, if nobody has asked for it."""
    for future in list(_unseen):
        if (error := _unseen.pop(future, None)) is not None:
            error.add_note("That save was an earlier one. This call of save_async has saved nothing.")
            raise error


def start(function: Callable[[], T], locks: Collection[DestinationLock], name: str) -> Future[T]:
    """Call the function in a thread, and release the locks after it. While Python exits, call it now."""
    future: Future[T] = _Saving()
    future.set_running_or_notify_cancel()
    pending = [function]  # so that the thread does not keep the snapshot after the call

    def run() -> None:
        try:
            result = pending.pop()()
        except BaseException as error:
            logging.getLogger("lazyckpt").error("The background save to %s has failed.", name, exc_info=error)
            error.add_note(f"This happened in the background save to {name}.")
            _unseen[future] = error
            if not threading.main_thread().is_alive():
                _fail_exit()
            future.set_exception(error)
        else:
            future.set_result(result)

    # These callbacks are the first, since one of the caller's may start another save to the same place.
    for lock in locks:
        future.add_done_callback(lock.release)
    try:
        _finish_at_exit()
        if not threading.main_thread().is_alive():
            raise RuntimeError("Python is exiting, and would not wait for another thread")
        threading.Thread(target=copy_context().run, args=(run,), name="lazyckpt save", daemon=False).start()
    except RuntimeError:
        run()
    return future


@cache
def _finish_at_exit() -> None:
    """Python waits for the threads anyway, but only after it has closed the pools that a store's library may need.

    Those use the same hook, whose handlers run from the last to the first, and all before those of `atexit`.
    """
    for module in ("thread", "process"):
        importlib.import_module(f"concurrent.futures.{module}")
    threading._register_atexit(_before_exit)  # type: ignore[attr-defined]


def _before_exit() -> None:
    wait_for_saves(list(_in_use))
    if _unseen:
        _fail_exit()


def _fail_exit() -> None:
    if not isinstance(sys.stderr, _FailingStderr):
        sys.stderr = _FailingStderr(sys.stderr)


class _FailingStderr:
    """Makes the exit status 120, as Python does whenever its last flush of stderr fails.

    An exit handler has no other way to set the status but `os._exit`, which would skip the other handlers and lose
    what open files have buffered. Those handlers may also still ask for the error.
    """

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        # A child of multiprocessing may end without finalizing. Its status is 1 if its last flush fails.
        is_last = sys.is_finalizing() or sys._getframe(1).f_code.co_name == "_flush_std_streams"
        fails = is_last and bool(_unseen)
        with suppress(AttributeError, ValueError):  # there is no stream, or it is closed
            if fails:
                self._stream.write("lazyckpt: a background save has failed, so the exit status is not 0.\n")
            self._stream.flush()
        if fails:
            _unseen.clear()
            raise OSError("a background save has failed")
