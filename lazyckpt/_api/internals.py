"""What the stages above may know of a `Checkpoint` or a `LazyTensor`, beyond what its users may."""

from collections.abc import Iterable, Mapping
from typing import Any

from lazyckpt._api import bulk
from lazyckpt._api.checkpoint import Checkpoint, Provenance
from lazyckpt._api.tensor import LazyTensor, record_of, view_of
from lazyckpt._display.overview import Overview, foreign_names_in
from lazyckpt._formats.sharded import shards_in
from lazyckpt._frameworks.base import Framework
from lazyckpt._index.records import Deferred, Index

__all__ = [
    "foreign_names",
    "index_of",
    "is_whole",
    "load_with",
    "local_entries",
    "overview",
    "part_of",
    "provenance_of",
    "quantization",
    "record_of",
    "shards_of",
    "view_of",
    "with_tensors",
]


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
    return dict(zip(checkpoint, bulk.read(checkpoint._wanted(framework))))


def overview(checkpoint: Checkpoint) -> Overview:
    return checkpoint._overview()


def quantization(checkpoint: Checkpoint) -> str | None:
    """How it is quantized, in a few words. It reads a config only if the tensors look quantized."""
    return checkpoint._quantization()


def foreign_names(checkpoint: Checkpoint) -> list[str]:
    return foreign_names_in(checkpoint._indexes())
