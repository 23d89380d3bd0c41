"""Telling a connection that trickles, which is given up, from a link that is slow, which is borne."""

import time

from lazyckpt._base.tuning import tuning


class Pace:
    """The least rate that is asked of the connections to a server.

    The rate drops below that of a connection which was given up, so a replacement that is no faster is kept, and
    rises again when any connection proves fast.
    """

    def __init__(self, timeout: float) -> None:
        self.window = max(tuning.stall_window, timeout)
        self.floor: float = tuning.stall_rate


class Meter:
    """The rate of one reply, from its first byte on. Time that the reader spends on other work is left out."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._has_begun = False
        self._count, self._waited = 0, 0.0

    def received(self, count: int, since: float) -> str | None:
        """Count bytes that were asked for at a `time.monotonic()`. Returns the cause if it is time to give up."""
        pace = self._pace
        self._count += count
        self._waited += time.monotonic() - since if self._has_begun else 0
        self._has_begun = True
        if self._waited >= pace.window:
            if (rate := self._count / self._waited) < pace.floor:
                pace.floor = max(tuning.min_stall_rate, rate / 4)
                return f"the server sent only {rate:.1f} bytes a second"
            self._count, self._waited = 0, 0.0
        elif self._count >= tuning.stall_rate * pace.window:
            pace.floor, self._count, self._waited = tuning.stall_rate, 0, 0.0
        return None


def is_slow_but_alive(count: int, seconds: float) -> bool:
    """Whether a long attempt brought enough to count as progress, however little that is."""
    return seconds >= tuning.stall_window and count >= tuning.min_stall_rate * seconds
