"""Element types, described without importing ml_dtypes or torch.

Bytes move in a *storage dtype*: the numpy type itself where numpy has it, else a plain type of the same width.
Only the last step views them as bfloat16 or float8, in whichever library the caller asked for.
"""

import functools
from typing import Any

import msgspec
import numpy as np


class DType(msgspec.Struct, frozen=True, cache_hash=True):
    name: str
    itemsize: int
    storage_dtype: np.dtype  # in native byte order
    stored: np.dtype  # the storage dtype, in the file's byte order
    is_float: bool = False
    in_torch: bool = True
    in_ml_dtypes: bool = False

    @property
    def numpy(self) -> np.dtype:
        if not self.in_ml_dtypes:
            return self.storage_dtype
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name))

    @property
    def native(self) -> "DType":
        return self if self.stored == self.storage_dtype else msgspec.structs.replace(self, stored=self.storage_dtype)

    @property
    def big_endian(self) -> "DType":
        return msgspec.structs.replace(self, stored=self.storage_dtype.newbyteorder(">"))

    @property
    def is_packed(self) -> bool:
        """Whether the array holds the type's bits rather than its numbers."""
        return self.name in _PACKED


def _little_endian(name: str, storage_dtype: Any, **flags: bool) -> DType:
    native = np.dtype(storage_dtype)
    stored = native if np.little_endian else native.newbyteorder("<")
    return DType(name, native.itemsize, native, stored, **flags)


_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
_FLOAT8 = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
_PACKED: dict[str, Any] = {
    "complex32": [("real", "f2"), ("imag", "f2")],
    "bits16": "u2",
    **dict.fromkeys(["float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"], "u1"),
}

#: By torch's name, which is also numpy's or ml_dtypes' where they have the type.
DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        *(_little_endian(name, name, is_float=name.startswith("float")) for name in _PLAIN.split()),
        _little_endian("bfloat16", "u2", is_float=True, in_ml_dtypes=True),
        *(_little_endian(name, "u1", is_float=True, in_ml_dtypes=True) for name in _FLOAT8.split()),
        *(_little_endian(name, storage_dtype) for name, storage_dtype in _PACKED.items()),
    )
}
BYTE = DTYPES["uint8"]
FLOAT32 = DTYPES["float32"]
#: The value of each code of a 4-bit float. The highest bit is the sign.
E2M1 = np.outer([1, -1], [0.0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()

_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


@functools.lru_cache(maxsize=256)
def from_numpy(dtype: np.dtype) -> DType:
    native = dtype.newbyteorder("=")
    known = DTYPES.get(native.name)
    if known is None:
        return DType(str(native), dtype.itemsize, native, dtype, is_float=dtype.kind == "f", in_torch=False)
    return known.big_endian if dtype.str[0] == ">" else known


def parse_dtype(spec: Any) -> DType:
    """A type from its name, or from numpy's or torch's object for it."""
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        name = str(spec).removeprefix("torch.")
        if name == "float":
            raise ValueError("'float' is float32 to torch and float64 to numpy; name one of those")
        if known := DTYPES.get(_ALIASES.get(name, name)):
            return known
    try:
        dtype = np.dtype(spec)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.name not in DTYPES:
        raise ValueError(f"{spec!r} is not a dtype; use one of {', '.join(DTYPES)}")
    return DTYPES[dtype.name]
