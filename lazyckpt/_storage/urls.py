"""The one parser of paths and URLs, and the table of schemes."""

import importlib
import os
import re
from urllib.parse import unquote, urlsplit

from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.location import Location
from lazyckpt._storage.state import OpenState

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_CHAIN = re.compile(r"::\w+://")  # fsspec's way to put one filesystem within another

#: How a URL starts, with the module that reads it and the one that writes it. The first match counts, and fsspec
#: serves all other URLs. Each module has `location(url, open_state)`, and is imported when it is first needed.
_SCHEMES: dict[str, tuple[str, str | None]] = {
    "s3://": ("s3.backend", "s3.backend"),
    "s3a://": ("s3.backend", "s3.backend"),
    "gs://": ("gcs.backend", "gcs.backend"),
    "gcs://": ("gcs.backend", "gcs.backend"),
    "az://": ("azure", "azure"),
    "abfs://": ("azure", "azure"),
    "abfss://": ("azure", "azure"),
    "http://": ("http.backend", None),
    "https://": ("http.backend", None),
    "hf://buckets/": ("fsspec", "fsspec"),
    "hf://": ("hub", "fsspec"),
}
_SYNONYMS = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}


def location_of(name: str, open_state: OpenState) -> Location:
    """Where a path or URL points. A local file of exactly that name wins over any other reading of it."""
    if not name:
        raise FileNotFoundError("the path is empty")
    if _URL.match(name) and not os.path.lexists(name):
        scheme, _, rest = name.partition("://")
        if scheme.lower() not in ("file", "local"):
            module = _module_for(f"{scheme.lower()}://{rest}", open_state.is_saving)
            return importlib.import_module(f"lazyckpt._storage.remote.{module}").location(name, open_state)
        name = rest if os.path.lexists(rest) else unquote(rest)  # as fsspec spells it, or as `Path.as_uri` does
    return LocalLocation(name if os.path.lexists(name) else os.path.expanduser(name), open_state)


def share_options(first: str, second: str) -> bool:
    """Whether storage options that were given for one path or URL may be used for another.

    Options may hold credentials, so they stay within a scheme, and on the web within a server.
    """
    if not _URL.match(first):
        return True
    ours, theirs = urlsplit(first), urlsplit(second)
    if ours.scheme in ("http", "https"):
        return (ours.scheme, ours.hostname, ours.port) == (theirs.scheme, theirs.hostname, theirs.port)
    return _SYNONYMS.get(ours.scheme, ours.scheme) == _SYNONYMS.get(theirs.scheme, theirs.scheme)


def _module_for(url: str, is_saving: bool) -> str:
    start = next((start for start in _SCHEMES if url.startswith(start)), None)
    if start is None or _CHAIN.search(url):
        return "fsspec"
    reader, writer = _SCHEMES[start]
    if not is_saving:
        return reader
    if writer is None:
        raise ValueError(f"an {start} address can only be read; save to a path or to a store such as s3://")
    return writer
