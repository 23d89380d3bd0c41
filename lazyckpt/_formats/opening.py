"""From a file, a folder or a list of shards to one index."""

from collections.abc import Sequence
from contextlib import suppress

from lazyckpt._errors import blame
from lazyckpt._formats import folders, sharded
from lazyckpt._formats.files import SIDE_BY_SIDE, enforce_tensor_limits, read_index
from lazyckpt._formats.table import FORMATS, format_named
from lazyckpt._index.records import Index
from lazyckpt._limits import Limits
from lazyckpt._storage.base import Location, Source
from lazyckpt._threads import run_parallel


def open_index(target: Location | Source, limits: Limits, format: str | None = None, whole: bool = True) -> Index:
    """The index of a file or folder. Unless `whole` is off, one part of a split file brings the others."""
    if format is not None:
        format = format_named(format)
    found = target if isinstance(target, Source) else _open(target, limits, format)
    if isinstance(found, Index):
        return found
    index = read_index(found, limits, format)
    if format not in (None, index.format):
        # Each shard is checked when it is opened. One is opened now, so that the usual mistake shows at once.
        for shard in sharded.shards_in(index.records):
            with suppress(FileNotFoundError):
                shard.prepare()
                break
    if whole and FORMATS[index.format].is_split:
        with blame(found.name):
            index = FORMATS[index.format].reader.join_parts(found, index, limits)
            enforce_tensor_limits(index, limits)
    return index


def _open(location: Location, limits: Limits, format: str | None) -> Source | Index:
    try:
        return location.open()
    except IsADirectoryError:
        pass
    with blame(location.name):
        return folders.find_checkpoint(location, limits, format)


def open_shards(targets: Sequence[Location | Source], limits: Limits, format: str | None = None) -> Index:
    if format == "sharded":  # which any list is
        format = None
    targets = [target.as_shard() if isinstance(target, Location) else target for target in targets]
    indexes = run_parallel(lambda target: open_index(target, limits, format, whole=False), targets, SIDE_BY_SIDE)
    index = sharded.join(indexes)
    with blame(f"{targets[0].name} and the other shards"):
        enforce_tensor_limits(index, limits)
    return index
