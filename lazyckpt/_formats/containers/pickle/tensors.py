"""torch's storages and `_rebuild_*` functions, as records."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from lazyckpt._base.errors import FormatError
from lazyckpt._formats.containers.pickle import prices
from lazyckpt._formats.containers.pickle.standard import CallContext, Constructor, items_of, only
from lazyckpt._index.dtypes import BYTE, DTYPES, FLOAT32, DType
from lazyckpt._index.encodings.cast import Cast
from lazyckpt._index.encodings.quantized import PackedBits, Quantized
from lazyckpt._index.encodings.sign_bits import SignBits
from lazyckpt._index.encodings.sparse import COMPRESSED_LAYOUTS, Sparse
from lazyckpt._index.encodings.unreadable import Meta
from lazyckpt._index.records import Blob, Record, byte_record, c_strides, checked_shape, strided
from lazyckpt._tree.values import Opaque, TorchDevice, TorchSize, TorchValue

STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "QInt8Storage": "qint8",
    "QInt32Storage": "qint32",
    "QUInt8Storage": "quint8",
    "QUInt4x2Storage": "quint4x2",
    "QUInt2x4Storage": "quint2x4",
    "UntypedStorage": "uint8",
    "_UntypedStorage": "uint8",
}
#: The integers that each quantized type is stored in, and the bits of a code.
_QUANTIZED = {
    "qint8": ("int8", 8),
    "quint8": ("uint8", 8),
    "qint32": ("int32", 32),
    "quint4x2": ("uint8", 4),
    "quint2x4": ("uint8", 2),
}
_SCHEMES = (
    "per_tensor_affine",
    "per_tensor_symmetric",
    "per_channel_affine",
    "per_channel_symmetric",
    "per_channel_affine_float_qparams",
)
_DEVICE = r"(cpu|cuda|meta|mps|xpu|xla|hpu|ipu|mtia|hip|lazy|vulkan|privateuseone)(:([1-9]?[0-9]|1[01][0-9]|12[0-7]))?"
_TAGGED_LISTS = ("int", "double", "bool", "tensor")
_LAYOUTS = ("strided", "sparse_coo", *COMPRESSED_LAYOUTS, "_mkldnn", "jagged")


class Storage(Record):
    """A flat tensor, with the element type and byte order that tensors over it inherit."""

    element: str = ""
    big_endian: bool = False


def _element(kind: Any) -> str:
    element = STORAGE_TYPES.get(kind.name[-32:].rpartition(".")[2]) if type(kind) is Opaque else None
    if element is None:
        raise FormatError(f"{kind if type(kind) is Opaque else 'a value in the pickle'} is not a storage class")
    return element


def storage_dtype(kind: Any) -> DType:
    element = _element(kind)
    return DTYPES[_QUANTIZED[element][0] if element in _QUANTIZED else element]


def storage(kind: Any, blob: Blob, count: int, device: str, big_endian: bool = False) -> Storage:
    element, dtype = _element(kind), storage_dtype(kind)
    if not 0 <= count * dtype.itemsize <= blob.size:
        raise FormatError(f"a storage of {element} has {blob.size:,} bytes, too few for its elements")
    dtype = dtype.big_endian if big_endian else dtype
    return Storage(dtype, (int(count),), blob, device=device, kind="storage", element=element, big_endian=big_endian)


def _dtype(name: Any) -> DType:
    if type(name) is not TorchValue or name not in DTYPES:
        raise FormatError(f"{name if isinstance(name, Opaque | str) else 'a value'} is not a dtype that can be read")
    return DTYPES[str.__str__(name)]


def _tensor(
    context: CallContext,
    data: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    bits: Any = None,
) -> Record:
    only(Storage, data)
    record = strided(data.dtype, shape, data.blob, offset, strides)
    if bits and (bits.get("conj") or bits.get("neg")):
        signs = SignBits(record, bool(bits.get("conj")), bool(bits.get("neg")))
        record = Record(data.dtype.native, record.shape, encoding=signs)
    record.device, record.requires_grad = data.device, bool(requires_grad)
    return record


def _tensor_v1(context: CallContext, data: Any, offset: Any, shape: Any, strides: Any) -> Record:
    """A tensor from before torch 0.4, when a tensor with no axes was empty and not a scalar."""
    if shape == () and isinstance(data, Storage) and not data.nbytes:
        shape, strides = (0,), None
    return _tensor(context, data, offset, shape, strides)


def empty(context: CallContext, cls: Any) -> Record:
    """A tensor of a class such as `torch.FloatTensor` that has no storage."""
    name = cls.name.replace("Tensor", "Storage") if type(cls) is Opaque else ""
    return strided(storage_dtype(Opaque(name)), (0,), Blob(context.source, 0, 0))


def _finish_tensor(context: CallContext, made: Opaque) -> Record:
    only(tuple, made.state)
    data, offset, shape, strides = made.state
    return empty(context, made) if data is None else _tensor_v1(context, data, offset, shape, strides)


def _variable(context: CallContext, data: Any) -> Record:
    only(Record, data)
    return replace(data)


def _finish_variable(kind: Any, context: CallContext, made: Opaque) -> Record:
    data, grad, _, requires_grad, _ = made.state
    only(Record, data)
    attributes = None if grad is None else {"grad": grad}
    return replace(data, kind=kind, requires_grad=bool(requires_grad), attributes=attributes)


def _attributes(context: CallContext, state: Any) -> Any:
    """A tensor's attributes. Never a bare record: a chain of records would overflow the C stack when freed."""
    for part in state[:2] if type(state) is tuple else (state,):
        if isinstance(part, dict):  # one state may be given to many tensors, and each torch tensor gets a copy
            context.budget.spend(prices.ENTRY * len(part))
    return (state,) if isinstance(state, Record) else state or None


