"""A repository of the Hugging Face Hub, at one commit."""

import os
import posixpath
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from lazyckpt._base.errors import blame, require
from lazyckpt._base.threads import Lock, interruptible
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import retry
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.location import Location
from lazyckpt._storage.remote import hub_cache
from lazyckpt._storage.remote.backend import RangeReply, Version
from lazyckpt._storage.remote.files import RemoteLocation
from lazyckpt._storage.remote.http.backend import HttpBackend
from lazyckpt._storage.remote.http.connections import origin
from lazyckpt._storage.retry import RateLimited, RemoteError, TransientError, log
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import OpenState

R = TypeVar("R")

_URL = re.compile(
    r"hf://(?P<root>(?:(?P<kind>model|dataset|space)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?)(?:/(?P<path>.*))?",
    re.IGNORECASE,
)
_ADVICE = "if the repository is private or gated, ask for access and set HF_TOKEN, or run `hf auth login`"
_OFFLINE = "it is not in the Hub's cache, and HF_HUB_OFFLINE is set"
_RATE_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")  # no requests remain, for so many seconds
_LONGEST_LIMIT = 300  # seconds; the Hub counts requests in windows of five minutes
_MISSING = {
    "RepoNotFound": f"No such repository; {_ADVICE}",
    "RevisionNotFound": "No such revision",
    "EntryNotFound": "No such file or directory",
}


def location(url: str, open_state: OpenState) -> RemoteLocation:
    match = _URL.fullmatch(url)
    if not match:
        raise ValueError(f"{url!r} names no repository; write it like hf://org/model or hf://org/model@revision/file")
    revision = unquote(match["revision"] or open_state.storage_options.get("revision") or "main")
    backend = HubBackend(match["root"], (match["kind"] or "model").lower(), match["repo"], revision, open_state)
    path = match["path"] or ""
    found = HubLocation(backend, path.rstrip("/"))
    found.expect(path)
    return found


def sha256_of(file: Location | None) -> str | None:
    """The SHA-256 that the Hub has for a file of a repository or of its cache. Small text files have none."""
    if isinstance(file, LocalLocation) and (digest := hub_cache.sha256_of(file.path)):
        return digest
    if isinstance(file, hub_cache.CachedLocation):  # a cache without links has plain copies
        file = file.original
    if isinstance(file, HubLocation) and not hub_cache.is_offline():
        return file.backend.sha256_of(file.path)
    return None


class HubLocation(RemoteLocation):
    """Opens the copy in the Hub's cache, where there is one."""

    backend: "HubBackend"

    def open(self) -> Source:
        copy = self.backend.cached(self.path)
        if os.path.isfile(copy):
            version = Version(copy.stat().st_size, self.backend.commit)
            if self.version in (None, version):  # else the copy is damaged
                pinned = HubLocation(self.backend, self.path, version)
                pinned._parent = self._parent
                return hub_cache.CachedLocation(pinned, copy).open()
        elif os.path.isdir(copy):
            raise retry.is_a_folder(self.name)
        return super().open()


@dataclass
class _Download:
    """Where the bytes of one file come from."""

    url: str = ""
    digest: str | None = None  # of the content, as the Hub gave it
    etags: dict[str, str | None] = field(default_factory=dict)  # what each URL's first reply had
    lock: Lock = field(default_factory=Lock)


