"""Azure Blob Storage and Data Lake Storage Gen2. adlfs finds the account and the credentials."""

import asyncio
import base64
import functools
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import formatdate
from typing import Any
from urllib.parse import quote, unquote, urlencode
from xml.etree import ElementTree

from lazyckpt._base.errors import blame, require
from lazyckpt._base.threads import pause, wait_for
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import retry
from lazyckpt._storage.remote.backend import RangeReply, Version, prefix_of
from lazyckpt._storage.remote.files import RemoteLocation
from lazyckpt._storage.remote.http.connections import Response
from lazyckpt._storage.remote.http.rest import RestBackend
from lazyckpt._storage.retry import RemoteError, TransientError
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.upload import Upload

_API_VERSION = "2021-12-02"
_SCOPE = "https://storage.azure.com/.default"
_HOST = r"(?P<{}>[^/@.]+)\.(?:dfs|blob)\.core\.windows\.net"
#: The container comes alone, before the account's host, or after it.
_URL = re.compile(
    rf"(?P<root>\w+://(?:{_HOST.format('before')}/)?(?P<container>[^/@]+)(?:@(?:{_HOST.format('after')}|[^/]+))?)"
    r"/?(?P<key>.*?)(?:\?versionid=(?P<version>[^/]+))?",
    re.DOTALL,
)


def location(url: str, open_state: OpenState) -> RemoteLocation:
    require("adlfs", "azure")
    if not (match := _URL.fullmatch(url)):
        raise ValueError(f"{url!r} names no container; write it like az://container/blob")
    version_ids = {match["key"]: unquote(match["version"])} if match["version"] else {}
    account_name = match["before"] or match["after"]
    return AzureBackend(match["root"], account_name, match["container"], version_ids, open_state).locate(match["key"])


@functools.lru_cache(8)
def _token_policy(client: Any) -> Any:
    """The cached policy keeps its token between checkpoints. A new token may cost a run of the `az` command."""
    from azure.core.pipeline.policies import AsyncBearerTokenCredentialPolicy

    return AsyncBearerTokenCredentialPolicy(client.credential, _SCOPE)


