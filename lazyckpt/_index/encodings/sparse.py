"""torch's five sparse layouts. A slice reads all the entries, and only the slice is made dense."""

import math

import numpy as np

from lazyckpt._base.errors import FormatError, LimitError
from lazyckpt._index.records import AxisIndex, Box, Encoding, Fetch, Record, Shape, positions

COMPRESSED_LAYOUTS = ("sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
_FREE_BYTES = 1 << 22


class Sparse(Encoding):
    """`parts` are the indices (one record for COO, else the compressed and the plain) and then the values."""

    divisible = False

    is_sparse = True

    def __init__(self, layout: str, shape: Shape, parts: tuple[Record, ...], coalesced: bool = False) -> None:
        self.layout = layout
        self.shape = shape
        self.parts = parts
        self.coalesced = coalesced
        *indices, values = parts
        plain = all(part.dtype.name in ("int32", "int64") and not part.encoding for part in indices)
        fits = self._fits_coo if layout == "sparse_coo" else self._fits_compressed
        if not plain or values.sparse or not fits(*(part.shape for part in parts)):
            raise FormatError(f"the indices and values of a {layout} tensor do not fit its shape {shape}")
        # Zero strides, or an axis of length 0 beside a huge one, cost no bytes in the file and many to expand.
        claimed = max(values.nbytes, *(math.prod(filter(None, part.shape)) * 8 for part in indices))
        if layout != "sparse_coo":
            claimed = max(claimed, 8 * max(self._block))
        if claimed > _FREE_BYTES + 64 * sum(map(_held, parts)):
            raise LimitError(f"a {layout} tensor claims far more entries than the file holds")

    def _fits_coo(self, indices: Shape, values: Shape) -> bool:
        if len(indices) != 2 or indices[0] > len(self.shape):
            return False
        return values == (indices[1], *self.shape[indices[0] :])

    def _fits_compressed(self, compressed: Shape, plain: Shape, values: Shape) -> bool:
        batch = len(plain) - 1
        if batch < 0 or len(self.shape) < batch + 2 or 0 in self._block or len(self._block) != 2:
            return False
        matrix = self.shape[batch : batch + 2]
        lines = matrix[self._by_columns] // self._block[self._by_columns]
        return (
            plain[:-1] == self.shape[:batch]
            and compressed == (*plain[:-1], lines + 1)
            and values == (*plain, *(self._block if self._blocked else ()), *self.shape[batch + 2 :])
            and not any(length % side for length, side in zip(matrix, self._block))
        )

    @property
    def _blocked(self) -> bool:
        return self.layout in ("sparse_bsr", "sparse_bsc")

    @property
    def _by_columns(self) -> bool:
        return self.layout in ("sparse_csc", "sparse_bsc")

    @property
    def _block(self) -> Shape:
        start = len(self.parts[1].shape)
        return self.parts[2].shape[start : start + 2] if self._blocked else (1, 1)

    def coordinates(self, indices: list[np.ndarray]) -> list[np.ndarray]:
        """For each sparse axis, the position of every stored value, checked to be in range."""
        found = list(indices[0]) if self.layout == "sparse_coo" else self._expand(*indices)
        for along, length in zip(found, self.shape):
            if along.size and not 0 <= along.min() <= along.max() < length:
                raise FormatError(f"a sparse index is out of range for the shape {self.shape}")
        return found

    def _expand(self, compressed: np.ndarray, plain: np.ndarray) -> list[np.ndarray]:
        count = plain.shape[-1]
        ordered = (compressed[..., 1:] >= compressed[..., :-1]).all()
        if not ordered or compressed[..., 0].any() or (compressed[..., -1] != count).any():
            raise FormatError(f"the compressed indices of a {self.layout} tensor do not count its entries")
        if plain.size and not 0 <= plain.min() <= plain.max() < max(self.shape):
            raise FormatError(f"a sparse index is out of range for the shape {self.shape}")
        counts = np.diff(compressed)
        lines = np.repeat(np.indices(counts.shape)[-1].reshape(-1), counts.reshape(-1))
        across = plain.reshape(-1).astype(np.int64)
        rows, columns = (across, lines) if self._by_columns else (lines, across)
        height, width = self._block
        found = [along.reshape(-1, 1, 1) for along in np.indices(plain.shape)[:-1]]
        found.append(rows[:, None, None] * height + np.arange(height)[:, None])
        found.append(columns[:, None, None] * width + np.arange(width))
        return [along.reshape(-1) for along in np.broadcast_arrays(*found)]

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        dtype = self.parts[-1].dtype
        if dtype.is_packed:
            raise FormatError(f"a sparse {dtype.name} tensor cannot be made dense")
        *indices, values = fetch([(part, part.box) for part in self.parts])
        found = self.coordinates(indices)
        dense = self.shape[len(found) :]
        count = len(found[0]) if found else len(values)
        values = values.view(dtype.numpy).reshape(count, *dense)
        entries, slots = np.arange(count), list[np.ndarray]()
        for along, index in zip(found, box):
            kept, slot = _matches(along[entries], index)
            entries, slots = entries[kept], [*(earlier[kept] for earlier in slots), slot]
        values = values[np.ix_(entries, *map(positions, box[len(found) :]))]
        shape = tuple(map(len, box))
        out = np.zeros((math.prod(shape[: len(found)]), *shape[len(found) :]), dtype.numpy)
        flat = np.ravel_multi_index(slots, shape[: len(found)]) if found else np.zeros(count, np.intp)
        with np.errstate(all="ignore"):
            np.add.at(out, flat, values)  # entries at one position add up
        return out.reshape(shape).view(dtype.storage_dtype)


def _held(record: Record) -> int:
    return sum(map(_held, record.encoding.parts)) if record.encoding else record.blob.size if record.blob else 0


def _matches(along: np.ndarray, index: AxisIndex) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of an entry and a place in the index that have the same position."""
    wanted = positions(index)
    order = np.argsort(wanted, kind="stable")
    first, last = (np.searchsorted(wanted[order], along, side) for side in ("left", "right"))
    counts = last - first
    entries = np.repeat(np.arange(len(along)), counts)
    within = np.arange(len(entries)) - np.repeat(np.cumsum(counts) - counts, counts)
    return entries, order[first[entries] + within]
