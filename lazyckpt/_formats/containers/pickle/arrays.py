"""numpy's arrays, scalars and dtypes in a pickle. Arrays of objects stay `Opaque`."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers.pickle import prices
from lazyckpt._formats.containers.pickle.standard import CallContext, Constructor, bytes_of, only
from lazyckpt._index.dtypes import BYTE, DTYPES, DType, from_numpy
from lazyckpt._index.records import Blob, Record, c_strides, checked_shape, strided
from lazyckpt._storage.streams.cursor import Cursor
from lazyckpt._storage.streams.latin1 import Latin1Text
from lazyckpt._tree.values import Opaque

#: A shorter byte string is read with the opcodes around it.
LAZY_FROM = 256

_LEGACY_HEAD = 512  # bytes that hold the pickles of an embedded storage
_MAX_FIELDS = 4096
_ARRAY_TYPES = ("numpy.ndarray", "numpy.matrix", "numpy.memmap", "numpy.recarray", "numpy.rec.recarray")
REBUILDERS = (
    "jax._src.array._reconstruct_array",
    "jax._src.device_array.reconstruct_device_array",
    "dill._dill._create_array",
)
_BYTES_OPCODES = b"BT\x8e\x96"  # BINBYTES, BINSTRING, BINBYTES8, BYTEARRAY8
_TEXT_OPCODE = ord("X")


class Skipped(Record):
    """A byte string that was left in the file, since it is the data of an array or a storage."""

    head: bytes = b""
    is_text: bool = False  # the UTF-8 of its bytes taken as Latin-1, which is how protocol 2 writes them


def skip(cursor: Cursor, start: int, size: int, op: int, stack: list[Any], outer: list[list[Any]]) -> Skipped | None:
    """Pass over a string if the stack shows what it is for. Any other is a value, and must be read."""
    if size < LAZY_FROM:
        return None
    marked, last = _name(outer[-1]) if outer else None, _name(stack)
    # Each text is decoded by itself, and so takes a request of its own.
    is_text = op == _TEXT_OPCODE and last == "_codecs.encode" and size > cursor.source.costs.gap
    head = b""
    if op not in _BYTES_OPCODES and not is_text:
        return None
    if last == "torch.storage._load_from_bytes":
        data, base = cursor.cover(start, min(size, _LEGACY_HEAD))
        head = data[start - base : start - base + min(size, _LEGACY_HEAD)]
    elif (marked in _ARRAY_TYPES or _is_in_rebuilder(outer)) and len(stack) == (5 if is_text else 4):
        # An array's state has a version, a shape, a dtype and an order before its data. Text has its encoder too.
        try:
            element_type(stack[2])
        except (TypeError, ValueError, LookupError):
            return None
    elif marked != "numpy._core.numeric._frombuffer" or stack:
        return None
    cursor.skip(start, size)
    return Skipped(BYTE, (size,), Blob(cursor.source, start, size), head=head, is_text=is_text)


def _is_in_rebuilder(outer: list[list[Any]]) -> bool:
    """Whether the innermost tuple is the third argument of a function in `REBUILDERS`, and so an array's state."""
    return len(outer) > 1 and len(outer[-1]) == 2 and _name(outer[-2]) in REBUILDERS


def _name(stack: list[Any]) -> str | None:
    return stack[-1].name if stack and type(stack[-1]) is Opaque else None


def _encode(context: CallContext, text: Any, encoding: Any = None) -> Any:
    if type(text) is Skipped and text.is_text:
        if encoding != "latin1":
            raise FormatError("a numpy array's data is in an encoding other than Latin-1")
        return text
    return bytes_of(context, text, encoding)


