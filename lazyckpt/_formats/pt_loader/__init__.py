"""pt-loader's export: a YAML manifest of digests, beside the files that hold the tensors."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.sizes import KIB
from lazyckpt._formats import safetensors, text
from lazyckpt._formats.containers.yaml import decode_yaml
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import Siblings
from lazyckpt._index.dtypes import DTYPES, DType
from lazyckpt._index.records import (
    Blob,
    Checksum,
    ChecksummedBlob,
    Deferred,
    Index,
    Pending,
    Record,
    Shape,
    byte_record,
    checked_shape,
)
from lazyckpt._storage.streams.range import Checked

_FIELD = re.compile(
    r"""(?m)(^|[{,])[ \t]*["']?(format_version|source_(file|sha256)|safetensors_files?|created_at_unix)["']?[ \t]*:"""
)
_AS_TEXT = {"source_file", "source_sha256", "safetensors_file", "safetensors_files", "tensors", "objects", "security"}


class ManifestEntry(msgspec.Struct, frozen=True):
    """A manifest's description of a tensor."""

    dtype: DType
    shape: Shape
    sha256: str  # in lower-case hex, of the little-endian bytes in C order


class _TensorFields(msgspec.Struct):
    name: str
    dtype: str
    shape: list[int]
    sha256: str


class _SecurityFields(msgspec.Struct):
    objects: list[str] = []
    calls: list[str] = []


class _ManifestFields(msgspec.Struct):
    format_version: int
    tensors: list[_TensorFields] | dict[str, list[_TensorFields]]
    tensor_count: int
    total_tensor_bytes: int
    safetensors_file: str = ""
    safetensors_files: dict[str, str] = {}
    objects: list[str] = []
    security: _SecurityFields = msgspec.field(default_factory=_SecurityFields)


def matches(probe: Probe) -> bool:
    head = text.decode_text(probe.head, "ignore")
    if head.lstrip().startswith("#"):  # a comment may be longer than the head
        head = text.decode_text(probe.read(0, min(probe.source.size, 16 * KIB)), "ignore")
    if "\0" in head or (text.is_json_object(probe.head) and "safetensors_file" not in head):
        return False
    return _FIELD.search(head) is not None


def listed_tensors(data: bytes, limits: Limits) -> dict[str, ManifestEntry]:
    """The tensors in a manifest's text, by merged name."""
    return {name: listed for name, (_, _, listed) in _listing(_parse(data, limits)[1], limits).items()}


def weight_files(data: bytes, limits: Limits) -> set[str]:
    """The files that a manifest's text describes. Any other text is a `FormatError`."""
    manifest = _parse(data, limits)[1]
    return {manifest.safetensors_file, *manifest.safetensors_files.values()} - {""}


def read_index(probe: Probe) -> Index:
    document, manifest = _parse(probe.read(0, probe.source.size), probe.limits)
    listing = _listing(manifest, probe.limits)
    siblings = Siblings(probe.source, probe.limits, probe.format)
    files = {file: _weights(probe, siblings, file) for file in dict.fromkeys(file for file, _, _ in listing.values())}
    unlisted = {file: dict.fromkeys(index.records) for file, index in files.items()}
    shards: dict[Deferred, _ListedShard] = {}
    records: dict[str, Record | Pending] = {}
    for name, (file, stored_name, listed) in listing.items():
        entry = files[file].records.get(stored_name)
        unlisted[file].pop(stored_name, None)
        if isinstance(entry, Pending):
            if entry.group not in shards:
                shards[entry.group] = _ListedShard(entry.group)
            shard = shards[entry.group]
            shard.listed[entry.name] = listed
            records[name] = Pending(shard, entry.name)
            continue
        with blame(None, name):
            if entry is None:
                raise FormatError(f"the manifest lists it, and {file!r} does not hold it")
            records[name] = _checked(entry, listed)
    remarks = [remark for index in files.values() for remark in index.remarks]
    remarks += [f"{file}: the manifest does not list {name!r}" for file in files for name in unlisted[file]]
    named = dict.fromkeys([*manifest.objects, *manifest.security.objects, *manifest.security.calls])
    del document["tensors"]
    return Index("pt-loader", records, document, globals=tuple(named), remarks=tuple(remarks))


def _parse(data: bytes, limits: Limits) -> tuple[dict[str, Any], _ManifestFields]:
    enforce(limits, "max_index_bytes", len(data), "the size of the manifest")
    document = decode_yaml(data, limits, "manifest", _AS_TEXT)
    try:
        manifest = msgspec.convert(document, _ManifestFields, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise FormatError(f"not a valid manifest: {error}") from None
    if manifest.format_version != 1:
        raise FormatError(f"the manifest has format_version {manifest.format_version}, and only 1 is known")
    return document, manifest


def _entries(manifest: _ManifestFields) -> Iterator[tuple[str, str, _TensorFields]]:
    """The merged name, the file and the fields of each tensor."""
    if isinstance(manifest.tensors, list):
        yield from ((entry.name, manifest.safetensors_file, entry) for entry in manifest.tensors)
        return
    for root, entries in manifest.tensors.items():
        if len(root) > 1024:  # it is copied into every name below it
            raise FormatError(f"the manifest has a root whose name has {len(root):,} characters")
        for entry in entries:
            whole = root in ("root", entry.name) or entry.name.startswith(root + ".")
            file = manifest.safetensors_files.get(root, manifest.safetensors_file)
            yield entry.name if whole else f"{root}.{entry.name}", file, entry


def _listing(manifest: _ManifestFields, limits: Limits) -> dict[str, tuple[str, str, ManifestEntry]]:
    """By merged name: the file, the name within it, and what is said of the tensor."""
    listing: dict[str, tuple[str, str, ManifestEntry]] = {}
    total = 0
    for name, file, entry in _entries(manifest):
        with blame(None, name):
            if name in listing:
                raise FormatError("the manifest lists it twice")
            listed = _listed(entry)
        listing[name] = file, entry.name, listed
        total += math.prod(listed.shape) * listed.dtype.itemsize
    enforce(limits, "max_tensors", len(listing), "the number of tensors")
    if (len(listing), total) != (manifest.tensor_count, manifest.total_tensor_bytes):
        raise FormatError(
            f"the manifest lists {len(listing):,} tensors of {total:,} bytes, and its totals say "
            f"{manifest.tensor_count:,} of {manifest.total_tensor_bytes:,}; it was cut short or edited"
        )
    return listing


def _listed(entry: _TensorFields) -> ManifestEntry:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", entry.sha256):
        raise FormatError("its sha256 in the manifest is not 64 hex digits")
    if dtype := DTYPES.get(entry.dtype):  # a type that safetensors has no spelling for
        return ManifestEntry(dtype, checked_shape(entry.shape, dtype.itemsize), entry.sha256.lower())
    form = safetensors.array_form(entry.dtype, safetensors.measure(entry.dtype, entry.shape)[0])
    if form is None:
        raise FormatError(f"{entry.dtype} of shape {entry.shape} cannot be an array")
    return ManifestEntry(*form, entry.sha256.lower())


def _weights(probe: Probe, siblings: Siblings, file: str) -> Index:
    if not file:
        raise FormatError("the manifest names no file of weights; check tensors with verify(obj, manifest=...)")
    weights = siblings.find(file)
    try:
        source = weights.open()
    except IsADirectoryError:
        raise FormatError(f"{file!r} is a folder; open it, and check it with verify(obj, manifest=...)") from None
    if matches(Probe(source, probe.limits)):
        raise FormatError(f"it names {file!r} for its weights, which is a manifest itself")
    return weights.prepare()


def _checked(record: Record, listed: ManifestEntry) -> Record:
    """The same tensor, read through a check of its digest."""
    if (record.dtype.name, record.shape) != (listed.dtype.name, listed.shape):
        raise FormatError(
            f"the manifest lists {listed.dtype.name} of shape {listed.shape}, "
            f"and {record.file} has {record.dtype.name} of shape {record.shape}"
        )
    blob, size = record.blob, record.nbytes
    if blob is None or record.strides is not None or record.dtype != listed.dtype:
        raise FormatError(
            f"it is not stored as plain bytes; open {record.file}, and check it with verify(obj, manifest=...)"
        )
    source = Checked(blob.source, partial(_start_of, blob, record.offset), size, "sha256", listed.sha256)
    checksum = Checksum("sha256", listed.sha256, byte_record(blob, record.offset, size))
    return replace(record, blob=ChecksummedBlob(source, 0, size, (checksum,)), offset=0)


def _start_of(blob: Blob, offset: int) -> int:
    """Where a tensor begins in its source. In a zip that takes a read, so it waits until the tensor is wanted."""
    return blob.locate() + offset


class _ListedShard:
    """A shard of the weights, whose records are compared with the manifest when they are first needed."""

    def __init__(self, shard: Deferred) -> None:
        self.location = shard.location
        self.listed: dict[str, ManifestEntry] = {}
        self._shard = shard
        self._records: dict[str, Record] = {}

    def prepare(self) -> Index:
        return self._shard.prepare()

    def record(self, name: str) -> Record:
        if name not in self._records:
            with blame(self.location.name, name):
                self._records.setdefault(name, _checked(self._shard.record(name), self.listed[name]))
        return self._records[name]
