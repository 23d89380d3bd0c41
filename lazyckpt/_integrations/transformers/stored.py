"""The values of the state dict that transformers is given. It treats them as it does safetensors' slices."""

from concurrent.futures import Executor
from functools import partial
from typing import Any

import torch

from lazyckpt._modules.unread import Unread
from lazyckpt._tensor.tensor import LazyTensor, record_of


class LazySlice:
    """Indexing gives a new unread tensor each time, so that the state dict never holds values."""

    def __init__(self, lazy: LazyTensor) -> None:
        self.lazy = lazy
        self.shape = torch.Size(lazy.shape)
        self.dtype: torch.dtype = getattr(torch, record_of(lazy).dtype.name)
        self.is_wanted = False

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, key: Any) -> Any:
        self.is_wanted = True
        return Unread(self.lazy[key])


class ReadOnDemand(LazySlice):
    """A slice that is read when transformers sends it to its device, for code that needs a real tensor.

    transformers asks from several threads. `queue` keeps their reads in its order, which read-ahead can then follow.
    """

    def __init__(self, lazy: LazyTensor, queue: Executor) -> None:
        super().__init__(lazy)
        self._queue = queue

    def __getitem__(self, key: Any) -> Any:
        self.is_wanted = True
        return self if key is ... else self.lazy[key]

    def to(self, device: Any = None, dtype: Any = None) -> torch.Tensor:
        return self._queue.submit(partial(self.lazy.to, device=device, dtype=dtype)).result()
