"""Copies to a device, and the plan for one host buffer that carries them."""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from lazyckpt._engine.copies import Convert
from lazyckpt._engine.gpu.copier import DeviceCopier
from lazyckpt._index.dtypes import DType
from lazyckpt._index.view import View
from lazyckpt._storage.source import Source

#: More tensors than this in a buffer are sent in one copy, and scattered on the device.
FEW = 16


class DeviceCopies(msgspec.Struct, gc=False):
    """Views that differ only in where their records lie, and for each a tensor of its shape to put it in.

    The tensors are alike in type and strides. The values cross as `dtype`, after `convert` if there is one.
    """

    views: Sequence[View]
    targets: Sequence[torch.Tensor]
    copier: DeviceCopier
    dtype: DType
    convert: Convert | None = None

    def only(self, rows: Sequence[int]) -> "DeviceCopies":
        views, targets = [self.views[row] for row in rows], [self.targets[row] for row in rows]
        return DeviceCopies(views, targets, self.copier, self.dtype, self.convert)


class BufferSlot(msgspec.Struct, gc=False):
    """Elements of a buffer, given as `as_strided` takes them, and the tensor that they go to.

    With several targets, the slot has one more axis in front, which runs over them.
    """

    targets: Sequence[torch.Tensor]
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class BufferRead(msgspec.Struct, gc=False):
    """A range of a source, which lands at `start` in a buffer. `name` is that of the first tensor in it."""

    source: Source
    offset: int
    start: int
    length: int
    name: str


class BufferPlan(msgspec.Struct, gc=False):
    """One use of a buffer: `reads` or `gathers` fill its first `size` bytes, and `slots` empty it."""

    copier: DeviceCopier
    size: int = 0
    slots: list[BufferSlot] = []
    reads: list[BufferRead] = []
    #: Views that the host's engine puts together: each with its storage dtype, its start in the buffer, and its cast.
    gathers: list[tuple[View, Any, int, Convert | None]] = []
    #: Bytes that settle a guessed offset: where they start in the buffer, and the memory to keep them in.
    local_headers: list[tuple[int, memoryview]] = []
    #: Whether the buffer is sent in one copy, to be scattered, cast or permuted on an asynchronous device.
    is_staged: bool = False
    #: The views of the buffer that were copied from. They stay until the load ends: freeing one lets go of the GIL,
    #: and torch does not know that they are of pinned memory which a copy may still be reading.
    spent: list[torch.Tensor] = []
