"""The bound on work that keeps the cost of a file proportional to its size."""

import math

from lazyckpt._base.errors import LimitError
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.sizes import MIB

_DEFAULT_INDEX_BYTES = Limits().max_index_bytes or 1
_FREE = 5_600_000  # covers a megabyte of the densest pickle that Python writes
_EARNED_PER_BYTE = 16  # beyond the first MiB; more than any such pickle needs
_PARSED_BYTES_PER_UNIT = 4


class Budget:
    """Units of work to spend. Spending more raises a `LimitError` that gives `cause`.

    Any file gets `free` units, and a large one earns more. Both grow with `max_index_bytes`, so that a trusted file
    can always be opened.
    """

    def __init__(
        self,
        limits: Limits,
        file_size: int = 0,
        free: int = _FREE,
        cause: str = "the index asks for far more work than its size can account for",
    ) -> None:
        self.limits = limits
        #: Bytes parsed beyond this many earn nothing: they were decompressed, or have been read before.
        self.file_size = file_size
        #: The bytes of the index so far.
        self.parsed = 0
        bound = limits.max_index_bytes
        self._scale = math.inf if bound is None else max(1, bound / _DEFAULT_INDEX_BYTES)
        self._left = free * self._scale
        self._cause = cause

    @property
    def size(self) -> int:
        """The bytes of the file that the index has taken so far."""
        return min(self.parsed, self.file_size)

    @property
    def is_lifted(self) -> bool:
        """Whether the caller has shown trust in the file by raising `max_index_bytes`."""
        return self._scale > 1

    @property
    def is_spent(self) -> bool:
        return self._left < 0

    def hold(self, length: int) -> None:
        """Count more bytes toward `max_index_bytes`. Enough for a format whose work is linear in those bytes."""
        enforce(self.limits, "max_index_bytes", self.parsed + length, "the size of the index")
        self.parsed += length

    def parse(self, length: int) -> None:
        """Hold more bytes, earn for those that the file really has, and pay for going through them all."""
        before = max(MIB, self.size)
        self.hold(length)
        self.earn(_EARNED_PER_BYTE * (self.size - before))
        self.spend(length // _PARSED_BYTES_PER_UNIT)

    def earn(self, units: int) -> None:
        if units > 0:
            self._left += units * self._scale

    def spend(self, units: int) -> None:
        self._left -= units
        if self._left < 0:
            raise self.refusal(self._cause)

    def refusal(self, cause: str) -> LimitError:
        return LimitError(
            f"{cause}; if you trust the file, raise max_index_bytes: "
            "pass limits=lazyckpt.Limits(max_index_bytes=...) or --limit max_index_bytes=..."
        )
