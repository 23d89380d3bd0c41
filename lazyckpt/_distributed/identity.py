"""Telling whether records in different processes are the same tensor of the same file."""

import hashlib
import io
import os
import pickle
from typing import Any

from lazyckpt._base.sizes import MIB
from lazyckpt._index.records import Blob, Encoding, Record
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.location import Location
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.remote.files import RemoteFile, RemoteLocation
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import OpenState


class Identities:
    """Digests of all that decides records' values. Equal ones mean equal values, though not the other way round."""

    def __init__(self) -> None:
        self._digests: dict[int, tuple[Any, bytes]] = {}  # each object is kept, so that no id is used twice
        self._files: dict[Location, str] = {}

    def of(self, record: Record) -> bytes | None:
        """The record's digest, or `None` if it can have none, as for a file object."""
        try:
            return self._digest(record)
        except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError):
            return None

    def files_of(self, record: Record) -> str:
        """The names and versions of a record's files, fit for a message."""
        locations = {source.location for source in record.sources() if source.location is not None}
        return ", ".join(sorted(set(map(self._file, locations))))

    def _file(self, location: Location) -> str:
        if location not in self._files:
            name = location.name
            if isinstance(location, LocalLocation):
                name = os.path.realpath(location.path)
                if location.version:  # without the inode, which may differ between machines
                    name += f" ({location.version[1]:,} bytes, written at {location.version[2]} ns)"
            elif isinstance(location, RemoteLocation) and location.version:
                name += f" ({location.version.size:,} bytes, version {location.version.tag or 'unknown'})"
            self._files[location] = name
        return self._files[location]

    def _digest(self, node: Record | Source | Encoding) -> bytes:
        if id(node) not in self._digests:
            content: Any = node
            if isinstance(node, Record):
                dtype = node.dtype.name, node.dtype.stored.str
                content = dtype, node.shape, node.blob, node.offset, node.strides, node.encoding
            elif isinstance(node, LocalFile | RemoteFile) and node.location is not None:
                content = node.location, node.size  # and not the name, which may be spelled in many ways
            elif isinstance(node, Encoding) and not node.is_same_everywhere:
                raise TypeError("its values may depend on the rank")
            elif isinstance(node, BufferSource) and node.size > MIB:
                raise TypeError("it is in memory, so there is nothing to fetch")
            buffer = io.BytesIO()
            pickler = _DigestPickler(buffer, self, content)
            pickler.dump(content)
            self._digests[id(node)] = node, hashlib.sha256(buffer.getvalue()).digest()
        return self._digests[id(node)][1]

    def stand_in(self, node: Any) -> str | None:
        """Text for an object whose own pickle is large, or has what differs between processes."""
        if isinstance(node, Record | Source | Encoding):
            return self._digest(node).hex()
        if isinstance(node, Blob):
            return f"{type(node).__name__} {self._digest(node.source).hex()} {node.position()} {node.size}"
        if isinstance(node, RemoteLocation):
            return f"{node.backend.identity(node.path)} {self._file(node)}"
        if isinstance(node, Location):
            return self._file(node)
        return "open" if isinstance(node, OpenState) else None


class _DigestPickler(pickle.Pickler):
    """A pickler whose output is only hashed, and never loaded."""

    def __init__(self, file: io.BytesIO, identities: Identities, root: Any) -> None:
        super().__init__(file)
        self.fast = True  # so that equal objects are written alike, whether or not they are one object
        self._identities = identities
        self._root = root

    def persistent_id(self, obj: Any) -> str | None:
        return None if obj is self._root else self._identities.stand_in(obj)
