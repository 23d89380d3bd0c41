"""Replacing a checkpoint so that, at every moment, the destination opens as the old one or the new one."""

import os
import posixpath
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec

from lazyckpt._errors import CheckpointError, FormatError
from lazyckpt._formats import text
from lazyckpt._formats.filenames import indexed_file
from lazyckpt._formats.pt_loader import weight_files
from lazyckpt._formats.writing import FolderWriter
from lazyckpt._limits import Limits
from lazyckpt._saving.destination import Destination
from lazyckpt._sizes import MIB
from lazyckpt._storage.base import Location
from lazyckpt._storage.local import writing as local
from lazyckpt._storage.local.files import LocalLocation
from lazyckpt._storage.output import temporary_name
from lazyckpt._threads import run_parallel

_SIDE_BY_SIDE = 8
_LARGEST_INDEX = 256 * MIB  # of a shard index, a manifest or a zarr document; as `Limits` has it by default


class DestinationExists(FileExistsError):
    """Overwriting would have got past it. Its one argument is the path."""

    def __str__(self) -> str:
        return f"{self.args[0]} exists; pass overwrite=True to replace it"


class _WeightMap(msgspec.Struct):
    weight_map: dict[str, str]


class Replacement:
    """The files of one save. Made before any write, and refuses what cannot be done safely.

    Each file is written as `staged[name]`. Then either `commit` or `abandon` is called.
    """

    def __init__(self, destination: Destination, files: list[str], manifest: bool, overwrite: bool) -> None:
        folder, name = destination.folder, destination.name
        self._folder = folder
        self._name = name
        self._files = files
        self._index = destination.index
        self._manifest = posixpath.splitext(name)[0] + ".yaml"
        self._is_sharded = files != [name]
        self.entry = self._index if self._is_sharded else name
        self._existing = existing = folder.scan()
        touched = [name, self._index, *files]
        if manifest:
            touched.append(self._manifest)
        for file in touched:
            if file in existing:
                check_replaceable(folder.child(file), overwrite, is_folder=existing[file])
        #: The names in the folder that this save does not replace.
        self.others = existing.keys() - touched
        self._old_shards = self._shards_of(self._index) if self._index in existing else set()
        self._has_old_manifest = self._is_own_manifest()
        if manifest and self._manifest in existing and not self._has_old_manifest:
            url = folder.child(self._manifest).name
            raise FileExistsError(f"{url} is not this checkpoint's manifest; move it away")
        self._needs_detour = not self._old_shards.isdisjoint(files)
        self.staged = {file: temporary_name(file) if self._must_wait(file) else file for file in files}
        self._ours = set(self.staged.values()) - {name, *existing}  # what a failure is to remove

    def _must_wait(self, file: str) -> bool:
        """Whether a file may not take its name as soon as it is complete."""
        if file in self._old_shards:
            return True
        return self._is_sharded and (self._folder.moves_freely or file in self._existing)

    def _read(self, name: str) -> bytes:
        return self._folder.child(name).read_start(_LARGEST_INDEX)

    def _shards_of(self, index: str) -> set[str]:
        try:
            files = text.decode_json(self._read(index), _WeightMap, "shard index").weight_map.values()
        except (FormatError, FileNotFoundError):
            return set()  # nothing opens through it
        return {posixpath.normpath(file) for file in set(files)}

    def _is_own_manifest(self) -> bool:
        """A file of that name may as well be a training configuration."""
        if self._existing.get(self._manifest, True):
            return False
        try:
            named = weight_files(self._read(self._manifest), Limits())
        except (OSError, CheckpointError, ModuleNotFoundError):  # what cannot be parsed is not proved to be ours
            return False
        return bool(named) and named <= {self._name, self._index, *self._old_shards}

    def commit(self, index: Callable[[dict[str, str]], bytes], manifest: bytes | None) -> list[str]:
        """`index` gives the shard index, from the name that each file has for now. Returns the names written."""
        folder, child = self._folder, self._folder.child
        waiting = {file: staged for file, staged in self.staged.items() if staged != file}
        if self._needs_detour:
            # The old shards are in the way. They are free once the index names the new ones where they wait.
            self._publish(index(self.staged))
            run_parallel(lambda file: child(waiting[file]).copy_to(child(file)), list(waiting), _SIDE_BY_SIDE)
        else:
            for file, staged in waiting.items():
                self._ours |= {file} - self._existing.keys()
                child(staged).move_to(child(file))
        if self._is_sharded:
            self._publish(index({file: file for file in self._files}))
        self._ours.clear()
        # One file may be replacing shards, or shards one file. The old entry must go, or a reader could choose it.
        other = self._name if self._is_sharded else self._index
        if other in self._existing:
            child(other).remove()
        written = [*self._files, self._index] if self._is_sharded else [self._name]
        if manifest is not None:
            folder.put(self._manifest, manifest)
            written.append(self._manifest)
        elif self._has_old_manifest:
            child(self._manifest).remove()
        if self._needs_detour:
            self._remove(waiting.values())
        self._remove(self._stale_shards())
        return written

    def _publish(self, index: bytes) -> None:
        """Write the index. If that fails it may have been written all the same, and then its shards must stay."""
        ours, self._ours = self._ours, set()
        try:
            self._folder.put(self._index, index)
        except BaseException:
            with suppress(Exception):
                if self._index not in self._folder.scan() or self._shards_of(self._index).isdisjoint(ours):
                    self._ours = ours
            raise

    def _stale_shards(self) -> list[str]:
        """The old shards to remove. An index may name any file, so only those count that are beside it, of its
        format, and needed by no other index."""
        extension = posixpath.splitext(self._name)[1].lower()
        beside = {file for file in self._old_shards if self._existing.get(file) is False}
        stale = {file for file in beside if file.lower().endswith(extension)}
        stale -= {*self._files, self._index, self._manifest}
        for other, is_folder in self._existing.items():
            if stale and indexed_file(other) and other != self._index and not is_folder:
                stale -= self._shards_of(other)
        return sorted(stale)

    def _remove(self, names: Iterable[str]) -> None:
        run_parallel(lambda name: self._folder.child(name).remove(), list(names), _SIDE_BY_SIDE)

    def abandon(self) -> None:
        self._remove(self._ours)


