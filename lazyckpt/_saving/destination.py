"""From what the caller passed to a store, a name within it, and a format."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lazyckpt._errors import require
from lazyckpt._formats import table
from lazyckpt._storage.stores.base import Store
from lazyckpt._storage.stores.local import LocalStore

INDEX_SUFFIX = ".index.json"
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "hf": ("huggingface_hub", "hf")}


class Destination(NamedTuple):
    store: Store
    name: str  # of the checkpoint, were it one file
    flavour: table.Flavour
    is_in_folder: bool  # whether the caller named a folder, and not the checkpoint


def locate(dest: str | os.PathLike[str], format: str | None, options: Mapping[str, Any] | None) -> Destination:
    """A folder stands for the format's standard name within it, and a shard index for its checkpoint."""
    path = re.sub(r"^(file|local)://", "", os.fsdecode(dest))
    if not path:
        raise ValueError("the destination is empty")
    is_local = not _URL.match(path)
    if is_local:
        path = path if os.path.lexists(path) else os.path.expanduser(path)
    bare = path.rstrip("/" + os.sep) or path
    name = os.path.basename(bare) if is_local else bare.partition("://")[2].rpartition("/")[2]
    folder = bare[: len(bare) - len(name)]
    if name.lower().endswith(INDEX_SUFFIX):
        name = name[: -len(INDEX_SUFFIX)]
    named = table.choose_flavour(format, name) if format else table.flavour_by_extension(name)
    is_bucket = folder.lower() in ("s3://", "s3a://")
    is_folder = bare != path or is_bucket or (is_local and os.path.isdir(path))
    is_in_folder = is_folder and not (named and named.is_folder)
    if is_in_folder:
        flavour = table.choose_flavour(format or "safetensors", "")
        folder, name = bare if bare.endswith("/") else bare + "/", flavour.standard_name
    else:
        flavour = named or table.choose_flavour(None, path)
    return Destination(_store_at(folder, options or {}), name, flavour, is_in_folder)


def _store_at(folder: str, options: Mapping[str, Any]) -> Store:
    if not _URL.match(folder):
        return LocalStore(folder)
    scheme = folder.partition("://")[0].lower()
    if scheme in ("http", "https"):
        raise ValueError(f"an {scheme}:// address can only be read; save to a path or to a store such as s3://")
    if scheme in _EXTRAS:
        require(*_EXTRAS[scheme])
    if scheme in ("s3", "s3a"):
        from lazyckpt._storage.stores.s3 import S3Store

        return S3Store(folder, options)
    from lazyckpt._storage.stores.remote import RemoteStore

    return RemoteStore(folder, options)
