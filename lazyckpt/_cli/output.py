"""Writing results to stdout, and errors to stderr."""

import json
import math
import sys
from collections.abc import Iterable
from typing import Any

from lazyckpt._base.errors import CheckpointError
from lazyckpt._tree.printing import brief, printable

COULD_NOT_RUN = 2  # an exit status
#: What bad input or a missing extra raises. The message says enough, without a traceback.
EXPECTED_ERRORS = (CheckpointError, OSError, LookupError, ValueError, TypeError, ImportError, MemoryError)

_USUAL_COLUMN = 64

# Metadata comes from the file, and a hostile one must not make the output endless. Beyond these, a value is summarised.
_MAX_DEPTH = 100
_MAX_INT_BITS = 256
_MAX_AXES = 64  # numpy's limit


def column_width(cells: Iterable[str]) -> int:
    """A width that fits all cells but outliers, so that one long name does not push every row aside."""
    lengths = sorted(map(len, cells)) or [0]
    most = min(max(_USUAL_COLUMN, 2 * lengths[len(lengths) // 2]), 2 * _USUAL_COLUMN)
    return max((length for length in lengths if length <= most), default=0)


def print_error(error: Exception) -> None:
    print(f"lazyckpt: {printable(message_of(error))}", file=sys.stderr)


def message_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)


def print_json(value: Any) -> None:
    print(json.dumps(_as_json(value, 0, {}), allow_nan=False))


def _as_json(value: Any, depth: int, seen: dict[int, Any]) -> Any:
    """JSON has no NaN, infinity or complex number: they become "nan", "inf", "-inf" and [real, imag]."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):
        return value if value.bit_length() <= _MAX_INT_BITS else brief(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, complex):
        return [_as_json(part, depth, seen) for part in (value.real, value.imag)]
    if _is_shape(value):  # written out each time, though many tensors may share one
        return [_as_json(length, depth, seen) for length in value]
    if isinstance(value, dict | list | tuple):
        return _container_as_json(value, depth, seen)
    if isinstance(value, set | frozenset):
        return brief(value)
    if hasattr(value, "tolist") and depth < _MAX_DEPTH:
        return _as_json(value.tolist(), depth + 1, seen)
    return str(value)


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) <= _MAX_AXES and all(type(item) is int for item in value)


def _container_as_json(container: dict | list | tuple, depth: int, seen: dict[int, Any]) -> Any:
    """A container is written out only the first time it is met, since shared ones can multiply without end."""
    if depth >= _MAX_DEPTH or (container and id(container) in seen):
        return brief(container)
    seen[id(container)] = container  # kept alive, so that no other object gets its id
    if not isinstance(container, dict):
        return [_as_json(item, depth + 1, seen) for item in container]
    return {
        key if isinstance(key, str) else brief(key): _as_json(item, depth + 1, seen) for key, item in container.items()
    }
