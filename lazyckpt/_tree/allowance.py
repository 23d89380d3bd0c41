"""A bound on work that a file can ask for many times over, by referring to one value again and again."""

import math

from lazyckpt._base.errors import LimitError
from lazyckpt._base.limits import Limits

_DEFAULT = Limits().max_index_bytes or 1


class Allowance:
    """Units to spend. They grow with `max_index_bytes`, so that a trusted file can always be opened."""

    def __init__(self, limits: Limits, units: int, cause: str) -> None:
        self.limits = limits
        self._scale = math.inf if limits.max_index_bytes is None else max(1, limits.max_index_bytes / _DEFAULT)
        self._left = units * self._scale
        self._cause = cause

    @property
    def is_lifted(self) -> bool:
        return self._scale > 1

    def earn(self, units: int) -> None:
        if units:
            self._left += units * self._scale

    def spend(self, units: int) -> None:
        self._left -= units
        if self._left < 0:
            raise self.refusal(self._cause)

    @property
    def is_spent(self) -> bool:
        return self._left < 0

    def refusal(self, cause: str) -> LimitError:
        return LimitError(
            f"{cause}; if you trust the file, raise max_index_bytes: "
            "pass limits=lazyckpt.Limits(max_index_bytes=...) or --limit max_index_bytes=..."
        )
