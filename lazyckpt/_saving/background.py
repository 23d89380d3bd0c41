"""Saves that run while the program goes on, and that it does not exit without."""

import importlib
import logging
import os
import threading
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from contextvars import copy_context
from functools import cache
from typing import TypeVar

from lazyckpt._threads import Lock

T = TypeVar("T")

_lock = Lock()
#: For each thing that a save has to itself, such as its destination, the event of its end.
_in_use: dict[Hashable, threading.Event] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_use.clear)


class Turn:
    """The right to use some things. Making one waits until no other save is using any of them."""

    def __init__(self, things: Collection[Hashable]) -> None:
        self._things = things
        self._over = threading.Event()
        while True:
            with _lock:
                earlier = next((_in_use[thing] for thing in things if thing in _in_use), None)
                if earlier is None:
                    _in_use.update(dict.fromkeys(things, self._over))
                    return
            earlier.wait()

    def end(self, *_: object) -> None:
        with _lock:
            for thing in self._things:
                if _in_use.get(thing) is self._over:
                    del _in_use[thing]
        self._over.set()


def wait_for_saves(things: Collection[Hashable]) -> None:
    Turn(things).end()


def start(function: Callable[[], T], turns: Collection[Turn], name: str) -> Future[T]:
    """Call the function in a thread, and end the turns after it. Where no thread is to be had, it is called now."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    pending = [function]  # so that the thread does not keep the snapshot after the call

    def run() -> None:
        try:
            result = pending.pop()()
        except BaseException as error:
            logging.getLogger("lazyckpt").error("The background save to %s has failed.", name, exc_info=error)
            future.set_exception(error)
        else:
            future.set_result(result)

    # These callbacks are the first, since one of the caller's may start another save to the same place.
    for turn in turns:
        future.add_done_callback(turn.end)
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
    threading._register_atexit(lambda: wait_for_saves(list(_in_use)))  # type: ignore[attr-defined]
