"""Text in an index, however an editor saved it."""

import json
from typing import Any

import msgspec

from lazyckpt._base.errors import FormatError
from lazyckpt._base.limits import Limits
from lazyckpt._tree.copying import Rebuilder


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise FormatError(f"the text is not valid {error.encoding} at byte {error.start:,}") from None


def text_or_bytes(data: bytes) -> str | bytes:
    """Decode UTF-8 and leave other bytes alone, for a type that holds both, as Python 2's str did."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def is_json_object(head: bytes) -> bool:
    return decode_text(head, "ignore").lstrip().startswith("{")


def decode_json(data: bytes, schema: Any, what: str) -> Any:
    """Parse JSON in any Unicode encoding, with the `NaN` and `Infinity` that Python writes, and check its schema."""
    try:
        return msgspec.convert(json.loads(data), schema)
    except json.JSONDecodeError as error:
        raise invalid_json(what, error.msg, error.doc, error.pos) from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise FormatError(f"not a valid {what}: {error}") from None


def invalid_json(what: str, cause: str, text: str, position: int) -> FormatError:
    """The error for a mistake of syntax, which quotes the text around it."""
    line, near = text.count("\n", 0, position) + 1, " ".join(text[max(0, position - 12) : position + 12].split())
    cause = f"{cause.removesuffix(' at')} in line {line:,}, near {near!r}" if text.strip() else "it is empty"
    return FormatError(f"not a valid {what}: {cause}")


def within_depth(metadata: dict[str, Any], limits: Limits) -> dict[str, Any]:
    """Return decoded JSON, or raise if it exceeds `max_depth`."""
    return Rebuilder(lambda leaf: leaf, limits=limits)(metadata) if metadata else {}
