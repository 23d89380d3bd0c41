"""Checkpoints in several files of any format: a JSON index with a `weight_map`, or a plain list."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from lazyckpt._formats import deltas, text
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import Siblings
from lazyckpt._index.records import Deferred, Index, Pending, Record
from lazyckpt._tree.names import unique


class IndexFile(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


def matches(probe: Probe) -> bool:
    return text.is_json_object(probe.head)


def parse_index(data: bytes) -> IndexFile:
    index: IndexFile = text.decode_json(data, IndexFile, "checkpoint or shard index")
    return index


def read_index(probe: Probe) -> Index:
    index = parse_index(probe.read(0, probe.source.size))
    siblings = Siblings(probe.source, probe.limits, probe.format)
    shards: dict[str, Deferred] = {file: siblings.find(file) for file in dict.fromkeys(index.weight_map.values())}
    siblings.pin()
    if deltas.is_slime(index.metadata or {}):
        shards = {file: deltas.DeltaShard(shard) for file, shard in shards.items()}
    records = {name: Pending(shards[file], name) for name, file in index.weight_map.items()}
    return Index("sharded", records, text.within_depth(index.metadata or {}, probe.limits))


def shards_in(entries: Mapping[str, object]) -> list[Deferred]:
    return list({entry.group: None for entry in entries.values() if isinstance(entry, Pending)})


def join(indexes: Sequence[Index]) -> Index:
    """Join shards that have no index file. A name that occurs in two shards is kept from both."""
    records: dict[str, Record | Pending] = {}
    clashes: dict[str, int] = {}
    for index in indexes:
        for name, record in index.records.items():
            records[unique(name, records, clashes)] = record
    metadata = {key: value for index in indexes for key, value in index.metadata.items()}
    named = tuple(dict.fromkeys(name for index in indexes for name in index.globals))
    checksums = tuple(checksum for index in indexes for checksum in index.checksums)
    remarks = tuple(remark for index in indexes for remark in index.remarks)
    shards = tuple(Index(index.format, {}, index.metadata) for index in indexes)
    return Index("sharded", records, metadata, globals=named, checksums=checksums, remarks=remarks, shards=shards)
