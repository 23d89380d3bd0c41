"""Replacing a checkpoint so that, at every moment, the destination opens as the old one or the new one."""

import os
import posixpath
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from lazyckpt._errors import CheckpointError, FormatError
from lazyckpt._formats import text
from lazyckpt._formats.pt_loader import weight_files
from lazyckpt._limits import Limits
from lazyckpt._saving.destination import INDEX_SUFFIX
from lazyckpt._sizes import MIB
from lazyckpt._storage.stores.base import Store, temporary_name
from lazyckpt._storage.stores.local import LocalStore
from lazyckpt._threads import run_parallel

_SIDE_BY_SIDE = 8
_LARGEST_INDEX = 256 * MIB  # of a shard index, a manifest or a zarr document; as `Limits` has it by default

OwnFiles = Callable[[Collection[str], Callable[[str], bytes]], set[str]]


class DestinationExists(FileExistsError):
    """Overwriting would have got past it."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} exists; pass overwrite=True to replace it"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Replacement:
    """The files of one save. Made before any write, and refuses what cannot be done safely.

    Each file is written as `staged[name]`. Then either `commit` or `abandon` is called.
    """

    def __init__(self, store: Store, name: str, files: list[str], manifest: bool, overwrite: bool) -> None:
        self._store = store
        self._name = name
        self._files = files
        self._index = name + INDEX_SUFFIX
        self._manifest = posixpath.splitext(name)[0] + ".yaml"
        self._is_sharded = files != [name]
        self.entry = self._index if self._is_sharded else name
        self._existing = existing = store.listing()
        touched = dict.fromkeys([name, self._index, *files, *[self._manifest] * manifest])
        for each in filter(existing.__contains__, touched):
            self._check_replaceable(each, overwrite)
        self._old_shards = self._shards_of(self._index) if self._index in existing else set()
        self._has_old_manifest = self._is_own_manifest()
        if manifest and self._manifest in existing and not self._has_old_manifest:
            raise FileExistsError(f"{store.url(self._manifest)} is not this checkpoint's manifest; move it away")
        self._needs_detour = not self._old_shards.isdisjoint(files)
        self.staged = {file: temporary_name(file) if self._must_wait(file) else file for file in files}
        self._ours = set(self.staged.values()) - {name, *existing}  # what a failure is to remove

    def _check_replaceable(self, name: str, overwrite: bool) -> None:
        url = self._store.url(name)
        if not overwrite:
            raise DestinationExists(url)
        if self._existing[name]:
            raise IsADirectoryError(f"{url} is a folder, and a file was to take its name")
        if not self._store.replaces_atomically:
            raise cannot_replace(url)

    def _must_wait(self, file: str) -> bool:
        """Whether a file may not take its name as soon as it is complete."""
        if file in self._old_shards:
            return True
        return self._is_sharded and (self._store.renames or file in self._existing)

    def _shards_of(self, index: str) -> set[str]:
        try:
            files = text.decode_json(self._store.read(index, _LARGEST_INDEX), _Index, "shard index").weight_map.values()
        except (FormatError, FileNotFoundError):
            return set()  # nothing opens through it
        return {posixpath.normpath(file) for file in set(files)}

    def _is_own_manifest(self) -> bool:
        """A file of that name may as well be a training configuration."""
        if self._existing.get(self._manifest, True):
            return False
        try:
            named = weight_files(self._store.read(self._manifest, _LARGEST_INDEX), Limits())
        except (OSError, CheckpointError, ModuleNotFoundError):  # what cannot be parsed is not proved to be ours
            return False
        return bool(named) and named <= {self._name, self._index, *self._old_shards}

    def commit(self, index: Callable[[dict[str, str]], bytes], manifest: bytes | None) -> list[str]:
        """`index` gives the shard index, from the name that each file has for now. Returns the names written."""
        store = self._store
        waiting = {file: staged for file, staged in self.staged.items() if staged != file}
        if self._needs_detour:
            # The old shards are in the way. They are free once the index names the new ones where they wait.
            self._publish(index(self.staged))
            run_parallel(lambda file: store.duplicate(waiting[file], file), list(waiting), _SIDE_BY_SIDE)
        else:
            for file, staged in waiting.items():
                self._ours |= {file} - self._existing.keys()
                store.move(staged, file)
        if self._is_sharded:
            self._publish(index({file: file for file in self._files}))
        self._ours.clear()
        # What was opened before goes first: a file of the plain name hides an index from a folder's reader.
        other = self._name if self._is_sharded else self._index
        if other in self._existing:
            store.remove(other)
        if manifest is not None:
            store.put(self._manifest, manifest)
        elif self._has_old_manifest:
            store.remove(self._manifest)
        self._remove([*(waiting.values() if self._needs_detour else ()), *self._stale_shards()])
        return [*self._files, *[self._index] * self._is_sharded, *[self._manifest] * (manifest is not None)]

    def _publish(self, index: bytes) -> None:
        """Write the index. If that fails it may have been written all the same, and then its shards must stay."""
        ours, self._ours = self._ours, set()
        try:
            self._store.put(self._index, index)
        except BaseException:
            with suppress(Exception):
                if self._index not in self._store.listing() or self._shards_of(self._index).isdisjoint(ours):
                    self._ours = ours
            raise

    def _stale_shards(self) -> list[str]:
        """An index may name anything. Its own are the files beside it, of its format, that no other index needs."""
        extension = posixpath.splitext(self._name)[1].lower()
        beside = {file for file in self._old_shards if self._existing.get(file) is False}
        stale = {file for file in beside if file.lower().endswith(extension)}
        stale -= {*self._files, self._index, self._manifest}
        for other, is_folder in self._existing.items():
            if stale and other.endswith(INDEX_SUFFIX) and other != self._index and not is_folder:
                stale -= self._shards_of(other)
        return sorted(stale)

    def _remove(self, names: Iterable[str]) -> None:
        run_parallel(self._store.remove, list(names), _SIDE_BY_SIDE)

    def abandon(self) -> None:
        with suppress(Exception):  # the first error is the one to report
            self._remove(self._ours)


class FolderReplacement:
    """The same for a checkpoint that is a folder. Locally, a complete new folder swaps names with the old one."""

    def __init__(self, store: Store, name: str, own_files: OwnFiles, overwrite: bool) -> None:
        self._store = store
        self.entry = name
        self._strangers: list[str] = []
        existing = store.listing()
        self._swaps = name in existing
        self.staged = {name: temporary_name() if isinstance(store, LocalStore) else name}
        if not self._swaps:
            return
        url = store.url(name)
        if isinstance(store, LocalStore) and existing[name] and not os.listdir(store.path(name)):
            self._swaps = False  # a rename replaces an empty folder
            return
        if not overwrite:
            raise DestinationExists(url)
        if not isinstance(store, LocalStore) or not store.can_exchange():
            raise cannot_replace(url)
        files = store.files_within(name)
        owned = own_files(files, lambda file: store.read(f"{name}/{file}", _LARGEST_INDEX))
        if not owned:
            raise FileExistsError(f"{url} exists and is not a checkpoint of this format; choose another name")
        self._strangers = [file for file in files if file not in owned]

    def commit(self, index: Any, manifest: None) -> list[str]:
        store, name, staged = self._store, self.entry, self.staged[self.entry]
        if isinstance(store, LocalStore):
            for file in self._strangers:
                _carry_over(store.path(f"{name}/{file}"), store.path(f"{staged}/{file}"))
            store.sync_folders(staged)
            if self._swaps:
                store.exchange(staged, name)
                store.remove_folder(staged)
            else:
                store.move(staged, name)
        return [name]

    def abandon(self) -> None:
        with suppress(Exception):
            self._store.remove_folder(self.staged[self.entry])


def _carry_over(source: str, target: str) -> None:
    if os.path.lexists(target):
        raise FileExistsError(f"{source} is not part of the old checkpoint, and the new one needs its name")
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def cannot_replace(url: str) -> OSError:
    return FileExistsError(
        f"{url} exists, and this store cannot replace it in one step, so a failure would lose both; "
        "save under another name, or remove it first"
    )
