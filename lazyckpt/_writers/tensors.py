"""Arrays, torch tensors and lazy tensors, as one kind of thing to write."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from lazyckpt._api.tensor import LazyTensor
from lazyckpt._frameworks.table import is_torch_tensor
from lazyckpt._index.dtypes import from_numpy, parse_dtype
from lazyckpt._index.names import children, unique
from lazyckpt._index.values import Opaque
from lazyckpt._reading.engine import as_bytes
from lazyckpt._reading.view import blocks
from lazyckpt._sizes import MIB

_CHUNK = 16 * MIB


class Outgoing:
    def __init__(self, value: Any) -> None:
        self._value = value
        self.shape = tuple(value.shape)
        if isinstance(value, LazyTensor):
            self.dtype = value._record.dtype
        else:
            self.dtype = parse_dtype(value.dtype) if is_torch_tensor(value) else from_numpy(value.dtype)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def chunks(self) -> Iterator[memoryview]:
        """The values in C order and little-endian, a bounded part at a time."""
        for block in blocks(self.shape, _CHUNK // self.dtype.itemsize) if self.nbytes else ():
            part = self._value[(*block, ...)]
            if is_torch_tensor(part):
                part = part.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
                part = part.view(sys.modules["torch"].uint8).numpy().view(self.dtype.carrier)
            elif isinstance(part, LazyTensor):
                part = part.numpy(copy=True).view(self.dtype.carrier)
            elif self.dtype.in_ml_dtypes:
                part = part.view(self.dtype.stored)
            yield as_bytes(np.ascontiguousarray(part, self.dtype.carrier.newbyteorder("<"))).data


def flatten(obj: Any) -> dict[str, Outgoing]:
    """The tensors of a structure by name, for formats that hold nothing else."""
    found: dict[str, Outgoing] = {}

    def walk(node: Any, path: tuple[str, ...], walking: set[int]) -> None:
        name = ".".join(path)
        if isinstance(node, LazyTensor | np.ndarray | np.generic) or is_torch_tensor(node):
            found[unique(name, found, {})] = Outgoing(node)
        elif isinstance(node, Opaque) or id(node) in walking or (items := children(node)) is None:
            raise TypeError(f"{name!r} is a {type(node).__name__}, and this format holds only tensors")
        else:
            for label, item in items:
                walk(item, (*path, label), walking | {id(node)})

    walk(obj, (), set())
    return found
