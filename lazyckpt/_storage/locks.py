"""Letting one save at a time change a destination."""

import errno
import hashlib
import re

from lazyckpt._storage.output import TEMPORARY_PREFIX


class SaveLock:
    """The lock of a storage that has none: every save gets it at once. Subclasses keep the others out."""

    def acquire(self) -> None:
        """Wait for a short while, or raise `busy`. A holder that was killed keeps nobody out for good."""

    def check(self) -> None:
        """Raise unless it is still held. Call it just before each change to the destination."""

    def release(self) -> None:
        """Does nothing unless it is held."""


def lock_name(subject: str) -> str:
    """A digest stands for the subject, whose own name may already be as long as a name can be."""
    return f"{TEMPORARY_PREFIX}{hashlib.sha256(subject.encode(errors='replace')).hexdigest()[:16]}.lock"


def is_lock_name(name: str) -> bool:
    return re.fullmatch(re.escape(TEMPORARY_PREFIX) + r"[0-9a-f]{16}\.lock", name) is not None


def busy(folder: str, cause: str = "Another save is writing here") -> OSError:
    return OSError(errno.EBUSY, f"{cause}; save again when it has finished, or choose another destination", folder)
