"""Orbax: a tree that `_METADATA` describes, whose leaves are zarr arrays, in folders or in an OCDBT database."""

from collections.abc import Mapping
from typing import Any

import msgspec

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import FormatError, blame, require
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.threads import Lock, run_parallel
from lazyckpt._formats import text
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.orbax.ocdbt import MANIFEST, OcdbtLookup
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import path_within
from lazyckpt._formats.zarr.lookup import ChunkLookup, FolderLookup
from lazyckpt._index.encodings.unreadable import unreadable
from lazyckpt._index.records import Blob, Index
from lazyckpt._storage.location import Location
from lazyckpt._tree.names import name_leaves

_TREE, _ABOUT, _STRINGS = "_METADATA", "_CHECKPOINT_METADATA", "_strings.json"
_SEQUENCE = 1  # the type of a key that is a position in a list
_EMPTY: dict[str, type] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple, "NamedTuple": tuple}


class _TreeKey(msgspec.Struct):
    key: str | int
    key_type: int


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _TreeEntry(msgspec.Struct):
    key_metadata: list[_TreeKey]
    value_metadata: _Value

    @property
    def name(self) -> str:
        """The name of the leaf's array."""
        return ".".join(str(each.key) for each in self.key_metadata)


class _Tree(msgspec.Struct):
    tree_metadata: dict[str, _TreeEntry]
    use_ocdbt: bool | None = None
    use_zarr3: bool | None = False
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


def matches_folder(folder: Location, listing: Mapping[str, Location] | None) -> bool:
    return FolderLookup(folder).find(_TREE) is not None if listing is None else _TREE in listing


def matches(probe: Probe) -> bool:
    """Whether the file is `_METADATA`, which stands for its folder."""
    return probe.source.location is not None and probe.source.location.basename == _TREE


def read_index(probe: Probe) -> Index:
    assert probe.source.location is not None
    return read_folder(probe.source.location.parent(), None, probe.limits)


def read_folder(folder: Location, listing: Mapping[str, Location] | None, limits: Limits) -> Index:
    require("zarr", "orbax")
    return _OrbaxReader(folder, limits).index()


class _OrbaxReader:
    def __init__(self, folder: Location, limits: Limits) -> None:
        self._limits = limits
        self._budget = Budget(limits)
        self._lock = Lock()
        self._files = FolderLookup(folder)
        if (blob := self._files.find(_TREE)) is None:
            raise FormatError(f"it has no {_TREE}")
        self._nothing = Blob(blob.source, 0, 0)
        self._tree: _Tree = self._json(blob, _Tree, f"{_TREE} of Orbax")
        self._arrays: ChunkLookup = self._files
        if self._tree.use_ocdbt is not False and (manifest := self._files.find(MANIFEST)):
            self._arrays = OcdbtLookup(manifest.source, self._budget)
        elif self._tree.use_ocdbt:
            raise FormatError(f"it has no {MANIFEST}; the save did not finish, or the copy is incomplete")

    def index(self) -> Index:
        leaves = list(self._tree.tree_metadata.values())
        enforce(self._limits, "max_tensors", len(leaves), "the number of tensors")
        has_text = any(leaf.value_metadata.value_type == "string" for leaf in leaves)
        strings = self._optional(_STRINGS) if has_text else {}
        workers = CONCURRENT_FILES if self._arrays is self._files and self._nothing.source.costs.remote else 1
        tree = _nested(leaves, run_parallel(lambda leaf: self._value(leaf, strings), leaves, workers), self._limits)
        metadata = self._optional(_ABOUT)
        if self._tree.custom_metadata:
            metadata["custom_metadata"] = self._tree.custom_metadata
        return Index("orbax", name_leaves(tree, self._limits), text.within_depth(metadata, self._limits), tree=tree)

    def _value(self, leaf: _TreeEntry, strings: dict[str, Any]) -> Any:
        from lazyckpt._formats.zarr.chunks import array_leaf

        name, kind = leaf.name, leaf.value_metadata.value_type
        if kind in _EMPTY:
            return _EMPTY[kind]()
        if kind == "string" and isinstance(strings.get(name), str):
            return strings[name]
        if leaf.value_metadata.skip_deserialize:
            reason = "an early version of Orbax put it in the file `checkpoint`; open that file itself"
            return unreadable(reason, (), self._nothing, kind[:40])
        with blame(None, name):
            path = f"{path_within(name) if self._arrays is self._files else name}/"
            key = path + ("zarr.json" if self._tree.use_zarr3 else ".zarray")
            if (blob := self._arrays.find(key)) is None:
                reason = f"{_TREE} names it, but {_STRINGS if kind == 'string' else key} does not have it"
                return unreadable(reason, (), self._nothing, kind[:40])
            document = self._json(blob, dict[str, Any], "zarr document")
            lookup = _Complete(self._arrays) if self._tree.store_array_data_equal_to_fill_value else self._arrays
            return array_leaf(lookup, path, document, {}, blob, self._limits)

    def _optional(self, name: str) -> dict[str, Any]:
        blob = self._files.find(name)
        return {} if blob is None else self._json(blob, dict[str, Any], name)

    def _json(self, blob: Blob, schema: Any, what: str) -> Any:
        enforce(self._limits, "max_file_bytes", blob.size, f"the size of the {what}")
        with self._lock:
            self._budget.hold(blob.size)
        return text.decode_json(bytes(blob.source.read(blob.locate(), blob.size)), schema, what)


class _Complete:
    """The lookup for a checkpoint that was saved with every chunk, where an absent chunk is lost and not zeros."""

    def __init__(self, lookup: ChunkLookup) -> None:
        self._lookup = lookup

    def find(self, key: str) -> Blob:
        if (blob := self._lookup.find(key)) is None:
            raise FormatError(f"the chunk {key} is missing; the save did not finish, or the copy is incomplete")
        return blob

    def confirm(self, key: str, document: Blob) -> None:
        self._lookup.confirm(key, document)


class _PartialNode(dict[Any, Any]):
    is_list = False


def _nested(leaves: list[_TreeEntry], values: list[Any], limits: Limits) -> Any:
    """The tree that Orbax restores when it is given no target: dicts, and lists for every kind of sequence."""
    top = _PartialNode()
    for leaf, value in zip(leaves, values):
        enforce(limits, "max_depth", len(leaf.key_metadata), "the depth of nesting")
        parent, key = top, ""
        for each in leaf.key_metadata:
            parent = parent.setdefault(key, _PartialNode())
            if not isinstance(parent, _PartialNode):
                break
            parent.is_list, key = each.key_type == _SEQUENCE, str(each.key)
        if not isinstance(parent, _PartialNode) or key in parent:
            raise FormatError(f"{_TREE} has two values at {leaf.name[:200]!r}")
        parent[key] = value
    return _finished(top.get("", {}))


def _finished(node: Any) -> Any:
    if not isinstance(node, _PartialNode):
        return node
    items, positions = {key: _finished(item) for key, item in node.items()}, list(map(str, range(len(node))))
    return [items[at] for at in positions] if node.is_list and items.keys() == set(positions) else items
