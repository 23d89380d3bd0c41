"""A checkpoint as a read-only mapping."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from itertools import repeat
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import msgspec
from msgspec.structs import replace

from lazyckpt._base.errors import CheckpointError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._base.sizes import parse_size
from lazyckpt._base.threads import run_parallel
from lazyckpt._checkpoint.patterns import Pattern, UnknownName, matching
from lazyckpt._distributed import joining
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.opening import open_source
from lazyckpt._formats.sharded import shards_in
from lazyckpt._frameworks.base import Framework
from lazyckpt._frameworks.registry import get_framework, torch_module
from lazyckpt._index.encodings.tiles import as_record
from lazyckpt._index.records import Deferred, Index, Pending, Record
from lazyckpt._index.view import View
from lazyckpt._storage.location import Location
from lazyckpt._storage.state import OpenState, Stats
from lazyckpt._tensor import materialize
from lazyckpt._tensor.read_ahead import ReadAhead
from lazyckpt._tensor.tensor import LazyTensor, view_of
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.names import subtrees, unique
from lazyckpt._tree.nodes import children

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

    from lazyckpt._display.overview import Overview
    from lazyckpt._modules.load_into import LoadResult
    from lazyckpt._modules.offload.hooks import Offloaded

Entry = Record | Pending | LazyTensor


class Provenance(msgspec.Struct, frozen=True):
    """Where a checkpoint came from. One that was made from a mapping has the defaults."""

    name: str = "the checkpoint"
    limits: Limits = Limits()
    open_state: OpenState | None = None
    #: The file or folder that was opened, or the first of a list of shards. Bytes and file objects have none.
    location: Location | None = None


class Checkpoint(Mapping[str, LazyTensor]):
    """Names to lazy tensors, in the saved order. `lazyckpt.open` gives one.

    `Checkpoint(mapping)` makes one from lazy tensors of any files.
    """

    #: The format's name, or `None` for one made from a mapping.
    format: str | None
    #: The format's own metadata.
    metadata: dict[str, Any]

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self._entries: Mapping[str, Entry] = dict(tensors.items())
        for name, tensor in self._entries.items():
            if not isinstance(name, str) or not isinstance(tensor, LazyTensor):
                raise TypeError(f"expected names and lazy tensors, but {name!r} is a {type(tensor).__name__}")
        self.format = None
        self.metadata = {}
        self._provenance = Provenance()
        self._index = Index("", {})
        self._tree: Any = msgspec.UNSET
        self._is_root = False
        self._read_ahead: ReadAhead | None = None

    @classmethod
    def _opened(cls, index: Index, provenance: Provenance) -> Self:
        self = cls({})
        self._entries, self._index = index.records, replace(index, records={})
        self.format, self.metadata = index.format, index.metadata
        self._provenance, self._is_root = provenance, True
        open_state = provenance.open_state
        if open_state is not None and open_state.is_remote and open_state.read_ahead:
            self._read_ahead = ReadAhead(self._entries, open_state)
        return self

    def _derive(self, entries: Mapping[str, Entry], saved_tree: Any = msgspec.UNSET) -> Self:
        view = copy.copy(self)
        view._entries, view._is_root = entries, False
        view._index = replace(self._index, tree=saved_tree, checksums=(), remarks=())
        if self._read_ahead is not None:
            view._read_ahead = self._read_ahead.over(entries)
        return view

    @property
    def _saved_tree(self) -> Any:
        return self._index.tree

    def __getitem__(self, name: str) -> LazyTensor:
        entry = self._entries.get(name)
        if type(entry) is Record:
            return LazyTensor(entry, name, None, self._read_ahead)
        if entry is None:
            raise UnknownName(name, f"{self._provenance.name} has no tensor {name!r}", self._entries)
        if isinstance(entry, Pending):
            return LazyTensor(entry.group.record(entry.name), name, None, self._read_ahead)
        return entry if isinstance(entry, LazyTensor) else LazyTensor(entry, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def items(self) -> ItemsView[str, LazyTensor]:
        return _Items(self)

    def values(self) -> ValuesView[LazyTensor]:
        return _Values(self)

    def _tensors(self) -> Iterator[LazyTensor]:
        if (records := self._records()) is not None:
            return map(LazyTensor, records, self._entries, repeat(None), repeat(self._read_ahead))
        return map(self.__getitem__, self._entries)

    def _records(self) -> Collection[Record] | None:
        """Those of its tensors, unless it was made from lazy tensors, which may be slices."""
        entries: Collection[Any] = self._entries.values()
        kinds = set(map(type, entries))
        if Pending in kinds:
            self._indexes()
            entries = [entry.group.record(entry.name) if type(entry) is Pending else entry for entry in entries]
        return entries if kinds <= {Record, Pending} else None

    def _wanted(self, framework: Framework, dtype: Any = None) -> materialize.ReadSpec:
        records = self._records()
        views = None if records is None else View.all_whole(records, self._entries)
        return materialize.wanted(self.items(), framework, dtype, views)

    def _indexes(self) -> list[Index]:
        """Its own and those of its shards, which are read concurrently the first time."""
        return [self._index, *run_parallel(lambda shard: shard.prepare(), shards_in(self._entries), CONCURRENT_FILES)]

    def __eq__(self, other: object) -> bool:
        """Whether a mapping of lazy tensors has the same names, shapes and values, in any order."""
        if not isinstance(other, Mapping):
            return NotImplemented
        if self.keys() != other.keys():
            return False
        theirs = dict(other.items())
        if not all(isinstance(tensor, LazyTensor) for tensor in theirs.values()):
            raise TypeError("== compares lazy tensors; for a checkpoint and arrays in memory, use lazyckpt.diff")
        from lazyckpt._engine.comparison import are_equal

        return are_equal([(view_of(tensor), view_of(theirs[name])) for name, tensor in self.items()])

    __hash__ = object.__hash__

    @property
    def nbytes(self) -> int:
        """The sum of the tensors' `nbytes`."""
        return sum(tensor.nbytes for tensor in self._tensors())

    @property
    def globals(self) -> tuple[str, ...]:
        """The dotted names that its pickles refer to. None of them was imported."""
        return tuple(dict.fromkeys(name for index in self._indexes() for name in index.globals))

    @property
    def stats(self) -> Stats:
        """The requests made and the bytes read so far, by this checkpoint and all views of its files."""
        if self._provenance.open_state is not None:
            return self._provenance.open_state.stats
        open_states = {source.open_state for tensor in self._tensors() for source in tensor._record.sources()}
        counts = [open_state.stats for open_state in open_states]
        return Stats(sum(each.requests for each in counts), sum(each.bytes_read for each in counts))

    @property
    def tree(self) -> Any:
        """The saved structure, with lazy tensors for leaves. A flat dict where there is no other."""
        if self._tree is msgspec.UNSET:
            self._tree = dict(self.items()) if self._saved_tree is msgspec.UNSET else self._lazy_tree()
        return self._tree

    def _lazy_tree(self) -> Any:
        names = {entry: name for name, entry in reversed(list(self._entries.items()))}

        def lazy(leaf: Any) -> Any:
            if not isinstance(leaf, Record):
                return leaf
            return LazyTensor(leaf, names.get(leaf, "(unnamed)"), None, self._read_ahead)

        with blame(self._provenance.name):
            return Rebuilder(lazy, keys=True, limits=self._provenance.limits)(self._saved_tree)

    def select(self, *patterns: Pattern, exclude: Pattern | Iterable[Pattern] = ()) -> Self:
        """The tensors that match any pattern (all, if none is given) and none in `exclude`.

        `*` crosses dots, `{0..15}` is a range of numbers and `{q,k}` a choice. A compiled regular
        expression is searched for. A pattern that selects nothing is a `KeyError`.
        """
        chosen: set[str] = set() if patterns else set(self._entries)
        for pattern in patterns:
            if not (found := matching(pattern, self._entries)):
                text = getattr(pattern, "pattern", pattern)
                raise UnknownName(text, f"no name in {self._provenance.name} matches {text!r}", self._entries)
            chosen |= found
        for pattern in exclude if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]:
            chosen -= matching(pattern, self._entries)
        return self._derive({name: entry for name, entry in self._entries.items() if name in chosen})

    def under(self, prefix: str) -> Self:
        """What lies below whole components of the names, with those stripped."""
        prefix = str(prefix).removesuffix(".")
        if not prefix:
            return self._derive(self._entries, self._saved_tree)
        heads = (prefix + ".", prefix.removesuffix("/") + "/")
        start = next((head for head in heads if any(name.startswith(head) for name in self._entries)), heads[0])
        entries = {name[len(start) :]: entry for name, entry in self._entries.items() if name.startswith(start)}
        trees = [] if self._saved_tree is msgspec.UNSET else subtrees(self._saved_tree, prefix)
        if not entries and not trees:
            raise UnknownName(prefix, f"{self._provenance.name} has nothing under {prefix!r}", self._entries)
        return self._derive(entries, _merged(trees) if trees else msgspec.UNSET)

    def rename(self, function: Callable[[str], str | None]) -> Self:
        """The same tensors under the names that `function` gives. `None` drops one."""
        origins: dict[str, str] = {}
        for name in self._entries:
            new = function(name)
            if new is not None and not isinstance(new, str):
                raise TypeError(f"the new name for {name!r} is a {type(new).__name__}, not text or None")
            if new is not None and origins.setdefault(new, name) != name:
                raise ValueError(f"both {origins[new]!r} and {name!r} would be renamed to {new!r}")
        return self._derive({new: self._entries[name] for new, name in origins.items()})

    def dequantize(self, dtype: Any = "bfloat16", *, config: Any = None) -> Self:
        """The unquantized model: its quantized weights as `dtype`, its other tensors as they are, and no scales.

        The scheme comes from the `config.json` beside the weights, or from `config`: a model's config or just its
        `quantization_config`, as a dict or as a path. One that is not known is an error.
        """
        from lazyckpt._weights.dequantize import dequantized

        with blame(self._provenance.name):
            return self._computed(dequantized(self._named_records(), dtype, config, self._open_state()))

    def merge_lora(self, adapter: Any, *, scale: float = 1.0, config: Any = None) -> Self:
        """The model with a PEFT adapter merged in. `adapter` is a `Checkpoint`, or anything that `open` takes.

        `scale` multiplies the adapter's own scaling. `config` stands in for its `adapter_config.json`.
        """
        from lazyckpt._weights.lora.merging import merged

        open_state = self._open_state()
        if not isinstance(adapter, Mapping):  # its files share this checkpoint's options, and close with it
            target, index = open_source(adapter, open_state, self._provenance.limits)
            adapter = self._opened(index, Provenance(target.name))
        elif not isinstance(adapter, Checkpoint):
            adapter = Checkpoint(adapter)
        with blame(adapter._provenance.name):
            return self._computed(merged(self._named_records(), adapter._named_records(), scale, config, open_state))

    def _computed(self, records: Mapping[str, Record]) -> Self:
        """A view whose records no longer lead to the shards, so it keeps their indexes, for the metadata."""
        view = self._derive(records)
        view._index.shards = tuple(self._indexes()[1:]) or self._index.shards
        return view

    def _named_records(self) -> dict[str, Record]:
        """A record of just its own elements for each tensor, though it be a slice."""
        if (records := self._records()) is None:
            records = [as_record(view_of(tensor)) for tensor in self._tensors()]
        return dict(zip(self._entries, records))

    def _open_state(self) -> OpenState:
        return self._provenance.open_state or OpenState()

    def _quantization(self) -> str | None:
        from lazyckpt._weights.dequantize import describe

        return describe(self._named_records())

    @overload
    def load(
        self,
        framework: Literal["numpy", "np"] = ...,
        *,
        device: Any = ...,
        dtype: Any = ...,
        progress: bool = ...,
        group: Any = ...,
    ) -> "dict[str, ndarray]": ...
    @overload
    def load(
        self,
        framework: Literal["torch", "pt"],
        *,
        device: Any = ...,
        dtype: Any = ...,
        progress: bool = ...,
        group: Any = ...,
    ) -> "dict[str, Tensor]": ...
    @overload
    def load(
        self, framework: str, *, device: Any = ..., dtype: Any = ..., progress: bool = ..., group: Any = ...
    ) -> dict[str, Any]: ...
    def load(
        self,
        framework: str = "numpy",
        *,
        device: Any = None,
        dtype: Any = None,
        progress: bool = False,
        group: Any = None,
    ) -> dict[str, Any]:
        """All the tensors, in memory of their own, read in one plan. Tied tensors stay tied.

        A single `dtype` casts weights: the floats of 16 bits or more, but not an optimizer's `step`, nor a quantized
        weight's codes and scales. `dtype(name, tensor)` chooses for each.
        `device` is one device, a function of the name, or a map from prefixes of names to devices.
        All ranks of the torch process `group` make the call, and each fetches a share for the others.
        """
        with joining(group) as ranks:
            items = self._wanted(get_framework(framework, device), dtype)
            return dict(zip(self._entries, materialize.read(items, progress, group=ranks)))

    @overload
    def stream(
        self,
        framework: Literal["numpy", "np"] = ...,
        *,
        device: Any = ...,
        dtype: Any = ...,
        max_memory: int | str = ...,
    ) -> "Iterator[tuple[str, ndarray]]": ...
    @overload
    def stream(
        self, framework: Literal["torch", "pt"], *, device: Any = ..., dtype: Any = ..., max_memory: int | str = ...
    ) -> "Iterator[tuple[str, Tensor]]": ...
    @overload
    def stream(
        self, framework: str, *, device: Any = ..., dtype: Any = ..., max_memory: int | str = ...
    ) -> Iterator[tuple[str, Any]]: ...
    def stream(
        self, framework: str = "numpy", *, device: Any = None, dtype: Any = None, max_memory: int | str = "1GiB"
    ) -> Iterator[tuple[str, Any]]:
        """`(name, array)` pairs in order, read ahead within `max_memory`. A larger tensor is read alone."""
        return materialize.stream(
            list(self), self._wanted(get_framework(framework, device), dtype), parse_size(max_memory)
        )

    def load_into(
        self,
        module: Any,
        *,
        strict: bool = True,
        device: Any = None,
        dtype: Any = None,
        progress: bool = False,
        group: Any = None,
    ) -> "LoadResult":
        """Fill a `torch.nn.Module`, checking names and shapes first. Gives the names that did not match.

        Real tensors are filled in place. Meta tensors are replaced by new ones on `device`, of the module's
        type unless `dtype` says otherwise, and stay tied. Of a DTensor, only this rank's shard is read.
        All ranks of the torch process `group` make the call, and what several want is fetched by one.
        """
        torch_module()
        from lazyckpt._modules.load_into import load_into

        saved_tree = None if self._saved_tree is msgspec.UNSET else self._saved_tree
        with joining(group) as ranks, blame(self._provenance.name):
            return load_into(self, saved_tree, lambda: self.tree, module, strict, device, dtype, progress, ranks)

    def offload(
        self, module: Any, *, max_memory: int | str, device: Any = None, dtype: Any = None, strict: bool = True
    ) -> "Offloaded":
        """Make a `torch.nn.Module` read its weights as it runs, and hold no more than `max_memory` of them.

        It is for inference. The other arguments are those of `load_into`. The result is a context manager, and its
        `remove()` leaves the weights on the meta device.
        """
        torch_module()
        from lazyckpt._modules.offload.hooks import offload

        saved_tree = None if self._saved_tree is msgspec.UNSET else self._saved_tree
        with blame(self._provenance.name):
            return offload(self, saved_tree, lambda: self.tree, module, parse_size(max_memory), strict, device, dtype)

    def close(self) -> None:
        """Close the files, if this is the checkpoint that `open` returned. Arrays stay valid."""
        if self._is_root and self._provenance.open_state is not None:
            self._provenance.open_state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tree": msgspec.UNSET}

    def __repr__(self) -> str:
        origin = f" {self._provenance.name!r}, {self.format}," if self.format else ""
        return f"<Checkpoint{origin} {len(self):,} tensor{'' if len(self) == 1 else 's'}>"

    def _overview(self) -> "Overview":
        from lazyckpt._display.overview import summarise

        return summarise(
            self._provenance.name, dict(self.items()), self.metadata, self._indexes(), self._quantization()
        )

    def _repr_html_(self) -> str:
        from lazyckpt._display.notebook import render_failure, render_overview

        try:
            return render_overview(self._overview())
        except (CheckpointError, OSError) as error:  # a shard is missing or damaged
            return render_failure(repr(self), error)


