"""The base of the encodings that only rearrange or cast other tensors."""

from collections.abc import Sequence

from lazyckpt._index.records import Encoding, Record


class Transparent(Encoding):
    """A tensor made of tensors. `_engine/expansion.py` turns a copy of it into copies of its parts."""

    is_transparent = True

    def __init__(self, parts: Sequence[Record]) -> None:
        self.parts = tuple(parts)
        self._inherit_from(parts)

    def _inherit_from(self, records: Sequence[Record]) -> None:
        inner = [record.encoding for record in records if record.encoding]
        lacking = next((encoding for encoding in inner if not encoding.has_values), None)
        #: The innermost encoding that has no values.
        self._lacking: Encoding | None = (isinstance(lacking, Transparent) and lacking._lacking) or lacking
        self.has_values = lacking is None
        self.divisible = all(encoding.divisible for encoding in inner)

    def check_readable(self) -> None:
        if self._lacking:
            self._lacking.check_readable()

    def batch_size(self, usual: int) -> int:
        return max((part.encoding.batch_size(usual) for part in self.parts if part.encoding), default=usual)
