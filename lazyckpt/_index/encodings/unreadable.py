"""Tensors that can be listed but have no values."""

import numpy as np

from lazyckpt._base.errors import CheckpointError
from lazyckpt._index.dtypes import BYTE
from lazyckpt._index.records import Blob, Box, Encoding, Fetch, Record, Shape, byte_record


class Unreadable(Encoding):
    """A tensor that can be listed but has no values to give. It blocks no other."""

    has_values = False

    def __init__(self, reason: str, stored: Record, stored_as: str | None = None) -> None:
        self.reason = reason
        self.parts = (stored,)
        self.stored_as = stored_as

    def check_readable(self) -> None:
        raise CheckpointError(self.reason)

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        raise CheckpointError(self.reason)


def unreadable(reason: str, shape: Shape, blob: Blob, stored_as: str | None = None) -> Record:
    """A tensor whose type is not known, listed as bytes. `raw()` gives the blob."""
    return Record(BYTE, shape, encoding=Unreadable(reason, byte_record(blob, 0, blob.size), stored_as))


class Meta(Unreadable):
    is_meta = True

    def __init__(self, nothing: Record) -> None:
        super().__init__("it was saved on the meta device, so it has a shape and no values", nothing)

    def stored(self) -> tuple[Record, ...]:
        raise CheckpointError(self.reason)