class _Account:
    """The endpoint and the credential of the client that adlfs makes. Azure's own policies sign each request."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        import adlfs

        self._fs = adlfs.AzureBlobFileSystem(**options)
        endpoint, _, self._query = self._fs.service_client.url.partition("?")
        self.endpoint: str = endpoint.rstrip("/")
        self._credential = self._fs.service_client.credential
        self._bearer = _token_policy(self._fs.service_client) if hasattr(self._credential, "get_token") else None

    @property
    def signature(self) -> str:
        """The query of a shared access signature, if that is the credential. Its owner may renew it at any time."""
        return getattr(self._credential, "signature", self._query).removeprefix("?")

    def authorized(self, method: str, url: str, headers: Mapping[str, str]) -> dict[str, str]:
        from azure.core.pipeline import PipelineContext, PipelineRequest
        from azure.core.rest import HttpRequest

        dated = {**headers, "x-ms-version": _API_VERSION, "x-ms-date": formatdate(usegmt=True)}
        request = PipelineRequest(HttpRequest(method, url, headers=dated), PipelineContext(None))
        if self._bearer:
            wait_for(asyncio.run_coroutine_threadsafe(self._bearer.on_request(request), self._fs.loop))
        elif hasattr(self._credential, "on_request"):  # an account key
            self._credential.on_request(request)
        return dict(request.http_request.headers)


class AzureBackend(RestBackend):
    advice = (
        "set AZURE_STORAGE_CONNECTION_STRING, or pass account_name in storage_options with an account_key, a "
        "sas_token or a login that has a Storage Blob Data role; anon=True reads a public container"
    )
    timeout_option = "read_timeout"

    def __init__(
        self, root: str, account_name: str | None, container: str, version_ids: Mapping[str, str], open_state: OpenState
    ) -> None:
        super().__init__(root, version_ids, open_state)
        self._account_name = account_name
        self._container = container

    def _make_account(self) -> _Account:
        named = {"account_name": self._account_name} if self._account_name else {}
        return _Account(named | self.open_state.storage_options)

    def _authorized(self, method: str, url: str, headers: dict[str, str]) -> dict[str, str]:
        return self.account.authorized(method, url, headers)

    def url(self, path: str, **query: str) -> str:
        address = f"{self.account.endpoint}/{quote(self._container)}" + (f"/{quote(path)}" if path else "")
        fields = filter(None, (urlencode(query, quote_via=quote), self.account.signature))
        return f"{address}?{'&'.join(fields)}".removesuffix("?")

    def identity(self, path: str) -> str:
        return f"{self.account.endpoint}/{self._container}/{path}"

    def _refusal(self, path: str, response: Response) -> Exception:
        response.text()
        status, code = response.status, re.sub(r"\W", "", response.headers.get("x-ms-error-code", ""))[:64]
        if code == "ContainerNotFound":
            return retry.missing(self.name(path), "No such container")
        if code == "PublicAccessNotPermitted":  # a 409
            return retry.denied(self.name(path), f"Access was refused (HTTP {status} {code})", self.advice)
        if code in ("BlobArchived", "BlobBeingRehydrated"):
            return RemoteError("the blob is in the archive tier; rehydrate it first")
        return retry.refusal(status, self.name(path), self.advice, code, response.headers.get("retry-after"))

    def get(self, path: str, start: int, stop: int, pinned: Version | None) -> RangeReply:
        wanted = {"x-ms-range": f"bytes={start}-{stop - 1}"}
        if pinned and pinned.tag:
            wanted["If-Match"] = f'"{pinned.tag}"'
        url = self.url(path, versionid=self._version_ids[path]) if path in self._version_ids else self.url(path)
        response = self._send(path, "GET", url, wanted, also=416)
        reply = self._ranged(response, response.headers.get("etag", "").strip('"'))
        if not pinned and not reply.version.size:  # as a Data Lake folder reads
            response.close()
            with suppress(PermissionError):
                if any(self._list(path, deep=False)):
                    raise retry.is_a_folder(self.name(path))
        return reply

    def _list(self, path: str, deep: bool) -> Iterator[tuple[str, Version | None]]:
        query = {"prefix": prefix_of(path), "delimiter": "" if deep else "/"}
        folders = []
        while True:
            url = self.url("", restype="container", comp="list", **{key: text for key, text in query.items() if text})
            try:
                page = ElementTree.fromstring(self.ask(path, "GET", url).body)
            except ElementTree.ParseError:
                raise TransientError("the server's listing is not XML") from None
            for blob in page.iterfind("Blobs/Blob"):
                size, tag = blob.findtext("Properties/Content-Length"), blob.findtext("Properties/Etag", "")
                yield blob.findtext("Name", ""), Version(int(size or 0), tag.strip('"'))
            folders += [folder.findtext("Name", "") for folder in page.iterfind("Blobs/BlobPrefix")]
            query["marker"] = page.findtext("NextMarker", "")
            if not query["marker"]:
                break
        yield from ((folder, None) for folder in folders)

    def _upload(self, path: str, expected_size: int) -> Upload:
        return _BlockUpload(self, path, expected_size)

    def put_if(self, path: str, data: bytes, tag: str | None) -> None:
        url, kind = self.url(path), {"x-ms-blob-type": "BlockBlob"}
        if tag is None:
            self.call(path, "PUT", url, kind | {"If-None-Match": "*"}, data, also=409)
        else:
            with suppress(FileNotFoundError):
                self.call(path, "PUT", url, kind | {"If-Match": f'"{tag}"'}, data, also=412)

    def copy(self, source: str, target: str) -> None:
        """The server may go on copying after it has answered."""
        answer = self.call(target, "PUT", self.url(target), {"x-ms-copy-source": self.url(source)})
        started = answer.headers.get("x-ms-copy-id")
        while (status := answer.headers.get("x-ms-copy-status")) == "pending":
            pause(tuning.first_retry_pause * 5)
            answer = self.call(target, "HEAD", self.url(target))
        if status != "success" or answer.headers.get("x-ms-copy-id") != started:
            with blame(self.name(target)):
                raise RemoteError(f"the server did not finish copying {self.name(source)} here")

    def remove(self, path: str) -> None:
        self.call(path, "DELETE", self.url(path))

    def remove_folder(self, path: str) -> None:
        super().remove_folder(path)
        if self.call(path, "HEAD", self.url(path), also=404).headers.get("x-ms-meta-hdi_isfolder") == "true":
            self.remove(path)  # a Data Lake folder outlasts its files


class _BlockUpload(Upload):
    """Blocks are no part of a blob until their list is put. They cannot be discarded; Azure does that in a week."""

    max_parts = 50_000

    def __init__(self, backend: AzureBackend, path: str, expected_size: int) -> None:
        super().__init__(expected_size)
        self._backend = backend
        self._path = path
        self._id = secrets.token_hex(15)  # or two writers of one blob would commit each other's blocks

    def _put(self, data: bytes, headers: Mapping[str, str], **query: str) -> None:
        self._backend.call(self._path, "PUT", self._backend.url(self._path, **query), headers, data)

    def _put_whole(self, data: bytes) -> None:
        self._put(data, {"x-ms-blob-type": "BlockBlob"})

    def _put_part(self, number: int, offset: int, data: bytes, is_last: bool) -> str:
        block = base64.b64encode(f"{self._id}{number:06}".encode()).decode()
        self._put(data, {}, comp="block", blockid=block)
        return block

    def _complete(self, receipts: list[str]) -> None:
        blocks = "".join(f"<Latest>{block}</Latest>" for block in receipts)
        document = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'
        self._put(document.encode(), {}, comp="blocklist")
