"""From what the user passed to a place or a source."""

import importlib
import io
import os
import re
from typing import Any
from urllib.parse import unquote

from lazyckpt._errors import FormatError, blame
from lazyckpt._storage.base import Location, OpenState, Source
from lazyckpt._storage.local.files import Handle, LocalFile, LocalLocation
from lazyckpt._storage.memory import BufferSource, FileObjectSource

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
#: The modules whose `location(url, context)` serves a scheme. fsspec serves all others.
_FIRST_CLASS = {"s3": "s3.backend", "s3a": "s3.backend", "http": "http.backend", "https": "http.backend", "hf": "hub"}


def resolve(target: Any, open_state: OpenState) -> Location | Source:
    if isinstance(target, str | os.PathLike):
        return _location(os.fsdecode(target), open_state)
    try:
        memoryview(target).release()
    except TypeError:
        if hasattr(target, "read"):
            return _file_object(target, open_state)
        kind = type(target).__name__
        raise TypeError(f"expected a path, a URL, bytes, a binary file or a list of them, not {kind}") from None
    return BufferSource(target, open_state)


def _location(name: str, open_state: OpenState) -> Location:
    if not name:
        raise FileNotFoundError("the path is empty")
    if _URL.match(name) and not os.path.lexists(name):
        scheme, _, rest = name.partition("://")
        if scheme.lower() not in ("file", "local"):
            return _remote_location(scheme.lower(), name, open_state)
        name = rest if os.path.lexists(rest) else unquote(rest)  # as fsspec spells it, or as `Path.as_uri` does
    return LocalLocation(name if os.path.lexists(name) else os.path.expanduser(name), open_state)


def _remote_location(scheme: str, url: str, open_state: OpenState) -> Location:
    is_chain = re.search(r"::\w+://", url)
    module = "fsspec" if is_chain or url.startswith("hf://buckets/") else _FIRST_CLASS.get(scheme, "fsspec")
    return importlib.import_module(f"lazyckpt._storage.{module}").location(url, open_state)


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
