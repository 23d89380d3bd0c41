"""bfloat16 and the 8-bit floats as zarr data types, under ml_dtypes' names, which TensorStore uses too."""

import dataclasses
import functools
import math
from typing import Any, ClassVar, Self

import numpy as np
import zarr.dtype
import zarr.errors
from zarr.core.dtype import ZDType, data_type_registry
from zarr.core.dtype.common import HasEndianness, HasItemSize

from lazyckpt._index.dtypes import DTYPES

# Newer releases have moved it, and warn of the old place.
DataTypeValidationError = getattr(zarr.errors, "DataTypeValidationError", None) or zarr.dtype.DataTypeValidationError


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Float(ZDType[Any, Any], HasItemSize):
    _zarr_v3_name: ClassVar[str]

    @classmethod
    def from_native_dtype(cls, dtype: Any) -> Self:
        if not cls._check_native_dtype(dtype):
            raise DataTypeValidationError(f"{dtype} is not {cls._zarr_v3_name}")
        return cls()

    def to_native_dtype(self) -> Any:
        return DTYPES[self._zarr_v3_name].numpy

    @property
    def item_size(self) -> int:
        return DTYPES[self._zarr_v3_name].itemsize

    @classmethod
    def _from_json_v2(cls, data: Any) -> Self:
        return cls._from_json_v3(data.get("name") if isinstance(data, dict) else data)

    @classmethod
    def _from_json_v3(cls, data: Any) -> Self:
        if data != cls._zarr_v3_name:
            raise DataTypeValidationError(f"{data!r} is not {cls._zarr_v3_name}")
        return cls()

    def to_json(self, zarr_format: Any) -> Any:
        return self._zarr_v3_name if zarr_format == 3 else {"name": self._zarr_v3_name, "object_codec_id": None}

    def _check_scalar(self, data: object) -> bool:
        return isinstance(data, int | float | np.generic)

    def cast_scalar(self, data: Any) -> Any:
        if not self._check_scalar(data):
            raise TypeError(f"{data!r} is not a number")
        return self.to_native_dtype().type(data)

    def _from_bits(self, bits: int) -> Any:
        dtype = DTYPES[self._zarr_v3_name]
        return np.array(bits, dtype.storage_dtype).view(dtype.numpy)[()]

    def default_scalar(self) -> Any:
        return self._from_bits(0)  # float8_e8m0fnu has no zero

    def from_json_scalar(self, data: Any, *, zarr_format: Any) -> Any:
        if isinstance(data, str) and data.startswith("0x"):
            return self._from_bits(int(data, 16))
        return self.cast_scalar(float(data))

    def to_json_scalar(self, data: Any, *, zarr_format: Any) -> Any:
        value = float(data)
        return value if math.isfinite(value) else {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}[str(value)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WideFloat(_Float, HasEndianness):
    def to_native_dtype(self) -> Any:
        dtype = DTYPES[self._zarr_v3_name].numpy
        return dtype if (self.endianness == "little") == np.little_endian else dtype.newbyteorder()


@functools.cache
def register() -> None:
    """Register the types with zarr for the whole process, except names that are registered already."""
    for name, dtype in DTYPES.items():
        if dtype.in_ml_dtypes and name not in data_type_registry.contents:
            base = _Float if dtype.itemsize == 1 else _WideFloat
            members = {"_zarr_v3_name": name, "dtype_cls": type(dtype.numpy), "__module__": __name__}
            globals()[name] = type(name, (base,), members)  # where pickle looks for it
            data_type_registry.register(name, globals()[name])
