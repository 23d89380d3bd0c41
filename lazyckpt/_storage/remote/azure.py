"""Azure Blob Storage and Data Lake Storage Gen2. adlfs finds the account and the credentials."""

import asyncio
import base64
import functools
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from email.utils import formatdate
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlencode

from lazyckpt._base.errors import blame, require
from lazyckpt._base.threads import pause, wait_for
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import retry
from lazyckpt._storage.remote.backend import RangeReply, Version, prefix_of
from lazyckpt._storage.remote.files import RemoteLocation
from lazyckpt._storage.remote.http.rest import Answer, RestBackend, trusted
from lazyckpt._storage.retry import RemoteError, TransientError
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.upload import Buffers, Upload, content_md5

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

    def container(self, name: str) -> Any:
        """The client of Azure's library."""
        return self._fs.service_client.get_container_client(name)

    def run(self, work: Any) -> Any:
        return wait_for(asyncio.run_coroutine_threadsafe(work, self._fs.loop))

    def authorized(self, method: str, url: str, headers: Mapping[str, str]) -> dict[str, str]:
        from azure.core.pipeline import PipelineContext, PipelineRequest
        from azure.core.rest import HttpRequest

        dated = {**headers, "x-ms-version": _API_VERSION, "x-ms-date": formatdate(usegmt=True)}
        request = PipelineRequest(HttpRequest(method, url, headers=dated), PipelineContext(None))
        if self._bearer:
            self.run(self._bearer.on_request(request))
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

    def _refusal(self, path: str, reply: Answer) -> Exception:
        status, code = reply.status, re.sub(r"\W", "", reply.headers.get("x-ms-error-code", ""))[:64]
        if code == "ContainerNotFound":
            return retry.missing(self.name(path), "No such container")
        if code == "PublicAccessNotPermitted":  # a 409
            return retry.denied(self.name(path), f"Access was refused (HTTP {status} {code})", self.advice)
        if code == "Md5Mismatch" or b"contentMD5 doesn't match" in reply.body:  # as Azurite says it
            return TransientError(f"the bytes were damaged on the way (HTTP {status} {code})")
        if code in ("BlobArchived", "BlobBeingRehydrated"):
            return RemoteError("the blob is in the archive tier; rehydrate it first")
        return retry.refusal(status, self.name(path), self.advice, code, reply.headers.get("retry-after"))

    def _reply_in(self, error: Exception) -> Answer | None:
        from azure.core import exceptions

        response = getattr(error, "response", None)
        if response is not None and response.status_code >= 300:
            return Answer(response.status_code, response.headers, b"")
        broken = exceptions.ServiceRequestError, exceptions.ServiceResponseError, exceptions.DecodeError
        if response is not None or isinstance(error, (*broken, exceptions.IncompleteReadError, TimeoutError)):
            raise TransientError(retry.described(error).partition("\n")[0]) from None
        return None

    @property
    def _options(self) -> dict[str, Any]:
        """The options of each call of the library, which hold it to the terms of our own requests."""
        waits = {"connection_timeout": self._timeout, "read_timeout": self._timeout}
        version = {"headers": {"x-ms-version": _API_VERSION}}  # an emulator may not know the newest
        return {"retry_total": 0, "permit_redirects": False, "connection_verify": trusted(), **waits, **version}

    def _request(self, path: str, method: str, *arguments: Any) -> Any:
        """Call a method of the library's client for a blob."""
        call: Callable[..., Any] = getattr(self.account.container(self._container).get_blob_client(path), method)
        return self._call_library(path, lambda: self.account.run(call(*arguments, **self._options)))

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
        from azure.storage.blob import BlobProperties

        async def page(marker: str | None) -> tuple[list[Any], str | None]:
            container = self.account.container(self._container)
            listing = container.list_blobs if deep else container.walk_blobs
            pages = listing(prefix_of(path) or None, **self._options).by_page(marker)
            return [item async for item in await anext(pages)], pages.continuation_token

        marker, folders = None, []
        while True:
            items, marker = self._ask_library(path, partial(self.account.run, page(marker)))
            for item in items:
                if isinstance(item, BlobProperties):
                    yield item.name, Version(item.size or 0, (item.etag or "").strip('"'))
                else:
                    folders.append(item.name)
            if not marker:
                break
        yield from ((folder, None) for folder in folders)

    def _upload(self, path: str, expected_size: int) -> Upload:
        return _BlockUpload(self, path, expected_size)

    def put_if(self, path: str, data: bytes, tag: str | None) -> None:
        url, kind = self.url(path), {"x-ms-blob-type": "BlockBlob"}
        if tag is None:
            self.call(path, "PUT", url, kind | {"If-None-Match": "*"}, [data], also=409)
        else:
            with suppress(FileNotFoundError):
                self.call(path, "PUT", url, kind | {"If-Match": f'"{tag}"'}, [data], also=412)

    def copy(self, source: str, target: str) -> None:
        """The server may go on copying after it has answered."""
        started = self._request(target, "start_copy_from_url", self.url(source))
        status, identifier = started["copy_status"], started["copy_id"]
        while status == "pending":
            pause(tuning.first_retry_pause * 5)
            progress = self._request(target, "get_blob_properties").copy
            status, identifier = progress.status, progress.id
        if status != "success" or identifier != started["copy_id"]:
            with blame(self.name(target)):
                raise RemoteError(f"the server did not finish copying {self.name(source)} here")

    def remove(self, path: str) -> None:
        self._request(path, "delete_blob")

    def remove_folder(self, path: str) -> None:
        super().remove_folder(path)
        with suppress(FileNotFoundError):
            if self._request(path, "get_blob_properties").metadata.get("hdi_isfolder") == "true":
                self.remove(path)  # a Data Lake folder outlasts its files


class _BlockUpload(Upload):
    """Blocks are no part of a blob until their list is put. They cannot be discarded; Azure does that in a week."""

    max_parts = 50_000

    def __init__(self, backend: AzureBackend, path: str, expected_size: int) -> None:
        super().__init__(expected_size, backend.open_state)
        self._backend = backend
        self._path = path
        self._id = secrets.token_hex(15)  # or two writers of one blob would commit each other's blocks

    def _put(self, body: Buffers, headers: Mapping[str, str], **query: str) -> None:
        def attempt() -> None:
            url = self._backend.url(self._path, **query)  # which holds a signature that may have been renewed
            self._backend.ask(self._path, "PUT", url, {**headers, "Content-MD5": content_md5(body)}, body)

        retry.retried(self._backend.name(self._path), attempt)

    def _put_whole(self, body: Buffers) -> None:
        self._put(body, {"x-ms-blob-type": "BlockBlob"})

    def _put_part(self, number: int, offset: int, body: Buffers, is_last: bool) -> str:
        block = base64.b64encode(f"{self._id}{number:06}".encode()).decode()
        self._put(body, {}, comp="block", blockid=block)
        return block

    def _complete(self, receipts: list[str]) -> None:
        blocks = "".join(f"<Latest>{block}</Latest>" for block in receipts)
        document = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'
        self._put([document.encode()], {}, comp="blocklist")
