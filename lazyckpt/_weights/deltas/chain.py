"""Checking that deltas follow from a base and from each other, and making the records of the result."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from lazyckpt._base.errors import CheckpointError, FormatError, IntegrityError, blame
from lazyckpt._base.messages import listed
from lazyckpt._engine.scan import Job, scan
from lazyckpt._formats.deltas import PackedChange, SparseChange, is_slime, is_sparse_patch
from lazyckpt._index.encodings.patched import Patch, Patched
from lazyckpt._index.records import Record
from lazyckpt._index.view import View
from lazyckpt._weights.deltas.patches import OverwritePatch, SparsePatch, XorPatch
from lazyckpt._weights.deltas.versions import parse_version, version_of_sparse_patch

_ENCODINGS = {"xor": XorPatch, "overwrite": OverwritePatch}
#: The fields of a slime index, each with the values that are known. One fork's checksums cover something else.
_FIELDS: dict[str, tuple[str | None, ...]] = {
    "delta_encoding": tuple(_ENCODINGS),
    "compression_format": ("zstd",),
    "checksum_format": ("adler32", "xxh3-128", "blake3"),
    "checksum_scope": (None,),
}
_WITNESS_SIZE = 1 << 16  # a tensor of so many elements is all but sure to change at every step
_MAX_SHOWN = 5


class OpenedDelta(NamedTuple):
    name: str
    records: Mapping[str, Record]
    metadata: Mapping[str, Any]


def with_deltas(
    base: Mapping[str, Record], version: int | None, deltas: Sequence[OpenedDelta]
) -> tuple[dict[str, Record], int | None]:
    """The records after the deltas, and their version. `version` is the base's, if that is known."""
    patches: dict[str, list[Patch]] = {}
    unvouched = None  # a delta from a later version than 0, where nothing says which the base is
    for delta in deltas:
        with blame(delta.name):
            start, end = _versions(delta)
            if version is None and start:
                unvouched = delta
            elif version is not None and start not in (None, version):
                raise CheckpointError(
                    f"it leads from version {start} to {end}, and what it is applied to is version {version}; "
                    "a step is missing, repeated or out of order"
                )
            version = end if end is not None or version is None else version + 1
            _check_names(base, delta)
            for name, change in delta.records.items():
                with blame(None, name):
                    patches.setdefault(name, []).append(_patch(base[name], change, delta.metadata))
    records = {name: _patched(name, each, patches[name]) if name in patches else each for name, each in base.items()}
    if unvouched:
        with blame(unvouched.name):
            _check_start(unvouched, {name: records[name] for name in patches})
    return records, version


def _versions(delta: OpenedDelta) -> tuple[int | None, int | None]:
    """The versions from which and to which a delta leads. A sparse patch that was renamed has none."""
    metadata = delta.metadata
    if is_sparse_patch(metadata):
        end = version_of_sparse_patch(delta.name)
        return (None, None) if end is None else (end - 1, end)
    if not is_slime(metadata):
        if any(isinstance(record.encoding, PackedChange) for record in delta.records.values()):
            raise FormatError("it is a part of a delta without the delta's index; give the whole folder")
        raise FormatError("it is not a delta: neither a folder of slime's nor a sparse patch of vLLM's")
    for field, known in _FIELDS.items():
        if metadata.get(field) not in known:
            raise FormatError(f"its {field} is {metadata.get(field)!r:.40}, which is not supported")
    start, end = (parse_version(metadata.get(field), field) for field in ("base_version", "version"))
    if end <= start:
        raise FormatError(f"its version, {end}, is not above its base_version, {start}")
    return start, end


def _check_names(base: Mapping[str, Record], delta: OpenedDelta) -> None:
    if absent := [name for name in delta.records if name not in base]:
        raise CheckpointError(
            f"it changes tensors that the base lacks: {listed(absent, _MAX_SHOWN)}; "
            "apply it to the checkpoint that it was made from, and select or rename afterwards"
        )


def _patch(tensor: Record, change: Record, metadata: Mapping[str, Any]) -> Patch:
    encoding = change.encoding
    if isinstance(encoding, PackedChange) and is_slime(metadata):
        checksum = metadata["checksum_format"], encoding.digest
        return _ENCODINGS[metadata["delta_encoding"]](encoding.parts[0], tensor.nbytes, checksum)
    if not isinstance(encoding, SparseChange):
        raise FormatError("it is among the tensors of a delta, and is not one of that delta's changes")
    if (change.dtype.name, change.shape) != (tensor.dtype.name, tensor.shape):
        raise CheckpointError(
            f"the delta is for {change.dtype.name} {change.shape}, and the base has {tensor.dtype.name} {tensor.shape}"
        )
    indices, values = encoding.parts
    return SparsePatch(indices, values, encoding.index_size, tensor)


def _patched(name: str, record: Record, patches: list[Patch]) -> Record:
    """Deltas that are applied one by one make one chain, as those applied together do."""
    record.check_readable(name)
    earlier = record.encoding
    if isinstance(earlier, Patched):
        encoding = Patched(earlier.base, (*earlier.patches, *patches))
    else:
        encoding = Patched(record, patches)
    return replace(record, dtype=record.dtype.native, blob=None, offset=0, strides=None, encoding=encoding)


def _check_start(first: OpenedDelta, patched: Mapping[str, Record]) -> None:
    """Read one small tensor, to tell a full checkpoint from the middle of a run from a chain that lacks its start."""
    start = _versions(first)[0]
    sizes = {name: math.prod(record.shape) for name, record in patched.items()}
    if is_sparse_patch(first.metadata):
        raise CheckpointError(
            f"it follows version {start} and has no checksums, so nothing shows that the base is that version; "
            f"give the earlier patches too, or if the base is that version, base_version={start} or --base-version"
        )
    if not sizes:
        return
    large = [name for name, size in sizes.items() if size >= _WITNESS_SIZE]
    name = min(large, key=sizes.__getitem__) if large else max(sizes, key=sizes.__getitem__)
    try:
        scan([Job((View.whole(patched[name], name),), lambda part: None, in_c_order=True)], "", False)
    except IntegrityError as error:
        error.args = (f"{error.args[0]}. The first delta follows version {start}, so earlier steps may be missing",)
        raise
