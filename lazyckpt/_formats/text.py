"""Text indexes, however an editor saved them."""

import json
from typing import Any

import msgspec

from lazyckpt._errors import FormatError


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
