"""torch's quantized types, and codes that are narrower than a byte."""

import math

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._index.dtypes import BYTE
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.records import Box, Encoding, Fetch, Record, Shape, c_strides, positions


class PackedBits(Encoding):
    """Unsigned codes of 2 or 4 bits in C order, the first in a byte's lowest bits."""

    def __init__(self, packed: Record, shape: Shape, bits: int) -> None:
        if packed.dtype != BYTE or packed.nbytes * 8 < math.prod(shape) * bits:
            raise FormatError(f"{packed.nbytes:,} bytes cannot hold {bits}-bit codes of shape {shape}")
        self.parts = (packed,)
        self.strides = c_strides(shape, bits)
        self.bits = bits

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        grids = np.ix_(*(positions(index) * stride for index, stride in zip(box, self.strides)))
        bit = np.asarray(sum(grids))
        byte = bit.reshape(-1) // 8
        span = range(byte.min(), byte.max() + 1)
        if len(span) <= len(byte):  # a range is planned much sooner than a list
            packed = fetch([(self.parts[0], (span,))])[0][byte - span.start]
        else:
            (packed,) = fetch([(self.parts[0], (byte,))])
        return np.asarray((packed.reshape(bit.shape) >> (bit % 8).astype(np.uint8)) & (1 << self.bits) - 1)


class Quantized(Formula):
    """torch's affine quantization: one scale and zero point in all, or one for each position of an axis."""

    stored_as: str
    is_quantized = True

    def __init__(self, codes: Record, stored_as: str, scales: Record, zeros: Record, axis: int | None) -> None:
        if axis is not None and not 0 <= axis < len(codes.shape):
            raise FormatError(f"a tensor of shape {codes.shape} is quantized along an axis that it lacks")
        expected = () if axis is None else (codes.shape[axis],)
        for part in (scales, zeros):
            if part.shape != expected or part.encoding or part.dtype.in_ml_dtypes or part.dtype.is_packed:
                raise FormatError(f"the scales or zero points do not fit a tensor of shape {codes.shape}")
            if part.dtype.storage_dtype.kind not in "iuf":
                raise FormatError(f"scales and zero points cannot be {part.dtype.name}")
        self.parts = (codes, scales, zeros)
        self.stored_as = stored_as
        self.axis = axis
        #: The width of a code, where several share a byte.
        self.packed_bits = codes.encoding.bits if isinstance(codes.encoding, PackedBits) else None

    def stored(self) -> tuple[Record, ...]:
        codes = self.parts[0]
        return codes.encoding.parts if codes.encoding else (codes,)

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        channels = () if self.axis is None else (box[self.axis],)
        return list(zip(self.parts, (box, channels, channels)))

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        codes, scales, zeros = arrays
        # The precision of each step is that of torch's own kernels, so that the bits agree.
        with np.errstate(all="ignore"):
            if self.axis is None:
                return np.asarray((codes.astype(np.float32) - zeros.astype(np.float32)) * scales.astype(np.float32))
            along = [-1 if axis == self.axis else 1 for axis in range(len(box))]
            return (
                (codes.astype(np.float32) - zeros.reshape(along).astype(np.float32)) * scales.reshape(along)
            ).astype(np.float32)