def _finish_dtype(context: CallContext, made: Opaque) -> np.dtype:
    """Build a dtype from its description, since `dtype.__setstate__` trusts its input."""
    code = made.args[0]
    _, order, subarray, names, fields, itemsize = made.state[:6]
    only(str, code, order)
    if not re.fullmatch(r"[biufcSUVmM]\d{1,9}", code) or order not in ("<", ">", "|", "="):
        raise ValueError
    if subarray is not None:
        only(np.dtype, subarray[0])
        dtype = np.dtype((subarray[0], checked_shape(subarray[1])))
    elif names is not None:
        context.budget.spend(prices.ENTRY * len(names))
        formats, offsets = [fields[name][0] for name in names], [fields[name][1] for name in names]
        only(np.dtype, *formats)
        only(str, *names)
        context.budget.spend(sum(map(len, names)) // prices.SCANNED_BYTES_PER_UNIT)
        dtype = np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": itemsize})
    elif code[0] in "mM":
        unit, count = made.state[8][1][:2]
        only(int, count)
        unit = bytes_of(context, unit).decode()
        if not 0 < count < 2**31 or not re.fullmatch("[a-zA-Z]{1,7}", unit):  # numpy would divide by zero
            raise ValueError
        dtype = np.dtype(order + code + ("" if unit == "generic" else f"[{count}{unit}]"))
    else:
        dtype = np.dtype(order + code)
    _check_unfolded(context, dtype, 0)
    return dtype


def _check_unfolded(context: CallContext, dtype: np.dtype, depth: int) -> None:
    """Pay for every path through a dtype: fields that share a type make hashing and printing exponential."""
    context.budget.spend(prices.RECORD + sum(map(len, dtype.names or ())) // prices.SCANNED_BYTES_PER_UNIT)
    if depth > 16 or dtype.hasobject or len(dtype.names or ()) > _MAX_FIELDS:
        raise ValueError
    if dtype.subdtype:
        _check_unfolded(context, dtype.base, depth + 1)
    for name in dtype.names or ():
        _check_unfolded(context, dtype[name], depth + 1)


def element_type(dtype: Any) -> DType:
    if type(dtype) is Opaque and dtype.name == "numpy.dtype" and type(dtype.args[0]) is Opaque:
        module, _, name = dtype.args[0].name.partition(".")
        if module == "ml_dtypes" and DTYPES[name].in_ml_dtypes:
            return DTYPES[name].big_endian if dtype.state[1] == ">" else DTYPES[name]
    only(np.dtype, dtype)
    if not dtype.itemsize or dtype.subdtype:
        raise ValueError
    return from_numpy(dtype)


def array(context: CallContext, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Record:
    element = element_type(dtype)
    shape = checked_shape(shape, element.itemsize)
    context.budget.spend(prices.RECORD + prices.ENTRY * len(shape))
    if not element.in_torch:  # the name of a structured type lists all its fields
        context.budget.spend(len(element.name))
    only(Skipped | bytes | bytearray | str, data)
    size = math.prod(shape) * element.itemsize
    if not isinstance(data, Skipped):
        blob = context.hold(bytes_of(context, data) if isinstance(data, str) else data)
    else:
        assert data.blob is not None
        blob = data.blob
        if data.is_text and size <= blob.size <= 2 * size:
            blob = Blob(Latin1Text(blob.source, blob.offset, blob.size, size), 0, size)
    if blob.size != size:
        raise FormatError(f"a numpy array of shape {shape} and type {element.name} has {blob.size:,} bytes")
    strides = c_strides(shape[::-1], 1)[::-1] if order == "F" else c_strides(shape, 1)
    if axes is not None:  # dense in some other order of its axes
        if sorted(checked_shape(axes)) != list(range(len(shape))):
            raise ValueError
        shape, strides = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    record = strided(element, shape, blob, 0, strides)
    record.kind = "numpy"
    return record


def _finish_array(context: CallContext, made: Opaque) -> Record:
    only(tuple, made.state)
    *_, shape, dtype, fortran, data = made.state[:5]
    return array(context, data, dtype, shape, "F" if fortran else "C")


def _reconstruct(context: CallContext, cls: Any, shape: Any, code: Any) -> Opaque:
    only(Opaque, cls)
    return Opaque(cls.name, ())


def _rebuilt(context: CallContext, function: Any, args: Any, state: Any, extra: Any = None) -> Any:
    """An array of JAX or dill, which pass the result of numpy's `__reduce__` to a function of their own."""
    made = context.call(function, args)
    only(Opaque, made)
    made.state = state
    try:
        return _finish_array(context, made)
    except (TypeError, ValueError, LookupError):  # an array of objects
        return made


def _scalar(context: CallContext, dtype: Any, data: Any) -> Any:
    only(np.dtype, dtype)
    if dtype.kind in "SU" and not dtype.itemsize:
        return dtype.type()
    data = bytes_of(context, data)
    context.budget.spend(len(data) // prices.COPIED_BYTES_PER_UNIT)
    if dtype.kind == "U":  # numpy does not check its code points
        return np.str_(data.decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le"))
    if len(data) != dtype.itemsize or dtype.subdtype:
        raise ValueError
    return np.frombuffer(data, dtype)[0]


CONSTRUCTORS: dict[str, Constructor] = {
    "_codecs.encode": _encode,
    "numpy._core.multiarray._reconstruct": _reconstruct,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": array,
    **dict.fromkeys(REBUILDERS, _rebuilt),
}
#: Types that become a value once their state has come.
BUILDERS: dict[str, Callable[[CallContext, Opaque], Any]] = {
    "numpy.dtype": _finish_dtype,
    **dict.fromkeys(_ARRAY_TYPES, _finish_array),
}
