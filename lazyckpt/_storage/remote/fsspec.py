"""Any other fsspec filesystem, through its own range reads and files."""

import contextlib
import datetime
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import fsspec
from msgspec.structs import replace

from lazyckpt._base.threads import Lock, interruptible
from lazyckpt._storage import retry
from lazyckpt._storage.output import OutputFile, StreamOutput, temporary_name
from lazyckpt._storage.remote.backend import Backend, RangeReply, Version
from lazyckpt._storage.remote.files import RemoteLocation
from lazyckpt._storage.remote.scatter import BytesBody
from lazyckpt._storage.retry import RemoteError, TransientError
from lazyckpt._storage.state import OpenState

R = TypeVar("R")

#: The fields of `info` that change with a file's content, the most telling first.
_MARKS = ("generation", "ETag", "etag", "xet_hash", "md5", "CRC", "sha", "hex")
_TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "modificationTime", "updated", "created")
_ATOMIC = ("memory",)  # the protocols where a copy is known to replace a file in one step
_ADVICE = "pass its credentials in storage_options, or with --storage-option"

_one_at_a_time = Lock()  # Blocking filesystems are shared by fsspec, and many keep one connection or file position.
_looking_up = Lock()  # Or one thread would be answered from the listing that another had fetched a moment before.


def location(url: str, open_state: OpenState) -> RemoteLocation:
    backend = FsspecBackend(url, open_state)
    return RemoteLocation(backend, backend.given, is_folder=url.partition("::")[0].endswith("/"))


