"""zarr 2 and 3: a hierarchy of groups and arrays, each with a JSON document. Chunks are found when they are read."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from lazyckpt._base.errors import FormatError, LimitError, blame, require
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import Lock, run_parallel
from lazyckpt._formats import text
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.zarr.completeness import ALL_CHUNKS, MEMBERS, lost, without_notes
from lazyckpt._formats.zarr.lookup import FolderLookup, ZipLookup
from lazyckpt._index.records import Blob, Index
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source
from lazyckpt._tree.names import name_leaves

_VERSIONS = {"zarr.json": 3, ".zarray": 2, ".zgroup": 2}
_DOCUMENT = re.compile(r"(?:\A|[/\\])(?:zarr\.json|\.zarray|\.zgroup)\Z")
_ZIPPED_DOCUMENT = re.compile(rb"((?!__MACOSX/)[^/]*/)?(?:zarr\.json|\.zarray|\.zgroup)")


def matches_folder(folder: Location, listing: Mapping[str, Location] | None) -> bool:
    return any(FolderLookup(folder).find(name) if listing is None else name in listing for name in _VERSIONS)


def read_folder(folder: Location, listing: Mapping[str, Location] | None, limits: Limits) -> Index:
    return _Hierarchy(FolderLookup(folder), limits).index()


def _zip_root(probe: Probe) -> bytes | None:
    """The path of the store within a zip, since zipping a folder may keep its name on top."""
    members = probe.archive.members if probe.archive else {}
    names = [name for name in members if name.endswith((b"zarr.json", b".zarray", b".zgroup"))]
    roots = {found[1] or b"" for name in names if (found := _ZIPPED_DOCUMENT.fullmatch(name))}
    return min(roots) if b"" in roots or len(roots) == 1 else None


def matches(probe: Probe) -> bool:
    """A zipped store, or the document that stands for its folder."""
    if probe.archive is not None:
        return _zip_root(probe) is not None
    return probe.source.location is not None and bool(_DOCUMENT.search(probe.source.name))


def read_index(probe: Probe) -> Index:
    if probe.archive is not None:
        lookup = ZipLookup(probe.archive, _zip_root(probe) or b"")
        return replace(_Hierarchy(lookup, probe.limits, probe.source).index(), checksums=lookup.checksums())
    assert probe.source.location is not None
    return read_folder(probe.source.location.parent(), None, probe.limits)


class _GroupOrArray(NamedTuple):
    path: str  # empty, or ending with a slash
    version: int
    is_array: bool
    document: dict[str, Any]
    attributes: dict[str, Any]
    blob: Blob
    has_all_chunks: bool
    members: list[Any]  # those that are known to have been written


class _Hierarchy:
    """Goes down level by level, and reads the documents of each concurrently."""

    def __init__(self, lookup: FolderLookup | ZipLookup, limits: Limits, zipped: Source | None = None) -> None:
        self._lookup = lookup
        self._limits = limits
        self._spent = 0
        self._max_bytes = None if zipped is None else 4 * MIB + 8 * zipped.size
        self._lock = Lock()

    def index(self) -> Index:
        require("zarr", "zarr")
        from lazyckpt._formats.zarr.chunks import array_leaf

        root = self._node("", (3, 2))
        if root is None:
            raise FormatError("it has no zarr.json, .zarray or .zgroup")
        metadata, top = dict(root.attributes), dict[str, Any]()
        groups: dict[str, dict[str, Any]] = {}
        level, depth, arrays = [root], 0, 0
        while level:
            enforce(self._limits, "max_depth", depth, "the depth of nesting")
            for node in level:
                parent, slash, name = node.path[:-1].rpartition("/")
                into = groups[parent + slash] if node.path else top
                if node.path and node.attributes:
                    metadata["/" + node.path[:-1]] = node.attributes
                if not node.is_array:
                    into[name] = groups[node.path] = {}
                    continue
                enforce(self._limits, "max_tensors", arrays := arrays + 1, "the number of tensors")
                with blame(None, node.path[:-1].replace("/", ".")):
                    into[name] = array_leaf(
                        self._lookup,
                        node.path,
                        node.document,
                        node.attributes,
                        node.blob,
                        self._limits,
                        node.has_all_chunks,
                    )
            level, depth = self._below([node for node in level if not node.is_array], root), depth + 1
        return Index("zarr", name_leaves(top[""], self._limits), metadata, tree=top[""])

    def _below(self, groups: list[_GroupOrArray], root: _GroupOrArray) -> list[_GroupOrArray]:
        workers = root.blob.source.costs.workers
        listings = run_parallel(lambda group: self._children(group.path, root), groups, workers)
        paths = [
            f"{group.path}{name}/"
            for group, names in zip(groups, listings)
            for name in sorted(names)
            if name not in ("", ".", "..", ".zattrs", ".zmetadata", *_VERSIONS)
        ]
        nodes = run_parallel(lambda path: self._node(path, (root.version,)), paths, workers)
        found = {node.path: node for node in nodes if node is not None}
        for group in groups:
            for name in group.members:
                if f"{group.path}{name}/" not in found:
                    raise lost(f"the array or group {f'{group.path}{name}'!r:.200}", MEMBERS)
        return list(found.values())

    def _children(self, path: str, root: _GroupOrArray) -> list[str]:
        names = self._lookup.children(path)
        if names is not None:
            return names
        # Consolidated metadata may be out of date, so it serves only for names, and only when nothing else does.
        if root.version == 3:
            consolidated = root.document.get("consolidated_metadata")
        else:
            consolidated = self._json(".zmetadata", self._lookup.find(".zmetadata"))
        if not isinstance(consolidated, dict) or not isinstance(keys := consolidated.get("metadata"), dict):
            raise FormatError(
                "this folder cannot be listed and has no consolidated metadata; name an array's own folder"
            )
        found = {key[len(path) :].partition("/")[0] for key in keys if key.startswith(path)}
        return [name for name in found if not re.search(r"[\\\0?#%]|::", name)]

    def _node(self, path: str, versions: tuple[int, ...]) -> _GroupOrArray | None:
        for name, version in _VERSIONS.items():
            if version in versions and (blob := self._lookup.find(path + name)):
                break
        else:
            return None
        document = self._json(path + name, blob)
        if version == 3:
            kind, attributes = document.get("node_type"), document.get("attributes") or {}
        else:
            kind, attributes = name[2:], self._json(path + ".zattrs", self._lookup.find(path + ".zattrs"))
        if document.get("zarr_format") != version or kind not in ("array", "group") or type(attributes) is not dict:
            raise FormatError(f"{path + name} does not describe an array or group of zarr {version}")
        members = attributes.get(MEMBERS)
        notes = attributes.get(ALL_CHUNKS) is True, members if isinstance(members, list) else []
        return _GroupOrArray(path, version, kind == "array", document, without_notes(attributes), blob, *notes)

    def _json(self, key: str, blob: Blob | None) -> dict[str, Any]:
        if blob is None:
            return {}
        with self._lock:
            self._spent += blob.size
        enforce(self._limits, "max_file_bytes", blob.size, f"the size of {key}")
        enforce(self._limits, "max_index_bytes", self._spent, "the size of the index")
        if self._max_bytes is not None and self._spent > self._max_bytes:
            raise LimitError("the zarr documents unpack to far more than the whole file holds")
        data = bytes(blob.source.read(blob.locate(), blob.size))
        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{key} is not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise FormatError(f"{key} is not a JSON object")
        return text.within_depth(document, self._limits)
