"""An encoding that can say beforehand what it needs, so that the parts of many tensors are fetched by one plan."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from lazyckpt._index.records import Box, Encoding, Fetch, Record


class Formula(Encoding):
    @abstractmethod
    def needs(self, box: Box) -> Sequence[tuple[Record, Box]]:
        """The boxes of its parts from which the values in a box follow. No I/O."""

    @abstractmethod
    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        """The values in a box, from an array for each of its needs, which it may overwrite."""

    def compute_into(self, box: Box, arrays: list[np.ndarray], out: np.ndarray) -> None:
        """`compute`, into a contiguous array of the storage dtype. A subclass may save the temporary."""
        np.copyto(out, self.compute(box, arrays))

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        return self.compute(box, fetch(self.needs(box)))
