"""Tensors whose values follow element by element from what is stored, and those with no values."""

import math
from collections.abc import Sequence

import numpy as np

from lazyckpt._base.errors import CheckpointError, FormatError
from lazyckpt._index.casts import cast, check_castable
from lazyckpt._index.dtypes import BYTE, DType
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.records import Blob, Box, Encoding, Fetch, Record, Shape, byte_record, c_strides, positions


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


class SignBits(Formula):
    """torch's lazy conjugate and negative views."""

    def __init__(self, stored: Record, conj: bool, neg: bool) -> None:
        if stored.dtype.is_packed and stored.dtype.name != "complex32":
            raise FormatError(f"a {stored.dtype.name} tensor cannot be a negative view")
        self.parts = (stored,)
        self.conj = conj
        self.neg = neg

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        return [(self.parts[0], box)]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        dtype, (carried,) = self.parts[0].dtype, arrays
        values = carried.view(dtype.numpy)
        if dtype.name == "complex32":
            real, imag = values["real"], values["imag"]
        elif values.dtype.kind == "c":
            real, imag = values.real, values.imag
        else:
            real, imag = values, None
        if self.neg and values.dtype.kind != "b":
            np.negative(real, out=real)
        if imag is not None and self.neg != self.conj:
            np.negative(imag, out=imag)
        return carried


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


class PackedBits(Encoding):
    """Unsigned codes of 2 or 4 bits in C order, the first in a byte's lowest bits."""

    def __init__(self, packed: Record, shape: Shape, bits: int) -> None:
        if packed.dtype != BYTE or packed.nbytes * 8 < math.prod(shape) * bits:
            raise FormatError(f"{packed.nbytes:,} bytes cannot hold {bits}-bit codes of shape {shape}")
        self.parts = (packed,)
        self.strides = c_strides(shape, bits)
        self.bits = bits

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        grids = np.ix_(*(positions(pick) * stride for pick, stride in zip(box, self.strides)))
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

    def as_quantized(self) -> "Quantized":
        return self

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
