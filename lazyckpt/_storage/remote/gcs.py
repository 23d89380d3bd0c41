"""Google Cloud Storage, through its JSON API. gcsfs finds the endpoint and the credentials."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from lazyckpt._base.errors import blame, require
from lazyckpt._base.sizes import KIB
from lazyckpt._storage import retry
from lazyckpt._storage.remote.backend import RangeReply, Version, prefix_of, ranged
from lazyckpt._storage.remote.files import RemoteLocation
from lazyckpt._storage.remote.http.connections import Response
from lazyckpt._storage.remote.http.rest import Answer, RestBackend
from lazyckpt._storage.remote.scatter import BytesBody
from lazyckpt._storage.retry import RemoteError, TransientError
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.upload import Upload

T = TypeVar("T")

_URL = re.compile(r"(\w+://([^/]+))/?(.*?)(?:(?:#|\?generation=)([0-9]+))?", re.DOTALL)
_INCOMPLETE = 308  # the status of an upload that wants more
_QUANTUM = 256 * KIB  # every request of an upload but the last must send a multiple of this
_BINARY = "application/octet-stream"


class _Object(msgspec.Struct):
    name: str
    size: int
    generation: int

    @property
    def version(self) -> Version:
        return Version(self.size, str(self.generation))


class _Page(msgspec.Struct, rename="camel"):
    items: list[_Object] = []
    prefixes: list[str] = []
    next_page_token: str = ""


class _Rewrite(msgspec.Struct, rename="camel"):
    done: bool
    rewrite_token: str = ""


def _decoded(answer: Answer, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(answer.body, type=kind, strict=False)  # numbers come as strings
    except msgspec.DecodeError as error:
        raise RemoteError(f"the server's reply is not that of Google Cloud Storage ({error})") from None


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

    def url(self, path: str | None, *, service: str = "", action: str = "", **query: str) -> str:
        """The address of an object, or with `None` that of the bucket's objects. Empty fields are left out."""
        fs = self.account
        if payer := fs.requester_pays:
            query["userProject"] = payer if isinstance(payer, str) else fs.project
        fields = urlencode({name: text for name, text in query.items() if text}, quote_via=quote)
        server = fs.base.removesuffix("/storage/v1/")
        return f"{server}{service}/storage/v1/{self._resource(path)}{action}?{fields}".removesuffix("?")

    def _resource(self, path: str | None) -> str:
        return f"b/{quote(self._bucket)}/o" + ("" if path is None else f"/{quote(path, safe='')}")

    def identity(self, path: str) -> str:
        return self.account.base + self._resource(path)

    def _refusal(self, path: str, response: Response) -> Exception:
        text, status = response.text().lower(), response.status
        if status == 400 and "requester pays" in text:
            advice = "pass storage_options={'requester_pays': PROJECT}"
            return retry.denied(self.name(path), "The bucket bills its readers", advice)
        if status == 404 and "bucket does not exist" in text:
            return retry.missing(self.name(path), "No such bucket")
        return retry.refusal(status, self.name(path), self.advice, retry_after=response.headers.get("retry-after"))

    def get(self, path: str, start: int, stop: int, pinned: Version | None) -> RangeReply:
        generation, expected = self._version_ids.get(path, ""), pinned.tag if pinned else ""
        url = self.url(path, service="/download", alt="media", generation=generation, ifGenerationMatch=expected)
        response = self._send(path, "GET", url, {"Range": f"bytes={start}-{stop - 1}"}, also=416)
        if (tag := response.headers.get("x-goog-generation", "")) or response.status == 416:
            return self._ranged(response, tag)
        # Some emulators neither heed nor name the generation. It has to be the same before the read and after.
        body = BytesBody(response.read())
        current = _decoded(self.ask(path, "GET", self.url(path, generation=generation)), _Object).version
        if not current.size:
            return RangeReply(current, 0, 0, body)
        if not pinned:
            return self.get(path, start, stop, current)
        return ranged(response.status, response.headers, current.tag, body)

    def _list(self, path: str, deep: bool) -> Iterator[tuple[str, Version | None]]:
        token, folders = "", []
        while True:
            url = self.url(None, prefix=prefix_of(path), delimiter="" if deep else "/", pageToken=token)
            page = _decoded(self.ask(path, "GET", url), _Page)
            yield from ((item.name, item.version) for item in page.items)
            folders += page.prefixes
            if not (token := page.next_page_token):
                break
        yield from ((folder, None) for folder in folders)

    def _upload(self, path: str, expected_size: int) -> Upload:
        return _ResumableUpload(self, path, expected_size)

    def put_if(self, path: str, data: bytes, tag: str | None) -> None:
        url = self.url(None, service="/upload", uploadType="media", name=path, ifGenerationMatch=tag or "0")
        self.call(path, "POST", url, {"Content-Type": _BINARY}, data, also=412)

    def copy(self, source: str, target: str) -> None:
        """A large object may take the server several requests. The target changes with the last."""
        progress = _Rewrite(done=False)
        while not progress.done:
            url = self.url(source, action=f"/rewriteTo/{self._resource(target)}", rewriteToken=progress.rewrite_token)
            progress = _decoded(self.call(target, "POST", url, {"Content-Type": "application/json"}), _Rewrite)

    def remove(self, path: str) -> None:
        self.call(path, "DELETE", self.url(path))


