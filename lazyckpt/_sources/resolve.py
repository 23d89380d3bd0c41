"""From what the user passed to a place or a source."""

import io
import os
from typing import Any

from lazyckpt._errors import FormatError, blame
from lazyckpt._sources.base import Context, Place, Source
from lazyckpt._sources.local import Handle, LocalFile, LocalPlace
from lazyckpt._sources.memory import BufferSource, FileObjectSource


def resolve(target: Any, context: Context) -> Place | Source:
    if isinstance(target, str | os.PathLike):
        return _place(os.fsdecode(target), context)
    try:
        memoryview(target).release()
    except TypeError:
        if hasattr(target, "read"):
            return _file_object(target, context)
        kind = type(target).__name__
        raise TypeError(f"expected a path, bytes, a binary file or a list of them, not {kind}") from None
    return BufferSource(target, context)


def _place(name: str, context: Context) -> Place:
    if not name:
        raise FileNotFoundError("the path is empty")
    return LocalPlace(name if os.path.lexists(name) else os.path.expanduser(name), context)


def _file_object(file: Any, context: Context) -> Source:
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
        return LocalFile(name, context, Handle(os.dup(raw.fileno()), name), None, start=file.tell())
    return FileObjectSource(file, name, context)
