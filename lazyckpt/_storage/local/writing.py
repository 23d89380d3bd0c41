"""Writing to a mounted filesystem, in steps that a crash cannot leave half done."""

import ctypes
import errno
import os
import shutil
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import BinaryIO

from lazyckpt._base import system
from lazyckpt._base.sizes import GIB, MIB, format_size
from lazyckpt._base.threads import Background
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.local.access import Access, access_of, grant
from lazyckpt._storage.local.claims import FileClaim
from lazyckpt._storage.output import OutputFile, StreamOutput, owner_of, temporary_name
from lazyckpt._storage.state import OpenState

_WRITE_BACK = 16 * MIB  # bytes written between requests that the disk start on them
_AT_FDCWD = -100  # Linux: a relative path starts at the working folder
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM)  # what a mount without it answers
_OPEN_FILES_STAY = sys.platform == "win32"

_renames: weakref.WeakKeyDictionary[OpenState, dict[int, bool]] = weakref.WeakKeyDictionary()  # by device


class _LocalOutput(StreamOutput):
    """Keeps the disk at work during a save. Otherwise all of the file would wait for the final sync."""

    def __init__(self, file: BinaryIO, in_place: bool) -> None:
        super().__init__(file)
        self.can_patch &= not in_place
        # A mount of a bucket takes a sync as the word to upload the file.
        self._syncs_early = not in_place and not system.is_network_filesystem(os.fstat(file.fileno()).st_dev)
        self._flushed = 0  # how far the disk has been asked to write
        self._syncing: Background[None] | None = None

    def _append(self, data: memoryview) -> None:
        super()._append(data)
        end, fd = self.position + len(data), self._file.fileno()
        if self._syncs_early:
            if end - self._flushed >= tuning.sync_every and (not self._syncing or self._syncing.done.is_set()):
                self.wait()
                self._syncing, self._flushed = Background(partial(os.fsync, fd), awaited=True), end
        elif end - self._flushed >= _WRITE_BACK and hasattr(os, "posix_fadvise"):
            # This starts writing the new pages. Together with early syncs, it slowed a save by a quarter.
            with suppress(OSError):
                os.posix_fadvise(fd, 0, end, os.POSIX_FADV_DONTNEED)
            self._flushed = end

    def wait(self) -> None:
        """Wait for the sync that is under way, and raise its error: the system reports that only once."""
        syncing, self._syncing = self._syncing, None
        if syncing:
            syncing.result()

    def abandon(self) -> None:
        if self._syncing:
            self._syncing.cancel()


@contextmanager
def create(path: str, expected_size: int, access: Access | None = None, in_place: bool = False) -> Iterator[OutputFile]:
    """The file is written under a temporary name, and takes its own once it is on the disk.

    `in_place` is for a mount that cannot rename. The file must then be new, and is written strictly in order.
    """
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    # A small checkpoint can claim any size. The free space is no guide, since a filesystem may compress.
    if expected_size > GIB and 0 < shutil.disk_usage(folder).total < expected_size:
        raise OSError(errno.ENOSPC, f"it would take {format_size(expected_size)}, more than the whole disk")
    opener = partial(os.open, mode=0o600 if access else 0o666)
    with nullcontext(path) if in_place else _temporary_beside(path) as written:
        file = open(written, "xb", MIB, opener=opener)  # noqa: SIM115  if this fails, what has the name is not ours
        try:
            with file:
                if access:
                    grant(file.fileno(), access)
                output = _LocalOutput(file, in_place)
                try:
                    yield output
                    file.flush()
                    output.wait()
                    _sync(file.fileno(), folder)
                finally:
                    output.abandon()
            if not in_place:
                rename(written, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(written)
            raise


@contextmanager
def _temporary_beside(path: str) -> Iterator[str]:
    """Give a temporary path that no other save removes during the block."""
    folder = os.path.dirname(path)
    if owner := _owner_above(path):  # the save that chose this path holds the claim, perhaps on another machine
        yield os.path.join(folder, temporary_name(owner=owner))
    else:
        with FileClaim(folder) as claim:
            yield os.path.join(folder, claim.name())


def _owner_above(path: str) -> str | None:
    """The owner of a temporary file, or of the temporary folder that holds it."""
    return next(filter(None, map(owner_of, reversed(path.split(os.sep)))), None)


def can_rename(path: str, save: OpenState) -> bool:
    """Whether files can be renamed at a path, which need not exist. Found by trying, once in each save."""
    while not os.path.isdir(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    known, device = _renames.setdefault(save, {}), os.stat(path).st_dev
    if device not in known:
        known[device] = _try_renaming(path)
    return known[device]


def _try_renaming(folder: str) -> bool:
    """Try a rename. Returns True also if nothing can be written there: the save then meets and reports that error."""
    owner = os.urandom(8).hex()  # with no claim: another save removes these only where files can be renamed
    first, second = (os.path.join(folder, temporary_name(owner=owner)) for _ in range(2))
    is_made = False
    try:
        open(first, "xb").close()
        is_made = True
        os.replace(first, second)
        os.unlink(second)
    except OSError as error:
        for trial in (first, second):
            with suppress(OSError):
                os.unlink(trial)
        return not (is_made and error.errno in _NO_RENAME)
    return True


def check_not_open(path: str) -> None:
    """Windows neither replaces nor removes a file that is open. Nor does it rename one, even to its own name."""
    if _OPEN_FILES_STAY:
        try:
            os.replace(path, path)
        except PermissionError:
            cause = "Windows cannot replace a file that is open; close what is reading it, or save under another name"
            raise PermissionError(errno.EACCES, cause, path) from None


def copy(source: str, target: str) -> None:
    with _temporary_beside(source) as link:
        try:
            os.link(source, link)
        except OSError:  # the filesystem has no hard links
            with open(source, "rb") as file, create(target, 0, access_of([source])) as output:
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
    """Whether two folders within this one can swap names in one step. Found by trying."""
    with FileClaim(folder) as claim, ExitStack() as cleanup:
        trials = [os.path.join(folder, claim.name()) for _ in range(2)]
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
    _sync_folder(os.path.dirname(root))


def _sync(fd: int, folder: str) -> None:
    """Bring a file of `folder` to the disk. On macOS `fsync` leaves it in the drive's cache, and emptying that is
    slow, so for the many files of a temporary folder `sync_folders` does it once."""
    if sys.platform != "win32":
        import fcntl

        if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) and not _owner_above(folder):
            try:
                fcntl.fcntl(fd, full_sync)
                return
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):  # as from a network filesystem
                    raise
    os.fsync(fd)


def _sync_folder(path: str) -> None:
    try:
        fd = os.open(path, os.O_RDONLY)
    except PermissionError:  # on Windows, always
        return
    try:
        _sync(fd, path)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(fd)