def _tensor_v3(
    context: CallContext,
    data: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any,
    hooks: Any,
    dtype: Any,
    bits: Any = None,
) -> Record:
    element = _dtype(dtype).big_endian if data.big_endian else _dtype(dtype)
    return _tensor(context, replace(data, dtype=element), offset, shape, strides, requires_grad, hooks, bits)


def _parameter(context: CallContext, data: Any, requires_grad: Any = True, hooks: Any = None, state: Any = None) -> Any:
    if type(data) is Opaque:  # a wrapper subclass
        return data if state is None else Opaque("torch.nn.Parameter", (data,), state)
    only(Record, data)
    attributes = _attributes(context, state) or data.attributes
    return replace(data, kind="parameter", requires_grad=bool(requires_grad), attributes=attributes)


def _from_type_v2(context: CallContext, rebuild: Any, cls: Any, args: Any, state: Any) -> Any:
    """A subclass, or a tensor with attributes."""
    made = context.call(rebuild, args)
    if type(made) is Opaque:
        made.state = state
    else:
        only(Record, made)
        made.attributes = _attributes(context, state)
        if type(cls) is Opaque and cls.name not in ("torch.Tensor", "torch._tensor.Tensor"):
            made.subclass = cls.name
    return made


def _wrapper_subclass(context: CallContext, cls: Any, *description: Any) -> Opaque:
    """An `Opaque`, since only the class can compute its values. The wrapped tensors are in its state."""
    only(Opaque, cls)
    return Opaque(cls.name, description)


def _device_tensor(context: CallContext, data: Any, dtype: Any, device: Any, requires_grad: Any) -> Record:
    only(Record, data)
    only(str, device)
    target = _dtype(dtype)
    if target.name != data.dtype.name:
        if data.encoding:
            raise TypeError
        data = Record(target, data.shape, encoding=Cast(data, target))
    return replace(data, kind="tensor", device=str.__str__(device), requires_grad=bool(requires_grad))


