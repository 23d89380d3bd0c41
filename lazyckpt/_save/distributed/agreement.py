"""Checking that a save with `group=` loses nothing by taking from rank 0 all that is not distributed."""

import zlib
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from lazyckpt._distributed.group import Group
from lazyckpt._distributed.identity import Identities
from lazyckpt._frameworks.torch.dtensors import is_distributed
from lazyckpt._save.deferred import arrays_behind
from lazyckpt._save.distributed.parts import HeldPart
from lazyckpt._save.stream import ReadAheadStream
from lazyckpt._save.tensor import GivenTensor
from lazyckpt._tensor.tensor import LazyTensor, view_of
from lazyckpt._tree.nodes import SCALARS, holds_only_scalars
from lazyckpt._tree.walk import walk

_SETS = (set, frozenset)


def check_agreement(obj: Any, tensors: Mapping[str, Any], group: Group) -> None:
    """Raise on all ranks if a plain value or a tensor that is no DTensor differs. All have the same `tensors`' names.

    Lazy tensors are read only if the ranks have them from different places, or compute them from arrays in memory.
    """
    if group.size == 1:
        return
    whole = {name: each for name, each in tensors.items() if not (is_distributed(each) or isinstance(each, HeldPart))}
    identities = Identities()
    first, *others = group.gather("comparing", {name: _origin(each, identities) for name, each in whole.items()})
    alike = {name for name, origin in first.items() if origin and all(each.get(name) == origin for each in others)}
    checksums = _checksums([GivenTensor(name, each) for name, each in whole.items() if name not in alike])
    first, *others = group.gather("comparing values", _plain_values(obj) | checksums)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            name = next(name for name in (*first, *theirs) if first.get(name) != theirs.get(name))
            raise ValueError(
                f"{name!r} differs between rank 0 and rank {rank}, and the checkpoint has room for one value. To keep "
                "rank 0's, broadcast it first; to keep all, gather them into a list, or save a file for each rank"
            )


def _origin(tensor: Any, identities: Identities) -> Any:
    """Where a lazy tensor's values come from, or `None` if only the values can tell."""
    if not isinstance(tensor, LazyTensor) or next(arrays_behind(tensor), None) is not None:
        return None
    view = view_of(tensor)
    files = identities.files_of(view.record)
    return (files, identities.of(view.record), view.name, view.part()) if files else None


def _checksums(tensors: list[GivenTensor]) -> dict[str, Any]:
    checksums = {}
    with closing(ReadAheadStream()) as stream:
        for tensor, chunks in stream(each for each in tensors if not each.record or each.record.has_values):
            checksum = 0
            for chunk in chunks:
                checksum = zlib.crc32(chunk, checksum)
            checksums[tensor.name] = tensor.dtype.name, checksum
    return checksums


def _plain_values(obj: Any) -> dict[str, Any]:
    """The plain values as text, in which NaN equals itself. Sets are sorted, since their order varies by process."""
    values: dict[str, Any] = {}
    for path, node in walk({"": obj}, lambda _, node: not isinstance(node, _SETS) and not holds_only_scalars(node)):
        if isinstance(node, _SETS):
            values[path] = sorted(repr(item) for item in node if type(item) in SCALARS)
        elif type(node) in SCALARS or holds_only_scalars(node) or isinstance(node, np.generic | bytearray):
            values[path] = repr(node)
    return values
