"""Copying the files that go with a model's weights, such as its config and its tokenizer."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import run_parallel
from lazyckpt._save.commit import check_replaceable
from lazyckpt._save.leftovers import remove_leftovers
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source

_PART = 8 * MIB
_WORKERS = 8


def plan(files: Mapping[str, Source], folder: Location, overwrite: bool) -> dict[str, Source]:
    """Choose the files to copy: those that the destination lacks, or has with other content."""
    scans = {path: _within(folder, path).scan() for path in set(map(posixpath.dirname, files))}
    wanted = {}
    for path, source in files.items():
        parent, name = posixpath.split(path)
        if (is_folder := scans[parent].get(name)) is not None:
            if not is_folder and _is_same(source, folder.child(path).open()):
                continue
            check_replaceable(folder.child(path), overwrite, is_folder)
        wanted[path] = source
    return wanted


class Copies:
    """Files to copy into a folder, in the same steps as a `FilesPlan`."""

    def __init__(self, files: Mapping[str, Source], folder: Location) -> None:
        self._files, self._folder = files, folder
        self._staged: dict[str, Location] = {}  # by path; what a failure is to remove
        self._claims = ExitStack()

    def write(self, holds_back: bool) -> None:
        """Write the files, under temporary names if `holds_back`. Otherwise their final names must be free."""
        places = {path: self._folder.child(path) for path in self._files}
        for parent in set(map(posixpath.dirname, self._files)) if holds_back else ():
            folder = _within(self._folder, parent)
            remove_leftovers(folder, folder.scan())
            claim = self._claims.enter_context(folder.claim())
            for path in self._files:
                if posixpath.dirname(path) == parent:
                    places[path] = folder.child(claim.name(path)).replacing([places[path]])

        def copy(path: str) -> None:
            with places[path].create(self._files[path].size) as output:
                self._staged[path] = places[path]
                for part in _parts(self._files[path]):
                    output.write(part)

        run_parallel(copy, list(self._files), _WORKERS)

    def commit(self) -> list[str]:
        """Give the files their final names, and return the names."""

        def give_name(path: str) -> str:
            staged, target = self._staged[path], self._folder.child(path)
            if staged.name != target.name:
                staged.move_to(target)
            del self._staged[path]
            return target.name

        written = run_parallel(give_name, list(self._files), _WORKERS)
        self._claims.close()
        return written

    def abandon(self) -> None:
        with self._claims:
            run_parallel(lambda path: self._staged.pop(path).remove(), list(self._staged), _WORKERS)


def _within(folder: Location, path: str) -> Location:
    return folder.child(path) if path else folder


def _is_same(one: Source, other: Source) -> bool:
    return one.size == other.size and all(a == b for a, b in zip(_parts(one), _parts(other)))


def _parts(source: Source) -> Iterator[bytearray]:
    for start in range(0, source.size, _PART):
        yield source.read(start, min(_PART, source.size - start))
