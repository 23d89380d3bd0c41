"""tensorplay's part of a MEGA file's metadata: the saved structure, devices, byte order and digests."""

import json
import re
from typing import Any

import msgspec

from lazyckpt._base.errors import FormatError, LimitError, blame
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._formats.mega.header import DirectoryEntry
from lazyckpt._formats.text import decode_json
from lazyckpt._index.records import Record
from lazyckpt._tree.names import name_leaves, unique

#: The keys that make a one-key object of the layout stand for something else.
MARKS = ("__tensor__", "__tuple__", "__dict__")


def is_big_endian(metadata: dict[str, Any]) -> bool:
    order = metadata.get("tensorplay.byteorder", "little")
    if order not in ("little", "big"):
        raise FormatError("tensorplay.byteorder is neither 'little' nor 'big'")
    return order == "big"


def take_checksums(metadata: dict[str, Any], entries: list[DirectoryEntry]) -> None:
    """Prefer the metadata's digests to the directory's, in which tensorplay sometimes writes a CRC backwards."""
    digests = by_name(metadata, "tensorplay.tensor_checksums")
    for entry in entries:
        if digest := digests.get(entry.name, "").lower():
            if not re.fullmatch("[0-9a-f]{8}|[0-9a-f]{64}", digest):
                with blame(None, entry.name):
                    raise FormatError("its entry in tensorplay.tensor_checksums is neither a CRC-32 nor a SHA-256")
            entry.extent.digest = "crc32" if len(digest) == 8 else "sha256", digest


def arrange(metadata: dict[str, Any], records: dict[str, Record], limits: Limits) -> tuple[dict[str, Record], Any]:
    """The records by name, and the tree. The second name of a tied tensor exists only in the layout."""
    container = metadata.get("tensorplay.container")
    if "tensorplay.layout" in metadata:
        return _laid_out(_text(metadata, "tensorplay.layout"), records, limits)
    if container == "tensor" and len(records) == 1:
        return records, next(iter(records.values()))
    if container in ("list", "tuple") and list(records) == list(map(str, range(len(records)))):
        return records, (list if container == "list" else tuple)(records.values())
    return records, msgspec.UNSET


def _text(metadata: dict[str, Any], key: str) -> str:
    value = metadata.get(key, "")
    if not isinstance(value, str):
        raise FormatError(f"{key} is not text")
    return value


def by_name(metadata: dict[str, Any], key: str) -> dict[str, str]:
    return decode_json((_text(metadata, key) or "{}").encode(), dict[str, str], key)


def _laid_out(layout: str, records: dict[str, Record], limits: Limits) -> tuple[dict[str, Record], Any]:
    try:
        tree = _rebuild(json.loads(layout), records, limits, 1)  # Python's parser, since Python wrote the NaNs
    except RecursionError:
        raise LimitError("tensorplay.layout is nested too deeply for Python's recursion limit") from None
    except FormatError:
        raise
    except (ValueError, msgspec.ValidationError) as error:
        raise FormatError(f"not a valid tensorplay.layout: {error}") from None
    named = name_leaves(tree, limits, len(layout))
    placed = set(named.values())
    clashes: dict[str, int] = {}
    for name, record in records.items():
        if record not in placed:
            named[unique(name, named, clashes)] = record
    return named, tree


def _rebuild(node: Any, records: dict[str, Record], limits: Limits, depth: int) -> Any:
    if not isinstance(node, dict | list):
        return node
    mark, inner = next(iter(node.items())) if isinstance(node, dict) and len(node) == 1 else (None, None)
    if mark == "__tensor__":
        if not isinstance(inner, str) or inner not in records:
            raise FormatError(f"tensorplay.layout has a tensor that the file lacks: {str(inner)[:200]!r}")
        return records[inner]
    enforce(limits, "max_depth", depth, "the depth of nesting")
    if mark in MARKS and not isinstance(inner, list):
        raise FormatError(f"tensorplay.layout has a {mark} that is not a list")
    if mark == "__tuple__":
        return tuple([_rebuild(item, records, limits, depth + 1) for item in inner or ()])
    if isinstance(node, list):
        return [_rebuild(item, records, limits, depth + 1) for item in node]
    pairs = msgspec.convert(inner, list[tuple[str, Any]]) if mark == "__dict__" else node.items()
    return {key: _rebuild(value, records, limits, depth + 1) for key, value in pairs}