class _ResumableUpload(Upload):
    """The last part tells the size, and with that the object appears."""

    in_order = True

    def __init__(self, backend: GcsBackend, path: str, expected_size: int) -> None:
        super().__init__(expected_size)
        self._backend = backend
        self._path = path
        self._session = ""  # the URL that takes the parts

    def _start(self, kind: str, headers: Mapping[str, str], body: bytes) -> Answer:
        url = self._backend.url(None, service="/upload", uploadType=kind, name=self._path)
        return self._backend.call(self._path, "POST", url, headers, body)

    def _put_whole(self, data: bytes) -> None:
        self._complete([self._start("media", {"Content-Type": _BINARY}, data)])

    def _begin(self) -> None:
        headers = {"Content-Type": "application/json", "X-Upload-Content-Type": _BINARY}
        answer = self._start("resumable", headers, msgspec.json.encode({"name": self._path}))
        self._session = answer.headers.get("location", "")

    def _put_part(self, number: int, offset: int, data: bytes, is_last: bool) -> Answer:
        stop, kept = offset + len(data), offset
        total = str(stop) if is_last else "*"

        def attempt() -> Answer:
            """The server may keep less than it was sent, and skips the bytes that it has already."""
            nonlocal kept
            while True:
                start = kept - kept % _QUANTUM
                extent = {"Content-Range": f"bytes {start}-{stop - 1}/{total}", "Content-Type": _BINARY}
                answer = send(extent, memoryview(data)[start - offset :], also=_INCOMPLETE)
                if answer.status != _INCOMPLETE:
                    return answer
                last = re.fullmatch(r"bytes=0-([0-9]+)", answer.headers.get("range", ""))
                now = int(last[1]) + 1 if last else 0
                if now == stop and not is_last:
                    return answer
                if not kept < now < stop:
                    raise TransientError(f"the server has {now:,} bytes of the {stop:,} that were sent")
                kept = now

        send = partial(self._backend.ask, self._path, "PUT", self._session)
        return retry.retried(self._backend.name(self._path), attempt)

    def _complete(self, receipts: list[Answer]) -> None:
        with blame(self._backend.name(self._path)):
            if (size := _decoded(receipts[-1], _Object).size) != self.position:
                raise RemoteError(f"the server kept {size:,} bytes of the {self.position:,} that were sent")

    def _abort(self) -> None:
        if self._session:
            self._backend.ask(self._path, "DELETE", self._session, {"Content-Length": "0"}, also=499)
