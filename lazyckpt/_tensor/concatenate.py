"""`lazyckpt.concatenate` and `lazyckpt.stack`."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lazyckpt._index.encodings.tiles import concatenated, stacked
from lazyckpt._index.records import Record
from lazyckpt._index.view import View
from lazyckpt._tensor.given import as_lazy
from lazyckpt._tensor.tensor import LazyTensor, view_of

_NAMED = 3


def concatenate(tensors: Iterable[Any], axis: int = 0) -> LazyTensor:
    """Join tensors of one type along one of their axes. Lazy tensors are not read, and those in memory are copied."""
    return _joined("concatenate", concatenated, tensors, axis)


def stack(tensors: Iterable[Any], axis: int = 0) -> LazyTensor:
    """Join tensors of one type and shape along a new axis. Lazy tensors are not read, and others are copied."""
    return _joined("stack", stacked, tensors, axis)


def _joined(verb: str, join: Callable[[Sequence[View], int], Record], tensors: Iterable[Any], axis: int) -> LazyTensor:
    views = list(map(view_of, as_lazy((f"tensors[{place}]", tensor) for place, tensor in enumerate(tensors))))
    if not views:
        raise ValueError(f"there are no tensors to {verb}")
    # The name may become a part of another's, so it is kept short.
    names = list(dict.fromkeys(view.name[:80] for view in views))
    shown = ", ".join(names[:_NAMED] + ["..."] * (len(names) > _NAMED))
    return LazyTensor(join(views, operator.index(axis)), f"{verb}({shown})")
