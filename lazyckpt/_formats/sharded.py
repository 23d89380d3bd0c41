"""Checkpoints in several files of any format: a JSON index with a `weight_map`, or a plain list."""

import errno
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from lazyckpt._errors import FormatError, blame
from lazyckpt._formats import text
from lazyckpt._formats.probe import Probe
from lazyckpt._index.names import unique
from lazyckpt._index.records import Index, Pending, Record
from lazyckpt._limits import Limits
from lazyckpt._sources.base import Place, Source
from lazyckpt._threads import Lock


class _IndexFile(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


class Shard:
    """One file, opened when a tensor of it is first needed."""

    def __init__(
        self, place: Place, exists: bool, limits: Limits, read_index: Callable[[Source, Limits], Index]
    ) -> None:
        self.place = place
        self._exists = exists
        self._limits = limits
        self._read_index = read_index
        self._index: Index | None = None
        self._lock = Lock()

    def prepare(self) -> Index:
        with self._lock:
            if self._index is None:
                if not self._exists:
                    raise FileNotFoundError(errno.ENOENT, "The index names a shard that is missing", self.place.name)
                self._index = self._read_index(self.place.open(), self._limits)
            return self._index

    def record(self, name: str) -> Record:
        record = (self._index or self.prepare()).records.get(name)
        if not isinstance(record, Record):
            with blame(self.place.name, name):
                raise FormatError("the index places it in this shard, which does not hold it")
        return record


def matches(probe: Probe) -> bool:
    return text.is_json_object(probe.head)


def read_index(probe: Probe) -> Index:
    index = text.decode_json(probe.read(0, probe.source.size), _IndexFile, "checkpoint or shard index")
    if probe.source.place is None:
        raise FormatError("a shard index must be opened by its path, so that the shards can be found")
    siblings = Siblings(probe.source.place)
    shards = {
        file: Shard(*siblings.find(file), probe.limits, probe.read_index)
        for file in dict.fromkeys(index.weight_map.values())
    }
    records = {name: Pending(shards[file], name) for name, file in index.weight_map.items()}
    return Index("sharded", records, text.within_depth(index.metadata or {}, probe.limits))


class Siblings:
    """The files that an index names, each pinned by one listing of its folder."""

    def __init__(self, index: Place) -> None:
        self._folder = index.parent()
        self._listings: dict[str, Mapping[str, Place] | None] = {}

    def find(self, file: str) -> tuple[Place, bool]:
        """A file's place, and whether it may exist."""
        parts = re.split(r"[/\\]", file)
        if not parts[0] or ".." in parts or re.search(r"\0|::|://|^[A-Za-z]:|[\ud800-\udfff]", file):
            raise FormatError(f"the index names the file {file!r}, which is not within its folder")
        path = posixpath.normpath("/".join(parts))
        folder, name = posixpath.split(path)
        if folder not in self._listings:
            try:
                self._listings[folder] = (self._folder.child(folder) if folder else self._folder).listing()
            except PermissionError:
                self._listings[folder] = None
            except OSError:
                if not folder:
                    raise
                self._listings[folder] = {}
        listing = self._listings[folder]
        if listing and name in listing:
            return listing[name], True
        return self._folder.child(path), listing is None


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
