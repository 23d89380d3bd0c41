"""Removing the temporary files that killed saves have left in a folder."""

import posixpath
from collections.abc import Collection
from contextlib import suppress

import msgspec

from lazyckpt._base.errors import CheckpointError, FormatError
from lazyckpt._base.sizes import MIB
from lazyckpt._formats import text
from lazyckpt._formats.filenames import indexed_file
from lazyckpt._storage.claims import marker_name
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.location import Location
from lazyckpt._storage.locks import is_lock_name
from lazyckpt._storage.output import owner_of

LARGEST_INDEX = 256 * MIB  # of a shard index, a manifest or a zarr document; as `Limits` has it by default


class _WeightMap(msgspec.Struct):
    weight_map: dict[str, str]


def shards_of(index: Location) -> set[str]:
    """The files that a shard index names."""
    try:
        files = text.decode_json(index.read_start(LARGEST_INDEX), _WeightMap, "shard index").weight_map.values()
    except (FormatError, FileNotFoundError):
        return set()  # nothing opens through it
    return {posixpath.normpath(file) for file in set(files)}


def remove_leftovers(folder: Location, names: Collection[str]) -> None:
    """Remove those of the folder's `names` that no running save owns and no index names. What resists is left."""
    owners = set(filter(None, map(owner_of, names)))
    if not owners or not folder.child("any").replaces_atomically:  # no save makes temporary files there
        return
    claim, ended = folder.claim(), set()
    for owner in owners:
        with suppress(OSError, CheckpointError):
            if claim.clear(marker_name(owner)):
                ended.add(owner)
    if not ended:
        return
    if isinstance(folder, LocalLocation):  # a lease is removed by the save that takes it over
        for lock in filter(is_lock_name, names):
            with suppress(OSError):
                claim.clear(lock)
    try:
        entries = folder.scan()  # only now, since an owner may have written an index just before it ended
        indexes = [name for name, is_folder in entries.items() if indexed_file(name) and not is_folder]
        needed = {shard for index in indexes for shard in shards_of(folder.child(index))}
    except (OSError, CheckpointError):
        return
    for name, is_folder in entries.items():
        if owner_of(name) in ended and name not in needed:
            with suppress(OSError):
                (folder.child(name).remove_folder if is_folder else folder.child(name).remove)()
