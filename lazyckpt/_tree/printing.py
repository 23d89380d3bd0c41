"""Short text for a person: what came from a file, made harmless, and shapes, counts and bars."""

import math
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from lazyckpt._tree.nodes import TensorLeaf, children
from lazyckpt._tree.values import Opaque


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def clipped(text: str, width: int) -> str:
    text = printable(text[: width + 1])
    return text if len(text) <= width else text[: width - 1] + "…"


def brief(value: Any, depth: int = 2) -> str:
    """Like `repr`, but bounded for any value."""
    kind = value._collection() if isinstance(value, Opaque) else value  # a config shows as its dict or list
    if isinstance(value, Opaque) and kind is None:
        return f"<{clipped(value.name, 60)}>"
    if isinstance(value, TensorLeaf):
        return "<tensor>"
    if isinstance(value, int) and value.bit_length() > 256:
        return "<a huge integer>"
    if isinstance(value, str | bytes | bytearray):
        return clipped(repr(value[:100]), 80)
    items = children(value)
    if items is None:
        try:
            return clipped(str(value), 80)
        except ValueError:  # a range or slice of huge integers
            return f"<{type(value).__name__}>"
    keyed = isinstance(kind, Mapping) or not hasattr(kind, "__len__")
    first = list(islice(items, 7))
    parts = [(f"{clipped(key, 40)}: " if keyed else "") + brief(item, depth - 1) for key, item in first[: depth and 6]]
    inside = ", ".join([*parts, "…"] if len(parts) < len(first) else parts)
    return f"{{{inside}}}" if keyed else f"[{inside}]"


def format_shape(shape: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def full_bar(sizes: Iterable[float | None]) -> float:
    """The size that a full bar stands for: the largest that is finite."""
    return max((size for size in sizes if size and math.isfinite(size)), default=1.0)


def bar(share: float, width: int) -> str:
    full, eighths = divmod(round(share * width * 8), 8)
    return "█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()
