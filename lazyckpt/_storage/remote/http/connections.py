"""HTTP requests over connections that the process keeps, with bodies received straight into the caller's memory.

The common clients hand a body over as new `bytes`, and that copy is most of what a download costs.
"""

import atexit
import base64
import functools
import http.client
import importlib
import os
import socket
import ssl
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from lazyckpt._base.sizes import KIB
from lazyckpt._base.threads import POLL, Lock, check_cancelled, interruptible
from lazyckpt._storage.output import Bytes
from lazyckpt._storage.remote.http.receiving import SocketStream
from lazyckpt._storage.remote.http.routing import addresses, by_scheme
from lazyckpt._storage.remote.stall import Pace
from lazyckpt._storage.retry import RemoteError, TransientError, described
from lazyckpt._version import __version__

_MAX_IDLE = 64  # connections, over all servers
_IDLE_SECONDS = 15.0  # S3 hangs up after about 20
_TLS_SEND_SIZE = 256 * KIB  # a TLS call that times out does not say how far it got
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_PUNCTUATION = "!#$%&'()*+,/:;=?@[]~"  # what may stand in a URL as it is


class Route(NamedTuple):
    """The key of the connection pool: requests with the same route can share a connection."""

    host: str
    port: int
    tls: ssl.SSLContext | None
    proxy: str | None


class Response:
    """A reply whose headers have arrived. Closing it after the whole body keeps its connection."""

    def __init__(self, url: str, route: Route, sock: socket.socket, timeout: float, pace: Pace, method: str) -> None:
        self.url = url
        self._route = route
        self._sock: socket.socket | None = sock
        self._stream = SocketStream(sock, timeout, pace)
        self._message = http.client.HTTPResponse(self._stream, method=method)  # type: ignore[arg-type]
        try:
            self._read_headers()
        except BaseException:  # as when a read is cancelled
            self._message.close()
            raise
        self.status, self.headers = self._message.status, self._message.headers
        self._reusable = not self._message.will_close

    def _read_headers(self) -> None:
        try:
            self._message.begin()
        except http.client.HTTPException as error:
            if not self._stream.failure and isinstance(error, ConnectionError):
                raise ConnectionError("the server hung up") from None
            raise TransientError(self._stream.failure or "the server's reply is not HTTP") from None
        if self._stream.failure:
            raise TransientError(self._stream.failure)

    def readinto(self, buffer: memoryview) -> int:
        try:
            count = self._message.readinto(buffer)
        except (http.client.HTTPException, ValueError):  # a chunked body that breaks off
            count = 0
        if not count:
            self._reusable = False
            if self._stream.failure:
                raise TransientError(self._stream.failure)
        return count

    def read(self) -> bytes:
        """The whole body. Closes the reply."""
        try:
            data = self._message.read()
        except (http.client.HTTPException, ValueError):
            self._reusable = False
            raise TransientError(self._stream.failure or "the connection was cut during the reply") from None
        finally:
            self.close()
        return data

    def text(self) -> str:
        """The start of an error's body. Closes the reply."""
        try:
            return self._message.read(16 * KIB).decode(errors="replace")
        except (http.client.HTTPException, ValueError):
            self._reusable = False
            return ""
        finally:
            self.close()

    def close(self) -> None:
        sock, self._sock = self._sock, None
        if sock is None:
            return
        if self._reusable and self._message.isclosed() and not self._message.length and not self._stream.failure:
            _pool.keep(self._route, sock)
        else:
            sock.close()
        self._message.close()  # left to the collector, it may find its file closed first and print an error


class _IdleConnections:
    def __init__(self) -> None:
        self._idle: list[tuple[Route, socket.socket, float]] = []
        self._lock = Lock()

    def take(self, route: Route) -> socket.socket | None:
        with self._lock:
            while self._idle and time.monotonic() - self._idle[0][2] > _IDLE_SECONDS:
                self._idle.pop(0)[1].close()
            for n in reversed(range(len(self._idle))):
                if self._idle[n][0] == route:
                    return self._idle.pop(n)[1]
        return None

    def keep(self, route: Route, sock: socket.socket) -> None:
        with self._lock:
            self._idle.append((route, sock, time.monotonic()))
            if len(self._idle) > _MAX_IDLE:
                self._idle.pop(0)[1].close()

    def forget(self) -> None:
        """Closing sends nothing, so a forked child leaves its parent's connections as they are."""
        idle, self._idle = self._idle, []
        for _, sock, _ in idle:
            sock.close()


_pool = _IdleConnections()
atexit.register(_pool.forget)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget)


