"""Keeping Python's cycle collector out of work that makes many objects and no garbage."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """An object for each of 30,000 tensors sets off full collections, and each visits all that torch has imported.

    The collector serves the whole process, so this is not for code that waits for storage at length.
    """
    global _is_paused
    if not gc.isenabled():
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)  # the thread that paused it may not exist there
