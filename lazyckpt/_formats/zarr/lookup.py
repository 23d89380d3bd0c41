"""Where a zarr hierarchy's documents and chunks are found by key: in a folder, or in a zip of one."""

import copy
from typing import Protocol

from lazyckpt._base.errors import SourceChangedError
from lazyckpt._engine.checksums import WatchedFile
from lazyckpt._formats import downloads
from lazyckpt._formats.containers.zip import Archive, Member
from lazyckpt._index.records import Blob, Checksum
from lazyckpt._storage.location import Location


class ChunkLookup(Protocol):
    """The interface through which an array finds its chunks in a store."""

    def find(self, key: str) -> Blob | None: ...

    def confirm(self, key: str, document: Blob) -> None: ...


class FolderLookup:
    def __init__(self, location: Location) -> None:
        self._location = location

    def find(self, key: str) -> Blob | None:
        try:
            source = self._location.child(key).as_shard().open()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        downloads.check_file(source)
        return Blob(source, 0, source.size)

    def children(self, path: str) -> list[str] | None:
        """The names below a path, which is empty or ends with a slash. `None` where nothing can be listed."""
        listing = (self._location.child(path[:-1]) if path else self._location).listing()
        return None if listing is None else list(listing)

    def confirm(self, key: str, document: Blob) -> None:
        """Raise if a document has been replaced or removed since it was found."""
        assert document.source.location is not None
        try:
            document.source.location.open().read(0, 1)
            if self._location.open_state.cache:  # which may have answered that
                copy.copy(self._location).child(key).open()  # a copy remembers no listing
        except (FileNotFoundError, NotADirectoryError):
            raise SourceChangedError("the array has been removed since the checkpoint was opened") from None


class ZipLookup:
    def __init__(self, archive: Archive, root: bytes) -> None:
        self._blobs = {
            name[len(root) :].decode(errors="replace"): archive.content(member)
            for name, member in archive.members.items()
            if name.startswith(root) and not name.endswith(b"/")
        }
        self._files: dict[str, Blob] = {}
        self._folders: dict[str, set[str]] = {}
        for key in self._blobs:  # one that holds no file of its own is no node, and need not be listed
            parent, slash, name = key.rpartition("/")[0].rpartition("/")
            self._folders.setdefault(parent + slash, set()).add(name)

    def find(self, key: str) -> Blob | None:
        if key not in self._files and (blob := self._blobs.get(key)):
            self._files.setdefault(key, Blob(WatchedFile(blob, f"{blob.source.name}/{key}"), 0, blob.size))
        return self._files.get(key)

    def checksums(self) -> tuple[Checksum, ...]:
        """The checksums of the uncompressed members. A compressed one is checked as it is decoded."""
        stored = (blob for blob in self._blobs.values() if isinstance(blob, Member))
        return tuple(each for blob in stored for each in blob.checksums())

    def children(self, path: str) -> list[str]:
        return list(self._folders.get(path, ()))

    def confirm(self, key: str, document: Blob) -> None:
        """Do nothing: the zip is one file, which its source pins."""
