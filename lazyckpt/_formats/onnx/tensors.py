"""From ONNX's description of a tensor to a record."""

import math
from dataclasses import dataclass, field

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.fields import Fields, checked_rank
from lazyckpt._formats.onnx import wire
from lazyckpt._index.dtypes import BYTE, DTYPES, E2M1, FLOAT32, DType
from lazyckpt._index.encodings.formula import Formula
from lazyckpt._index.encodings.quantized import PackedBits
from lazyckpt._index.encodings.unreadable import unreadable
from lazyckpt._index.records import (
    Blob,
    Box,
    Record,
    Shape,
    as_numpy_index,
    byte_record,
    checked_shape,
    strided,
)
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.state import OpenState

#: By ONNX's number for each.
_TYPES = [
    "undefined",
    "float32",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "string",
    "bool",
    "float16",
    "float64",
    "uint32",
    "uint64",
    "complex64",
    "complex128",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "uint4",
    "int4",
    "float4_e2m1fn",
    "float8_e8m0fnu",
    "uint2",
    "int2",
    "float6_e2m3fn",
    "float6_e3m2fn",
]
#: For the types that share a byte: the type that they are given as, and the value of each code.
_NARROW: dict[str, tuple[DType, np.ndarray]] = {
    "uint4": (BYTE, np.arange(16)),
    "int4": (DTYPES["int8"], np.roll(np.arange(-8, 8), 8)),
    "uint2": (BYTE, np.arange(4)),
    "int2": (DTYPES["int8"], np.roll(np.arange(-2, 2), 2)),
    "float4_e2m1fn": (FLOAT32, E2M1),
}

# The fields of a TensorProto.
_DIMS, _DATA_TYPE, _SEGMENT, _NAME, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 3, 8, 13, 14
_FLOAT_DATA, _INT32_DATA, _INT64_DATA, _RAW_DATA, _DOUBLE_DATA, _UINT64_DATA = 4, 5, 7, 9, 10, 11
_VARINT_DATA = (_INT32_DATA, _INT64_DATA, _UINT64_DATA)
#: The field that has a type's values if `raw_data` does not. For other types it is `int32_data`.
_TYPED_FIELD = {
    **dict.fromkeys(["float32", "complex64"], _FLOAT_DATA),
    **dict.fromkeys(["float64", "complex128"], _DOUBLE_DATA),
    **dict.fromkeys(["uint32", "uint64"], _UINT64_DATA),
    "int64": _INT64_DATA,
}


