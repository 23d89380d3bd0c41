"""Google Cloud Storage, through its JSON API. gcsfs finds the endpoint and the credentials."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from lazyckpt._base.errors import require
from lazyckpt._base.threads import interruptible
from lazyckpt._storage import retry
from lazyckpt._storage.remote.backend import RangeReply, Version, prefix_of, ranged
from lazyckpt._storage.remote.files import RemoteLocation
from lazyckpt._storage.remote.gcs.replies import BINARY, object_in
from lazyckpt._storage.remote.http.rest import Answer, RestBackend, trusted
from lazyckpt._storage.remote.scatter import BytesBody
from lazyckpt._storage.remote.store import CONCURRENT_DELETES
from lazyckpt._storage.retry import TransientError
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.upload import Upload

_URL = re.compile(r"(\w+://([^/]+))/?(.*?)(?:(?:#|\?generation=)([0-9]+))?", re.DOTALL)


def location(url: str, open_state: OpenState) -> RemoteLocation:
    require("gcsfs", "gcs")
    if not _understands(open_state.storage_options):
        from lazyckpt._storage.remote import fsspec

        return fsspec.location(url, open_state)
    if not (match := _URL.fullmatch(url)):
        raise ValueError(f"{url!r} names no bucket; write it like gs://bucket/key")
    root, bucket, key, generation = match.groups()
    return GcsBackend(root, bucket, {key: generation} if generation else {}, open_state).locate(key)


def _understands(options: Mapping[str, Any]) -> bool:
    """Whether our connections can do what is asked. If not, gcsfs makes the requests."""
    from google.auth.transport import mtls

    return (
        (options.get("session_kwargs") or {}).keys() <= {"trust_env"}
        and options.get("consistency", "none") in ("none", "size")
        and not getattr(mtls, "should_use_client_cert", bool)()  # older releases cannot be told to
    )


class GcsBackend(RestBackend):
    advice = (
        "run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, or pass a token in "
        "storage_options; anon=True reads a public bucket"
    )
    timeout_option = "requests_timeout"

    def __init__(self, root: str, bucket: str, version_ids: Mapping[str, str], open_state: OpenState) -> None:
        super().__init__(root, version_ids, open_state)
        self._bucket = bucket

    def _make_account(self) -> Any:
        import gcsfs

        options = dict(self.open_state.storage_options)
        if options.pop("anon", False):
            options["token"] = "anon"
        return gcsfs.GCSFileSystem(**options)

    def _authorized(self, method: str, url: str, headers: dict[str, str]) -> dict[str, str]:
        self.account.credentials.apply(headers)  # which renews a token that is about to expire
        return headers

    def url(self, path: str | None, *, service: str = "", **query: str) -> str:
        """The address of an object, or with `None` that of the bucket's objects. Empty fields are left out."""
        query["userProject"] = self._payer
        fields = urlencode({name: text for name, text in query.items() if text}, quote_via=quote)
        return f"{self._server}{service}/storage/v1/{self._resource(path)}?{fields}".removesuffix("?")

    def xml_url(self, path: str, **query: str) -> str:
        """The address of an object in the XML API."""
        fields = urlencode(({"userProject": self._payer} if self._payer else {}) | query, quote_via=quote)
        return f"{self._server}/{quote(self._bucket)}/{quote(path)}?{fields}".removesuffix("=")

    @property
    def _server(self) -> str:
        return self.account.base.removesuffix("/storage/v1/")

    @property
    def _payer(self) -> str:
        payer = self.account.requester_pays or ""
        return payer if isinstance(payer, str) else self.account.project

    def _resource(self, path: str | None) -> str:
        return f"b/{quote(self._bucket)}/o" + ("" if path is None else f"/{quote(path, safe='')}")

    def identity(self, path: str) -> str:
        return self.account.base + self._resource(path)

    def _refusal(self, path: str, reply: Answer) -> Exception:
        text, status = reply.body.decode(errors="replace").lower(), reply.status
        if status == 400 and re.search("baddigest|crcmismatch|match calculated crc32c", text):
            return TransientError("the bytes were damaged on the way (HTTP 400)")
        if status == 400 and "requester pays" in text:
            advice = "pass storage_options={'requester_pays': PROJECT}"
            return retry.denied(self.name(path), "The bucket bills its readers", advice)
        if status == 404 and "bucket does not exist" in text:
            return retry.missing(self.name(path), "No such bucket")
        return retry.refusal(status, self.name(path), self.advice, retry_after=reply.headers.get("retry-after"))

    def _reply_in(self, error: Exception) -> Answer | None:
        from requests import RequestException

        if isinstance(error, RequestException):
            raise TransientError(retry.described(error)) from None
        response = getattr(error, "response", None)
        return None if response is None else Answer(response.status_code, response.headers, response.content)

    def get(self, path: str, start: int, stop: int, pinned: Version | None) -> RangeReply:
        generation, expected = self._version_ids.get(path, ""), pinned.tag if pinned else ""
        url = self.url(path, service="/download", alt="media", generation=generation, ifGenerationMatch=expected)
        response = self._send(path, "GET", url, {"Range": f"bytes={start}-{stop - 1}"}, also=416)
        if (tag := response.headers.get("x-goog-generation", "")) or response.status == 416:
            return self._ranged(response, tag)
        # Some emulators neither heed nor name the generation. It has to be the same before the read and after.
        body = BytesBody(response.read())
        current = object_in(self.ask(path, "GET", self.url(path, generation=generation))).version
        if not current.size:
            return RangeReply(current, 0, 0, body)
        if not pinned:
            return self.get(path, start, stop, current)
        return ranged(response.status, response.headers, current.tag, body)

    def _list(self, path: str, deep: bool) -> Iterator[tuple[str, Version | None]]:
        query = {"prefix": prefix_of(path), "delimiter": None if deep else "/"}
        listing = self._library_bucket().list_blobs(**query, retry=None, timeout=self._timeout)
        pages = listing.pages
        while True:
            page = self._ask_library(path, partial(interruptible, partial(next, pages)))
            yield from ((blob.name, Version(blob.size, str(blob.generation))) for blob in page)
            if not listing.next_page_token:
                break
        yield from ((folder, None) for folder in listing.prefixes)

    def _upload(self, path: str, expected_size: int) -> Upload:
        from lazyckpt._storage.remote.gcs.uploads import GcsUpload

        return GcsUpload(self, path, expected_size)

    def put_if(self, path: str, data: bytes, tag: str | None) -> None:
        url = self.url(None, service="/upload", uploadType="media", name=path, ifGenerationMatch=tag or "0")
        self.call(path, "POST", url, {"Content-Type": BINARY}, [data], also=412)

    def copy(self, source: str, target: str) -> None:
        """A large object may take the server several requests. The target changes with the last."""
        bucket, token = self._library_bucket(), None
        while token := self._request(target, bucket.blob(target).rewrite, bucket.blob(source), token)[0]:
            pass

    def remove(self, path: str) -> None:
        self._request(path, self._library_bucket().delete_blob, path)

    def _request(self, path: str, method: Callable[..., Any], *arguments: Any) -> Any:
        request = partial(method, *arguments, retry=None, timeout=self._timeout)
        return self._call_library(path, partial(interruptible, request))

    def _library_bucket(self) -> Any:
        return _client(self.account, self._server, trusted()).bucket(self._bucket, self._payer or None)


@functools.lru_cache(8)
def _client(fs: Any, server: str, verify: str | bool) -> Any:
    """Google's client, with gcsfs's credentials. gcsfs itself would answer from a cache, and retry for minutes."""
    from google.auth.credentials import AnonymousCredentials
    from google.auth.transport.requests import AuthorizedSession
    from google.cloud.storage import Client  # type: ignore[import-untyped, unused-ignore]
    from requests.adapters import HTTPAdapter

    credentials = fs.credentials.credentials or AnonymousCredentials()  # type: ignore[no-untyped-call, unused-ignore]
    session = AuthorizedSession(credentials, refresh_status_codes=())  # type: ignore[no-untyped-call, unused-ignore]
    session.verify = verify
    session.mount(server, HTTPAdapter(pool_maxsize=CONCURRENT_DELETES))
    return Client(None, credentials, session, client_options={"api_endpoint": server})
