"""The contents of a zip or a tar as a read-only folder, and those of a compressed file as a file."""

import errno
import os
import posixpath
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from lazyckpt._base.errors import LimitError
from lazyckpt._base.limits import Limits
from lazyckpt._engine.checksums import WatchedFile
from lazyckpt._formats.containers.zip import Archive, Member
from lazyckpt._index.records import Blob
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.location import Location
from lazyckpt._storage.output import OutputFile
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.decompress import check_unpacked

DEEPEST = 3  # archives within archives, counting the outermost; a compressed tar is one
_LONGEST_PATH = 64  # in parts, each of which costs a folder


class Unpacking:
    """Counts the bytes that one file has been unpacked to, including those of archives within it."""

    def __init__(self, outermost: Source, limits: Limits) -> None:
        self._packed, self._limits = outermost.size, limits
        self._unpacked = 0

    def add(self, size: int) -> None:
        self._unpacked += size
        check_unpacked(self._unpacked, self._packed, self._limits)


class Nesting:
    """Where an archive lies among those that hold it."""

    def __init__(self, archive: Source, limits: Limits) -> None:
        outer = archive.nesting if isinstance(archive, MemberFile) else None
        self.depth: int = outer.depth + 1 if outer else 1
        self.unpacking: Unpacking = outer.unpacking if outer else Unpacking(archive, limits)
        if self.depth > DEEPEST:
            raise LimitError(f"it is an archive within {DEEPEST} others, and no more are opened; unpack it first")


class MemberFile(WatchedFile):
    """A file within an archive."""

    def __init__(self, blob: Blob, name: str, nesting: Nesting, location: Location | None = None) -> None:
        super().__init__(blob, name)
        self.nesting, self.location = nesting, location

    @property
    def local_file(self) -> LocalFile | None:
        return self._outer.local_file

    def local_offset(self, offset: int, length: int) -> int | None:
        return self._outer.local_offset(self._within_outer(offset), length)

    def stream_position(self) -> tuple[Source, int]:
        stream, start = self._outer.stream_position()
        return stream, start + self._within_outer(0)


class ArchiveContents:
    """The files of one archive by path. In a zip, each is a member that may be compressed."""

    def __init__(self, source: Source, nesting: Nesting, files: Mapping[str, Blob], zipped: Archive | None) -> None:
        self.source, self._nesting, self._zipped = source, nesting, zipped
        self.files = {path: blob for name, blob in files.items() if (path := inner_path(name))}
        self._opened: dict[str, MemberFile] = {}
        #: The names in each folder, by its path.
        self.folders: dict[str, set[str]] = {"": set()}
        for path in self.files:
            while path:
                path, name = posixpath.split(path)
                self.folders.setdefault(path, set()).add(name)

    def open(self, location: "MemberLocation") -> MemberFile:
        if location.path not in self._opened:
            blob = self.files[location.path]
            if self._zipped is not None and isinstance(blob, Member):
                stored, blob = blob, self._zipped.content(blob)
                if blob is not stored:
                    self._nesting.unpacking.add(blob.size)
            self._opened[location.path] = MemberFile(blob, location.name, self._nesting, location)
        return self._opened[location.path]


def inner_path(name: str) -> str | None:
    """A member's name made plain. `None` for a folder, for macOS's notes, and for what lies outside the archive."""
    parts = posixpath.normpath(name.lstrip("/")).split("/")
    is_file = not name.endswith("/") and parts[0] not in (".", "..", "__MACOSX") and len(parts) <= _LONGEST_PATH
    return "/".join(parts) if is_file and not parts[-1].startswith("._") else None


class MemberLocation(Location):
    def __init__(self, contents: ArchiveContents, path: str = "") -> None:
        self.name = f"{contents.source.name}/{path}".removesuffix("/")
        self.open_state = contents.source.open_state
        self.contents, self.path = contents, path

    @property
    def basename(self) -> str:
        return posixpath.basename(self.path)

    def open(self) -> Source:
        if self.path in self.contents.folders:
            raise self._error(errno.EISDIR)
        if self.path not in self.contents.files:
            raise self._error(errno.ENOENT)
        return self.contents.open(self)

    def listing(self) -> dict[str, "MemberLocation"]:
        if self.path not in self.contents.folders:
            raise self._error(errno.ENOENT)
        return {name: self.child(name) for name in sorted(self.contents.folders[self.path])}

    def scan(self) -> dict[str, bool]:
        folders = self.contents.folders
        return {name: posixpath.join(self.path, name) in folders for name in sorted(folders.get(self.path, ()))}

    def parent(self) -> "MemberLocation":
        return MemberLocation(self.contents, posixpath.dirname(self.path))

    def child(self, name: str) -> "MemberLocation":
        return MemberLocation(self.contents, posixpath.join(self.path, name))

    def create(self, expected_size: int) -> AbstractContextManager[OutputFile]:
        raise self._error(errno.EROFS)

    def copy_to(self, target: Any) -> None:
        raise self._error(errno.EROFS)

    def remove(self) -> None:
        raise self._error(errno.EROFS)

    def remove_folder(self) -> None:
        raise self._error(errno.EROFS)

    def _error(self, number: int) -> OSError:
        return OSError(number, os.strerror(number), self.name)
