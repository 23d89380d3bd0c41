"""`lazyckpt.open`."""

import os
from collections.abc import Mapping
from typing import Any

from lazyckpt._base.limits import Limits
from lazyckpt._base.sizes import parse_size
from lazyckpt._checkpoint.checkpoint import Checkpoint, from_index, location_in
from lazyckpt._checkpoint.table import Provenance
from lazyckpt._formats.numbered import ShardSet
from lazyckpt._formats.opening import open_index, open_source
from lazyckpt._index.records import Index
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import CONNECTIONS, OpenState

CACHE_SIZE = "100GB"
READ_AHEAD = "256MiB"


def open(
    source: Any,
    *,
    format: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
    cache: str | os.PathLike | None = None,
    cache_size: int | str = CACHE_SIZE,
    mmap: bool = True,
    direct_io: bool | None = None,
    read_ahead: int | str = READ_AHEAD,
    connections: int = CONNECTIONS,
) -> Checkpoint:
    """Read a checkpoint's index, and no tensor data.

    `source` is a path or fsspec URL of a file, a folder or a shard index, a list of shards, a bytes-like object,
    or a seekable binary file, which is read from its current position and is not closed. The format comes from
    the content; `format` insists on one. With `mmap=False` nothing is mapped, so that a file which shrinks
    gives an exception and never a signal. `direct_io` says whether to read a local file past the page cache;
    by default that is done only where it pays.

    `storage_options` go to a URL's filesystem. `cache` is a folder that keeps remote bytes between runs, and
    drops those used longest ago to stay within `cache_size`. `read_ahead` is the most that may be fetched ahead of
    a loop over a remote checkpoint, and 0 turns that off. `connections` is how many requests may be in flight.
    """
    open_state = new_open_state(storage_options, cache, cache_size, mmap, direct_io, read_ahead, connections)
    limits = limits or Limits()
    try:
        target, index = open_source(source, open_state, limits, format)
        return checkpoint_of(target, index, limits)
    except BaseException:
        open_state.close()
        raise


def new_open_state(
    storage_options: Mapping[str, Any] | None = None,
    cache: str | os.PathLike | None = None,
    cache_size: int | str = CACHE_SIZE,
    mmap: bool = True,
    direct_io: bool | None = None,
    read_ahead: int | str = READ_AHEAD,
    connections: int = CONNECTIONS,
) -> OpenState:
    """Make the state that a checkpoint's files share, from the storage options of `open`."""
    max_ahead = 0 if read_ahead in (0, "0") else parse_size(read_ahead)
    open_state = OpenState(mmap, storage_options, direct_io=direct_io, read_ahead=max_ahead, connections=connections)
    if cache is not None:
        from lazyckpt._storage.cache.ranges import cache_at

        open_state.cache = cache_at(os.path.abspath(os.path.expanduser(cache)), parse_size(cache_size))
        open_state.cache.make_folder()
    return open_state


def open_target(target: Location | Source | ShardSet, limits: Limits, format: str | None = None) -> Checkpoint:
    """Open a source that has been resolved."""
    return checkpoint_of(target, open_index(target, limits, format), limits)


def checkpoint_of(target: Location | Source | ShardSet, index: Index, limits: Limits) -> Checkpoint:
    """The checkpoint of a source whose index has been read."""
    return from_index(index, Provenance(target.name, limits, target.open_state, location_in(target, index)))