class HubBackend(HttpBackend):
    """huggingface_hub finds the token and resolves a file to a URL. The commit is every file's version."""

    def __init__(self, root: str, kind: str, repo: str, revision: str, open_state: OpenState) -> None:
        super().__init__(open_state)
        self._root, self._kind, self._repo = root, kind, repo
        self._headers: dict[str, str] | None = None
        self._downloads: dict[str, _Download] = {}
        self._limited_until = 0.0
        self._lock = Lock()
        self._endpoint: str = self._api().endpoint
        self.commit = self._commit_of(revision)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_headers": None, "_downloads": {}, "_limited_until": 0.0}

    def _api(self) -> Any:
        options = self.open_state.storage_options
        if unknown := options.keys() - {"token", "endpoint", "revision", "anon", "timeout"}:
            raise ValueError(f"hf:// takes the options token, endpoint, revision, anon and timeout, not {min(unknown)}")
        token = False if options.get("anon") else options.get("token")
        return require("huggingface_hub", "hf").HfApi(getattr(self, "_endpoint", options.get("endpoint")), token)

    def _timeout(self) -> float:
        return self.open_state.storage_options.get("timeout") or retry.TIMEOUT

    def _credentials(self) -> dict[str, str]:
        if self._headers is None:
            self._headers = require("huggingface_hub.utils", "hf").build_hf_headers(token=self._api().token)
        return self._headers

    def _commit_of(self, revision: str) -> str:
        if hub_cache.is_offline():
            if commit := hub_cache.commit_of(self._kind, self._repo, revision):
                return commit
            with blame(self.name("")):
                raise RemoteError(_OFFLINE)
        api = self._api()
        describe = partial(api.repo_info, self._repo, revision=revision, repo_type=self._kind, timeout=self._timeout())
        return retry.retried(self.name(""), lambda: self._ask("", describe)).sha

    def name(self, path: str) -> str:
        return f"hf://{self._root}/{path}".removesuffix("/")

    def identity(self, path: str) -> str:
        return f"{self._endpoint} {self._kind} {self._repo} {path}"

    def cached(self, path: str) -> Path:
        """Where the Hub's cache has a file or folder of this commit, if it has it."""
        return hub_cache.snapshot(self._kind, self._repo, self.commit) / path.lstrip("/")

    def get(self, path: str, start: int, stop: int, pinned: Version | None) -> RangeReply:
        if hub_cache.is_offline():
            raise RemoteError(_OFFLINE)  # not FileNotFoundError: the repository may well have it
        download, refused = self._downloads.setdefault(path, _Download()), ""
        for _ in range(2):
            url = self._resolved(path, download, refused)
            private = self._credentials() if origin(url) == origin(self._endpoint) else {}
            response = self._request(url, {"Range": f"bytes={start}-{stop - 1}"}, private)
            if response.status not in (400, 401, 403, 404, 410):
                break
            response.text()  # the signature may have expired, and the Hub will give another
            refused = url
        if limit := self._rate_limit(response.status, response.headers):
            response.text()
            raise limit
        etag = response.headers.get("etag")
        if response.status in (200, 206) and download.etags.setdefault(url, etag) != etag:
            response.close()
            raise retry.changed()
        return self._reply(path, response, self.commit, _ADVICE)

    def sha256_of(self, path: str) -> str | None:
        download = self._downloads.setdefault(path, _Download())
        retry.retried(self.name(path), partial(self._resolved, path, download, ""))
        return download.digest if re.fullmatch("[0-9a-f]{64}", download.digest or "") else None

    def _resolved(self, path: str, download: _Download, refused: str) -> str:
        """Asked without a range, since the Hub may sign a URL for that range alone, and by one thread for all."""
        with download.lock:
            if download.url in ("", refused):
                hub = require("huggingface_hub", "hf")
                where = {"repo_type": self._kind, "revision": self.commit, "endpoint": self._endpoint}
                url = hub.hf_hub_url(self._repo, path, **where)
                # Left to itself, the library asks for a Xet file's description, which has no URL of the bytes.
                options = {"token": self._api().token, "timeout": self._timeout(), "headers": {"Accept": "*/*"}}
                about = self._ask(path, partial(hub.get_hf_file_metadata, url, **options))
                # The Hub never changes a commit, but a mirror may serve another in its place.
                if about.commit_hash not in (None, self.commit) or download.digest not in (None, about.etag):
                    raise retry.changed()
                download.url, download.digest = about.location, about.etag
            return download.url

    def entries(self, path: str) -> dict[str, Version | None]:
        if hub_cache.is_offline():
            return {
                entry.name: None if entry.is_dir() else Version(entry.stat().st_size, self.commit)
                for entry in self.cached(path).glob("*")
                if entry.exists()
            }
        # Not by `list_repo_tree`, which sleeps through a rate limit where it cannot be interrupted.
        url = f"{self._endpoint}/api/{self._kind}s/{self._repo}/tree/{self.commit}/{quote(path, safe='')}".rstrip("/")
        found: dict[str, Version | None] = {}
        while url:
            items, url = self._ask(path, partial(self._page, url))
            for item in items:
                version = Version(item["size"], self.commit) if item["type"] == "file" else None
                found[posixpath.basename(item["path"])] = version
        return found

    def _page(self, url: str) -> tuple[list[dict[str, Any]], str]:
        """The entries of one page of a listing, and the next page's URL if there is one."""
        utils = require("huggingface_hub.utils", "hf")
        response = utils.get_session().get(url, headers=self._credentials(), timeout=self._timeout())
        utils.hf_raise_for_status(response)
        return response.json(), response.links.get("next", {}).get("url", "")

    def _ask(self, path: str, call: Callable[[], R]) -> R:
        self.open_state.count(0)
        try:
            return interruptible(call, max(tuning.retry_timeout, self._timeout()))
        except Exception as error:
            if (response := getattr(error, "response", None)) is not None:
                raise self._refusal(path, type(error).__name__, response.status_code, response.headers) from None
            if isinstance(error, ValueError | TypeError):
                raise
            raise TransientError(retry.described(error)) from None

    def _refusal(self, path: str, kind: str, status: int, headers: Any) -> Exception:
        # To a caller without access, the Hub answers 401 whether the repository exists or not. Once it has been
        # found, it is the access that has gone.
        if status == 401 and hasattr(self, "commit"):
            return retry.refusal(status, self.name(path), _ADVICE)
        code = headers.get("x-error-code") or ("RepoNotFound" if kind == "RepositoryNotFoundError" else "")
        if code in _MISSING:
            return retry.missing(self.name(path), _MISSING[code])
        limit = self._rate_limit(status, headers)
        return limit or retry.refusal(status, self.name(path), _ADVICE, retry_after=headers.get("retry-after"))

    def _rate_limit(self, status: int, headers: Any) -> RateLimited | None:
        """The wait that a reply asks for, if any. The user hears of it once, however many threads meet it."""
        match = _RATE_LIMIT.search(headers.get("ratelimit") or "")
        if status != 429 or not match:
            return None
        seconds = min(int(match[1]), _LONGEST_LIMIT) + 1  # the Hub rounds down
        advice = "" if "authorization" in self._credentials() else "; set HF_TOKEN for a higher limit"
        with self._lock:
            if time.monotonic() >= self._limited_until:
                self._limited_until = time.monotonic() + seconds
                log.warning("%s: the Hub's rate limit is reached; waiting %d s%s", self.name(""), seconds, advice)
        return RateLimited(f"the Hub's rate limit is reached{advice}", seconds)
