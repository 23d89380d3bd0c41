"""The base of GCS and Azure. An fsspec filesystem finds the credentials, data goes over our connections, and the
cloud's own library lists, copies and deletes."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from lazyckpt._base.threads import Lock, interruptible
from lazyckpt._storage import retry
from lazyckpt._storage.remote.backend import RangeReply, ranged
from lazyckpt._storage.remote.http.connections import Client, Response
from lazyckpt._storage.remote.store import SAVE_TIMEOUT, StoreBackend
from lazyckpt._storage.retry import RemoteError, TransientError, Unsupported
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.upload import Buffers

R = TypeVar("R")

_TRUST_ADVICE = "set SSL_CERT_FILE to the bundle that vouches for it"


def trusted() -> str | bool:
    """The bundle of certificates that the environment names, or true for the usual ones."""
    return os.environ.get("SSL_CERT_FILE") or os.environ.get("REQUESTS_CA_BUNDLE") or True


class Answer(NamedTuple):
    """A whole reply."""

    status: int
    headers: Any
    body: bytes


class RestBackend(StoreBackend):
    """An object store whose data goes over our connections."""

    #: Tells the user what to set to get access.
    advice: str
    #: The storage option that holds the seconds of silence which end an attempt.
    timeout_option: str

    def __init__(self, root: str, version_ids: Mapping[str, str], open_state: OpenState) -> None:
        if version_ids and open_state.is_saving:
            raise ValueError("a stored version cannot be written; leave it out of the destination's URL")
        super().__init__(root, version_ids, open_state)
        self._connected: dict[int, tuple[Any, Client]] = {}  # by process
        self._lock = Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connected": {}}

    @abstractmethod
    def _make_account(self) -> Any:
        """Make the object that holds the endpoint and the credentials, once in each process."""

    @abstractmethod
    def _authorized(self, method: str, url: str, headers: dict[str, str]) -> dict[str, str]:
        """The headers, with those added that prove who is asking."""

    @abstractmethod
    def _refusal(self, path: str, reply: Answer) -> Exception:
        """The exception for an error reply."""

    @abstractmethod
    def _reply_in(self, error: Exception) -> Answer | None:
        """The reply that an error of the cloud's library stands for. Raises `TransientError` if none arrived."""

    @property
    def _timeout(self) -> float:
        given = self.open_state.storage_options.get(self.timeout_option)
        usual = SAVE_TIMEOUT if self.open_state.is_saving else retry.TIMEOUT
        return given if given and isinstance(given, int | float) else usual

    @property
    def account(self) -> Any:
        return self._connection()[0]

    def _connection(self) -> tuple[Any, Client]:
        with self._lock:
            if os.getpid() not in self._connected:
                client = Client(trusted(), self._timeout, partial(self.open_state.count, 0), _TRUST_ADVICE)
                sign_in = partial(self._signing_in, "", partial(interruptible, self._make_account))
                self._connected[os.getpid()] = retry.retried(self._root, sign_in), client
            return self._connected[os.getpid()]

    def _signing_in(self, path: str, work: Callable[[], R]) -> R:
        """Do work that needs credentials, and say what the errors of their library mean."""
        try:
            return work()
        except (ImportError, TypeError):
            raise
        except Exception as error:
            raise self._without_credentials(path, error) from None

    def _without_credentials(self, path: str, error: Exception) -> Exception:
        cause = retry.described(error).partition("\n")[0]
        if type(error).__name__ in ("TransportError", "ServiceRequestError", "ServiceResponseError"):
            return TransientError(f"the credentials could not be renewed ({cause})")
        return retry.denied(self.name(path), f"No usable credentials ({cause})", self.advice)

    def _ask_library(self, path: str, request: Callable[[], R]) -> R:
        """Make one attempt at a request of the cloud's library. Its retries are off: ours end in time."""
        self.open_state.count(0)
        try:
            return request()
        except (ImportError, TypeError):
            raise
        except Exception as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise RemoteError(f"the server's certificate is not trusted; {_TRUST_ADVICE}") from None
            if reply := self._reply_in(error):
                raise (_on_hold() if reply.status == 412 else self._refusal(path, reply)) from None
            if type(error).__module__.startswith(("google.auth", "azure.identity", "azure.core")):
                raise self._without_credentials(path, error) from None
            raise RemoteError(f"the request failed ({retry.described(error)})") from None

    def _call_library(self, path: str, request: Callable[[], R]) -> R:
        """`_ask_library`, repeated while it fails in a way that may pass."""
        return retry.retried(self.name(path), partial(self._ask_library, path, request))

    def _send(
        self, path: str, method: str, url: str, headers: Mapping[str, str], body: Buffers = (), also: int = 0
    ) -> Response:
        """Make one attempt. Raises unless the status is 2xx or `also`."""
        client = self._connection()[1]
        fields = {**headers, "Content-Length": str(sum(map(len, body)))} if method in ("PUT", "POST") else dict(headers)
        fields = self._signing_in(path, partial(self._authorized, method, url, fields))
        response = client.send(method, url, fields, body)
        if response.status // 100 == 2 or response.status == also:
            return response
        reply = Answer(response.status, response.headers, response.text().encode())
        raise _on_hold() if reply.status == 412 and method != "GET" else self._refusal(path, reply)

    def ask(
        self, path: str, method: str, url: str, headers: Mapping[str, str] = {}, body: Buffers = (), also: int = 0
    ) -> Answer:
        """Make one attempt at a request whose reply is small."""
        response = self._send(path, method, url, headers, body, also)
        return Answer(response.status, response.headers, response.read())

    def call(self, path: str, *request: Any, **options: Any) -> Answer:
        """`ask`, repeated while it fails in a way that may pass."""
        return retry.retried(self.name(path), partial(self.ask, path, *request, **options))

    def _ranged(self, response: Response, tag: str) -> RangeReply:
        headers = response.headers
        encodings = {headers.get(name, "").lower() for name in ("content-encoding", "x-goog-stored-content-encoding")}
        if response.status != 416 and not encodings.isdisjoint(("gzip", "br", "deflate", "zstd")):
            response.close()
            raise RemoteError("the file is stored with a Content-Encoding, so no range can be read; download it first")
        return ranged(response.status, headers, tag, response)


def _on_hold() -> Unsupported:
    """The exception for a 412 that does not stand for a changed source."""
    return Unsupported("the server answered HTTP 412; the file may be leased or on hold")
