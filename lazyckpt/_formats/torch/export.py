"""The `.pt2` of `torch.export.save`: a zip of storages, with JSON that describes the views of them."""

import re
from typing import Any

import msgspec

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.sizes import KIB
from lazyckpt._formats.containers.pickle import indexing, prices
from lazyckpt._formats.containers.zip import Archive, Member
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.text import decode_json
from lazyckpt._formats.torch.zip import TorchArchive
from lazyckpt._index.dtypes import DTYPES
from lazyckpt._index.encodings.unreadable import Meta, unreadable
from lazyckpt._index.records import Blob, Index, Record, byte_record, checked_shape, strided
from lazyckpt._storage.streams.range import SubRange
from lazyckpt._tree.names import unique
from lazyckpt._tree.values import Opaque

_MARKER = re.compile(rb"([^/]*/)?(?:archive_format|serialized_exported_program\.json)")
#: The members that hold or describe a program's tensors. Early versions wrote each kind with `torch.save`.
_TABLE = re.compile(
    rb"data/(?P<kind>weights|constants)/(?P<program>[^/]+?)(_(?P=kind)_config\.json|\.pt)"
    rb"|serialized_(?:state_dict|constants)\.(?:pt|json)"
)
#: By torch.export's number for each, which is not that of torch's own enumeration.
_TYPES = {
    **dict(enumerate("uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64".split(), 1)),  # noqa: SIM905
    **dict(enumerate(["complex128", "bool", "bfloat16"], 11)),
    **dict(enumerate(["uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"], 28)),
    **dict(enumerate(["float8_e8m0fnu", "uint32", "uint64"], 33)),
}
_STRIDED = 7  # the number of that layout


class _SymInt(msgspec.Struct):
    as_int: int


class _Device(msgspec.Struct):
    type: str
    index: int | None = None


class _TensorMeta(msgspec.Struct):
    dtype: int
    sizes: list[_SymInt]
    strides: list[_SymInt]
    storage_offset: _SymInt
    device: _Device
    requires_grad: bool = False
    layout: int = _STRIDED


class _Payload(msgspec.Struct):
    path_name: str
    is_param: bool = False
    use_pickle: bool = False
    tensor_meta: _TensorMeta | None = None


class _Payloads(msgspec.Struct):
    config: dict[str, _Payload]


def _find_root(archive: Archive | None) -> bytes | None:
    marker = next(filter(None, map(_MARKER.fullmatch, archive.members)), None) if archive else None
    return (marker[1] or b"") if marker else None


def matches(probe: Probe) -> bool:
    return _find_root(probe.archive) is not None


def read_index(probe: Probe) -> Index:
    package = _Package(probe)
    programs = package.programs()
    if not programs:
        raise FormatError("it is a PT2 archive with no exported weights; AOTInductor compiles those into its library")
    tree = next(iter(programs.values())) if len(programs) == 1 else programs
    return indexing.index_of("torch-export", tree, package.vocabulary)


class _Package:
    def __init__(self, probe: Probe) -> None:
        assert probe.archive is not None
        self._archive, self._root = probe.archive, _find_root(probe.archive) or b""
        _, self.vocabulary = indexing.begin(probe)
        order = self._archive.members.get(self._root + b"byteorder")
        self._is_big_endian = order is not None and self._read(order) == b"big"

    def programs(self) -> dict[str, dict[str, Any]]:
        """For each program by name, its weights and buffers, and then its constants."""
        names = (name.removeprefix(self._root) for name in self._archive.members if name.startswith(self._root))
        tables = sorted(filter(None, map(_TABLE.fullmatch, names)), key=lambda table: b"constants" in table[0])
        programs: dict[str, dict[str, Any]] = {}
        for table in tables:
            values = programs.setdefault((table["program"] or b"").decode(errors="backslashreplace"), {})
            clashes: dict[str, int] = {}
            for name, value in self._table(table).items():
                values[unique(str(name), values, clashes)] = value
        return programs

    def _table(self, table: re.Match[bytes]) -> dict[Any, Any]:
        member = self._member(table[0])
        if not table[0].endswith(b"_config.json"):
            saved = self._unpickled(member) if member.size else {}
            if not isinstance(saved, dict):
                raise FormatError(f"{member.text} does not hold a dict")
            return saved
        values = {}
        for name, payload in decode_json(self._read(member), _Payloads, f"table in {member.text}").config.items():
            with blame(None, name):
                values[name] = self._value(payload, b"data/%s/" % table["kind"])
        return values

    def _value(self, payload: _Payload, folder: bytes) -> Any:
        member = self._member(folder + payload.path_name.encode(errors="replace"))
        if payload.path_name.startswith(("custom_obj_", "opaque_obj_")):
            return Opaque("torch.export.custom_object", (payload.path_name,))
        if payload.use_pickle:  # a tensor subclass
            return self._unpickled(member)
        if payload.tensor_meta is None:
            raise FormatError("the table does not describe it")
        record = self._record(payload.tensor_meta, self._archive.content(member))
        device = payload.tensor_meta.device
        record.device = device.type if device.index is None else f"{device.type}:{device.index}"
        record.requires_grad = payload.tensor_meta.requires_grad
        record.kind = "parameter" if payload.is_param else "tensor"
        return record

    def _record(self, meta: _TensorMeta, blob: Blob) -> Record:
        self.vocabulary.budget.spend(prices.RECORD)
        sizes = [size.as_int for size in meta.sizes]
        if meta.dtype not in _TYPES or meta.layout != _STRIDED:
            return unreadable(f"its type {meta.dtype} in layout {meta.layout} is not read", checked_shape(sizes), blob)
        dtype = DTYPES[_TYPES[meta.dtype]]
        if not blob.size and 0 not in sizes:  # it was exported from a fake tensor
            return Record(dtype, checked_shape(sizes, dtype.itemsize), encoding=Meta(byte_record(blob, 0, 0)))
        strides = [stride.as_int for stride in meta.strides]
        stored = dtype.big_endian if self._is_big_endian else dtype
        return strided(stored, sizes, blob, meta.storage_offset.as_int, strides)

    def _unpickled(self, member: Member) -> Any:
        """A member that is itself a file of `torch.save`."""
        self.vocabulary.budget.spend(prices.FILE * 3)
        blob = self._archive.content(member)
        inner = SubRange(blob.source, blob.locate(), blob.size, peek=4 * KIB)
        return TorchArchive(Probe(inner, self.vocabulary.budget.limits), self.vocabulary).load(b"data")

    def _member(self, name: bytes) -> Member:
        if (member := self._archive.members.get(self._root + name)) is None:
            raise FormatError(f"{name.decode(errors='replace')!r} is not in the zip")
        return member

    def _read(self, member: Member) -> bytes:
        self.vocabulary.budget.parse(member.decoded_size)
        return self._archive.read([member])[0]
