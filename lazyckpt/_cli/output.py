"""Writing results to stdout."""

import json
import math
import sys
from collections.abc import Iterable
from itertools import islice
from typing import Any

from lazyckpt._display.text import brief


def print_lines(lines: Iterable[str]) -> None:
    remaining = iter(lines)
    while batch := list(islice(remaining, 1000)):
        sys.stdout.write("\n".join(batch) + "\n")


def print_json(value: Any) -> None:
    print(json.dumps(_strict(value, 0, {}), allow_nan=False))


def _strict(value: Any, depth: int, seen: dict[int, Any]) -> Any:
    """JSON has no NaN, infinity or complex number: they become "nan", "inf", "-inf" and [real, imag]."""
    if value is None or isinstance(value, str) or (isinstance(value, int) and value.bit_length() <= 256):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, complex):
        return [_strict(value.real, depth, seen), _strict(value.imag, depth, seen)]
    if isinstance(value, tuple) and len(value) <= 64 and all(type(item) is int for item in value):
        return [_strict(item, depth, seen) for item in value]  # a shape, which many tensors may share
    if isinstance(value, dict | list | tuple) and depth < 100 and not (value and id(value) in seen):
        seen[id(value)] = value  # spelling out a shared container each time could take for ever
        if isinstance(value, dict):
            return {k if isinstance(k, str) else brief(k): _strict(v, depth + 1, seen) for k, v in value.items()}
        return [_strict(item, depth + 1, seen) for item in value]
    if hasattr(value, "tolist") and depth < 100:
        return _strict(value.tolist(), depth + 1, seen)
    return brief(value) if isinstance(value, dict | list | tuple | int | set | frozenset) else str(value)
