"""`lazyckpt.open`."""

from typing import Any

from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._formats.table import open_index, open_shards
from lazyckpt._limits import Limits
from lazyckpt._sources.base import Context
from lazyckpt._sources.resolve import resolve


def open(source: Any, *, format: str | None = None, limits: Limits | None = None, mmap: bool = True) -> Checkpoint:
    """Read a checkpoint's index, and no tensor data.

    `source` is a path to a file, a folder or a shard index, a list of shards, a bytes-like object, or a
    seekable binary file, which is read from its current position and is not closed. The format comes from
    the content; `format` insists on one. With `mmap=False` nothing is mapped, so that a file which shrinks
    gives an exception and never a signal.
    """
    context, limits = Context(mmap), limits or Limits()
    try:
        if not isinstance(source, list | tuple):
            target = resolve(source, context)
            return Checkpoint._opened(open_index(target, limits, format), target.name, context, limits)
        if not source:
            raise ValueError("the list of shards is empty")
        shards = [resolve(shard, context) for shard in source]
        return Checkpoint._opened(open_shards(shards, limits, format), shards[0].name, context, limits)
    except BaseException:
        context.close()
        raise