class Client:
    """`verify` is true, false, the path of a certificate bundle, or an `SSLContext`. `advice` says how to set it."""

    def __init__(self, verify: Any, timeout: float, count: Callable[[], None], advice: str) -> None:
        self._verify = verify
        self._timeout = timeout
        self._pace = Pace(timeout)
        self._count = count
        self._advice = advice
        self._routes: dict[tuple[str, str], Route] = {}
        self._lock = Lock()

    def get(self, url: str, headers: Mapping[str, str], private: Mapping[str, str] | None = None) -> Response:
        """Follows redirects. The `private` headers go no further than the first server."""
        for _ in range(_MAX_REDIRECTS):
            response = self.send("GET", url, {**(private or {}), **headers})
            location = response.headers.get("location")
            if response.status not in _REDIRECTS or not location:
                return response
            response.text()
            try:
                url = urljoin(url, quote(location, safe=_PUNCTUATION, encoding="latin-1"))
                private = private if origin(url) == origin(response.url) else None
            except ValueError:
                raise RemoteError("the server redirects to an address that is not valid") from None
        raise RemoteError(f"the server redirects more than {_MAX_REDIRECTS} times")

    def send(self, method: str, url: str, headers: Mapping[str, str], body: Sequence[Bytes] = ()) -> Response:
        """Send a request, which must be safe to repeat. The headers give the length of its body."""
        parts = urlsplit(url)
        route = self._route(parts)
        request = _request(method, parts, route, headers)
        while True:
            kept = _pool.take(route)
            sock = kept or self._connect(route)
            try:
                sock.sendall(request)
                _send_body(sock, body, self._timeout)
                response = Response(url, route, sock, self._timeout, self._pace, method)
            except BaseException as error:
                sock.close()
                if kept and isinstance(error, OSError):
                    continue  # it had been closed while it was idle
                self._count()
                if isinstance(error, OSError):
                    raise TransientError(described(error)) from None
                raise
            self._count()
            return response

    def _route(self, parts: SplitResult) -> Route:
        with self._lock:
            if (key := (parts.scheme, parts.netloc)) not in self._routes:
                scheme, host, port = origin(parts.geturl())
                if scheme not in ("http", "https") or not host:
                    raise RemoteError("the address is not that of an HTTP server")
                tls = _tls(self._verify) if scheme == "https" else None
                self._routes[key] = Route(host, port, tls, _proxy_for(parts))
            return self._routes[key]

    def _connect(self, route: Route) -> socket.socket:
        try:
            return interruptible(functools.partial(_connect, route, self._timeout))
        except ssl.SSLCertVerificationError as error:
            cause = error.verify_message.rstrip(".")
            raise RemoteError(f"the certificate of {route.host} is not trusted ({cause}); {self._advice}") from None
        except (OSError, http.client.HTTPException) as error:
            raise TransientError(f"cannot connect to {route.host}:{route.port} ({described(error)})") from None


def origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def basic_authorization(parts: SplitResult) -> str:
    login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return "Basic " + base64.b64encode(login.encode()).decode()


def _proxy_for(parts: SplitResult) -> str | None:
    """The proxy that the environment names for a URL."""
    proxy = by_scheme(urllib.request.getproxies()).get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _proxy_headers(proxy: str) -> dict[str, str]:
    parts = urlsplit(proxy)
    return {"Proxy-Authorization": basic_authorization(parts)} if parts.username else {}


def _request(method: str, parts: SplitResult, route: Route, headers: Mapping[str, str]) -> bytes:
    host = parts.netloc.rpartition("@")[2].removesuffix(":443" if route.tls else ":80")
    host = host if host.isascii() else host.encode("idna").decode()
    target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe=_PUNCTUATION)
    fields = {"Host": host, "User-Agent": f"lazyckpt/{__version__}", "Accept-Encoding": "identity"}
    if route.proxy and not route.tls:
        target = f"http://{host}{target}"
        fields |= _proxy_headers(route.proxy)
    fields |= {name.title(): value for name, value in headers.items()}
    for name, value in fields.items():
        if not f"{name}{value}".isprintable():
            raise ValueError(f"the header {name!r} holds a line break or another control character")
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return "\r\n".join(lines).encode("latin-1", "replace")


def _send_body(sock: socket.socket, body: Sequence[Bytes], timeout: float) -> None:
    """A plain socket is offered all that is left, since switching threads between calls costs more than the copying."""
    waited, step = 0.0, _TLS_SEND_SIZE if isinstance(sock, ssl.SSLSocket) else None
    for buffer in body:
        rest = memoryview(buffer)
        while rest:
            check_cancelled()
            try:
                rest, waited = rest[sock.send(rest[:step]) :], 0
            except TimeoutError:
                waited += POLL
                if waited >= timeout:
                    raise TransientError(f"timed out: the server took no bytes for {timeout:g} seconds") from None
            except (ConnectionError, ssl.SSLEOFError):
                return  # a server may refuse a request before it has the body, and its reply says why


def _connect(route: Route, timeout: float) -> socket.socket:
    scheme, host, port = origin(route.proxy) if route.proxy else ("http", route.host, route.port)
    if scheme != "http":
        raise ValueError(f"a proxy reached by {scheme}:// is not supported; name one reached by http://")
    *earlier, last = addresses(host, port)
    for address in earlier:
        try:
            return _connect_to(address, route, timeout)
        except ssl.SSLCertVerificationError:
            raise
        except OSError:
            continue
    return _connect_to(last, route, timeout)


def _connect_to(address: tuple[str, int], route: Route, timeout: float) -> socket.socket:
    connection = http.client.HTTPConnection(*address, timeout)
    try:
        if route.proxy and route.tls:
            connection.set_tunnel(route.host, route.port, _proxy_headers(route.proxy))
        connection.connect()
        sock = route.tls.wrap_socket(connection.sock, server_hostname=route.host) if route.tls else connection.sock
    except BaseException:
        connection.close()
        raise
    sock.settimeout(POLL)
    return sock


def _tls(verify: Any) -> ssl.SSLContext:
    if isinstance(verify, ssl.SSLContext):
        return verify
    if isinstance(verify, bool):
        return _tls_context(verify, os.environ.get("SSL_CERT_FILE"))
    return _tls_context(os.fspath(verify), os.stat(verify).st_mtime_ns)


@functools.lru_cache(8)
def _tls_context(verify: bool | str, edition: object) -> ssl.SSLContext:
    """Reading a bundle takes tens of milliseconds. `edition` changes when it has to be read again."""
    if isinstance(verify, str):
        folder = os.path.isdir(verify)
        return ssl.create_default_context(cafile=None if folder else verify, capath=verify if folder else None)
    context = ssl.create_default_context()
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif not context.get_ca_certs():  # some builds of Python do not find the system's
        with suppress(ImportError):
            context.load_verify_locations(importlib.import_module("certifi").where())
    return context
