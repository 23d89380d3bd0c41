"""Text indexes, however an editor saved them."""

import json
from typing import Any

import msgspec

from lazyckpt._errors import FormatError
from lazyckpt._limits import Limits, enforce


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise FormatError(f"the text is not valid {error.encoding} at byte {error.start:,}") from None


def is_json_object(head: bytes) -> bool:
    return decode_text(head, "ignore").lstrip().startswith("{")


def decode_json(data: bytes, schema: Any, what: str) -> Any:
    try:
        return msgspec.json.decode(decode_text(data), type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"not a valid {what}: {error}") from None


def within_depth(metadata: dict[str, Any], limits: Limits) -> dict[str, Any]:
    """Decoded JSON, once it is known not to exceed `max_depth`."""
    level: list[Any] = [metadata]
    depth = 0
    while level:
        depth += 1
        enforce(limits, "max_depth", depth, "the depth of nesting")
        items = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in items if isinstance(item, dict | list)]
    return metadata
