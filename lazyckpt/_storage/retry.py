"""Retrying remote requests that fail transiently, and the exceptions for those that fail for good."""

import errno
import logging
import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from lazyckpt._base.errors import CheckpointError, SourceChangedError, blame
from lazyckpt._base.threads import pause
from lazyckpt._base.tuning import tuning

R = TypeVar("R")

ATTEMPTS = 8  # in a row without progress
LONGEST_PAUSE = 5.0
TIMEOUT = 15.0  # seconds of silence that end an attempt

log = logging.getLogger("lazyckpt")
_jitter = random.SystemRandom()  # differs between forked workers, and leaves a seeded sequence alone


class RemoteError(CheckpointError, OSError):
    """A server could not be reached, or gave an answer that cannot be used."""


class Unsupported(RemoteError):
    """A server does not take the request, and never will."""


class TransientError(Exception):
    """A failure that another attempt may not meet. Never shown to the user."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class RateLimited(TransientError):
    """The server has said when it will take requests again. The wait is not counted against the retry timeout."""


class Backoff:
    """Counts the failures of one piece of work."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.progressed()

    def progressed(self) -> None:
        self._failures = 0
        self._since = time.monotonic()

    def wait(self, fault: TransientError) -> None:
        """Pause before the next attempt, or raise if there is to be none."""
        self._failures += 1
        left = tuning.retry_timeout - (time.monotonic() - self._since)
        if self._failures >= ATTEMPTS or (left <= 0 and self._failures > 1):
            raise RemoteError(f"gave up after {self._failures} attempts: {fault}") from None
        usual = min(LONGEST_PAUSE, tuning.first_retry_pause * 2 ** (self._failures - 1)) * _jitter.uniform(0.5, 1)
        log.debug("%s: trying again: %s", self._name, fault)
        if isinstance(fault, RateLimited):
            self._since += fault.wait
            left = fault.wait
        pause(max(usual, min(fault.wait, left)))


def retried(name: str, attempt: Callable[[], R]) -> R:
    """The result of the first attempt that does not raise `TransientError`. Errors name the file."""
    backoff = Backoff(name)
    with blame(name):
        while True:
            try:
                return attempt()
            except TransientError as fault:
                backoff.wait(fault)


def refusal(status: int, name: str, advice: str, code: str = "", retry_after: str | None = None) -> Exception:
    """The exception for an HTTP status. `advice` says what to set for access. No text of the server's is repeated
    but its error code, since a reply may quote the request's signature."""
    answer, wait = f"HTTP {status} {code}".rstrip(), (retry_after or "")[:6]
    if status in (408, 425, 429) or (status >= 500 and status != 501) or code in ("RequestTimeout", "SlowDown"):
        return TransientError(f"the server answered {answer}", int(wait) if wait.isdecimal() else 0)
    if status in (404, 410):
        return missing(name, "No such bucket" if code == "NoSuchBucket" else "")
    if status in (401, 403, 407) or "Token" in code:
        return denied(name, f"Access was refused ({answer})", advice)
    if status == 412:
        return changed()
    return Unsupported(f"the server answered {answer}")


def missing(name: str, cause: str = "") -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, cause or "No such file or directory", name)


def is_a_folder(name: str) -> IsADirectoryError:
    return IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)


def denied(name: str, cause: str, advice: str) -> PermissionError:
    return PermissionError(errno.EACCES, f"{cause}; {advice}", name)


def changed(how: str = "replaced") -> SourceChangedError:
    return SourceChangedError(f"the file was {how} after the checkpoint was opened; open it again")


def scrubbed(text: str) -> str:
    """Text without the passwords and query strings of its URLs."""
    return re.sub(r"\?[^\s'\"]+", "", re.sub(r"(?<=://)[^/\s]*@", "", text))


def described(error: BaseException) -> str:
    """Another library's error, fit to show."""
    return scrubbed(f"{type(error).__name__}: {error}".removesuffix(": "))