def _meta(context: CallContext, dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> Record:
    element = FLOAT32 if type(dtype) is TorchValue and dtype in _QUANTIZED else _dtype(dtype)
    nothing = Meta(byte_record(Blob(context.source, 0, 0), 0, 0))
    shape = checked_shape(shape, element.itemsize)
    return Record(element, shape, device="meta", requires_grad=bool(requires_grad), encoding=nothing)


def _sparse(context: CallContext, layout: Any, data: Any, *rest: Any) -> Record:
    if type(layout) is int:  # TorchScript's form: the size, requires_grad, the parts, and hooks
        layout, count = {1: ("sparse_coo", 2), 2: ("sparse_csr", 3)}[layout]
        data = (*rest[1 : 1 + count], data)
    only(str, layout)
    if layout == "sparse_coo":
        parts, shape, coalesced = data[:2], data[2], len(data) > 3 and data[3] is True
    elif layout in COMPRESSED_LAYOUTS:
        parts, shape, coalesced = data[:3], data[3], False
    else:
        raise ValueError
    only(Record, *parts)
    values = parts[-1]
    shape = checked_shape(shape, values.dtype.itemsize)
    encoding = Sparse(str.__str__(layout), shape, tuple(parts), coalesced)
    return Record(values.dtype.native, shape, device=values.device, encoding=encoding)


def _numbers(context: CallContext, values: Any, dtype: str) -> Record:
    """Scales or zero points, which may be in the pickle itself."""
    if isinstance(values, Record):
        return values
    only(int | float, *(items_of(context, values) if type(values) is list else [values]))
    array = np.array(values, DTYPES[dtype].stored)
    context.budget.spend(prices.RECORD)
    return Record(DTYPES[dtype], array.shape, context.hold(array.tobytes()))


def _quantized(
    context: CallContext, data: Any, offset: Any, shape: Any, strides: Any, scheme: Any, requires_grad: Any, hooks: Any
) -> Record:
    only(Storage, data)
    bits = _QUANTIZED[data.element][1]
    if bits >= 8:
        codes = strided(data.dtype, shape, data.blob, offset, strides)
    else:
        shape = checked_shape(shape)
        dense = zip(shape, checked_shape(strides, what="stride"), c_strides(shape, 1), strict=True)
        if offset != 0 or any(length > 1 and stride != usual for length, stride, usual in dense):
            raise FormatError(f"a {data.element} tensor is a view, and torch does not define those")
        packed = byte_record(data.blob, 0, -(-math.prod(shape) * bits // 8))
        codes = Record(BYTE, shape, encoding=PackedBits(packed, shape, bits))
    name, scales, zeros, axis = (*scheme, None) if scheme[0] == "per_tensor_affine" else scheme
    if name not in _SCHEMES or type(axis) not in (int, type(None)):
        raise ValueError
    wide = name != "per_channel_affine_float_qparams"
    scales = _numbers(context, scales, "float64" if wide else "float32")
    zeros = _numbers(context, zeros, "int64" if wide else "float32")
    encoding = Quantized(codes, data.element, scales, zeros, axis)
    return Record(FLOAT32, checked_shape(codes.shape, 4), device=data.device, encoding=encoding)


def set_state(context: CallContext, record: Record, state: Any) -> None:
    """`Tensor.__setstate__`, as old parameters and variables use it."""
    if type(state) is tuple and len(state) == 3:
        record.requires_grad = bool(state[0])
    else:
        record.attributes = _attributes(context, state)


def _device(context: CallContext, kind: Any, number: Any = None) -> TorchDevice:
    only(str, kind)
    only(int | None, number)
    name = kind[:32] if number is None else f"{kind[:32]}:{number}"
    if not re.fullmatch(_DEVICE, name):  # torch would refuse it, unless some package has registered it
        raise ValueError
    return TorchDevice(name)


def _size(context: CallContext, sizes: Any) -> TorchSize:
    if not all(type(size) is int and -(2**63) <= size < 2**63 for size in items_of(context, sizes)):
        raise ValueError
    return TorchSize(sizes)


CONSTANTS = {f"torch.{name}": TorchValue(name) for name in (*DTYPES, *_QUANTIZED, *_SCHEMES, *_LAYOUTS)}

DATA_TYPES: dict[str, Constructor] = {
    "torch.Size": _size,
    "torch.device": _device,
    "torch.serialization._get_layout": lambda context, name: CONSTANTS[name if type(name) is str else ""],
    "torch.nn.parameter.Parameter": _parameter,
    "torch.autograd.variable.Variable": _variable,
    # TorchScript's pickler wraps its containers in calls that only tag their type.
    **{f"torch.jit._pickle.build_{kind}list": lambda context, items: items for kind in _TAGGED_LISTS},
    "torch.jit._pickle.restore_type_tag": lambda context, value, tag: value,
}

#: The forms of torch 0.1, which become a tensor once their state has come.
BUILDERS: dict[str, Callable[[CallContext, Opaque], Any]] = {
    "torch.nn.parameter.Parameter": partial(_finish_variable, "parameter"),
    "torch.autograd.variable.Variable": partial(_finish_variable, "tensor"),
    **{
        f"{module}.{name.replace('Storage', 'Tensor')}": _finish_tensor
        for module in ("torch", "torch.cuda")
        for name in STORAGE_TYPES
    },
}

#: A call to one of these that does not fit is an error, since a tensor would be lost.
CONSTRUCTORS: dict[str, Constructor] = {
    "torch._utils._rebuild_tensor": _tensor_v1,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type": _from_type_v2,
    "torch._tensor._rebuild_from_type_v2": _from_type_v2,
    "torch._utils._rebuild_wrapper_subclass": _wrapper_subclass,
    "torch._utils._rebuild_device_tensor_from_numpy": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
    "torch._utils._rebuild_xla_tensor": _device_tensor,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
}
