"""A tensor that is cast as it is read."""

import numpy as np

from lazyckpt._index.casts import cast, check_castable
from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.transparent import Transparent
from lazyckpt._index.records import Box, Fetch, Record


class Cast(Transparent):
    """Values stored in another type than their own."""

    def __init__(self, stored: Record, target: DType) -> None:
        check_castable(stored.dtype, target)
        super().__init__([stored])
        self.stored_as = stored.stored_as
        self.target = target

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        (values,) = fetch([(self.parts[0], box)])
        out = np.empty(values.shape, self.target.storage_dtype)
        cast(values, self.parts[0].dtype, out, self.target)
        return out


def as_type(record: Record, dtype: DType) -> Record:
    """A record that is cast as it is read. It has the same axes, so a view can take it in place of its own."""
    if record.dtype.native == dtype.native:
        return record
    return Record(dtype.native, record.shape, encoding=Cast(record, dtype.native))
