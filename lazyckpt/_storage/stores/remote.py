"""A folder in any other filesystem that fsspec has."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from lazyckpt._storage.faults import scrubbed
from lazyckpt._storage.output import OutputFile
from lazyckpt._storage.stores.base import Store, temporary_name
from lazyckpt._storage.stores.stream import StreamOutput

#: Where a copy is known to replace a file in one step.
_ATOMIC = ("memory",)


class RemoteStore(Store):
    def __init__(self, folder: str, options: Mapping[str, Any]) -> None:
        self.fs, self._folder = fsspec.core.url_to_fs(folder, **options)
        self._shown = scrubbed(folder)
        self.replaces_atomically = self.fs.protocol in _ATOMIC

    def url(self, name: str) -> str:
        return self._shown + name

    def path(self, name: str) -> str:
        return posixpath.join(self._folder, name)

    def listing(self) -> dict[str, bool]:
        self.fs.invalidate_cache()
        try:
            entries = self.fs.ls(self._folder, detail=True)
        except FileNotFoundError:
            return {}
        finally:
            self.fs.invalidate_cache()  # the instance may be shared, and this listing is about to be stale
        inside = [entry for entry in entries if entry["name"].strip("/") != self._folder.strip("/")]
        return {posixpath.basename(entry["name"].rstrip("/")): entry["type"] == "directory" for entry in inside}

    def read(self, name: str, most: int) -> bytes:
        size = self.fs.size(self.path(name))
        return self.fs.cat_file(self.path(name), start=0, end=min(size, most)) if size else b""

    @contextmanager
    def create(self, name: str, expected_size: int) -> Iterator[OutputFile]:
        staged = posixpath.join(posixpath.dirname(name), temporary_name()) if self.replaces_atomically else name
        self.fs.makedirs(posixpath.dirname(self.path(name)), exist_ok=True)
        try:
            with self.fs.open(self.path(staged), "wb") as file:
                yield StreamOutput(file)
            if staged != name:
                self.move(staged, name)
        except BaseException:
            with suppress(Exception):
                self.remove(staged)
            raise

    def duplicate(self, source: str, name: str) -> None:
        self.fs.cp_file(self.path(source), self.path(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))

    def remove_folder(self, name: str) -> None:
        self.fs.invalidate_cache()
        for path in self.fs.find(self.path(name)):  # not `rm`, which takes brackets for a pattern
            self.fs.rm_file(path)
