"""numpy's arrays, scalars and dtypes in a pickle. Arrays of objects stay `Opaque`."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from lazyckpt._errors import FormatError
from lazyckpt._formats.pickles.standard import Constructor, Reader, bytes_of, only
from lazyckpt._index.dtypes import DTYPES, DType, from_numpy
from lazyckpt._index.records import Blob, Record, c_strides, checked_shape, strided
from lazyckpt._index.values import Opaque
from lazyckpt._sources.base import Context
from lazyckpt._sources.memory import BufferSource

_MAX_FIELDS = 4096


def _finish_dtype(reader: Reader, made: Opaque) -> np.dtype:
    """Made from a description, since `dtype.__setstate__` trusts its input."""
    code = made.args[0]
    _, order, subarray, names, fields, itemsize = made.state[:6]
    only(str, code, order)
    if not re.fullmatch(r"[biufcSUVmM]\d{1,9}", code) or order not in ("<", ">", "|", "="):
        raise ValueError
    if subarray is not None:
        only(np.dtype, subarray[0])
        dtype = np.dtype((subarray[0], checked_shape(subarray[1])))
    elif names is not None:
        reader.budget.spend(len(names))
        formats, offsets = [fields[name][0] for name in names], [fields[name][1] for name in names]
        only(np.dtype, *formats)
        dtype = np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": itemsize})
    elif code[0] in "mM":
        unit, count = made.state[8][1][:2]
        only(int, count)
        unit = bytes_of(reader, unit).decode()
        dtype = np.dtype(order + code + ("" if unit == "generic" else f"[{count}{unit}]"))
    else:
        dtype = np.dtype(order + code)
    _check_unfolded(reader, dtype, 0)
    return dtype


def _check_unfolded(reader: Reader, dtype: np.dtype, depth: int) -> None:
    """Fields that share a type unfold exponentially when it is hashed or printed."""
    reader.budget.spend(1)
    if depth > 16 or dtype.hasobject or len(dtype.names or ()) > _MAX_FIELDS:
        raise ValueError
    if dtype.subdtype:
        _check_unfolded(reader, dtype.base, depth + 1)
    for name in dtype.names or ():
        _check_unfolded(reader, dtype[name], depth + 1)


def _element_type(dtype: Any) -> DType:
    if type(dtype) is Opaque and dtype.name == "numpy.dtype" and type(dtype.args[0]) is Opaque:
        module, _, name = dtype.args[0].name.partition(".")
        if module == "ml_dtypes" and DTYPES[name].in_ml_dtypes:
            return DTYPES[name].big_endian if dtype.state[1] == ">" else DTYPES[name]
    only(np.dtype, dtype)
    if not dtype.itemsize or dtype.subdtype:
        raise ValueError
    return from_numpy(dtype)


def _array(reader: Reader, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Record:
    element = _element_type(dtype)
    shape = checked_shape(shape, element.itemsize)
    only(bytes | bytearray | str, data)
    data = bytes_of(reader, data) if isinstance(data, str) else data
    if len(data) != math.prod(shape) * element.itemsize:
        raise FormatError(f"a numpy array of shape {shape} and type {element.name} has {len(data):,} bytes")
    strides = c_strides(shape[::-1], 1)[::-1] if order == "F" else c_strides(shape, 1)
    if axes is not None:  # dense in some other order of its axes
        if sorted(checked_shape(axes)) != list(range(len(shape))):
            raise ValueError
        shape, strides = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    # The bytes came with the pickle and are counted already, so they get a context of their own.
    blob = Blob(BufferSource(data, Context(), reader.source.name), 0, len(data))
    record = strided(element, shape, blob, 0, strides)
    record.kind = "numpy"
    return record


def _finish_array(reader: Reader, made: Opaque) -> Record:
    *_, shape, dtype, fortran, data = made.state[:5]
    return _array(reader, data, dtype, shape, "F" if fortran else "C")


def _reconstruct(reader: Reader, cls: Any, shape: Any, code: Any) -> Opaque:
    only(Opaque, cls)
    return Opaque(cls.name, ())


def _scalar(reader: Reader, dtype: Any, data: Any) -> Any:
    only(np.dtype, dtype)
    if dtype.kind in "SU" and not dtype.itemsize:
        return dtype.type()
    reader.budget.spend(dtype.itemsize // 8 if dtype.itemsize <= len(data) * 4 else 0)
    data = bytes_of(reader, data)
    if dtype.kind == "U":  # numpy does not check its code points
        return np.str_(data.decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le"))
    if len(data) != dtype.itemsize or dtype.subdtype:
        raise ValueError
    return np.frombuffer(data, dtype)[0]


CONSTRUCTORS: dict[str, Constructor] = {
    "numpy._core.multiarray._reconstruct": _reconstruct,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array,
}
#: Types that become a value once their state has come.
BUILDERS: dict[str, Callable[[Reader, Opaque], Any]] = {
    "numpy.dtype": _finish_dtype,
    **dict.fromkeys(("numpy.ndarray", "numpy.matrix", "numpy.memmap", "numpy.rec.recarray"), _finish_array),
}
