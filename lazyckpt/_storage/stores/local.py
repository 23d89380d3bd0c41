"""A folder on a mounted filesystem."""

import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from lazyckpt._sizes import GIB, MIB, format_size
from lazyckpt._storage.output import Bytes, OutputFile
from lazyckpt._storage.stores.base import Store, temporary_name

_WRITE_BACK = 16 * MIB


class _LocalOutput(OutputFile):
    can_patch = True

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._handed_over = 0

    def _append(self, data: memoryview) -> None:
        self._file.write(data)
        end = self.position + len(data)
        if end - self._handed_over >= _WRITE_BACK and hasattr(os, "posix_fadvise"):
            # This starts the disk on the new pages, which would otherwise all wait for the final sync.
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, end, os.POSIX_FADV_DONTNEED)
            self._handed_over = end

    def patch(self, offset: int, data: Bytes) -> None:
        self._file.seek(offset)
        self._file.write(data)
        self._file.seek(self.position)


class LocalStore(Store):
    renames = True

    def __init__(self, folder: str) -> None:
        self._shown = folder
        self._folder = os.path.join(os.getcwd(), folder) if not os.path.isabs(folder) else folder

    def url(self, name: str) -> str:
        return os.path.join(self._shown, name)

    def path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def listing(self) -> dict[str, bool]:
        try:
            with os.scandir(self._folder) as entries:
                return {entry.name: entry.is_dir() for entry in entries}
        except FileNotFoundError:
            return {}

    def read(self, name: str, most: int) -> bytes:
        with open(self.path(name), "rb") as file:
            return file.read(min(most, os.fstat(file.fileno()).st_size))

    @contextmanager
    def create(self, name: str, expected_size: int) -> Iterator[OutputFile]:
        folder = os.path.dirname(self.path(name))
        os.makedirs(folder, exist_ok=True)
        # Not the free space, which a filesystem that compresses understates. A small file can claim any size.
        if expected_size > GIB and 0 < shutil.disk_usage(folder).total < expected_size:
            raise OSError(errno.ENOSPC, f"it would take {format_size(expected_size)}, more than the whole disk")
        temporary = os.path.join(folder, temporary_name())
        try:
            with open(temporary, "xb", buffering=MIB) as file:
                yield _LocalOutput(file)
                file.flush()
                os.fsync(file.fileno())
            self._rename(temporary, self.path(name))
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    def duplicate(self, source: str, name: str) -> None:
        link = temporary_name()
        try:
            os.link(self.path(source), self.path(link))
        except OSError:  # the filesystem has no hard links
            with open(self.path(source), "rb") as file, self.create(name, 0) as output:
                while data := file.read(_WRITE_BACK):
                    output.write(data)
            return
        try:
            self.move(link, name)
        finally:
            self.remove(link)

    def move(self, source: str, name: str) -> None:
        self._rename(self.path(source), self.path(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(self.path(name))

    def remove_folder(self, name: str) -> None:
        if os.path.islink(self.path(name)):
            self.remove(name)
        elif os.path.lexists(self.path(name)):
            shutil.rmtree(self.path(name))

    def files_within(self, name: str) -> list[str]:
        """The relative paths, with slashes, of all that is in a folder and is not itself a real folder."""
        root, found = self.path(name), []
        for folder, folders, files in os.walk(root):
            for entry in files + [each for each in folders if os.path.islink(os.path.join(folder, each))]:
                found.append(os.path.relpath(os.path.join(folder, entry), root).replace(os.sep, "/"))
        return found

    def sync_folders(self, name: str) -> None:
        for folder, _, _ in os.walk(self.path(name)):
            _sync_folder(folder)

    def can_exchange(self) -> bool:
        """Whether two folders can swap names in one step. Only trying tells, since it is up to the filesystem."""
        first, second = temporary_name(), temporary_name()
        try:
            os.mkdir(self.path(first))
            os.mkdir(self.path(second))
            with suppress(OSError):
                self.exchange(first, second)
                return True
            return False
        finally:
            self.remove_folder(first)
            self.remove_folder(second)

    def exchange(self, first: str, second: str) -> None:
        if _exchange()(os.fsencode(self.path(first)), os.fsencode(self.path(second))):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), self.url(second))
        _sync_folder(self._folder)

    def _rename(self, source: str, target: str) -> None:
        os.replace(source, target)
        _sync_folder(os.path.dirname(target))  # so that a power cut cannot reorder the steps of a save


def _sync_folder(path: str) -> None:
    try:
        fd = os.open(path, os.O_RDONLY)
    except PermissionError:  # on Windows, always
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(fd)


def _exchange() -> Callable[[bytes, bytes], int]:
    libc = None if sys.platform == "win32" else ctypes.CDLL(None, use_errno=True)
    if linux := getattr(libc, "renameat2", None):
        return lambda first, second: linux(-100, first, -100, second, 2)  # AT_FDCWD, RENAME_EXCHANGE
    if macos := getattr(libc, "renamex_np", None):
        return lambda first, second: macos(first, second, 2)  # RENAME_SWAP
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
