"""`lazyckpt.concatenate` and `lazyckpt.stack`."""

import operator
from collections.abc import Callable, Iterable, Sequence

from lazyckpt._index.encodings.tiles import concatenated, stacked
from lazyckpt._index.records import Record
from lazyckpt._index.view import View
from lazyckpt._tensor.tensor import LazyTensor, view_of

_NAMED = 3


def concatenate(tensors: Iterable[LazyTensor], axis: int = 0) -> LazyTensor:
    """Lazy tensors of one type, from any files, joined along one of their axes. Nothing is read."""
    return _joined("concatenate", concatenated, tensors, axis)


def stack(tensors: Iterable[LazyTensor], axis: int = 0) -> LazyTensor:
    """Lazy tensors of one type and shape, from any files, joined along a new axis. Nothing is read."""
    return _joined("stack", stacked, tensors, axis)


def _joined(
    verb: str, join: Callable[[Sequence[View], int], Record], tensors: Iterable[LazyTensor], axis: int
) -> LazyTensor:
    views = []
    for tensor in tensors:
        if not isinstance(tensor, LazyTensor):
            raise TypeError(f"{verb} joins lazy tensors, not a {type(tensor).__name__}; see lazyckpt.defer")
        views.append(view_of(tensor))
    if not views:
        raise ValueError(f"there are no tensors to {verb}")
    # The name may become a part of another's, so it is kept short.
    names = list(dict.fromkeys(view.name[:80] for view in views))
    shown = ", ".join(names[:_NAMED] + ["..."] * (len(names) > _NAMED))
    return LazyTensor(join(views, operator.index(axis)), f"{verb}({shown})")
