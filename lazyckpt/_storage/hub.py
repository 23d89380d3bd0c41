"""A repository of the Hugging Face Hub, at one commit."""

import posixpath
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from lazyckpt._errors import require
from lazyckpt._storage import faults
from lazyckpt._storage.backend import RangeReply, Version
from lazyckpt._storage.base import OpenState
from lazyckpt._storage.faults import RemoteError, TransientError
from lazyckpt._storage.http.backend import HttpBackend
from lazyckpt._storage.remote import RemoteLocation
from lazyckpt._threads import interruptible

R = TypeVar("R")

_URL = re.compile(
    r"hf://(?P<root>(?:(?P<kind>model|dataset|space)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?)(?:/(?P<path>.*))?",
    re.IGNORECASE,
)
_ADVICE = "if the repository is private or gated, ask for access and set HF_TOKEN, or run `hf auth login`"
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
    return RemoteLocation(backend, path.rstrip("/"), is_folder=path.endswith("/"))


class HubBackend(HttpBackend):
    """huggingface_hub finds the token and lists. The commit is every file's version."""

    def __init__(self, root: str, kind: str, repo: str, revision: str, open_state: OpenState) -> None:
        super().__init__(open_state)
        self._root, self._kind, self._repo = root, kind, repo
        self._headers: dict[str, str] | None = None
        api = self._api()
        self._endpoint: str = api.endpoint
        describe = partial(api.repo_info, repo, revision=revision, repo_type=kind, timeout=faults.TIMEOUT)
        self._commit: str = faults.retried(self.name(""), lambda: self._ask("", describe)).sha

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_headers": None}

    def _api(self) -> Any:
        options = self.open_state.storage_options
        if unknown := options.keys() - {"token", "endpoint", "revision", "anon", "timeout"}:
            raise ValueError(f"hf:// takes the options token, endpoint, revision, anon and timeout, not {min(unknown)}")
        token = False if options.get("anon") else options.get("token")
        return require("huggingface_hub", "hf").HfApi(getattr(self, "_endpoint", options.get("endpoint")), token)

    def name(self, path: str) -> str:
        return f"hf://{self._root}/{path}".removesuffix("/")

    def identity(self, path: str) -> str:
        return f"{self._endpoint} {self._kind} {self._repo} {path}"

    def get(self, path: str, start: int, stop: int, pinned: Version | None) -> RangeReply:
        hub = require("huggingface_hub", "hf")
        if self._headers is None:
            self._headers = require("huggingface_hub.utils", "hf").build_hf_headers(token=self._api().token)
        url = hub.hf_hub_url(self._repo, path, repo_type=self._kind, revision=self._commit, endpoint=self._endpoint)
        response = self._request(url, {"Range": f"bytes={start}-{stop - 1}"}, self._headers)
        return self._reply(path, response, self._commit, _ADVICE)

    def entries(self, path: str) -> dict[str, Version | None]:
        tree = self._api().list_repo_tree(self._repo, path or None, revision=self._commit, repo_type=self._kind)
        return {
            posixpath.basename(item.path): Version(item.size, self._commit) if hasattr(item, "size") else None
            for item in self._ask(path, lambda: list(tree))
        }

    def _ask(self, path: str, call: Callable[[], R]) -> R:
        self.open_state.count(0)
        try:
            return interruptible(call, faults.PATIENCE)
        except Exception as error:
            if (response := getattr(error, "response", None)) is not None:
                status, headers = response.status_code, response.headers
                code = headers.get("x-error-code")
                if not code and type(error).__name__ == "RepositoryNotFoundError":
                    code = "RepoNotFound"  # to a caller without a token, the Hub answers only 401
                if code in _MISSING:
                    raise faults.missing(self.name(path), _MISSING[code]) from None
                raise faults.refusal(status, self.name(path), _ADVICE, retry_after=headers.get("retry-after")) from None
            if isinstance(error, ValueError | TypeError):
                raise
            if type(error).__name__ == "OfflineModeIsEnabled":
                raise RemoteError(faults.described(error)) from None
            raise TransientError(faults.described(error)) from None
