"""A checkpoint as a read-only mapping."""

import copy
import json
import operator
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

import msgspec

from lazyckpt._base.errors import CheckpointError, blame
from lazyckpt._base.sizes import parse_size
from lazyckpt._base.threads import run_parallel
from lazyckpt._base.warnings import warn
from lazyckpt._checkpoint.patterns import Pattern, UnknownName, matching
from lazyckpt._checkpoint.table import Lineage, Provenance, TensorTable
from lazyckpt._distributed import joining
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.opening import open_source
from lazyckpt._frameworks.registry import get_framework, torch_module
from lazyckpt._index.records import Index, Record
from lazyckpt._model.config import with_fields
from lazyckpt._model.files import Changes, Model
from lazyckpt._storage.location import Location
from lazyckpt._storage.state import OpenState, Stats
from lazyckpt._tensor import materialize
from lazyckpt._tensor.given import as_lazy
from lazyckpt._tensor.tensor import LazyTensor, view_of
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._weights.deltas.versions import version_of_folder

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

    from lazyckpt._modules.load_into import LoadResult
    from lazyckpt._modules.offload.hooks import Offloaded

C = TypeVar("C", bound="Checkpoint")


class Checkpoint(Mapping[str, LazyTensor]):
    """Names to lazy tensors, in the saved order. `lazyckpt.open` gives one.

    `Checkpoint(mapping)` makes one from lazy tensors of any files, and from copies of tensors in memory.
    """

    #: The format's name, or `None` for one made from a mapping.
    format: str | None
    #: The format's own metadata.
    metadata: dict[str, Any]
    _version: int | None = None  # to which deltas have brought it

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.format = None
        self.metadata = {}
        self._table = TensorTable(_lazy_entries(tensors), Index("", {}))
        self._tree: Any = msgspec.UNSET

    def __getitem__(self, name: str) -> LazyTensor:
        return self._table.tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.entries)

    def __len__(self) -> int:
        return len(self._table.entries)

    def __contains__(self, name: object) -> bool:
        return name in self._table.entries

    def items(self) -> ItemsView[str, LazyTensor]:
        return _Items(self)

    def values(self) -> ValuesView[LazyTensor]:
        return _Values(self)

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
        return sum(tensor.nbytes for tensor in self._table.tensors())

    @property
    def config(self) -> dict[str, Any] | None:
        """A copy of the model's config as this view has it, from the `config.json` beside the weights.

        It is `None` if there is no such file, and also, with a warning, if the view's tensors do not fit it.
        """
        fit = self._table.fit()
        if fit is not None and fit.problem is not None:
            warn(f"config.json is left out, since it does not fit the tensors: {fit.problem}", stacklevel=2)
        return None if fit is None or fit.problem else copy.deepcopy(dict(fit.config))

    @property
    def globals(self) -> tuple[str, ...]:
        """The dotted names that the checkpoint's pickles refer to. None of them was imported."""
        return tuple(dict.fromkeys(name for index in self._table.indexes() for name in index.globals))

    @property
    def stats(self) -> Stats:
        """The requests made and the bytes read so far, by this checkpoint and all views of its files."""
        if self._table.provenance.open_state is not None:
            return self._table.provenance.open_state.stats
        open_states = {source.open_state for tensor in self._table.tensors() for source in tensor._record.sources()}
        counts = [open_state.stats for open_state in open_states]
        return Stats(sum(each.requests for each in counts), sum(each.bytes_read for each in counts))

    @property
    def tree(self) -> Any:
        """The saved structure, with lazy tensors for leaves. A flat dict where there is no other."""
        if self._tree is msgspec.UNSET:
            self._tree = dict(self.items()) if self._table.index.tree is msgspec.UNSET else self._lazy_tree()
        return self._tree

    def _lazy_tree(self) -> Any:
        names = {entry: name for name, entry in reversed(list(self._table.entries.items()))}

        def lazy(leaf: Any) -> Any:
            if not isinstance(leaf, Record):
                return leaf
            return LazyTensor(leaf, names.get(leaf, "(unnamed)"), None, self._table.read_ahead)

        with blame(self._table.provenance.name):
            return Rebuilder(lazy, keys=True, limits=self._table.provenance.limits)(self._table.index.tree)

    def select(self, *patterns: Pattern, exclude: Pattern | Iterable[Pattern] = ()) -> Self:
        """The tensors that match any pattern (all, if none is given) and none in `exclude`.

        `*` crosses dots, `{0..15}` is a range of numbers and `{q,k}` a choice. A compiled regular
        expression is searched for. A pattern that selects nothing is a `KeyError`.
        """
        table = self._table
        chosen: set[str] = set() if patterns else set(table.entries)
        for pattern in patterns:
            if not (found := matching(pattern, table.entries)):
                text = getattr(pattern, "pattern", pattern)
                raise UnknownName(text, f"no name in {table.provenance.name} matches {text!r}", table.entries)
            chosen |= found
        for pattern in exclude if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]:
            chosen -= matching(pattern, table.entries)
        return with_table(self, table.derive({name: entry for name, entry in table.entries.items() if name in chosen}))

    def under(self, prefix: str) -> Self:
        """The tensors below a prefix of whole name components, with the prefix stripped.

        A pipeline's component becomes a model by itself, with its own config.
        """
        table = self._table.under(str(prefix).removesuffix("."))
        view = with_table(self, table)
        if self._table.index.components and not table.index.components:
            view.format, view.metadata = table.index.format, dict(table.index.metadata)
        return view

    def rename(self, function: Callable[[str], str | None]) -> Self:
        """The same tensors under the names that `function` gives. `None` drops one."""
        origins: dict[str, str] = {}
        for name in self._table.entries:
            new = function(name)
            if new is not None and not isinstance(new, str):
                raise TypeError(f"the new name for {name!r} is a {type(new).__name__}, not text or None")
            if new is not None and origins.setdefault(new, name) != name:
                raise ValueError(f"both {origins[new]!r} and {name!r} would be renamed to {new!r}")
        return with_table(self, self._table.renamed(origins))

    def replace(self, tensors: Mapping[str, Any] | None = None, *, config: Mapping[str, Any] | None = None) -> Self:
        """A view with these tensors added or replaced, and these fields of the config changed.

        A tensor may be lazy or in memory, in which case it is copied. `None` removes one. A field of a nested config
        has a dotted name. With `config`, even an empty one, the result's config is taken to fit its tensors.
        """
        table = self._table
        if tensors:
            removed = {name for name, tensor in tensors.items() if tensor is None}
            for name in removed - table.entries.keys():
                raise UnknownName(name, f"{table.provenance.name} has no tensor {name!r} to remove", table.entries)
            given = _lazy_entries({name: tensor for name, tensor in tensors.items() if name not in removed})
            table = table.with_tensors({n: e for n, e in {**table.entries, **given}.items() if n not in removed})
        else:
            table = table.derive(table.entries, table.index.tree)
        if config is not None:
            if not isinstance(config, Mapping):
                raise TypeError(f"config is a dict of the fields to change, not a {type(config).__name__}")
            fit = table.fit()
            changed = json.loads(json.dumps(with_fields(fit.config if fit else {}, config)))
            files = table.files.changed(Changes({}, changed or None))
            table = msgspec.structs.replace(table, files=files, lineage=Lineage())
        return with_table(self, table)

    def dequantize(self, dtype: Any = "bfloat16", *, config: Any = None) -> Self:
        """The unquantized model: its quantized weights as `dtype`, its other tensors as they are, and no scales.

        The scheme comes from the `config.json` beside the weights, or from `config`: a model's config or just its
        `quantization_config`, as a dict or as a path. One that is not known is an error.
        """
        from lazyckpt._weights.dequantize import dequantized

        table = self._table
        with blame(table.provenance.name):
            open_state = table.provenance.open_state or OpenState()
            return transformed(self, dequantized(model_of(self), dtype, config, open_state))

    def merge_lora(self, adapter: Any, *, scale: float = 1.0, config: Any = None) -> Self:
        """The model with a LoRA adapter merged in. `adapter` is a `Checkpoint`, or anything that `open` takes.

        `scale` multiplies the adapter's own scaling. `config` stands in for its `adapter_config.json`.
        """
        from lazyckpt._weights.lora.merging import merged

        table = self._table
        open_state = table.provenance.open_state or OpenState()
        if not isinstance(adapter, Mapping):  # its files share this checkpoint's options, and close with it
            adapter = self._open_beside(adapter, open_state)
        elif not isinstance(adapter, Checkpoint):
            adapter = Checkpoint(adapter)
        with blame(adapter._table.provenance.name):
            return transformed(self, merged(model_of(self), model_of(adapter), scale, config, open_state))

    def apply_delta(self, *deltas: Any, base_version: int | None = None) -> Self:
        """The checkpoint after these deltas, in order: slime's folders, or vLLM's sparse patches.

        Each is a `Checkpoint`, or anything that `open` takes. Their version numbers are checked now, and a tensor's
        checksums whenever all of it is read. `base_version` says which version this checkpoint is.
        """
        from lazyckpt._weights.deltas.chain import OpenedDelta, with_deltas

        open_state = self._table.provenance.open_state or OpenState()

        def opened(delta: Any) -> OpenedDelta:
            if isinstance(delta, list | tuple):
                raise TypeError("each delta is an argument of its own; write apply_delta(*deltas)")
            delta = delta if isinstance(delta, Checkpoint) else self._open_beside(delta, open_state)
            return OpenedDelta(delta._table.provenance.name, delta._table.records(), delta.metadata)

        version = version_of(self) if base_version is None else operator.index(base_version)
        records, version = with_deltas(self._table.records(), version, run_parallel(opened, deltas, CONCURRENT_FILES))
        view = transformed(self, Changes(records))
        view._version = version
        return view

    def _open_beside(self, source: Any, open_state: OpenState) -> "Checkpoint":
        target, index = open_source(source, open_state, self._table.provenance.limits)
        return from_index(index, Provenance(target.name, location=location_in(target, index)))

    @overload
    def load(
        self,
        framework: Literal["numpy", "np"] = ...,
        *,
        device: Any = ...,
        dtype: Any = ...,
        progress: bool = ...,
        group: Any = ...,
        copy: bool = ...,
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
        copy: bool = ...,
    ) -> "dict[str, Tensor]": ...
    @overload
    def load(
        self,
        framework: str,
        *,
        device: Any = ...,
        dtype: Any = ...,
        progress: bool = ...,
        group: Any = ...,
        copy: bool = ...,
    ) -> dict[str, Any]: ...
    def load(
        self,
        framework: str = "numpy",
        *,
        device: Any = None,
        dtype: Any = None,
        progress: bool = False,
        group: Any = None,
        copy: bool = True,
    ) -> dict[str, Any]:
        """Read all the tensors in one plan, each into memory of its own. Tied tensors stay tied.

        A single `dtype` casts weights: the floats of 16 bits or more, but not an optimizer's `step`, nor a quantized
        weight's codes and scales. `dtype(name, tensor)` chooses for each.
        `device` is one device, a function of the name, or a map from prefixes of names to devices.
        All ranks of the torch process `group` make the call, and each fetches a share for the others.
        With `copy=False`, results are maps of a local file where they can be: private for torch, read-only for numpy.
        """
        with joining(group) as ranks:
            return self._table.load(get_framework(framework, device), dtype, progress, ranks, copy)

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
            list(self), self._table.read_spec(get_framework(framework, device), dtype), parse_size(max_memory)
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

        saved_tree = None if self._table.index.tree is msgspec.UNSET else self._table.index.tree
        with joining(group) as ranks, blame(self._table.provenance.name):
            return load_into(self, saved_tree, lambda: self.tree, module, strict, device, dtype, progress, ranks)

    def offload(
        self, module: Any, *, max_memory: int | str, device: Any = None, dtype: Any = None, strict: bool = True
    ) -> "Offloaded":
        """Make a `torch.nn.Module` read its weights as it runs, and hold no more than `max_memory` of them.

        The weights are frozen, and gradients pass through them. The other arguments are those of `load_into`. The
        result is a context manager, and its `remove()` leaves the weights on the meta device.
        """
        torch_module()
        from lazyckpt._modules.offload.hooks import offload

        saved_tree = None if self._table.index.tree is msgspec.UNSET else self._table.index.tree
        with blame(self._table.provenance.name):
            return offload(self, saved_tree, lambda: self.tree, module, parse_size(max_memory), strict, device, dtype)

    def close(self) -> None:
        """Close the files, if this is the checkpoint that `open` returned. Arrays stay valid."""
        if self._table.is_whole and self._table.provenance.open_state is not None:
            self._table.provenance.open_state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tree": msgspec.UNSET}

    def __repr__(self) -> str:
        origin = f" {self._table.provenance.name!r}, {self.format}," if self.format else ""
        return f"<Checkpoint{origin} {len(self):,} tensor{'' if len(self) == 1 else 's'}>"

    def _repr_html_(self) -> str:
        from lazyckpt._checkpoint.summary import overview
        from lazyckpt._display.notebook import render_failure, render_overview

        try:
            return render_overview(overview(self._table, self.metadata))
        except (CheckpointError, OSError) as error:  # a shard is missing or damaged
            return render_failure(repr(self), error)


