"""Telling the temporary files of a running save from those that a killed one left.

A temporary name contains its owner, a random word. The owner has a marker file in the same folder from before its
first temporary file until after its last. Workers and ranks write under the names that the owner gives them.
"""

import os
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from lazyckpt._base.threads import Background
from lazyckpt._storage.output import TEMPORARY_PREFIX, temporary_name

if TYPE_CHECKING:
    from lazyckpt._storage.location import Location

#: Seconds without renewal after which a marker has lost its owner. Far more than the clocks of two machines differ.
EXPIRY = 1800.0
RENEWAL = 60.0


def marker_name(owner: str) -> str:
    return f"{TEMPORARY_PREFIX}{owner}-owner.lock"


class Claim(ABC):
    """One owner's temporary names in one folder. Other saves leave them alone while the claim is held."""

    def __init__(self) -> None:
        self._owner = os.urandom(8).hex()
        self._marker = marker_name(self._owner)
        self._renewals: Background[None] | None = None

    def name(self, final: str = "") -> str:
        """A new temporary name, for the file that is to be called `final`."""
        return temporary_name(final, self._owner)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @abstractmethod
    def acquire(self) -> None:
        """Make the marker."""

    def release(self) -> None:
        """Remove the marker, if it was made."""
        renewals, self._renewals = self._renewals, None
        if renewals:
            renewals.cancel()

    @abstractmethod
    def clear(self, marker: str) -> bool:
        """Remove another marker in the folder if its owner has ended, and tell whether it has."""

    @abstractmethod
    def _renew(self) -> None: ...

    def _keep_renewing(self) -> None:
        def keep() -> None:
            while not stop.wait(RENEWAL):
                with suppress(OSError):  # many more attempts come before it expires
                    self._renew()

        stop = threading.Event()
        self._renewals = Background(keep, stop)


class TimedClaim(Claim):
    """A claim on remote storage, whose marker holds the time of its last renewal."""

    def __init__(self, folder: "Location") -> None:
        super().__init__()
        self._folder = folder
        self._is_held = False

    def acquire(self) -> None:
        self._is_held = True
        self._renew()
        self._keep_renewing()

    def release(self) -> None:
        super().release()
        if self._is_held:
            self._is_held = False
            with suppress(OSError):  # it expires
                self._folder.child(self._marker).remove()

    def clear(self, marker: str) -> bool:
        file = self._folder.child(marker)
        try:
            renewed = file.read_start(32)
        except FileNotFoundError:
            return True
        if not renewed.isdigit() or time.time() - int(renewed) < EXPIRY:
            return False
        file.remove()
        return True

    def _renew(self) -> None:
        self._folder.put(self._marker, b"%d" % time.time())
