"""safetensors: a length, a JSON header, and the tensors end to end."""

import math
from typing import Annotated, Any

import msgspec

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._formats.deltas import as_changes
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.text import within_depth
from lazyckpt._index.dtypes import BYTE, DTYPES, DType
from lazyckpt._index.encodings.unreadable import Unreadable
from lazyckpt._index.records import Blob, Index, Record, Shape, byte_record, checked_shape
from lazyckpt._storage.source import cut_short

CODES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODE_OF = {name: code for code, name in CODES.items()}
_NARROW = {"F4": ("float4_e2m1fn", 4), "F6_E2M3": ("float6_e2m3fn", 6), "F6_E3M2": ("float6_e3m2fn", 6)}

_NO_KIND = None, 0, BYTE, ()
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Span(msgspec.Struct, array_like=True, forbid_unknown_fields=True, order=True, gc=False):
    first: _Size
    last: _Size


class _TensorEntry(msgspec.Struct, gc=False):
    # The defaults let `__metadata__` pass as an entry, so that one pass decodes the whole header.
    dtype: str = ""
    shape: tuple[_Size, ...] | None = None
    data_offsets: _Span | None = None


class _MetadataOnly(msgspec.Struct):
    metadata: dict[str, Any] | None = msgspec.field(default=None, name="__metadata__")


_decode_entries = msgspec.json.Decoder(dict[str, _TensorEntry | None]).decode


def matches(probe: Probe) -> bool:
    # Text never has zeros where the length's top bytes are.
    return probe.head[5:8] == bytes(3) and probe.head[8:].lstrip().startswith(b"{")


def read_index(probe: Probe) -> Index:
    source = probe.source
    start = 8 + int.from_bytes(probe.head[:8], "little")
    if start > source.size:
        raise cut_short(start, source.size)
    try:
        entries, metadata = _decode(probe.read(8, start - 8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"the safetensors header is not valid: {error}") from None
    data = Blob(source, start, source.size - start)
    records: dict[str, Any] = entries  # each entry gives way to its record, which spares a second large table
    # A model has many tensors and few kinds, so each kind is checked once. For a shape in the header, this has the
    # dtype code and byte count that were checked, and the dtype and shape of the record that they gave.
    kinds: dict[Shape | None, tuple[str, int, DType, Shape]] = {}
    end = 0  # of the tensors that lie end to end from the start
    strays: dict[str, _Span] = {}  # the others
    for name, entry in entries.items():
        if entry is None or (span := entry.data_offsets) is None:
            with blame(None, name):
                raise FormatError("its header entry has no data_offsets")
        first, last = span.first, span.last
        if first == end:
            end = last
        else:
            strays[name] = span
        code, size, dtype, shape = kinds.get(entry.shape, _NO_KIND)
        if size == last - first and code == entry.dtype:
            records[name] = Record(dtype, shape, data, first)
            continue
        with blame(None, name):
            records[name] = record = _record(entry, data, first, last)
        if record.encoding is None:
            kinds[entry.shape] = entry.dtype, last - first, record.dtype, record.shape
    end = _line_up(strays, end)
    if end > data.size:
        raise cut_short(start + end, source.size)
    remarks = (f"{source.name}: {data.size - end:,} bytes follow the last tensor",) if end < data.size else ()
    return as_changes(Index("safetensors", records, within_depth(metadata, probe.limits), remarks=remarks))


def _decode(header: bytes) -> tuple[dict[str, _TensorEntry | None], dict[str, Any]]:
    try:
        entries = _decode_entries(header)
    except msgspec.ValidationError:  # perhaps only because the metadata has a key such as "shape"
        entries = {}
        for name, text in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
            with blame(None, name):
                try:
                    entries[name] = None if name == "__metadata__" else msgspec.json.decode(text, type=_TensorEntry)
                except msgspec.ValidationError as error:
                    raise FormatError(f"its header entry is not valid: {error}") from None
    if entries.pop("__metadata__", 0) == 0:
        return entries, {}
    return entries, msgspec.json.decode(header, type=_MetadataOnly).metadata or {}


def _record(entry: _TensorEntry, data: Blob, first: int, last: int) -> Record:
    shape, bits = measure(entry.dtype, entry.shape)
    if bits != (last - first) * 8:
        raise FormatError(f"{entry.dtype} of shape {shape} does not fill the {last - first:,} bytes it is given")
    if entry.dtype in _NARROW and last > data.size:
        raise cut_short(data.offset + last, data.source.size)
    return coded_record(entry.dtype, shape, data, first, last - first)


def measure(code: str, shape: Any) -> tuple[Shape, int]:
    """The checked shape of a tensor whose type is spelled as in safetensors, and its size in bits."""
    if code not in CODES and code not in _NARROW:
        raise FormatError(f"{code[:40]!r} is not a safetensors dtype")
    bits = 8 * DTYPES[CODES[code]].itemsize if code in CODES else _NARROW[code][1]
    shape = checked_shape(shape, max(1, bits // 8))
    return shape, math.prod(shape) * bits


def array_form(code: str, shape: Shape) -> tuple[DType, Shape] | None:
    """The type and shape of the array that a measured tensor makes, if it makes one."""
    if code in CODES:
        return DTYPES[CODES[code]], shape
    if code == "F4" and shape and shape[-1] % 2 == 0:
        return DTYPES["float4_e2m1fn_x2"], (*shape[:-1], shape[-1] // 2)
    return None


def dtype_code(dtype: DType, shape: Shape) -> tuple[str, Shape] | None:
    """The reverse of `array_form`."""
    if dtype.name == "float4_e2m1fn_x2" and shape:
        return "F4", (*shape[:-1], 2 * shape[-1])
    return (_CODE_OF[dtype.name], shape) if dtype.name in _CODE_OF else None


def coded_record(code: str, shape: Shape, data: Blob, offset: int, size: int) -> Record:
    if form := array_form(code, shape):
        return Record(*form, data, offset)
    name = _NARROW[code][0]
    why = "its rows end within a byte" if code == "F4" else "safetensors does not say how it is packed"
    reason = f"this {name} tensor cannot be an array, since {why}; raw() gives its bytes"
    return Record(BYTE, shape, encoding=Unreadable(reason, byte_record(data, offset, size), name))


def _line_up(spans: dict[str, _Span], end: int) -> int:
    """Where the data ends, given that these tensors must lie end to end after `end`, unless they are empty."""
    for name in sorted(spans, key=spans.__getitem__):
        span = spans[name]
        if span.first == end:
            end = span.last
        elif span.first > end or span.first != span.last:
            with blame(None, name):
                raise FormatError("it overlaps another tensor" if span.first < end else "a gap comes before it")
    return end
