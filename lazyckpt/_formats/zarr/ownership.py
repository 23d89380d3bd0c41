"""Finding the files that belong to the zarr hierarchy in a folder, and may be removed when it is replaced."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

_DOCUMENTS = {3: ("zarr.json",), 2: (".zarray", ".zgroup")}
_BESIDE_VERSION_2 = (".zattrs", ".zmetadata")


def own_files(files: Collection[str], read: Callable[[str], bytes]) -> set[str]:
    """The documents of the nodes that can be reached from the root, and the chunks of the arrays among them.

    A name alone proves nothing: `seeds/42` looks like a chunk, and `run1.zarr/zarr.json` like a node.
    """
    below: dict[str, list[str]] = {}
    for file in files:
        for start in (0, *(slash.end() for slash in re.finditer("/", file))):
            below.setdefault(file[:start], []).append(file[start:])

    def files_of_node(path: str, version: int) -> set[str]:
        inside = set(below.get(path, ()))
        name = next((name for name in _DOCUMENTS[version] if name in inside), None)
        document = {} if name is None else _parsed(read(path + name))
        if name is None or document.get("zarr_format") != version:
            return set()
        found = {path + name}
        if version == 2:
            found |= {path + other for other in _BESIDE_VERSION_2 if other in inside}
        if name == ".zarray" or document.get("node_type") == "array":
            pattern = _chunk_keys(document)
            return found | {path + key for key in inside if pattern and pattern.fullmatch(key)}
        for folder in {file.partition("/")[0] for file in inside if "/" in file}:
            found |= files_of_node(f"{path}{folder}/", version)
        return found

    return files_of_node("", 3) or files_of_node("", 2)


def _parsed(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _chunk_keys(array: dict[str, Any]) -> re.Pattern[str] | None:
    """The pattern of an array's chunk keys, or `None` if its document does not say."""
    try:
        positions = [r"\d+"] * len(array["shape"])
        if array["zarr_format"] == 2:
            separator = array.get("dimension_separator") or "."
        else:
            encoding = array["chunk_key_encoding"]
            is_default = encoding["name"] == "default"
            separator = encoding.get("configuration", {}).get("separator", "/" if is_default else ".")
            if is_default:
                positions.insert(0, "c")
        return re.compile(re.escape(separator).join(positions) or "0")
    except (KeyError, TypeError, AttributeError):
        return None
