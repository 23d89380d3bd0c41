"""Replacing a checkpoint that is a folder."""

import os
import posixpath
import shutil

from lazyckpt._formats.writing import FolderWriter
from lazyckpt._save.commit import DestinationExists, cannot_replace
from lazyckpt._save.leftovers import LARGEST_INDEX, remove_leftovers
from lazyckpt._storage.local import writing as local
from lazyckpt._storage.local.access import access_of, grant
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.location import Location


class FolderReplacement:
    """The folder of one save, which is written at `staged` between `begin` and either `commit` or `abandon`.

    On a disk that can rename, a complete new folder swaps names with the old one. Elsewhere it is written in
    place, and so cannot replace anything.
    """

    def __init__(self, parent: Location, name: str, writer: FolderWriter, overwrite: bool) -> None:
        self._target = target = parent.child(name)
        self._parent, self._claim = parent, parent.claim()
        self.staged = parent.child(self._claim.name()) if parent.moves_freely else target
        self._old_files: list[str] = []
        self._foreign_files: list[str] = []  # in the old folder, but no part of its checkpoint
        self._existing = existing = parent.scan()
        is_empty_folder = isinstance(target, LocalLocation) and existing.get(name) and not target.scan()
        self._swaps = name in existing and not is_empty_folder  # a rename replaces an empty folder
        if not self._swaps:
            return
        if not overwrite:
            raise DestinationExists(target.name)
        if self.staged is target or not isinstance(parent, LocalLocation) or not local.can_exchange(parent.path):
            raise cannot_replace(target.name)
        files = local.files_within(parent.child(name).path)
        owned = writer.own_files(files, lambda file: target.child(file).read_start(LARGEST_INDEX))
        if not owned:
            raise FileExistsError(f"{target.name} exists and is not a checkpoint of this format; choose another name")
        self._old_files = sorted(owned)
        self._foreign_files = [file for file in files if file not in owned]

    def begin(self) -> None:
        remove_leftovers(self._parent, self._existing)
        if self.staged is not self._target and isinstance(self.staged, LocalLocation):
            self._claim.acquire()
            # A folder that replaces another is private until it gets that one's modes.
            os.mkdir(self.staged.path, 0o700 if self._target.basename in self._existing else 0o777)

    def commit(self) -> None:
        staged, target = self.staged, self._target
        if staged is target or not isinstance(staged, LocalLocation) or not isinstance(target, LocalLocation):
            return
        if access := access_of(target.child(file).path for file in self._old_files):
            for file in local.files_within(staged.path):
                grant(staged.child(file).path, access)
        for file in self._foreign_files:
            _carry_over(target.child(file).path, staged.child(file).path)
        if target.basename in self._existing:
            _keep_folder_modes(target.path, staged.path, self._old_files)
        local.sync_folders(staged.path)
        if self._swaps:
            local.exchange(staged.path, target.path)
            staged.remove_folder()
        else:
            staged.move_to(target)
        self._claim.release()

    def abandon(self) -> None:
        try:
            self.staged.remove_folder()
        finally:
            self._claim.release()


def _keep_folder_modes(old: str, new: str, old_files: list[str]) -> None:
    """Give each folder the mode of the old one of its name, or else the strictest of the old checkpoint's folders."""
    strictest = access_of(os.path.join(old, folder) for folder in sorted({"", *map(posixpath.dirname, old_files)}))
    for folder, _, _ in os.walk(new, topdown=False):
        same = os.path.join(old, os.path.relpath(folder, new))
        if access := access_of([same]) if os.path.isdir(same) else strictest:
            grant(folder, access)


def _carry_over(source: str, target: str) -> None:
    if os.path.lexists(target):
        raise FileExistsError(f"{source} is not part of the old checkpoint, and the new one needs its name")
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
