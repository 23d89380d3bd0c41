"""Checkpoints in several files of any format: a JSON index with a `weight_map`, or a plain list."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from lazyckpt._errors import FormatError, blame
from lazyckpt._formats import text
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import Sibling, Siblings
from lazyckpt._index.records import Index, Pending, Record
from lazyckpt._limits import Limits
from lazyckpt._storage.base import Source
from lazyckpt._threads import Lock
from lazyckpt._tree.names import unique


class _IndexFile(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


class Shard:
    """One file, opened when a tensor of it is first needed."""

    def __init__(self, file: Sibling, read_index: Callable[[Source, Limits], Index]) -> None:
        self.location = file.location
        self._file = file
        self._read_index = read_index
        self._index: Index | None = None
        self._lock = Lock()

    def prepare(self) -> Index:
        with self._lock:
            if self._index is None:
                self._index = self._read_index(self._file.open(), self._file.limits)
            return self._index

    def record(self, name: str) -> Record:
        record = (self._index or self.prepare()).records.get(name)
        if not isinstance(record, Record):
            with blame(self.location.name, name):
                raise FormatError("the index places it in this shard, which does not hold it")
        return record


def matches(probe: Probe) -> bool:
    return text.is_json_object(probe.head)


def read_index(probe: Probe) -> Index:
    index = text.decode_json(probe.read(0, probe.source.size), _IndexFile, "checkpoint or shard index")
    if probe.source.location is None:
        raise FormatError("a shard index must be opened by its path, so that the shards can be found")
    siblings = Siblings(probe.source.location, probe.limits)
    shards = {file: Shard(siblings.find(file), probe.read_index) for file in dict.fromkeys(index.weight_map.values())}
    records = {name: Pending(shards[file], name) for name, file in index.weight_map.items()}
    return Index("sharded", records, text.within_depth(index.metadata or {}, probe.limits))


def join(indexes: Sequence[Index]) -> Index:
    """Shards with no index file to say where a name belongs: a name in two is kept from both."""
    records: dict[str, Record | Pending] = {}
    clashes: dict[str, int] = {}
    for index in indexes:
        for name, record in index.records.items():
            records[unique(name, records, clashes)] = record
    metadata = {key: value for index in indexes for key, value in index.metadata.items()}
    named = tuple(dict.fromkeys(name for index in indexes for name in index.globals))
    checksums = tuple(checksum for index in indexes for checksum in index.checksums)
    remarks = tuple(remark for index in indexes for remark in index.remarks)
    return Index("sharded", records, metadata, globals=named, checksums=checksums, remarks=remarks)
