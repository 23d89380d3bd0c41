"""Where the memory of the caller's tensors is. This module imports torch, so it is itself imported on demand."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from lazyckpt._frameworks.torch.dtensors import is_distributed


def addresses_if_contiguous(tensors: Sequence[torch.Tensor]) -> list[int] | None:
    """The tensors' addresses, if all are plain and contiguous. No Python runs for each."""
    plain = (
        set(map(type, tensors)) <= {torch.Tensor, torch.nn.Parameter}
        and set(map(attrgetter("layout"), tensors)) == {torch.strided}
        and all(map(torch.Tensor.is_contiguous, tensors))
    )
    return list(map(torch.Tensor.data_ptr, tensors)) if plain else None


def memory_of(tensor: Any) -> tuple[int, tuple[int, ...], tuple[int, ...], int]:
    """A tensor's address, shape, byte strides and element size. An opaque tensor counts as one byte at its `id`."""
    if is_distributed(tensor):
        tensor = tensor._local_tensor
    is_open = tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not is_open or not tensor.data_ptr():
        return id(tensor), (), (), 1
    size = tensor.element_size()
    return tensor.data_ptr(), tuple(tensor.shape), tuple([stride * size for stride in tensor.stride()]), size
