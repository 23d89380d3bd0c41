"""From what the user passed to a location or a source."""

import io
import os
from typing import Any

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.local.handle import Handle
from lazyckpt._storage.location import Location
from lazyckpt._storage.memory import BufferSource, FileObjectSource
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.urls import location_of


def resolve(target: Any, open_state: OpenState) -> Location | Source:
    if isinstance(target, str | os.PathLike):
        return location_of(os.fsdecode(target), open_state)
    try:
        memoryview(target).release()
    except TypeError:
        if hasattr(target, "read"):
            return _file_object(target, open_state)
        kind = type(target).__name__
        raise TypeError(f"expected a path, a URL, bytes, a binary file or a list of them, not {kind}") from None
    return BufferSource(target, open_state)


def _file_object(file: Any, open_state: OpenState) -> Source:
    name = getattr(file, "name", None)
    name = name if isinstance(name, str) else f"<{type(file).__name__}>"
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"{name} is open as text; open it with mode 'rb'")
    if not hasattr(file, "seek") or (hasattr(file, "seekable") and not file.seekable()):
        with blame(name):
            raise FormatError("a pipe or stream cannot be read by range; save it to a file or pass its bytes")
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    if type(raw) is io.FileIO and raw.readable() and hasattr(os, "pread"):
        # Positioned reads need no lock, and do not fight a forked child over the file's position.
        file.flush()
        return LocalFile(name, open_state, Handle(os.dup(raw.fileno()), name), None, start=file.tell())
    return FileObjectSource(file, name, open_state)
