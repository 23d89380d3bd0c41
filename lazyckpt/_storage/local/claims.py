"""A claim on a mounted filesystem. The marker is a lock, which the system frees when the owner dies."""

import os
import time

from lazyckpt._base import system
from lazyckpt._storage import claims
from lazyckpt._storage.local import locks


class FileClaim(claims.Claim):
    """A network filesystem's locks may not reach other machines, so there a marker must also have expired."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        self._path = os.path.join(folder, self._marker)
        self._lock = locks.FileLock(self._path)

    def acquire(self) -> None:
        self._lock.acquire()
        if self._is_shared():
            self._keep_renewing()

    def release(self) -> None:
        super().release()
        self._lock.release()

    def clear(self, marker: str) -> bool:
        path = os.path.join(self._folder, marker)
        try:
            if self._is_shared() and time.time() - os.stat(path).st_mtime < claims.EXPIRY:
                return False
            return locks.remove_if_free(path, if_unknown=self._is_shared())
        except FileNotFoundError:
            return True

    def _is_shared(self) -> bool:
        return system.is_network_filesystem(os.stat(self._folder).st_dev)

    def _renew(self) -> None:
        os.utime(self._path)
