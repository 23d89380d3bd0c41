"""The table behind a `Checkpoint`. Higher layers reach it through `table_of`, and use nothing else that is private."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import astuple, replace

from lazyckpt._base.limits import Limits
from lazyckpt._base.threads import run_parallel
from lazyckpt._checkpoint.patterns import UnknownName
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.sharded import shards_in
from lazyckpt._frameworks.base import Framework
from lazyckpt._index.encodings.tiles import as_record
from lazyckpt._index.records import Deferred, Index, Pending, Record
from lazyckpt._index.view import View
from lazyckpt._model.files import Changes, Model, ModelFiles, Origin
from lazyckpt._model.layers import Fit, fitted
from lazyckpt._storage.location import Location
from lazyckpt._storage.state import OpenState
from lazyckpt._tensor import materialize
from lazyckpt._tensor.read_ahead import ReadAhead
from lazyckpt._tensor.tensor import LazyTensor, view_of
from lazyckpt._tree.prefixes import SortedNames, Subtrees, merged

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


class Lineage(msgspec.Struct, frozen=True):
    """How a view's tensors came from those that its config describes."""

    #: The names that the config describes. `None` if they are the view's own.
    described: tuple[str, ...] | None = None
    #: For each name that a rename gave, the name among `described`.
    renamed: Mapping[str, str] = {}
    #: Why the config does not fit even `described`.
    problem: str | None = None


