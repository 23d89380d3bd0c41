"""Reading a binary index field by field, when its length is not known beforehand."""

import struct
from typing import Any

from lazyckpt._errors import FormatError
from lazyckpt._formats.probe import Probe
from lazyckpt._limits import enforce
from lazyckpt._sizes import KIB
from lazyckpt._storage.base import cut_short


class Fields:
    """A position in a file. It reads ahead by more and more, until a long skip shows that this does not pay."""

    def __init__(self, probe: Probe, position: int = 0) -> None:
        self.probe = probe
        self.position = position
        self._start, self._window = 0, probe.head
        self._ahead = self._least_ahead = max(4 * KIB, probe.source.costs.peek)
        self._skipped = position

    def expect(self, length: int) -> None:
        """Fail now if the index cannot have this many more bytes."""
        end, size = self.position + length, self.probe.source.size
        if end > size:
            raise cut_short(end, size)
        enforce(self.probe.limits, "max_index_bytes", end - self._skipped, "the size of the index")

    def take(self, length: int) -> bytes:
        at = self.position - self._start
        if at < 0 or at + length > len(self._window):
            self._refill(length)
            at = 0
        self.position += length
        return self._window[at : at + length]

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def unsigned(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def text(self, length: int) -> str:
        try:
            return self.take(length).decode()
        except UnicodeDecodeError:
            raise FormatError(f"the text at byte {self.position - length:,} is not UTF-8") from None

    def skip(self, length: int) -> None:
        """Pass over bytes that are not part of the index."""
        self.position += length
        self._skipped += length
        if self.position > self.probe.source.size:
            raise cut_short(self.position, self.probe.source.size)
        if length > self.probe.source.costs.gap:
            self._ahead = self._least_ahead

    def _refill(self, length: int) -> None:
        self.expect(length)
        source, bound = self.probe.source, self.probe.limits.max_index_bytes
        kept = self._window[self.position - self._start :] if self.position >= self._start else b""
        start = self.position + len(kept)
        ahead = min(self._ahead, source.size - start, self._ahead if bound is None else bound)
        self._window = kept + self.probe.read(start, max(length - len(kept), ahead))
        self._start = self.position
        self._ahead = min(2 * self._ahead, max(source.costs.piece, self._least_ahead))
