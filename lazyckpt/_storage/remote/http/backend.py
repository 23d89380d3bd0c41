"""Files on a web server."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from lazyckpt._storage import retry
from lazyckpt._storage.remote.backend import Backend, RangeReply, Version, ranged
from lazyckpt._storage.remote.files import RemoteLocation
from lazyckpt._storage.remote.http.connections import Client, Response, basic_authorization, origin
from lazyckpt._storage.retry import RemoteError
from lazyckpt._storage.state import OpenState

_ADVICE = "pass its credentials as storage_options={'headers': {'Authorization': ...}}, or renew a signed URL"
_TRUST_ADVICE = "set SSL_CERT_FILE, or storage_options={'verify': ...}, to the bundle that vouches for it"
_MAX_REMEMBERED = 1024  # redirects
# As S3, CloudFront, Google Cloud Storage and Azure name them.
_SIGNATURE = re.compile(r"(x-amz-signature|x-goog-signature|signature|sig)=", re.IGNORECASE)
_SIGNED_TERMS = re.compile(r"(x-amz-[\w-]+|x-goog-[\w-]+|expires|policy|key-pair-id|s[et]|sk[et])=", re.IGNORECASE)


def _understands(options: Mapping[str, Any]) -> bool:
    """Whether these options can be honoured here. Others are left to fsspec's HTTP filesystem."""
    return (
        options.keys() <= {"headers", "client_kwargs", "ssl", "verify", "timeout", "anon"}
        and options.get("client_kwargs", {}).keys() <= {"headers", "trust_env"}
        and isinstance(options.get("timeout", 0), int | float)
    )


def location(url: str, open_state: OpenState) -> RemoteLocation:
    if not _understands(open_state.storage_options):
        from lazyckpt._storage.remote import fsspec

        return fsspec.location(url, open_state)
    path = urlsplit(url).path.removeprefix("/")
    return RemoteLocation(WebBackend(url, open_state), unquote(path).rstrip("/"), is_folder=path.endswith("/"))


class HttpBackend(Backend):
    """Ranges by GET. Where a file redirects, as to a signed URL of a delivery network, later reads go there."""

    def __init__(self, open_state: OpenState) -> None:
        super().__init__(open_state)
        self._client: Client | None = None
        self._redirects: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None, "_redirects": {}}

    def _request(self, url: str, headers: Mapping[str, str], private: Mapping[str, str]) -> Response:
        if self._client is None:
            options = self.open_state.storage_options
            bundle = os.environ.get("SSL_CERT_FILE") or os.environ.get("REQUESTS_CA_BUNDLE") or True
            verify = next((options[key] for key in ("verify", "ssl") if options.get(key) is not None), bundle)
            timeout = options.get("timeout") or retry.TIMEOUT
            self._client = Client(verify, timeout, partial(self.open_state.count, 0), _TRUST_ADVICE)
        if target := self._redirects.get(url):
            response = self._client.get(target, headers, private if origin(target) == origin(url) else None)
            if not 400 <= response.status < 500:
                return response
            response.text()  # it may have expired, and the first server will give another
            self._redirects.pop(url, None)
        response = self._client.get(url, headers, private)
        if response.url != url and response.status < 300:
            if len(self._redirects) >= _MAX_REMEMBERED:
                self._redirects.clear()
            self._redirects[url] = response.url
        return response

    def _reply(self, path: str, response: Response, tag: str, advice: str) -> RangeReply:
        status, headers = response.status, response.headers
        if status not in (200, 206, 416):
            response.text()
            raise retry.refusal(status, self.name(path), advice, retry_after=headers.get("retry-after"))
        if status != 416 and headers.get("content-encoding", "identity").lower() not in ("identity", "aws-chunked", ""):
            response.close()
            raise RemoteError("the server compresses the file, so that no range can be read; download the file first")
        return ranged(status, headers, tag, response)


class WebBackend(HttpBackend):
    """The paths of one server. The query of the URL that was opened goes with each of them."""

    def __init__(self, url: str, open_state: OpenState) -> None:
        self._given = urlsplit(url)
        self._server = f"{self._given.scheme}://{self._given.netloc.rpartition('@')[2]}"
        super().__init__(open_state)

    def name(self, path: str) -> str:
        return f"{self._server}/{path}"

    def identity(self, path: str) -> str:
        # A query may choose the file. The fields that sign it choose nothing, and differ each time.
        fields = self._given.query.split("&")
        if any(_SIGNATURE.match(field) for field in fields):
            fields = [field for field in fields if not _SIGNATURE.match(field) and not _SIGNED_TERMS.match(field)]
        return f"{self.name(path)}?{'&'.join(fields)}"

    def get(self, path: str, start: int, stop: int, pinned: Version | None) -> RangeReply:
        given, options = self._given, self.open_state.storage_options
        # A signature covers the path as it was spelled.
        spelled = given.path if unquote(given.path) == f"/{path}" else f"/{quote(path)}"
        wanted = {"Range": f"bytes={start}-{stop - 1}"}
        if pinned and pinned.tag.startswith('"'):  # a weak ETag or a date is only compared
            wanted["If-Match"] = pinned.tag
        private = {"Authorization": basic_authorization(given)} if given.username else {}
        private |= {**options.get("client_kwargs", {}).get("headers", {}), **options.get("headers", {})}
        response = self._request(f"{self._server}{spelled}?{given.query}".removesuffix("?"), wanted, private)
        if pinned is None and urlsplit(response.url).path == f"{spelled}/":
            response.close()
            raise retry.is_a_folder(self.name(path))
        tag = response.headers.get("etag") or response.headers.get("last-modified") or ""
        return self._reply(path, response, tag, _ADVICE)

    def entries(self, path: str) -> None:
        return None
