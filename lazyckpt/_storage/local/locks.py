"""A lock on a mounted filesystem. The system frees it when its holder dies."""

import os
import sys
import time
from contextlib import suppress

from lazyckpt._base.threads import pause
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.locks import SaveLock, busy

_POLL = 0.02


class FileLock(SaveLock):
    """A lock whose file exists only while the lock is held, or after a kill."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None

    def acquire(self) -> None:
        folder, deadline = os.path.dirname(self._path), time.monotonic() + tuning.lock_timeout
        os.makedirs(folder, exist_ok=True)
        while (fd := _take(self._path)) is None:
            if time.monotonic() >= deadline:
                raise busy(folder)
            pause(_POLL)
        self._fd = fd

    def release(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            _give_up(self._path, fd)


if sys.platform == "win32":

    def _take(path: str) -> int | None:
        try:
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)  # deleted when it is closed
        except (FileExistsError, PermissionError):  # the second while it is being deleted
            return None

    def _give_up(path: str, fd: int) -> None:
        os.close(fd)

    def remove_if_free(path: str, if_unknown: bool) -> bool:
        return not os.path.exists(path)  # the system has removed it

else:
    import fcntl

    def _take(path: str) -> int | None:
        try:
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only what is open for writing
        except PermissionError:
            if not os.path.exists(path):
                raise
            fd = os.open(path, os.O_RDONLY)  # another user's
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since it was opened, and then its lock keeps nobody out.
            if os.path.samestat(os.fstat(fd), os.stat(path)):
                return fd
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError:  # the filesystem has no locks
            return fd
        os.close(fd)
        return None

    def remove_if_free(path: str, if_unknown: bool) -> bool:
        """Remove a lock's file unless it is held, and tell whether it has gone. `if_unknown` is for a filesystem
        without locks."""
        fd = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_free = os.path.samestat(os.fstat(fd), os.stat(path))
            except (BlockingIOError, FileNotFoundError):
                is_free = False
            except OSError:
                is_free = if_unknown
            if is_free:
                os.unlink(path)
            return is_free
        finally:
            os.close(fd)

    def _give_up(path: str, fd: int) -> None:
        with suppress(OSError):
            os.unlink(path)
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough if a forked child has the descriptor too
        os.close(fd)
