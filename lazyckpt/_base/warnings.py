"""Warnings that a caller can have as a list, without touching the filters and hooks that all threads share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LIST: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


def warn(message: str, stacklevel: int = 1) -> None:
    """Add to the list of the `collected` block that this call is within, or else issue a Python warning."""
    if (messages := _LIST.get()) is None:
        warnings.warn(message, stacklevel=stacklevel + 1)
    else:
        messages.append(message)


@contextmanager
def collected() -> Iterator[list[str]]:
    """Give the list that receives the warnings of this block, and of the threads that lazyckpt starts for it."""
    token = _LIST.set(messages := list[str]())
    try:
        yield messages
    finally:
        _LIST.reset(token)
