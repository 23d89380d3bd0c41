"""The files that huggingface_hub has downloaded, read in place. Nothing is added to that cache."""

import os
import re
from pathlib import Path
from typing import Any

from lazyckpt._base.errors import require
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.location import Location

_BLOB = re.compile(r"(?:model|dataset|space)s--[^/]+/blobs/([0-9a-f]{64})\Z")


def sha256_of(path: str) -> str | None:
    """The SHA-256 after which the cache names a large file, for a path that is such a blob or leads to one."""
    while True:
        folder, name = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), name)
        if match := _BLOB.search(Path(path).as_posix()):
            return match[1]
        if not (os.path.islink(path) and os.path.exists(path)):
            return None
        path = os.path.join(os.path.dirname(path), os.readlink(path))


def is_offline() -> bool:
    return require("huggingface_hub.constants", "hf").HF_HUB_OFFLINE


def _folder(kind: str, repo: str) -> Path:
    return Path(require("huggingface_hub.constants", "hf").HF_HUB_CACHE, f"{kind}s--{repo.replace('/', '--')}")


def snapshot(kind: str, repo: str, commit: str) -> Path:
    """The folder, which may not exist, with the downloaded files of a commit."""
    return _folder(kind, repo) / "snapshots" / commit


def commit_of(kind: str, repo: str, revision: str) -> str | None:
    """The commit that a revision stood for when it was last downloaded."""
    reference = _folder(kind, repo) / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return commit if snapshot(kind, repo, commit).is_dir() else None


class CachedLocation(LocalLocation):
    """A file in the cache, with the Hub's name and neighbours, since those need not have been downloaded."""

    def __init__(self, original: Location, path: Path) -> None:
        super().__init__(original.name, original.open_state, str(path.absolute()))
        self.original = original

    def open(self) -> LocalFile:
        handle = self.open_handle()
        self.version = handle.version
        return _CachedFile(self.name, self.open_state, handle, self, listed=True)

    def parent(self) -> Any:
        return self.original.parent()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.original.__reduce_ex__(protocol)


class _CachedFile(LocalFile):
    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (self.location,)  # the machine that unpickles it has a cache of its own, or none


def _opened(location: Location) -> Any:
    return location.open()
