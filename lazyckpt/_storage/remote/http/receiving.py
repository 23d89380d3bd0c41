"""Taking bytes off a socket: cancellably, and without a crowd of threads fighting over each TLS record."""

import io
import os
import select
import socket
import ssl
import threading
import time
from contextlib import suppress
from typing import Any

from lazyckpt._base import system
from lazyckpt._base.sizes import KIB, MIB
from lazyckpt._base.threads import POLL, check_cancelled
from lazyckpt._storage.remote.stall import Meter, Pace
from lazyckpt._storage.retry import described

_BULK_FROM = 64 * KIB  # smaller reads, such as of headers, do not take turns
_WORTH_WAKING = 256 * KIB  # bytes that the kernel gathers before it wakes a thread
_TURN = 4 * MIB  # the most that a thread decrypts before it lets another


def _make_turns() -> None:
    global _turns
    _turns = threading.Semaphore(max(2, min(8, system.cores() // 2)))


_turns: threading.Semaphore
_make_turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_make_turns)


class SocketStream(io.RawIOBase):
    """A socket whose waits end when the work is cancelled. After a failure it reads as ended, and keeps the
    cause, so that the buffered reader above it gives up the bytes that did arrive."""

    def __init__(self, sock: socket.socket, timeout: float, pace: Pace) -> None:
        self.failure: str | None = None
        self._sock = sock
        self._timeout = timeout
        self._meter = Meter(pace)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        since = time.monotonic()
        if count := self._receive(buffer):
            self.failure = self.failure or self._meter.received(count, since)
        return count

    def _receive(self, buffer: Any) -> int:
        waited = 0.0
        while self.failure is None:
            check_cancelled()
            try:
                if len(buffer) >= _BULK_FROM and isinstance(self._sock, ssl.SSLSocket) and hasattr(select, "poll"):
                    count = self._drain(self._sock, memoryview(buffer)[:_TURN])
                    if count or self.failure:
                        return count
                    waited += POLL
                return self._sock.recv_into(buffer)
            except TimeoutError:
                waited += POLL
                if waited >= self._timeout:
                    self.failure = f"timed out: the server was silent for {self._timeout:g} seconds"
            except OSError as error:
                self.failure = described(error)
        return 0

    def _drain(self, sock: ssl.SSLSocket, buffer: memoryview) -> int:
        """Wait until much has arrived, and then take all that is there.

        TLS gives 16 KiB a call, and each call lets go of the interpreter lock, so 32 threads spend much of their
        time switching. Here they wait in the kernel, and decrypt in turns. Loading 1 GB of the benchmarks' Dense
        from MinIO on 2 cores takes 1.8 s (2.0 s of CPU), against 2.5 s (3.0 s) with `recv_into` alone (medians of 4).
        """
        with suppress(OSError):  # not every system has the option
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(_WORTH_WAKING, len(buffer) // 2))
            try:
                waiting = select.poll()
                waiting.register(sock, select.POLLIN)
                waiting.poll(POLL * 1000)
            finally:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        count = 0
        read: Any = sock.read  # which gives a count when it is given a buffer
        sock.settimeout(0)
        try:
            with _turns:
                while count < len(buffer) and (more := read(len(buffer) - count, buffer[count:])):
                    count += more
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError as error:
            self.failure = described(error)
        finally:
            sock.settimeout(POLL)
        return count

    def makefile(self, mode: str) -> io.BufferedReader:
        """The only method that `HTTPResponse` calls on a socket."""
        return io.BufferedReader(self)
