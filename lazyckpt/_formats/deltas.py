"""Deltas, which are safetensors files by their syntax: slime's folders and vLLM's sparse patches.

Their tensors are changes and not weights, so each is listed under the name that it changes, and has no values.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._formats import text
from lazyckpt._index.dtypes import BYTE
from lazyckpt._index.encodings.unreadable import Unreadable
from lazyckpt._index.records import Deferred, Index, Record, byte_record, checked_shape

_REASON = "it is a delta, which holds changes and not weights; use base.apply_delta(delta), or convert BASE --delta"
_SPARSE = "sparse_disk/"
_DIGEST = re.compile(r"[0-9a-fA-F]{8,64}")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class PackedChange(Unreadable):
    """slime's change to one tensor: a zstd frame, and the checksum of the tensor's new bytes."""

    def __init__(self, frame: Record, digest: str) -> None:
        super().__init__(_REASON, frame, "delta")
        self.digest = digest


class SparseChange(Unreadable):
    """vLLM's change to one tensor: the bytes of flat indices, and those of the new values there."""

    def __init__(self, indices: Record, values: Record, index_size: int) -> None:
        super().__init__(_REASON, indices, "delta")
        self.parts = (indices, values)
        self.index_size = index_size


class _SparseEntry(msgspec.Struct):
    name: str
    shape: list[int]
    group: int
    count: Annotated[int, msgspec.Meta(ge=0)]


def is_slime(index_metadata: Mapping[str, Any]) -> bool:
    return "delta_encoding" in index_metadata


def is_sparse_patch(metadata: Mapping[str, Any]) -> bool:
    return isinstance(format := metadata.get("format"), str) and format.startswith(_SPARSE)


def as_changes(index: Index) -> Index:
    """The index of a safetensors file, with changes for records if the file is a delta or a part of one."""
    if is_sparse_patch(index.metadata):
        return replace(index, records=_sparse_changes(index))
    if _has_only_frames(index):
        return replace(index, records={name: _packed_change(index, name) for name in index.records})
    return index


class DeltaShard:
    """A file that the index of a slime folder names. Whatever it holds, it gives no weights."""

    def __init__(self, file: Deferred) -> None:
        self._file = file
        self.location = file.location

    def prepare(self) -> Index:
        return self._file.prepare()

    def record(self, name: str) -> Record:
        record = self._file.record(name)
        if isinstance(record.encoding, PackedChange):
            return record
        with blame(self.location.name, name):
            if not _is_frame(record) or not _has_digest(self.prepare(), name):
                raise FormatError("the index says that it is a delta, but it is not a run of bytes with a checksum")
        return _packed_change(self.prepare(), name)


def _is_frame(record: object) -> bool:
    if not isinstance(record, Record) or record.encoding or record.strides:
        return False
    return record.dtype == BYTE and len(record.shape) == 1 and record.nbytes >= len(_ZSTD_MAGIC)


def _has_digest(index: Index, name: str) -> bool:
    return isinstance(digest := index.metadata.get(name), str) and _DIGEST.fullmatch(digest) is not None


def _has_only_frames(index: Index) -> bool:
    """Whether a file is one of a slime folder, to judge without that folder's index."""
    if not index.records or not all(_has_digest(index, n) and _is_frame(r) for n, r in index.records.items()):
        return False
    first = next(iter(index.records.values()))
    assert isinstance(first, Record) and first.blob is not None
    return first.blob.source.read(first.blob.offset + first.offset, len(_ZSTD_MAGIC)) == _ZSTD_MAGIC


def _packed_change(index: Index, name: str) -> Record:
    frame = index.records[name]
    assert isinstance(frame, Record)
    return Record(BYTE, frame.shape, encoding=PackedChange(frame, index.metadata[name].lower()))


def _sparse_changes(index: Index) -> dict[str, Record]:
    if (format := index.metadata["format"]) != _SPARSE + "1":
        raise FormatError(f"it is a sparse patch of the format {format[:40]!r}, and only {_SPARSE}1 is known")
    listed = str(index.metadata.get("patches", "")).encode(errors="replace")
    changes: dict[str, Record] = {}
    used: dict[str, int] = {}  # the elements of each stored tensor that the patches so far have taken

    def take(stored: str, count: int) -> tuple[Record, Record]:
        record, start = index.records.get(stored), used.get(stored, 0)
        if not isinstance(record, Record) or record.blob is None or len(record.shape) != 1:
            raise FormatError(f"the patch has no flat tensor {stored!r}")
        if start + count > record.shape[0]:
            raise FormatError(f"its patch runs past the end of {stored!r}")
        used[stored], size = start + count, record.dtype.itemsize
        return record, byte_record(record.blob, record.offset + start * size, count * size)

    for entry in text.decode_json(listed, list[_SparseEntry], "list of patches"):
        with blame(None, entry.name):
            if entry.name in changes:
                raise FormatError("it is patched twice")
            all_indices, indices = take(f"{entry.group}.indices", entry.count)
            all_values, values = take(f"{entry.group}.values", entry.count)
            if all_indices.dtype.name not in ("int32", "int64"):
                raise FormatError(f"its indices are {all_indices.dtype.name}, and not int32 or int64")
            shape = checked_shape(entry.shape, all_values.dtype.itemsize)
        change = SparseChange(indices, values, all_indices.dtype.itemsize)
        changes[entry.name] = Record(all_values.dtype, shape, encoding=change)
    for stored, record in index.records.items():
        if not isinstance(record, Record) or record.shape != (used.get(stored, 0),):
            raise FormatError(f"the list of patches does not account for all of {stored!r}")
    return changes
