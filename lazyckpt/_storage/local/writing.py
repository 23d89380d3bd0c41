"""Writing to a mounted filesystem, in steps that a crash cannot leave half done."""

import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from lazyckpt._sizes import GIB, MIB, format_size
from lazyckpt._storage.output import OutputFile, StreamOutput, temporary_name

_WRITE_BACK = 16 * MIB  # bytes written between requests that the disk start on them
_AT_FDCWD = -100  # Linux: a relative path starts at the working folder
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS


class _LocalOutput(StreamOutput):
    _handed_over = 0  # how far the disk has been asked to write

    def _append(self, data: memoryview) -> None:
        super()._append(data)
        end = self.position + len(data)
        if end - self._handed_over >= _WRITE_BACK and hasattr(os, "posix_fadvise"):
            # This starts the disk on the new pages, which would otherwise all wait for the final sync.
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, end, os.POSIX_FADV_DONTNEED)
            self._handed_over = end


@contextmanager
def create(path: str, expected_size: int) -> Iterator[OutputFile]:
    """The file is written under a temporary name, and takes its own once it is on the disk."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    # A small checkpoint can claim any size. The free space is no guide, since a filesystem may compress.
    if expected_size > GIB and 0 < shutil.disk_usage(folder).total < expected_size:
        raise OSError(errno.ENOSPC, f"it would take {format_size(expected_size)}, more than the whole disk")
    temporary = os.path.join(folder, temporary_name())
    try:
        with open(temporary, "xb", buffering=MIB) as file:
            yield _LocalOutput(file)
            file.flush()
            os.fsync(file.fileno())
        rename(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def copy(source: str, target: str) -> None:
    link = os.path.join(os.path.dirname(target), temporary_name())
    try:
        os.link(source, link)
    except OSError:  # the filesystem has no hard links
        with open(source, "rb") as file, create(target, 0) as output:
            shutil.copyfileobj(file, output, _WRITE_BACK)
        return
    try:
        rename(link, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(link)


def rename(source: str, target: str) -> None:
    os.replace(source, target)
    _sync_folder(os.path.dirname(target))  # so that a power cut cannot reorder the steps of a save


def files_within(root: str) -> list[str]:
    """The relative paths, with slashes, of the files and links below a folder."""
    found = []
    for folder, folders, files in os.walk(root):
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        for name in files + links:
            found.append(os.path.relpath(os.path.join(folder, name), root).replace(os.sep, "/"))
    return found


def can_exchange(folder: str) -> bool:
    """Whether two folders within this one can swap names in one step. Only trying tells."""
    with ExitStack() as cleanup:
        trials = [os.path.join(folder, temporary_name()) for _ in range(2)]
        for trial in trials:
            os.mkdir(trial)
            cleanup.callback(os.rmdir, trial)
        with suppress(OSError):
            exchange(*trials)
            return True
    return False


def exchange(first: str, second: str) -> None:
    """Swap the names of two neighbours in one step."""
    libc = None if sys.platform == "win32" else ctypes.CDLL(None, use_errno=True)
    if on_linux := getattr(libc, "renameat2", None):
        failed = on_linux(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _EXCHANGE)
    elif on_macos := getattr(libc, "renamex_np", None):
        failed = on_macos(os.fsencode(first), os.fsencode(second), _EXCHANGE)
    else:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), second)
    _sync_folder(os.path.dirname(second))


def sync_folders(root: str) -> None:
    for folder, _, _ in os.walk(root):
        _sync_folder(folder)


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
