"""HDF5, and the forms in which Keras keeps it: a member of a `.keras` zip, and shards with a JSON index."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from lazyckpt._base.errors import FormatError, blame, require
from lazyckpt._base.limits import Limits
from lazyckpt._engine.checksums import WatchedFile
from lazyckpt._formats import sharded, text
from lazyckpt._formats.containers.tar import is_tar
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import Siblings
from lazyckpt._index.records import Blob, Index
from lazyckpt._storage.source import Source

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# A file may start with a block of its writer's own, as MATLAB's do. Its size is a power of two.
_USER_BLOCKS = (512, 1024, 2048, 4096)
_KERAS_WEIGHTS = b"model.weights.h5"
_KERAS_DOCUMENTS = (b"config.json", b"metadata.json")
# Unlike other shard indexes, that of Keras names groups, by their absolute paths.
_KERAS_INDEX = re.compile(rb'(?s)\s*\{.*"weight_map"\s*:\s*\{\s*"/[^"]*/vars"')
_KERAS_SHARD = re.compile(r"(?P<stem>.+)_(?P<number>\d{5})\.weights\.h5")


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str | list[str]]
    metadata: dict[str, Any] = {}


def matches(probe: Probe) -> bool:
    if probe.archive is not None:
        return _KERAS_WEIGHTS in probe.archive.members
    if probe.head.startswith(_SIGNATURE) or _KERAS_INDEX.match(probe.head):
        return True
    if text.is_json_object(probe.head) or is_tar(probe.head):  # a tar's header would pass for a user block
        return False
    start = probe.read(0, min(probe.source.size, _USER_BLOCKS[-1] + len(_SIGNATURE)))
    return any(start.startswith(_SIGNATURE, at) for at in _USER_BLOCKS)


def read_index(probe: Probe) -> Index:
    if probe.archive is not None:
        return _read_zip(probe)
    if _KERAS_INDEX.match(probe.head):
        return _read_shards(probe)
    return _read_file(Blob(probe.source, 0, probe.source.size), probe.limits)


def _read_file(blob: Blob, limits: Limits) -> Index:
    require("h5py", "hdf5")
    from lazyckpt._formats.hdf5.groups import read_groups

    return read_groups(blob, limits)


def _read_zip(probe: Probe) -> Index:
    archive = probe.archive
    assert archive is not None
    blob = archive.content(archive.members[_KERAS_WEIGHTS])
    index = _read_file(Blob(WatchedFile(blob, probe.source.name), 0, blob.size), probe.limits)
    members = [archive.members[name] for name in _KERAS_DOCUMENTS if name in archive.members]
    documents = {
        each.text: text.decode_json(data, Any, each.text) for each, data in zip(members, archive.read(members))
    }
    return replace(
        index, metadata=index.metadata | text.within_depth(documents, probe.limits), checksums=blob.checksums()
    )


def _read_shards(probe: Probe) -> Index:
    """Index a sharded Keras model. Every shard is opened, since only the shards name their tensors."""
    stated = text.decode_json(probe.read(0, probe.source.size), _ShardIndex, "index of Keras shards")
    groups_in: dict[str, list[str]] = {}
    for group, files in stated.weight_map.items():
        for file in [files] if isinstance(files, str) else files:
            groups_in.setdefault(file, []).append(group)
    siblings, indexes = Siblings(probe.source, probe.limits), []
    for file, groups in groups_in.items():
        source = siblings.find(file).open()
        with blame(source.name):
            indexes.append(_read_file(Blob(source, 0, source.size), probe.limits))
            if lacking := set(groups) - {"/" + name.rpartition("/")[0] for name in indexes[-1].records}:
                raise FormatError(f"the index places {min(lacking)!r} in this shard, which does not hold it")
    siblings.pin()
    joined = sharded.join(indexes)
    metadata = joined.metadata | text.within_depth(stated.metadata, probe.limits)
    return Index("hdf5", joined.records, metadata, remarks=joined.remarks)


def _index_beside(source: Source) -> tuple[Source, int] | None:
    """Find the index file of a Keras shard, and the shard's number."""
    if source.location and (shard := _KERAS_SHARD.fullmatch(source.location.basename)):
        with suppress(FileNotFoundError):
            return source.location.parent().child(f"{shard['stem']}.weights.json").open(), int(shard["number"])
    return None


def is_later_part(source: Source) -> bool:
    found = _index_beside(source)
    return found is not None and found[1] > 0


def join_parts(source: Source, index: Index, limits: Limits) -> Index:
    """Open a whole Keras model from its first shard, so that the shards' folder opens."""
    found = _index_beside(source)
    if found is None or found[1] > 0:
        return index
    with blame(found[0].name):
        return _read_shards(Probe(found[0], limits))
