"""The table behind a `Checkpoint`. Higher layers reach it through `table_of`, and use nothing else that is private."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import repeat
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from lazyckpt._base.limits import Limits
from lazyckpt._base.threads import run_parallel
from lazyckpt._checkpoint.patterns import UnknownName
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.sharded import shards_in
from lazyckpt._frameworks.base import Framework
from lazyckpt._index.encodings.tiles import as_record
from lazyckpt._index.records import Deferred, Index, Pending, Record
from lazyckpt._index.view import View
from lazyckpt._storage.location import Location
from lazyckpt._storage.state import OpenState
from lazyckpt._tensor import materialize
from lazyckpt._tensor.read_ahead import ReadAhead
from lazyckpt._tensor.tensor import LazyTensor, view_of

if TYPE_CHECKING:
    from lazyckpt._distributed.group import Group

Entry = Record | Pending | LazyTensor


class Provenance(msgspec.Struct, frozen=True):
    """Where a checkpoint came from. A checkpoint that was made from a mapping has the defaults."""

    name: str = "the checkpoint"
    limits: Limits = Limits()
    open_state: OpenState | None = None
    #: The file or folder that was opened, or the first of a list of shards. Bytes and file objects have none.
    location: Location | None = None


class TensorTable(msgspec.Struct, frozen=True, eq=False):
    """A checkpoint's entries by name, and what is known about their files."""

    entries: Mapping[str, Entry]
    #: The opened index without its records. `index.tree` has records for leaves, and is `UNSET` for a flat checkpoint.
    #: A view has only its own part of the tree, and none of the checksums and remarks that are about whole files.
    index: Index
    provenance: Provenance = Provenance()
    #: Whether the checkpoint came from `open`, and is not a view.
    is_whole: bool = False
    read_ahead: ReadAhead | None = None

    @classmethod
    def of_index(cls, index: Index, provenance: Provenance) -> "TensorTable":
        state = provenance.open_state
        read_ahead = ReadAhead(index.records, state) if state and state.is_remote and state.read_ahead else None
        return cls(index.records, replace(index, records={}), provenance, True, read_ahead)

    def derive(self, entries: Mapping[str, Entry], tree: Any = msgspec.UNSET) -> "TensorTable":
        """The table of a view with these entries. `tree` is their structure, in the form of `index.tree`."""
        read_ahead = None if self.read_ahead is None else self.read_ahead.over(entries)
        index = replace(self.index, tree=tree, checksums=(), remarks=())
        return TensorTable(entries, index, self.provenance, False, read_ahead)

    def subset(self, names: Iterable[str], tree: Any = msgspec.UNSET) -> "TensorTable":
        return self.derive({name: self.entries[name] for name in names}, tree)

    def with_tensors(self, tensors: Mapping[str, LazyTensor]) -> "TensorTable":
        """The table of a flat view with other tensors, which may be from other files."""
        return replace(self.derive({}), entries=tensors, read_ahead=None)

    def with_computed(self, records: Mapping[str, Record]) -> "TensorTable":
        """The table of a view of computed records. These do not lead to the shards, so the shards' indexes are kept."""
        table = self.derive(records)
        table.index.shards = tuple(self.indexes()[1:]) or self.index.shards
        return table

    def shards(self) -> list[Deferred]:
        """The files that hold the tensors, and whose own indexes are read on demand."""
        return shards_in(self.entries)

    def indexes(self) -> list[Index]:
        """`index`, and then the indexes of the shards, which are read concurrently the first time."""
        return [self.index, *run_parallel(lambda shard: shard.prepare(), self.shards(), CONCURRENT_FILES)]

    def tensor(self, name: str) -> LazyTensor:
        entry = self.entries.get(name)
        if type(entry) is Record:
            return LazyTensor(entry, name, None, self.read_ahead)
        if entry is None:
            raise UnknownName(name, f"{self.provenance.name} has no tensor {name!r}", self.entries)
        if isinstance(entry, Pending):
            return LazyTensor(entry.group.record(entry.name), name, None, self.read_ahead)
        return entry if isinstance(entry, LazyTensor) else LazyTensor(entry, name)

    def tensors(self) -> Iterator[LazyTensor]:
        if (records := self._stored_records()) is not None:
            return map(LazyTensor, records, self.entries, repeat(None), repeat(self.read_ahead))
        return map(self.tensor, self.entries)

    def records(self) -> dict[str, Record]:
        """A record for each tensor. The record of a slice has only the slice's elements."""
        if (records := self._stored_records()) is None:
            records = [as_record(view_of(tensor)) for tensor in self.tensors()]
        return dict(zip(self.entries, records))

    def _stored_records(self) -> Collection[Record] | None:
        """The entries as records. `None` if some are lazy tensors, which may be slices."""
        entries: Collection[Any] = self.entries.values()
        kinds = set(map(type, entries))
        if Pending in kinds:
            self.indexes()
            entries = [entry.group.record(entry.name) if type(entry) is Pending else entry for entry in entries]
        return entries if kinds <= {Record, Pending} else None

    def read_spec(self, framework: Framework, dtype: Any = None) -> materialize.ReadSpec:
        records = self._stored_records()
        views = None if records is None else View.all_whole(records, self.entries)
        return materialize.wanted(self._items(), framework, dtype, views)

    def _items(self) -> Iterator[tuple[str, LazyTensor]]:
        yield from zip(self.entries, self.tensors())

    def load(
        self, framework: Framework, dtype: Any = None, progress: bool = False, group: "Group | None" = None
    ) -> dict[str, Any]:
        """Read all the tensors in one plan."""
        return dict(zip(self.entries, materialize.read(self.read_spec(framework, dtype), progress, group=group)))