class _Items(ItemsView[str, LazyTensor]):
    _mapping: Checkpoint

    def __iter__(self) -> Iterator[tuple[str, LazyTensor]]:
        return zip(self._mapping, self._mapping._table.tensors())


class _Values(ValuesView[LazyTensor]):
    _mapping: Checkpoint

    def __iter__(self) -> Iterator[LazyTensor]:
        return self._mapping._table.tensors()


def _lazy_entries(tensors: Mapping[str, Any]) -> dict[str, LazyTensor]:
    for name in tensors:
        if not isinstance(name, str):
            raise TypeError(f"expected names and tensors, but the name {name!r} is a {type(name).__name__}")
    return dict(zip(tensors, as_lazy(tensors.items())))


def table_of(checkpoint: Checkpoint) -> TensorTable:
    return checkpoint._table


def with_table(checkpoint: C, table: TensorTable) -> C:
    """A view with the checkpoint's format and metadata, and a table that was derived from the checkpoint's."""
    view = copy.copy(checkpoint)
    view._table, view._tree, view.metadata = table, msgspec.UNSET, dict(checkpoint.metadata)
    return view


def version_of(checkpoint: Checkpoint) -> int | None:
    """A checkpoint's version in a chain of deltas, if those applied to it or the name of its folder tell."""
    return version_of_folder(checkpoint._table.provenance.name) if checkpoint._version is None else checkpoint._version


def model_of(checkpoint: Checkpoint) -> Model:
    """The tensors, files and metadata that a transformation is given."""
    return checkpoint._table.model(checkpoint.metadata)


def transformed(checkpoint: C, changes: Changes) -> C:
    """The view that a transformation's result describes."""
    view = with_table(checkpoint, checkpoint._table.transformed(changes))
    view.metadata = {key: value for key, value in view.metadata.items() if key not in changes.dropped_metadata}
    return view


def location_in(target: object, index: Index) -> Location | None:
    """The file or folder beside or within which an opened source has its companion files."""
    return index.folder or (target if isinstance(target, Location) else None)


def from_index(index: Index, provenance: Provenance) -> Checkpoint:
    """The checkpoint of a file or folder that has been opened."""
    checkpoint = Checkpoint({})
    checkpoint._table = TensorTable.of_index(index, provenance)
    checkpoint.format, checkpoint.metadata = index.format, index.metadata
    return checkpoint
