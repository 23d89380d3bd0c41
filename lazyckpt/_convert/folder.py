"""Writing the checkpoints and other files of a model's folder, so that a failure leaves the old model whole."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from lazyckpt._base.threads import Background
from lazyckpt._convert import companions
from lazyckpt._save.plan import FilesPlan
from lazyckpt._storage.location import Location
from lazyckpt._storage.locks import SaveLock
from lazyckpt._storage.output import TEMPORARY_PREFIX
from lazyckpt._storage.source import Source

R = TypeVar("R")


def write_folder(
    plans: list[FilesPlan], files: Mapping[str, Source], folder: Location, overwrite: bool
) -> tuple[list[str], list[str]]:
    """Write everything, and only then give anything its name. Returns the paths written, and warnings."""
    lock = folder.lock("") or SaveLock()  # which keeps out other conversions
    lock.acquire()
    begun: list[FilesPlan | companions.Copies] = []
    try:
        copies = companions.Copies(companions.plan(files, folder, overwrite), folder)  # another may have written since
        holds_back = _holds_back(folder)
        parts: list[FilesPlan | companions.Copies] = [*plans, copies]
        for part in parts:
            begun.append(part)
            part.write(holds_back)
        for plan in plans:
            plan.prepare()
        lock.check()
        result = _uninterrupted(lambda: _commit(plans, copies))
    except BaseException:
        for clean_up in [*(part.abandon for part in begun), lock.release]:
            with suppress(Exception):  # the first error is the one to report
                clean_up()
        raise
    lock.release()
    return result


def _holds_back(folder: Location) -> bool:
    """Whether to use temporary names. Where a move is a copy, an empty folder is written directly."""
    if folder.moves_freely:
        return True
    return folder.child("any").replaces_atomically and any(not n.startswith(TEMPORARY_PREFIX) for n in folder.scan())


def _commit(plans: list[FilesPlan], copies: companions.Copies) -> tuple[list[str], list[str]]:
    results = [plan.commit() for plan in plans]
    written = [path for paths, _ in results for path in paths] + copies.commit()
    return written, [message for _, messages in results for message in messages]


def _uninterrupted(function: Callable[[], R]) -> R:
    """Make a call that Ctrl-C or SIGTERM waits for. A second one stops it."""
    may_begin, stop = threading.Event(), threading.Event()

    def run() -> R:
        # A signal that arrives while the thread is starting cancels the call, which must not be half done by then.
        while not may_begin.wait(0.01):
            if stop.is_set():
                raise InterruptedError
        return function()

    call = Background(run, stop, awaited=True)
    try:
        may_begin.set()
        call.done.wait()
    except BaseException:
        try:
            may_begin.set()
            call.done.wait()
        finally:
            call.cancel()
        raise
    return call.result()
