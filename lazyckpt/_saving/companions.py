"""Copying the files that go with a model's weights, such as its config and its tokenizer."""

import posixpath
from collections.abc import Iterator, Mapping

from lazyckpt._saving.commit import check_replaceable
from lazyckpt._sizes import MIB
from lazyckpt._storage.base import Location, Source
from lazyckpt._threads import run_parallel

_PART = 8 * MIB
_SIDE_BY_SIDE = 8


def plan(files: Mapping[str, Source], folder: Location, overwrite: bool) -> dict[str, Source]:
    """Those that the destination lacks, or has with other content."""
    scans = {path: (folder.child(path) if path else folder).scan() for path in set(map(posixpath.dirname, files))}
    wanted = {}
    for path, source in files.items():
        parent, name = posixpath.split(path)
        if (is_folder := scans[parent].get(name)) is not None:
            if not is_folder and _is_same(source, folder.child(path).open()):
                continue
            check_replaceable(folder.child(path), overwrite, is_folder)
        wanted[path] = source
    return wanted


def copy(files: Mapping[str, Source], folder: Location) -> list[str]:
    def copy_one(path: str) -> str:
        target = folder.child(path)
        with target.create(files[path].size) as output:
            for part in _parts(files[path]):
                output.write(part)
        return target.name

    return run_parallel(copy_one, list(files), _SIDE_BY_SIDE)


def _is_same(one: Source, other: Source) -> bool:
    return one.size == other.size and all(a == b for a, b in zip(_parts(one), _parts(other)))


def _parts(source: Source) -> Iterator[bytearray]:
    for start in range(0, source.size, _PART):
        yield source.read(start, min(_PART, source.size - start))
