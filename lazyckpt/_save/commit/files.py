"""Replacing a checkpoint that is one file or shards, with their index and manifest."""

import posixpath
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from lazyckpt._base.errors import CheckpointError
from lazyckpt._base.limits import Limits
from lazyckpt._base.threads import run_parallel
from lazyckpt._base.tuning import tuning
from lazyckpt._formats.filenames import indexed_file
from lazyckpt._formats.pt_loader import weight_files
from lazyckpt._save.commit import check_not_open, check_replaceable
from lazyckpt._save.destination import Destination
from lazyckpt._save.leftovers import LARGEST_INDEX, remove_leftovers, shards_of
from lazyckpt._storage.location import Location
from lazyckpt._storage.locks import SaveLock, busy
from lazyckpt._storage.output import TEMPORARY_PREFIX


class Replacement:
    """The files of one save. Made before any write, and refuses what cannot be done safely.

    After `begin`, each file is written at `place_of` its name. Then either `commit` or `abandon` is called. Only the
    holder of the destination's lock gives a shard its final name, so two saves never mix theirs.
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
        self._holds_back = False
        # A manifest must never describe other weights, so then even one file waits. A new one is not worth a copy.
        self._waits_for_manifest = self._has_old_manifest or (manifest and folder.moves_freely)
        # Otherwise one file takes its name in one step, and needs the lock only to clear shards away.
        needs_lock = self._is_sharded or self._index in self._existing or self._waits_for_manifest
        self._lock = folder.lock(name) if needs_lock else None
        self._is_locked = False
        self._claim = folder.claim()
        self._drafts: dict[bytes, str] = {}  # the temporary names of indexes and manifests, by their content
        self._ours: set[str] = set()  # what a failure is to remove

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
        old_weights = {self._name, *self._files, *self._old_shards}.intersection(existing).difference(written)
        self._old_weights = [self._folder.child(file) for file in sorted(old_weights) if not existing[file]]
        self._has_old_manifest = self._is_own_manifest()
        if self._wants_manifest and self._manifest in existing and not self._has_old_manifest:
            url = self._folder.child(self._manifest).name
            raise FileExistsError(f"{url} is not this checkpoint's manifest; move it away")
        self._stale = self._stale_shards()
        for file in self._stale:
            check_not_open(self._folder.child(file))

    def begin(self, may_lock: bool, holds_back: bool = False) -> SaveLock | None:
        """Choose the names to write under. With `holds_back`, nothing that a reader sees changes before `commit`.

        Where a move is a copy, `may_lock` spares it: the lock is taken now, and new shards go straight to their names.
        The lock is then returned, to be checked just before each file is complete.
        """
        self._holds_back = holds_back
        remove_leftovers(self._folder, self._existing)
        has_new_shards = self._is_sharded and not self._old_shards >= {*self._files}
        if may_lock and not holds_back and has_new_shards and not self._folder.moves_freely:
            self._take_lock()
        self.staged = {file: self._claim.name(file) if self._must_wait(file) else file for file in self._files}
        if any(staged != file for file, staged in self.staged.items()):
            self._claim.acquire()
        self._ours = set(self.staged.values()) - {self._name, *self._existing}
        return self._lock if self._is_locked else None

    def _must_wait(self, file: str) -> bool:
        """Whether a file may not take its name as soon as it is complete."""
        if self._holds_back or file in self._old_shards:
            return True
        if not self._is_sharded:
            return self._waits_for_manifest
        return (self._lock is not None and not self._is_locked) or file in self._existing

    def place_of(self, file: str) -> Location:
        """Where to write one of the files. A tensor may move between shards, so all get the strictest old mode."""
        return self._folder.child(self.staged[file]).replacing(self._old_weights)

    def own_new_file(self) -> None:
        """Have `abandon` also remove a single file that was written straight to a name which was free."""
        if self.staged.get(self._name) == self._name and self._name not in self._existing:
            self._ours.add(self._name)

    def _take_lock(self, written: Collection[str] = ()) -> None:
        """Take the lock and scan the destination again, since another save may have changed it."""
        if self._lock and not self._is_locked:
            self._lock.acquire()
            self._is_locked = True
            self._look(written)

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def _release(self) -> None:
        self._is_locked = False
        try:
            self._claim.release()
        finally:
            if self._lock:
                self._lock.release()

    def _shards_of(self, index: str) -> set[str]:
        return shards_of(self._folder.child(index))

    def _is_own_manifest(self) -> bool:
        """Whether the YAML file beside the weights is their manifest, and not, say, a training configuration."""
        if self._existing.get(self._manifest, True):
            return False
        try:
            named = weight_files(self._folder.child(self._manifest).read_start(LARGEST_INDEX), Limits())
        except (OSError, CheckpointError, ModuleNotFoundError):  # what cannot be parsed is not proved to be ours
            return False
        return bool(named) and named <= {self._name, self._index, *self._old_shards}

    def prepare(self, index: Callable[[dict[str, str]], bytes], manifest: bytes | None) -> None:
        """Do ahead of `commit` all that can fail without changing what a reader sees. The arguments are the same."""
        self._take_lock(written=self.staged.values())
        self._check_staged()
        if not self._holds_back:
            return
        documents = [] if manifest is None else [(self._manifest, manifest)]
        if self._is_sharded:
            documents.append((self._index, index({file: file for file in self._files})))
        if not self._old_shards.isdisjoint(self._files):
            documents.append((self._index, index(self.staged)))
        for name, content in documents:
            self._draft(name, content)

    def _draft(self, name: str, content: bytes) -> None:
        self._drafts[content] = draft = self._claim.name(name)
        self._write(draft, name, content)

    def _check_staged(self) -> None:
        """Raise if another save has removed what this one wrote before it had the lock."""
        for file, staged in self.staged.items() if self._is_locked else ():
            if staged not in self._existing and (staged != file or not self._is_sharded):
                try:
                    self._folder.child(staged).open()  # a listing can lag behind what another machine has written
                except FileNotFoundError:
                    raise busy(self._folder.name, "Another save has replaced this one") from None

    def _write(self, name: str, final: str, content: bytes) -> None:
        # The old weights may have gone by now, and then the new ones have their mode.
        weights = self._old_weights and [*self._old_weights, self._folder.child(self._files[0])]
        old = [self._folder.child(final)] if final in self._existing else weights
        with self._folder.child(name).replacing(old).create(len(content)) as output:
            output.write(content)

    def _put(self, name: str, content: bytes) -> None:
        """Make or replace the index or the manifest, in one step."""
        if content in self._drafts:
            self._folder.child(self._drafts[content]).move_to(self._folder.child(name))
            del self._drafts[content]
        else:
            self._write(name, name, content)

    def commit(self, index: Callable[[dict[str, str]], bytes], manifest: bytes | None) -> list[str]:
        """Publish the files, and return the names written. `index` makes the shard index from their present names."""
        self._take_lock(written=self.staged.values())
        self._check_staged()
        waiting = {file: staged for file, staged in self.staged.items() if staged != file}
        if self._has_old_manifest:
            if manifest is not None and manifest not in self._drafts and waiting:
                self._draft(self._manifest, manifest)  # now, while the old one can give it its mode
            self._remove([self._manifest])
        needs_detour = not self._old_shards.isdisjoint(waiting)
        if needs_detour:
            # The old shards are in the way. They are free once the index names the new ones where they wait.
            self._publish(index(self.staged))
        else:
            self._ours |= waiting.keys() - {self._name, *self._existing}

        def give_name(file: str) -> None:
            self._check_lock()
            staged = self._folder.child(waiting[file])
            (staged.copy_to if needs_detour else staged.move_to)(self._folder.child(file))

        run_parallel(
            give_name, list(waiting), 1 if self._folder.moves_freely and not needs_detour else tuning.commit_workers
        )
        if self._is_sharded:
            self._publish(index({file: file for file in self._files}))
        self._ours.clear()
        # One file may be replacing shards, or shards one file. The old entry must go, or a reader could choose it.
        other = self._name if self._is_sharded else self._index
        self._remove({other} & self._existing.keys())
        written = [*self._files, self._index] if self._is_sharded else [self._name]
        if manifest is not None:
            self._check_lock()
            self._put(self._manifest, manifest)
            written.append(self._manifest)
        if needs_detour:
            self._remove(waiting.values())
        self._remove(self._stale)
        self._release()
        return written

    def _publish(self, index: bytes) -> None:
        """Write the index. If that fails it may have been written all the same, and then its shards must stay."""
        self._check_lock()
        ours, self._ours = self._ours, set()
        try:
            self._put(self._index, index)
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

        run_parallel(remove, list(names), tuning.commit_workers)

    def abandon(self) -> None:
        """Remove what this save wrote, and release the lock. Call it after a failed `commit` too."""
        ours, self._ours = self._ours, set()
        temporary = [name for name in (*ours, *self._drafts.values()) if name.startswith(TEMPORARY_PREFIX)]
        try:
            run_parallel(lambda name: self._folder.child(name).remove(), temporary, tuning.commit_workers)
            self._remove(ours.difference(temporary))  # without the lock, these may be another save's by now
        finally:
            self._release()