class FolderReplacement:
    """The same for a checkpoint that is a folder, which is written at `staged`.

    On a local disk, a complete new folder swaps names with the old one. Elsewhere it is written in place, and so
    cannot replace anything.
    """

    def __init__(self, parent: Location, name: str, writer: FolderWriter, overwrite: bool) -> None:
        self._target = target = parent.child(name)
        self.staged = parent.child(temporary_name()) if isinstance(parent, LocalLocation) else target
        self._foreign_files: list[str] = []  # in the old folder, but no part of its checkpoint
        existing = parent.scan()
        is_empty_folder = isinstance(target, LocalLocation) and existing.get(name) and not target.scan()
        self._swaps = name in existing and not is_empty_folder  # a rename replaces an empty folder
        if not self._swaps:
            return
        if not overwrite:
            raise DestinationExists(target.name)
        if not isinstance(target, LocalLocation) or not local.can_exchange(target.parent().path):
            raise _cannot_replace(target.name)
        files = local.files_within(target.path)
        owned = writer.own_files(files, lambda file: target.child(file).read_start(_LARGEST_INDEX))
        if not owned:
            raise FileExistsError(f"{target.name} exists and is not a checkpoint of this format; choose another name")
        self._foreign_files = [file for file in files if file not in owned]

    def commit(self) -> None:
        staged, target = self.staged, self._target
        if not isinstance(staged, LocalLocation) or not isinstance(target, LocalLocation):
            return
        for file in self._foreign_files:
            _carry_over(target.child(file).path, staged.child(file).path)
        local.sync_folders(staged.path)
        if self._swaps:
            local.exchange(staged.path, target.path)
            staged.remove_folder()
        else:
            staged.move_to(target)

    def abandon(self) -> None:
        self.staged.remove_folder()


def _carry_over(source: str, target: str) -> None:
    if os.path.lexists(target):
        raise FileExistsError(f"{source} is not part of the old checkpoint, and the new one needs its name")
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def check_replaceable(file: Location, overwrite: bool, is_folder: bool = False) -> None:
    """Raise unless a new file may take the name of what is there."""
    if not overwrite:
        raise DestinationExists(file.name)
    if is_folder:
        raise IsADirectoryError(f"{file.name} is a folder, and a file was to take its name")
    if not file.replaces_atomically:
        raise _cannot_replace(file.name)


def _cannot_replace(url: str) -> OSError:
    return FileExistsError(
        f"{url} exists, and this store cannot replace it in one step, so a failure would lose both; "
        "save under another name, or remove it first"
    )
