"""A lock in an object store: a small object, made by a conditional write, that its holder keeps rewriting.

One that stays unchanged for `lease_expiry` has lost its holder, and another conditional write takes it over. Each save
measures that time itself, so clocks need not agree.
"""

import secrets
import time
from contextlib import closing, suppress

from lazyckpt._base.threads import Background, Lock, pause
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import retry
from lazyckpt._storage.locks import SaveLock, busy
from lazyckpt._storage.remote.backend import Backend
from lazyckpt._storage.remote.scatter import ScatterBuffer
from lazyckpt._storage.retry import TransientError, Unsupported

_LONGEST = 64  # bytes of the object


class Lease(SaveLock):
    def __init__(self, backend: Backend, path: str, folder: str) -> None:
        self._backend, self._path, self._folder = backend, path, folder
        self._holder = secrets.token_hex(16).encode()
        self._tag: str | None = None  # of the object, when it was last seen; `None` if there was none
        self._renewed = 0.0  # by the wall clock, which runs on while the machine sleeps
        self._renewals: Background[None] | None = None
        self._one_at_a_time = Lock()

    def acquire(self) -> None:
        try:
            for _ in range(retry.ATTEMPTS):
                if self._write():
                    break
                self._wait_for_holder()
            else:
                raise busy(self._folder)
        except Unsupported as error:
            retry.log.debug("%s: saving without a lock, since a conditional write failed: %s", self._folder, error)
            return
        self._renewals = Background(self._keep_renewing)

    def _wait_for_holder(self) -> None:
        """Return when the object has gone or expired."""
        seen, deadline = self._tag, time.monotonic() + tuning.lease_expiry
        while self._tag is not None and time.monotonic() < deadline:
            pause(tuning.lease_poll)
            self._look()
            if self._tag not in (seen, None):
                raise busy(self._folder)

    def check(self) -> None:
        if self._renewals and not self._is_held(tuning.lease_expiry / 2):
            raise busy(self._folder, "This save stalled, and another has taken over the destination")

    def release(self) -> None:
        renewals, self._renewals = self._renewals, None
        if renewals:
            try:
                is_held = self._is_held(tuning.lease_expiry / 2)
            finally:
                with self._one_at_a_time:  # a renewal that was cut short could arrive after the removal
                    self._renewed = 0.0
                renewals.cancel()
            if is_held:
                with suppress(FileNotFoundError, PermissionError):  # without the right to delete, it expires
                    self._backend.remove(self._path)

    def _keep_renewing(self) -> None:
        while True:
            pause(tuning.lease_renewal)
            with suppress(OSError):  # `check` raises it, if it lasts
                if not self._is_held(0):
                    return

    def _is_held(self, oldest: float) -> bool:
        """Renews it first, if the last renewal is that many seconds old."""
        with self._one_at_a_time:
            is_due = self._renewed and time.time() - self._renewed >= oldest
            # The look comes first since MinIO lets `If-Match` pass where the object has gone.
            if is_due and not (self._look().startswith(self._holder) and self._write()):
                self._renewed = 0.0  # for good: the destination may have changed since
            return bool(self._renewed)

    def _write(self) -> bool:
        """Replace the object if it is as it was last seen. Reading it back tells, even if a reply was lost."""
        while True:
            began, content = time.time(), self._holder + secrets.token_hex(8).encode()
            self._backend.put_if(self._path, content, self._tag)
            tag, found = self._tag, self._look()
            if found == content:
                self._renewed = began
                return True
            if not found.startswith(self._holder) or self._tag == tag:  # else an earlier write of ours came late
                return False

    def _look(self) -> bytes:
        try:
            self._tag, content = retry.retried(self._folder, lambda: _read(self._backend, self._path))
        except FileNotFoundError:
            self._tag, content = None, b""
        return content


def _read(backend: Backend, path: str) -> tuple[str, bytes]:
    reply = backend.get(path, 0, _LONGEST, None)
    content = bytearray(min(_LONGEST, reply.stop))
    scatter = ScatterBuffer(0, [memoryview(content)])
    with closing(reply.body):
        scatter.pull(reply.body.readinto, len(content))
    if scatter.position < len(content):
        raise TransientError("the connection was cut during the reply")
    return reply.version.tag, bytes(content)
