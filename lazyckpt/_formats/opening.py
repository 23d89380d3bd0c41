"""From a file, a folder or a list of shards to one index."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lazyckpt._base.errors import blame
from lazyckpt._base.limits import Limits
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats import folders, sharded
from lazyckpt._formats.detection import CONCURRENT_FILES, enforce_tensor_limits, read_index
from lazyckpt._formats.numbered import ShardSet
from lazyckpt._formats.registry import FORMATS, format_named
from lazyckpt._index.records import Index
from lazyckpt._storage.location import Location
from lazyckpt._storage.resolve import resolve
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import OpenState

#: As in "openai-community/gpt2". A name that ends like a file's is taken for one.
_HUB_NAME = re.compile(r"(\w[\w.-]*)/(?![^/]*\.[a-z][a-z0-9]*$)\w[\w.-]*")


def open_source(
    source: Any, open_state: OpenState, limits: Limits, format: str | None = None
) -> tuple[Location | Source, Index]:
    """Open any source that `lazyckpt.open` takes. Returns its location, or its first shard's, and its index."""
    if not isinstance(source, list | tuple):
        target = resolve(source, open_state)
        return target, open_index(target, limits, format)
    if not source:
        raise ValueError("the list of shards is empty")
    shards = run_parallel(lambda shard: resolve(shard, open_state), source, CONCURRENT_FILES)
    return shards[0], open_shards(shards, limits, format)


def open_index(
    target: Location | Source | ShardSet, limits: Limits, format: str | None = None, whole: bool = True
) -> Index:
    """The index of a file or folder. Unless `whole` is off, one part of a split file brings the others."""
    if format is not None:
        format = format_named(format)
    found = _open(target, limits, format) if isinstance(target, Location) else target
    if isinstance(found, ShardSet):
        return found.read_index(limits, format)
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


def _open(location: Location, limits: Limits, format: str | None) -> Source | ShardSet | Index:
    try:
        return location.open()
    except IsADirectoryError:
        pass
    except FileNotFoundError as error:
        if (match := _HUB_NAME.fullmatch(location.name)) and not os.path.exists(match[1]):
            error.strerror = f"{error.strerror} (for a model on the Hugging Face Hub, write hf://{location.name})"
        raise
    with blame(location.name):
        return folders.find_checkpoint(location, limits, format)


def open_shards(targets: Sequence[Location | Source], limits: Limits, format: str | None = None) -> Index:
    if format == "sharded":  # which any list is
        format = None
    targets = [target.as_shard() if isinstance(target, Location) else target for target in targets]
    indexes = run_parallel(lambda target: open_index(target, limits, format, whole=False), targets, CONCURRENT_FILES)
    index = sharded.join(indexes)
    with blame(f"{targets[0].name} and the other shards"):
        enforce_tensor_limits(index, limits)
    return index
