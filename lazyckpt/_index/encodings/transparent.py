"""The base of the encodings that only rearrange or cast other tensors."""

from collections.abc import Sequence

from lazyckpt._index.records import Encoding, Record


class Transparent(Encoding):
    """A tensor made of tensors. `_engine/expansion.py` turns a copy of it into copies of its parts."""

    is_transparent = True

    def __init__(self, parts: Sequence[Record]) -> None:
        self.parts = tuple(parts)
        self._inner = [part.encoding for part in parts if part.encoding]
        self._lacking = next((encoding for encoding in self._inner if not encoding.has_values), None)
        self.has_values = self._lacking is None
        self.divisible = all(encoding.divisible for encoding in self._inner)

    def check_readable(self) -> None:
        if self._lacking:
            self._lacking.check_readable()

    def batch_size(self, usual: int) -> int:
        return max((encoding.batch_size(usual) for encoding in self._inner), default=usual)