class _Items(ItemsView[str, LazyTensor]):
    _mapping: Checkpoint

    def __iter__(self) -> Iterator[tuple[str, LazyTensor]]:
        return zip(self._mapping, self._mapping._tensors())


class _Values(ValuesView[LazyTensor]):
    _mapping: Checkpoint

    def __iter__(self) -> Iterator[LazyTensor]:
        return self._mapping._tensors()


def _merged(trees: Sequence[Any]) -> Any:
    if len(trees) == 1:
        return trees[0]
    merged: OrderedDict[str, Any] = OrderedDict()
    clashes: dict[str, int] = {}
    for tree in trees:
        for label, item in children(tree) or ():
            merged[unique(label, merged, clashes)] = item
    return merged


def provenance_of(checkpoint: Checkpoint) -> Provenance:
    """Its name, limits and open state, which it shares with all its views."""
    return checkpoint._provenance


def index_of(checkpoint: Checkpoint) -> Index:
    """What opening found, without the records. `tree` has records for leaves, and is `UNSET` for a flat checkpoint.

    A view has only its own part of the tree, and none of the checksums and remarks that are about whole files.
    """
    return checkpoint._index


def part_of(checkpoint: Checkpoint, names: Iterable[str], tree: Any) -> Checkpoint:
    """A view of some of its tensors. `tree` is their structure, in the form that `index_of` gives."""
    return checkpoint._derive({name: checkpoint._entries[name] for name in names}, tree)


def with_tensors(checkpoint: Checkpoint, tensors: Mapping[str, LazyTensor]) -> Checkpoint:
    """A flat view with the same metadata and other tensors."""
    view = checkpoint._derive({})
    view._entries, view._read_ahead = tensors, None
    return view


def shards_of(checkpoint: Checkpoint) -> list[Deferred]:
    """The files that hold its tensors, and whose own indexes are read on demand."""
    return shards_in(checkpoint._entries)


def local_entries(checkpoint: Checkpoint) -> Mapping[str, object]:
    """Its records by name, for reads that skip the `LazyTensor`. Empty if reads must be seen, to be read ahead of."""
    return checkpoint._entries if checkpoint._read_ahead is None else {}


def is_whole(checkpoint: Checkpoint) -> bool:
    """Whether it is what `open` returned, and not a view of that."""
    return checkpoint._is_root


def load_with(checkpoint: Checkpoint, framework: Framework) -> dict[str, Any]:
    """`Checkpoint.load`, for a framework that the caller has set up."""
    return dict(zip(checkpoint, materialize.read(checkpoint._wanted(framework))))
