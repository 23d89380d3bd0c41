"""tensorstore's OCDBT database, as a table from keys to byte ranges.

We fetch the manifest and the nodes of its B-tree, and tensorstore decodes each from memory. So it opens no file
and no connection, and the values are read like any other bytes.
"""

import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import CheckpointError, FormatError, blame, require
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.siblings import Sibling, Siblings
from lazyckpt._index.records import Blob
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.source import Source, cut_short

MANIFEST = "manifest.ocdbt"
_ENTRY_BYTES = 128  # what an entry takes in memory, besides its key and value


class _FileRange(NamedTuple):
    """A byte range of a data file. The file is opened on demand, so a missing one blocks only its own tensors."""

    file: Sibling
    offset: int
    size: int

    def blob(self) -> Blob:
        source = self.file.open()
        if self.offset + self.size > source.size:
            with blame(source.name):
                raise cut_short(self.offset + self.size, source.size)
        return Blob(source, self.offset, self.size)


class OcdbtLookup:
    """The keys of the newest version."""

    def __init__(self, manifest: Source, budget: Budget) -> None:
        self._values = dict(_BTree(manifest, budget).values())

    def find(self, key: str) -> Blob | None:
        value = self._values.get(key.encode(errors="surrogatepass"))
        return value.blob() if isinstance(value, _FileRange) else value

    def confirm(self, key: str, document: Blob) -> None:
        """Nothing to check: the table was read once, and the files that it names are pinned."""


class _BTree:
    def __init__(self, manifest: Source, budget: Budget) -> None:
        self._manifest = manifest
        self._budget = budget
        self._siblings = Siblings(manifest, budget.limits)
        self._files: dict[str, Sibling] = {}

    def values(self) -> Iterator[tuple[bytes, Blob | _FileRange]]:
        """All keys and values, level by level. The keys in a node lack the prefix that its parents give."""
        self._budget.hold(self._manifest.size)
        versions = _decode(Blob(self._manifest, 0, self._manifest.size), None).get("versions")
        if not versions or "location" not in versions[-1]["root"]:
            return
        level, seen = [(b"", versions[-1]["root"]["location"])], set()
        while level:
            places = [(self._range(location), location) for _, location in level]
            for place, _ in places:
                if place in seen:
                    raise FormatError("the OCDBT database leads to one of its nodes twice")
                seen.add(place)
                self._budget.hold(place.size)
            nodes = run_parallel(lambda pair: _decode(pair[0].blob(), pair[1]), places, CONCURRENT_FILES)
            below = []
            for (prefix, _), node in zip(level, nodes):
                for entry in node["entries"]:
                    key, inline = prefix + entry["key"], entry.get("inline_value", b"")
                    self._budget.hold(_ENTRY_BYTES + len(key) + len(inline))
                    if node["height"]:
                        below.append((prefix + entry["subtree_common_prefix"], entry["location"]))
                    elif "indirect_value" in entry:
                        yield key, self._range(entry["indirect_value"])
                    else:
                        yield key, Blob(BufferSource.derived_from(self._manifest, inline), 0, len(inline))
            level = below

    def _range(self, location: str) -> _FileRange:
        _, base, relative, offset, size = location.split(":")
        if (path := unquote(base + relative)) not in self._files:
            self._files[path] = self._siblings.find(path)
        return _FileRange(self._files[path], int(offset), int(size))


@functools.cache
def _first_user() -> int:
    """The id of the process that first called this, which a forked child inherits."""
    return os.getpid()


def _decode(blob: Blob, location: str | None) -> Any:
    """The node from that location, or else the manifest. The paths in a node start from the base of its own."""
    tensorstore = require("tensorstore", "orbax")
    if _first_user() != os.getpid():
        raise CheckpointError(
            "tensorstore would abort this process, which was forked from one that had used it; "
            "open the checkpoint before the fork, or start processes with 'spawn'"
        )
    data, key = bytes(blob.source.read(blob.offset, blob.size)), MANIFEST
    if location is not None:
        kind, base, *_ = location.split(":")
        key, location = unquote(base) + "node", f"{kind}:{base}:node:0:{blob.size}"
    store = tensorstore.KvStore.open("memory://").result()
    try:
        store[key] = data
        return tensorstore.ocdbt.dump(store, location).result()
    except ValueError as error:
        with blame(blob.source.name):
            raise FormatError(f"the OCDBT database is damaged: {str(error).partition(' [')[0][:300]}") from None