class FsspecBackend(Backend):
    """An fsspec filesystem. A read cannot be tied to a version, so the file's details are compared after each."""

    def __init__(self, url: str, open_state: OpenState) -> None:
        self._url = url
        self._opened: dict[int, tuple[Any, str]] = {}  # by process
        super().__init__(open_state)
        fs, path = self._open()
        self.given: str = path.rstrip("/") or path
        self.costs = replace(self.costs, workers=max(1, self.costs.workers // 2) if fs.async_impl else 2)
        self.replaces_atomically = fs.protocol in _ATOMIC
        retry.log.debug("%s: reading through fsspec's %s", self.name(self.given), type(fs).__name__)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}

    def _open(self) -> tuple[Any, str]:
        if os.getpid() not in self._opened:
            self._opened[os.getpid()] = fsspec.core.url_to_fs(self._url, **self.open_state.storage_options)
        return self._opened[os.getpid()]

    def name(self, path: str) -> str:
        first, chain, rest = (retry.scrubbed(part) for part in self._url.partition("::"))
        if "://" not in first:  # a wrapper, such as simplecache, with no path of its own
            first, chain, rest = retry.scrubbed(self._url), "", ""
        shown = retry.scrubbed(path)
        stem = first.rstrip("/").removesuffix(retry.scrubbed(self.given).lstrip("/"))
        return f"{stem if stem.endswith('/') or not stem else stem + '//'}{shown.lstrip('/')}{chain}{rest}"

    def identity(self, path: str) -> str:
        return f"{self._url} {path} {self.open_state.storage_options!r}"

    def get(self, path: str, start: int, stop: int, pinned: Version | None) -> RangeReply:
        before = pinned or self._version(path, None)
        stop = min(stop, before.size)
        if stop <= start:
            return RangeReply(before, 0, 0, BytesBody(b""))
        try:
            data = self._call(path, lambda fs: fs.cat_file(path, start=start, end=stop))
        except RemoteError:
            if self._version(path, before) != before:
                raise retry.changed() from None
            raise
        if self._version(path, before) != before:
            raise retry.changed()
        if len(data) == before.size:  # all of it, whatever was asked
            return RangeReply(before, 0, len(data), BytesBody(data))
        if len(data) != stop - start:
            raise TransientError(f"{len(data):,} bytes came where {stop - start:,} were asked for")
        return RangeReply(before, start, stop, BytesBody(data))

    def entries(self, path: str) -> dict[str, Version | None] | None:
        if "http" in self._open()[0].protocol:  # its listings are the links of a page
            return None
        try:
            items = self._call(path, lambda fs: _uncached(fs, fs.ls, path, detail=True))
        except FileNotFoundError:
            return {}
        except NotImplementedError:
            return None
        return {
            posixpath.basename(item["name"].rstrip("/")): None if item["type"] != "file" else _version_in(item, None)
            for item in items
            if item["name"].strip("/") != path.strip("/")
        }

    @contextlib.contextmanager
    def create(self, path: str, expected_size: int) -> Iterator[OutputFile]:
        folder = posixpath.dirname(path)
        staged = posixpath.join(folder, temporary_name()) if self.replaces_atomically else path
        self._retried(path, lambda fs: fs.makedirs(folder, exist_ok=True))
        try:
            with self._open()[0].open(staged, "wb") as file:
                yield StreamOutput(file)
            if staged != path:
                self.copy(staged, path)
                self.remove(staged)
        except BaseException:
            with contextlib.suppress(Exception):  # the first error is the one to report
                self.remove(staged)
            raise

    def copy(self, source: str, target: str) -> None:
        self._retried(target, lambda fs: fs.cp_file(source, target))

    def remove(self, path: str) -> None:
        self._retried(path, lambda fs: fs.rm_file(path))

    def remove_folder(self, path: str) -> None:
        for file in self._retried(path, lambda fs: _uncached(fs, fs.find, path)):
            self.remove(file)  # one by one, since `rm` takes brackets for a pattern

    def _retried(self, path: str, work: Callable[[Any], R]) -> R:
        return retry.retried(self.name(path), lambda: self._call(path, work))

    def _version(self, path: str, like: Version | None) -> Version:
        details = self._call(path, lambda fs: _uncached(fs, fs.info, path))
        if details["type"] == "directory":
            raise retry.is_a_folder(self.name(path))
        if details.get("size") is None:
            raise RemoteError("the filesystem does not tell the file's size; download the file first")
        return _version_in(details, like)

    def _call(self, path: str, work: Callable[[Any], R]) -> R:
        fs = self._open()[0]

        def call() -> R:
            with contextlib.nullcontext() if fs.async_impl else _one_at_a_time:
                return work(fs)

        self.open_state.count(0)
        try:
            return interruptible(call)
        except (NotImplementedError, ImportError, TypeError):
            raise
        except Exception as error:
            raise _translated(error, self.name(path)) from None


def _uncached(fs: Any, look_up: Callable[..., Any], path: str, **options: Any) -> Any:
    """Neither use fsspec's memory of a path, nor leave one for the others who share the filesystem."""
    with contextlib.nullcontext() if "http" in fs.protocol else _looking_up:  # the web's remembers no details
        _forget(fs, path)
        try:
            return look_up(path, **options)
        finally:
            _forget(fs, path)


def _forget(fs: Any, path: str) -> None:
    """Details may come from the listing of any folder above the path, which `invalidate_cache` need not drop.

    A wrapper leaves them to the filesystem within it, which knows the file by another path.
    """
    fs.invalidate_cache(path)
    while isinstance(fs, fsspec.AbstractFileSystem):
        fs.dircache.clear()
        fs = vars(fs).get("fs")


def _translated(error: Exception, name: str) -> Exception:
    status = getattr(error.__cause__ or error, "status", None) or getattr(error, "code", None)
    if isinstance(status, int) and 400 <= status < 600:
        return retry.refusal(status, name, _ADVICE)
    kinds = [kind.__name__ for each in (error, error.__cause__) for kind in type(each).__mro__]
    if any(word in kind for kind in kinds for word in ("Timeout", "Connection", "Payload")):
        return TransientError(retry.described(error.__cause__ or error))
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return retry.missing(name)
    if isinstance(error, PermissionError):
        return retry.denied(name, "Access was refused", _ADVICE)
    return RemoteError(retry.described(error))


def _version_in(details: Mapping[str, Any], like: Version | None) -> Version:
    """A listing and `info` need not give the same fields, so a version is compared by the one that it used."""
    fields = (*_MARKS, *_TIMES) if like is None else (like.tag.partition("=")[0],)
    for field in fields:
        if (value := details.get(field)) is not None:
            value = value.timestamp() if isinstance(value, datetime.datetime) else value
            return Version(int(details["size"]), f"{field}=" + str(value).strip('"'))
    return Version(int(details["size"] or 0), like.tag if like else "")
