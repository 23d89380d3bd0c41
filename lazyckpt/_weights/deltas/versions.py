"""The version numbers that put deltas in order. A delta leads from its base's version to its own."""

import re
from typing import Any

from lazyckpt._base.errors import FormatError

_FOLDER = re.compile(r"(?:^|[/\\])weight_v([0-9]{1,18})[/\\]?(?:(?<=[/\\])[^/\\]+\.(?:safetensors|json))?\Z")
_SPARSE_PATCH = re.compile(r"(?:^|[/\\])patch-([0-9]{1,18})\.safetensors(?:\?.*)?\Z")


def version_of_folder(path: str) -> int | None:
    """The version in the name of a folder such as `weight_v000007`, given that folder or a checkpoint's file in it."""
    match = _FOLDER.search(path)
    return int(match[1]) if match else None


def version_of_sparse_patch(path: str) -> int | None:
    """A sparse patch has its version only in its name."""
    match = _SPARSE_PATCH.search(path)
    return int(match[1]) if match else None


def parse_version(value: Any, field: str) -> int:
    if type(value) not in (str, int) or not re.fullmatch(r"[0-9]{1,18}", str(value)):
        raise FormatError(f"its {field} is {value!r:.40}, and not a number")
    return int(value)
