"""Text in an index, however an editor saved it."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from lazyckpt._base.errors import FormatError
from lazyckpt._base.limits import Limits
from lazyckpt._tree.copying import Rebuilder


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise FormatError(f"the text is not valid {error.encoding} at byte {error.start:,}") from None


def text_or_bytes(data: bytes) -> str | bytes:
    """For a type that serves for both, as Python 2's str did."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def is_json_object(head: bytes) -> bool:
    return decode_text(head, "ignore").lstrip().startswith("{")


def decode_json(data: bytes, schema: Any, what: str, python_floats: bool = True) -> Any:
    """With `python_floats` it may have the `NaN` and `Infinity` that Python's `json` writes."""
    text = decode_text(data)
    if not text or text.isspace():
        raise FormatError(f"not a valid {what}: it is empty")
    try:
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        cause = str(error)
    if position := re.search(r" \(byte (\d+)\)$", cause):
        utf8, at = text.encode(errors="replace"), int(position[1])
        line, near = utf8.count(b"\n", 0, at) + 1, utf8[max(0, at - 12) : at + 12].decode(errors="ignore")
        if python_floats and re.search("NaN|Infinity", near):
            with suppress(ValueError, RecursionError, msgspec.ValidationError):
                return msgspec.convert(json.loads(text), schema)
        cause = f"{cause[: position.start()]} in line {line:,}, near {' '.join(near.split())!r}"
    raise FormatError(f"not a valid {what}: {cause}")


def within_depth(metadata: dict[str, Any], limits: Limits) -> dict[str, Any]:
    """Decoded JSON, once it is known not to exceed `max_depth`."""
    return Rebuilder(lambda leaf: leaf, limits=limits)(metadata) if metadata else {}
