"""Paths of files and folders on a mounted filesystem."""

import errno
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress

from lazyckpt._base.errors import SourceChangedError, blame
from lazyckpt._storage.local import writing
from lazyckpt._storage.local.access import Access, access_of
from lazyckpt._storage.local.claims import FileClaim
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.local.handle import Handle, Stamp, stamp_of
from lazyckpt._storage.local.locks import FileLock
from lazyckpt._storage.location import Location
from lazyckpt._storage.locks import SaveLock, lock_name
from lazyckpt._storage.output import OutputFile
from lazyckpt._storage.state import OpenState

_SEPARATORS = "/" + os.sep


class _Removed(SourceChangedError, FileNotFoundError):
    """A file that was there when its folder was listed."""


class LocalLocation(Location):
    _access: Access | None = None  # for `create`; without it, the umask decides

    def __init__(self, name: str, open_state: OpenState, path: str = "", version: Stamp | None = None) -> None:
        self.name = name
        self.open_state = open_state
        # Not normalised: `link/..` is not the folder that holds the link.
        self.path = path or (name if os.path.isabs(name) else os.path.join(os.getcwd(), name))
        self.version = version

    @property
    def basename(self) -> str:
        return os.path.basename(self.name.rstrip(_SEPARATORS))

    @property
    def moves_freely(self) -> bool:
        return writing.can_rename(self.path, self.open_state)

    @property
    def replaces_atomically(self) -> bool:
        return self.parent().moves_freely

    def open(self) -> LocalFile:
        handle = self.open_handle()
        pinned = LocalLocation(self.name, self.open_state, self.path, handle.version)
        return LocalFile(self.name, self.open_state, handle, pinned, listed=self.version is not None)

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def open_handle(self) -> Handle:
        try:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            fd = os.open(self.path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
        except OSError as error:
            if self.version is not None and error.errno == errno.ENOENT:
                with blame(self.name):
                    raise _Removed("the file was removed after the checkpoint was opened; open it again") from None
            number = errno.EISDIR if os.path.isdir(self.path) else error.errno or errno.EIO
            raise OSError(number, os.strerror(number), self.name) from None
        handle = Handle(fd, self.name)
        if self.version is not None and not handle.is_of(self.version):
            with blame(self.name):
                raise SourceChangedError("the file has changed since the checkpoint was opened; open it again")
        return handle

    def listing(self) -> dict[str, Location]:
        return {name: self.child(name).as_shard() for name in sorted(os.listdir(self.path))}

    def check_unchanged(self, neighbours: Mapping[str, Location]) -> None:
        self.open_handle()  # not the listing's word: it may have seen this file first, and the shards much later

    def lock(self, subject: str) -> SaveLock | None:
        return FileLock(self.child(lock_name(subject)).path) if self.moves_freely else None

    def claim(self) -> FileClaim:
        return FileClaim(self.path)

    def replacing(self, old: Iterable[Location]) -> "LocalLocation":
        location = LocalLocation(self.name, self.open_state, self.path)
        location._access = access_of(each.path for each in old if isinstance(each, LocalLocation))
        return location

    def as_shard(self) -> "LocalLocation":
        with suppress(OSError):  # a broken link fails when it is opened
            return LocalLocation(self.name, self.open_state, self.path, stamp_of(os.stat(self.path)))
        return self

    def parent(self) -> "LocalLocation":
        name, path = (os.path.dirname(each.rstrip(_SEPARATORS) or each) for each in (self.name, self.path))
        return LocalLocation(name, self.open_state, path)

    def child(self, name: str) -> "LocalLocation":
        return LocalLocation(os.path.join(self.name, name), self.open_state, os.path.join(self.path, name))

    def scan(self) -> dict[str, bool]:
        try:
            with os.scandir(self.path) as entries:
                return {entry.name: entry.is_dir() for entry in entries}
        except FileNotFoundError:
            return {}

    def create(self, expected_size: int) -> AbstractContextManager[OutputFile]:
        return writing.create(self.path, expected_size, self._access, in_place=not self.replaces_atomically)

    def copy_to(self, target: "LocalLocation") -> None:
        writing.copy(self.path, target.path)

    def move_to(self, target: "LocalLocation") -> None:
        writing.rename(self.path, target.path)

    def remove(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(self.path)

    def remove_folder(self) -> None:
        if os.path.islink(self.path):
            self.remove()
        elif os.path.lexists(self.path):
            shutil.rmtree(self.path)