class Repeated:
    """The content of a repeated field. It stays in the file if it is in one piece, as it nearly always is."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._in_file: Blob | None = None
        self._joined = bytearray()

    def add(self, kind: int, value: int) -> None:
        """Take the field that the walk has come to."""
        fields = self._fields
        if kind == wire.SIZED and self._in_file is None and not self._joined:
            self._in_file = Blob(fields.probe.source, fields.position, value)
            return
        if self._in_file is not None:
            self._joined += fields.probe.read(self._in_file.offset, self._in_file.size)
            self._in_file = None
        self._joined += wire.encode_varint(value) if kind == wire.VARINT else fields.take(value)

    def blob(self) -> Blob:
        if self._in_file is not None:
            return self._in_file
        return Blob(
            BufferSource(bytes(self._joined), OpenState(), self._fields.probe.source.name), 0, len(self._joined)
        )


@dataclass
class Tensor:
    """The fields of a TensorProto."""

    name: str = ""
    dims: list[int] = field(default_factory=list)
    type_name: str = _TYPES[0]
    data: dict[int, Repeated] = field(default_factory=dict)  # by the number of the field
    external: dict[str, str] = field(default_factory=dict)
    is_external: bool = False
    is_segment: bool = False

    def record(self, external: Blob | None, nothing: Blob) -> Record:
        """The tensor's record. `external` is its range of another file, if it has one. `nothing` is an empty blob."""
        name = self.type_name
        dtype = _NARROW[name][0] if name in _NARROW else DTYPES.get(name)
        shape = checked_shape(self.dims, dtype.itemsize if dtype else 1)
        number = _RAW_DATA if external or _RAW_DATA in self.data else _TYPED_FIELD.get(name, _INT32_DATA)
        blob = external or (self.data[number].blob() if number in self.data else nothing)
        if dtype is None or self.is_segment:
            what = "segments of tensors" if self.is_segment else f"tensors of {name}"
            return unreadable(f"ONNX's {what} are not read", shape, blob, name)
        if name not in _NARROW:
            return _stored(dtype, shape, blob, number, may_be_longer=self._is_open_ended)
        values = _NARROW[name][1].astype(dtype.storage_dtype)
        bits = len(values).bit_length() - 1
        packed = _stored(BYTE, (-(-math.prod(shape) * bits // 8),), blob, number, may_be_longer=self._is_open_ended)
        codes = Record(BYTE, shape, encoding=PackedBits(packed, shape, bits))
        return Record(dtype, shape, encoding=_LookedUp(codes, values, name))

    @property
    def _is_open_ended(self) -> bool:
        return self.is_external and "length" not in self.external


def read_tensor(fields: Fields, length: int) -> Tensor:
    tensor = Tensor()
    for number, kind, value in wire.message(fields, length):
        if number == _DIMS:
            _add_sizes(tensor.dims, fields, kind, value)
        elif number in (_RAW_DATA, _FLOAT_DATA, _DOUBLE_DATA, *_VARINT_DATA):
            if number == _RAW_DATA or number not in tensor.data:  # of two `raw_data` the later counts
                tensor.data[number] = Repeated(fields)
            tensor.data[number].add(kind, value)
        elif (number, kind) == (_NAME, wire.SIZED):
            tensor.name = fields.text(value)
        elif (number, kind) == (_DATA_TYPE, wire.VARINT):
            tensor.type_name = _TYPES[value] if value < len(_TYPES) else f"type {value}"
        elif (number, kind) == (_EXTERNAL_DATA, wire.SIZED):
            tensor.external.update([wire.pair(fields, value)])
        elif (number, kind) == (_DATA_LOCATION, wire.VARINT):
            tensor.is_external = value == 1
        elif number == _SEGMENT:
            tensor.is_segment = True
    return tensor


def _add_sizes(sizes: list[int], fields: Fields, kind: int, value: int) -> None:
    """Take a field of a shape, which holds one size or several."""
    if kind == wire.VARINT:
        sizes.append(value)
        checked_rank(len(sizes))
        return
    end = fields.position + value
    while fields.position < end:
        _add_sizes(sizes, fields, wire.VARINT, fields.varint())


def listed_numbers(numbers: Repeated, are_floats: bool, is_scalar: bool) -> Tensor:
    """The tensor that a `Constant` node spells out in an attribute."""
    blob = numbers.blob()
    if are_floats:
        return Tensor("", [] if is_scalar else [blob.size // 4], "float32", {_FLOAT_DATA: numbers})
    count = int(np.count_nonzero(np.frombuffer(blob.source.read(blob.offset, blob.size), np.uint8) < 0x80))
    return Tensor("", [] if is_scalar else [count], "int64", {_INT64_DATA: numbers})


def _stored(dtype: DType, shape: Shape, blob: Blob, number: int, may_be_longer: bool) -> Record:
    count = math.prod(shape)
    if number in _VARINT_DATA and count:
        if count > blob.size:
            raise FormatError(f"{blob.size:,} bytes cannot hold the {count:,} numbers that its shape needs")
        return Record(dtype.native, shape, encoding=_Varints(byte_record(blob, 0, blob.size), dtype, shape))
    if blob.size > count * dtype.itemsize and not may_be_longer:
        raise FormatError(f"it has {blob.size:,} bytes, and its shape needs {count * dtype.itemsize:,}")
    return strided(dtype, shape, blob)


class _Varints(Formula):
    """Numbers that each take as many bytes as they need, so that none can be found without those before it."""

    divisible = False

    def __init__(self, stored: Record, dtype: DType, shape: Shape) -> None:
        self.parts = (stored,)
        self._dtype = dtype
        self._shape = shape

    def stored(self) -> tuple[Record, ...]:
        return ()

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        return [(self.parts[0], self.parts[0].box)]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        bits = np.empty(self._shape, f"u{self._dtype.itemsize}")
        wire.decode_varints(arrays[0], bits.reshape(-1))
        values = bits.astype(bool) if self._dtype.name == "bool" else bits.view(self._dtype.storage_dtype)
        return np.asarray(values[as_numpy_index(box)])


class _LookedUp(Formula):
    """Codes of a few bits, each of which stands for a value."""

    def __init__(self, codes: Record, values: np.ndarray, stored_as: str) -> None:
        self.parts = (codes,)
        self.stored_as = stored_as
        self._values = values

    def needs(self, box: Box) -> list[tuple[Record, Box]]:
        return [(self.parts[0], box)]

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        return np.asarray(self._values[arrays[0]])
