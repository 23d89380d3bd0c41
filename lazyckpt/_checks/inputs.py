"""Turning the arguments of `verify` and `diff` into checkpoints."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from lazyckpt._base.limits import Limits
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._checkpoint.open import open
from lazyckpt._frameworks.bits import dense, record_in_memory
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.names import name_leaves


def as_checkpoint(obj: Any) -> Checkpoint:
    """A checkpoint, a path to one, or any structure of arrays and tensors, those in memory too."""
    if isinstance(obj, Checkpoint):
        return obj
    if isinstance(obj, str | bytes | os.PathLike) or hasattr(obj, "read"):
        return open(obj)
    tensors = name_leaves(obj, Limits(max_tensors=None))
    named = {
        name: tensor if isinstance(tensor, LazyTensor) else LazyTensor(record_in_memory(dense(tensor)), "")
        for name, tensor in tensors.items()
        if not (isinstance(tensor, np.ndarray) and tensor.dtype.hasobject)
    }
    if not named and not (isinstance(obj, Mapping) and not obj):
        raise TypeError(f"expected a checkpoint, a path, or a structure that holds tensors, not {type(obj).__name__}")
    return Checkpoint(named)
