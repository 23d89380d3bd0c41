"""Replacing a checkpoint so that, at every moment, the destination opens as the old one or the new one."""

import os
import posixpath
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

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
from lazyckpt._storage.locks import SaveLock, busy
from lazyckpt._storage.output import TEMPORARY_PREFIX, temporary_name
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

    Each file is written as `staged[name]`. Then either `commit` or `abandon` is called. Only the holder of the
    destination's lock gives a shard its final name, so two saves never mix theirs.
    """

    def __init__(self, destination: Destination, files: list[str], manifest: bool, overwrite: bool) -> None:
        folder, name = destination.folder, destination.name
        self._folder = folder
        self._name = name
        self._files = files
        self._index = destination.index
        self._manifest = posixpath.splitext(name)[0] + ".yaml"
        self._wants_manifest = manifest
        self._overwrite = overwrite
        self._is_sharded = files != [name]
        self.entry = self._index if self._is_sharded else name
        self._look()
        # One file takes its name in one step, and needs the lock only to clear shards away.
        self._lock = folder.lock(name) if self._is_sharded or self._index in self._existing else None
        self._is_locked = False
        self._stage()

    def _look(self, written: Collection[str] = ()) -> None:
        """Learn what the destination holds, apart from the files that this save has `written`."""
        self._existing = existing = self._folder.scan()
        touched = [self._name, self._index, *self._files]
        if self._wants_manifest:
            touched.append(self._manifest)
        for file in touched:
            if file in existing and file not in written:
                check_replaceable(self._folder.child(file), self._overwrite, is_folder=existing[file])
        #: The names in the folder that this save does not replace.
        self.others = existing.keys() - touched
        self._old_shards = self._shards_of(self._index) if self._index in existing else set()
        self._has_old_manifest = self._is_own_manifest()
        if self._wants_manifest and self._manifest in existing and not self._has_old_manifest:
            url = self._folder.child(self._manifest).name
            raise FileExistsError(f"{url} is not this checkpoint's manifest; move it away")
        self._stale = self._stale_shards()
        for file in self._stale:
            _check_not_open(self._folder.child(file))

    def _stage(self) -> None:
        self.staged = {file: temporary_name(file) if self._must_wait(file) else file for file in self._files}
        self._ours = set(self.staged.values()) - {self._name, *self._existing}  # what a failure is to remove

    def _must_wait(self, file: str) -> bool:
        """Whether a file may not take its name as soon as it is complete."""
        if file in self._old_shards:
            return True
        lacks_lock = self._lock is not None and not self._is_locked
        return self._is_sharded and (lacks_lock or file in self._existing)

    def lock_early(self) -> SaveLock | None:
        """Optional, before any write. Where a move is a copy, this spares it: new shards go straight to their names.

        It changes `staged`. If it gives a lock, check that just before each file is complete.
        """
        if not self._lock or not self._is_sharded or self._folder.moves_freely or self._old_shards >= {*self._files}:
            return None
        self._ours = set()
        self._take_lock()
        self._stage()
        return self._lock

    def _take_lock(self, written: Collection[str] = ()) -> None:
        """Another save may have changed the destination until now, so it is looked at again."""
        if self._lock and not self._is_locked:
            self._lock.acquire()
            self._is_locked = True
            self._look(written)

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def _release_lock(self) -> None:
        self._is_locked = False
        if self._lock:
            self._lock.release()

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
        self._take_lock(written=self.staged.values())
        waiting = {file: staged for file, staged in self.staged.items() if staged != file}
        if self._is_locked and not self._is_sharded and self.staged[self._name] not in self._existing:
            raise busy(self._folder.name, "Another save has replaced this one")
        needs_detour = not self._old_shards.isdisjoint(waiting)
        if needs_detour:
            # The old shards are in the way. They are free once the index names the new ones where they wait.
            self._publish(index(self.staged))
        else:
            self._ours |= waiting.keys() - self._existing.keys()

        def give_name(file: str) -> None:
            self._check_lock()
            staged = self._folder.child(waiting[file])
            (staged.copy_to if needs_detour else staged.move_to)(self._folder.child(file))

        run_parallel(give_name, list(waiting), 1 if self._folder.moves_freely and not needs_detour else _SIDE_BY_SIDE)
        if self._is_sharded:
            self._publish(index({file: file for file in self._files}))
        self._ours.clear()
        # One file may be replacing shards, or shards one file. The old entry must go, or a reader could choose it.
        other = self._name if self._is_sharded else self._index
        self._remove({other} & self._existing.keys())
        written = [*self._files, self._index] if self._is_sharded else [self._name]
        if manifest is not None:
            self._check_lock()
            self._folder.put(self._manifest, manifest)
            written.append(self._manifest)
        elif self._has_old_manifest:
            self._remove([self._manifest])
        if needs_detour:
            self._remove(waiting.values())
        self._remove(self._stale)
        self._release_lock()
        return written

    def _publish(self, index: bytes) -> None:
        """Write the index. If that fails it may have been written all the same, and then its shards must stay."""
        self._check_lock()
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
        def remove(name: str) -> None:
            self._check_lock()
            self._folder.child(name).remove()

        run_parallel(remove, list(names), _SIDE_BY_SIDE)

    def abandon(self) -> None:
        """Also after a `commit` that failed, which leaves the lock held."""
        ours, self._ours = self._ours, set()
        temporary = [name for name in ours if name.startswith(TEMPORARY_PREFIX)]
        try:
            run_parallel(lambda name: self._folder.child(name).remove(), temporary, _SIDE_BY_SIDE)
            self._remove(ours.difference(temporary))  # without the lock, these may be another save's by now
        finally:
            self._release_lock()


class FolderReplacement:
    """The same for a checkpoint that is a folder, which is written at `staged`.

    On a disk that can rename, a complete new folder swaps names with the old one. Elsewhere it is written in
    place, and so cannot replace anything.
    """

    def __init__(self, parent: Location, name: str, writer: FolderWriter, overwrite: bool) -> None:
        self._target = target = parent.child(name)
        self.staged = parent.child(temporary_name()) if parent.moves_freely else target
        self._foreign_files: list[str] = []  # in the old folder, but no part of its checkpoint
        existing = parent.scan()
        is_empty_folder = isinstance(target, LocalLocation) and existing.get(name) and not target.scan()
        self._swaps = name in existing and not is_empty_folder  # a rename replaces an empty folder
        if not self._swaps:
            return
        if not overwrite:
            raise DestinationExists(target.name)
        if self.staged is target or not isinstance(parent, LocalLocation) or not local.can_exchange(parent.path):
            raise _cannot_replace(target.name)
        files = local.files_within(parent.child(name).path)
        owned = writer.own_files(files, lambda file: target.child(file).read_start(_LARGEST_INDEX))
        if not owned:
            raise FileExistsError(f"{target.name} exists and is not a checkpoint of this format; choose another name")
        self._foreign_files = [file for file in files if file not in owned]

    def commit(self) -> None:
        staged, target = self.staged, self._target
        if staged is target or not isinstance(staged, LocalLocation) or not isinstance(target, LocalLocation):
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


@contextmanager
def converting(folder: Location) -> Iterator[None]:
    """Keeps out other conversions while the several checkpoints and files of one are written."""
    lock = folder.lock("") or SaveLock()
    lock.acquire()
    try:
        yield
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            lock.release()
        raise
    lock.release()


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
    _check_not_open(file)


def _check_not_open(file: Location) -> None:
    if isinstance(file, LocalLocation):
        local.check_not_open(file.path)


def _cannot_replace(url: str) -> OSError:
    return FileExistsError(
        f"{url} exists, and this store cannot replace it in one step, so a failure would lose both; "
        "save under another name, or remove it first"
    )