class TensorTable(msgspec.Struct, frozen=True, eq=False, dict=True):
    """A checkpoint's entries by name, and what is known about their files."""

    entries: Mapping[str, Entry]
    #: The opened index without its records. `index.tree` has records for leaves, and is `UNSET` for a flat checkpoint.
    #: A view has only its own part of the tree, and none of the checksums and remarks that are about whole files.
    index: Index
    provenance: Provenance = Provenance()
    #: Whether the checkpoint came from `open`, and is not a view.
    is_whole: bool = False
    read_ahead: ReadAhead | None = None
    #: The config and the companion files. The config is not yet fitted to a selection; `fit` does that.
    files: ModelFiles = msgspec.field(default_factory=ModelFiles)
    lineage: Lineage = Lineage()

    @classmethod
    def of_index(cls, index: Index, provenance: Provenance) -> "TensorTable":
        state = provenance.open_state
        read_ahead = ReadAhead(index.records, state) if state and state.is_remote and state.read_ahead else None
        files = ModelFiles(Origin(provenance.location))
        return cls(index.records, replace(index, records={}), provenance, True, read_ahead, files)

    def derive(self, entries: Mapping[str, Entry], tree: Any = msgspec.UNSET) -> "TensorTable":
        """The table of a view with these entries. `tree` is their structure, in the form of `index.tree`."""
        read_ahead = None if self.read_ahead is None else self.read_ahead.over(entries)
        index = replace(self.index, tree=tree, checksums=(), remarks=())
        lineage = self.lineage if entries.keys() == self.entries.keys() else self._lineage_of_view()
        return TensorTable(entries, index, self.provenance, False, read_ahead, self.files, lineage)

    def _lineage_of_view(self) -> Lineage:
        is_first = self.lineage.described is None and self.has_files
        return replace(self.lineage, described=self._names) if is_first else self.lineage

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(self.entries)

    @cached_property
    def _sorted_names(self) -> SortedNames:
        return SortedNames(self._names)

    @cached_property
    def _subtrees(self) -> Subtrees:
        return Subtrees(self.index.tree)

    @cached_property
    def _components(self) -> "dict[str, TensorTable]":
        return {}

    def _below(self, head: str) -> dict[str, str]:
        """Map each name that starts with `head`, with that stripped, to the name itself."""
        names = (self._names[position] for position in self._sorted_names.starting_with(head))
        return {name[len(head) :]: name for name in names}

    def under(self, prefix: str) -> "TensorTable":
        """The table of the view below a prefix, which has no dot at its end."""
        if not prefix:
            return self.derive(self.entries, self.index.tree)
        old_names = self._below(prefix + ".") or self._below(prefix.removesuffix("/") + "/")
        trees = [] if self.index.tree is msgspec.UNSET else self._subtrees.below(prefix)
        if not old_names and not trees:
            raise UnknownName(prefix, f"{self.provenance.name} has nothing under {prefix!r}", self.entries)
        first, _, rest = prefix.partition(".")
        if first in self.index.components:
            return self.component(first).under(rest)
        return self.renamed(old_names, merged(trees) if trees else msgspec.UNSET)

    def component(self, name: str) -> "TensorTable":
        """The table of what this view has of a pipeline's component, with the files of the component's folder."""
        if name not in self._components:
            index, head, (described, renamed, _) = self.index.components[name], f"{name}.", astuple(self.lineage)
            table = self.derive({new: self.entries[old] for new, old in self._below(head).items()})
            if described is not None:
                described = tuple(each[len(head) :] for each in described if each.startswith(head))
            renamed = {n[len(head) :]: old.removeprefix(head) for n, old in renamed.items() if n.startswith(head)}
            self._components[name] = replace(
                table,
                index=replace(index),
                provenance=replace(self.provenance, location=index.folder),
                files=ModelFiles(Origin(index.folder)),
                lineage=Lineage(described, renamed),
            )
        return self._components[name]

    def renamed(self, old_names: Mapping[str, str], tree: Any = msgspec.UNSET) -> "TensorTable":
        """The table of a view of some entries under new names. `old_names` maps each new name to the present one."""
        table = self.derive({new: self.entries[old] for new, old in old_names.items()}, tree)
        if all(new == old for new, old in old_names.items()):
            return table
        renamed = {new: self.lineage.renamed.get(old, old) for new, old in old_names.items()}
        return replace(table, lineage=replace(self._lineage_of_view(), renamed=renamed))

    def subset(self, names: Iterable[str], tree: Any = msgspec.UNSET) -> "TensorTable":
        return self.derive({name: self.entries[name] for name in names}, tree)

    def with_tensors(self, tensors: Mapping[str, Entry]) -> "TensorTable":
        """The table of a flat view with other tensors, which may be from other files."""
        table = replace(self.derive({}), entries=tensors, read_ahead=None)
        if not table.shards():
            table.index.shards = self._shard_indexes()
        return table

    def _shard_indexes(self) -> tuple[Index, ...]:
        """The shards' formats and metadata, to be kept by a view whose entries may not lead to the shards."""
        return self.index.shards or tuple(Index(each.format, {}, each.metadata) for each in self.indexes()[1:])

    @property
    def has_files(self) -> bool:
        """Whether there may be a config. A checkpoint that was made from a mapping or from bytes has none at first."""
        return self.files.origin.location is not None or self.files.new_config is not None

    @property
    def may_change_config(self) -> bool:
        """Whether the config may differ from the stored one. This reads nothing."""
        return self.files.new_config is not None or self.lineage != Lineage()

    def fit(self) -> Fit | None:
        """The config as it is for these tensors. `None` if there is no config."""
        if (config := self.files.config) is None:
            return None
        described, renamed = self.lineage.described, self.lineage.renamed
        if described is None:
            return Fit(config, self.lineage.problem)
        fit = fitted(config, dict.fromkeys(described), {name: renamed.get(name, name) for name in self.entries})
        return Fit(fit.config, self.lineage.problem or fit.problem)

    def settled(self) -> "TensorTable":
        """The same table with its config fitted, so that later views start from these tensors."""
        if self.lineage.described is None or self.index.components:  # whose configs are fitted when each is taken
            return self
        fit = self.fit()
        files = self.files.changed(Changes({}, fit.config)) if fit and fit.config != self.files.config else self.files
        return replace(self, files=files, lineage=Lineage(problem=fit.problem if fit else None))

    def model(self, metadata: Mapping[str, Any]) -> Model:
        """The input of a transformation. A table of a mapping has the files that lie beside its tensors."""
        records, files = self.records(), self.settled().files
        if files.origin.location is None:
            files = dataclasses.replace(files, origin=Origin(records=records.values()))
        in_shards = {key: value for shard in self._shard_indexes() for key, value in shard.metadata.items()}
        return Model(records, files, {**in_shards, **metadata})

    def transformed(self, changes: Changes) -> "TensorTable":
        """The table of a transformation's result."""
        settled, table = self.settled(), self.derive(changes.records)
        table.index.shards = tuple(
            replace(shard, metadata={k: v for k, v in shard.metadata.items() if k not in changes.dropped_metadata})
            for shard in self._shard_indexes()
        )
        files = settled.files.changed(changes if self.has_files else changes._replace(config=None))
        return replace(table, files=files, lineage=settled.lineage)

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
        self,
        framework: Framework,
        dtype: Any = None,
        progress: bool = False,
        group: "Group | None" = None,
        copy: bool = True,
    ) -> dict[str, Any]:
        """Read all the tensors in one plan."""
        return dict(
            zip(self.entries, materialize.read(self.read_spec(framework, dtype), progress, group=group, copy=copy))
        )
