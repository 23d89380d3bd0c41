"""Results as torch tensors. This module imports torch, so it is itself imported on demand."""

from typing import Any

import numpy as np
import torch

from lazyckpt._frameworks import torch_native
from lazyckpt._frameworks.base import Framework, Order
from lazyckpt._frameworks.numpy import needs_cast
from lazyckpt._index.dtypes import DType, parse_dtype
from lazyckpt._index.encodings import Quantized
from lazyckpt._index.records import Record
from lazyckpt._index.sparse import Sparse
from lazyckpt._index.values import TorchDevice, TorchSize, TorchValue
from lazyckpt._reading.memory import empty_for
from lazyckpt._reading.plan import Convert, Transfer
from lazyckpt._reading.single import mapped, stored_size
from lazyckpt._reading.view import View

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Torch(Framework):
    def __init__(self, device: Any = None) -> None:
        self.device = torch.device("cpu" if device is None else device)

    def order(self, view: View, dtype: DType | None) -> Order:
        encoding = view.record.encoding
        if isinstance(encoding, Sparse):
            order = torch_native.sparse(view, encoding, dtype, dense_order)
        elif isinstance(encoding, Quantized) and dtype is None:
            order = torch_native.quantized(view, encoding, dense_order)
        else:
            order = dense_order(view, dtype)
        if self.device.type == "cpu":
            return order
        return Order(order.transfers, lambda: order.finish().to(self.device))

    def size(self, view: View, dtype: DType | None) -> int:
        encoding = view.record.encoding
        kept = (isinstance(encoding, Sparse) and view.is_whole) or (isinstance(encoding, Quantized) and not dtype)
        return stored_size(view) if kept else super().size(view, dtype)

    def is_castable_float(self, record: Record) -> bool:
        return super().is_castable_float(record) and not isinstance(record.encoding, Quantized)

    def plain(self, value: Any) -> Any:
        if isinstance(value, TorchDevice):
            return torch.device(str(value))
        if isinstance(value, TorchValue):
            return getattr(torch, value)
        return torch.Size(value) if isinstance(value, TorchSize) else value


def dense_order(view: View, dtype: DType | None) -> Order:
    target = dtype or view.record.dtype
    _check_supported(view, target)
    out = empty_for(view, target.carrier)
    return Order([Transfer.of(view, out, _converter(view, target))], lambda: wrap(out, target))


def order_into(view: View, tensor: torch.Tensor) -> Order:
    if tensor.is_meta:
        raise ValueError(f"the tensor for {view.name!r} is on the meta device and has no memory to fill")
    target = parse_dtype(tensor.dtype)
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if ordinary and tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():
        bits = tensor.detach().view(_INTEGERS.get(target.itemsize, tensor.dtype))
        transfer = Transfer.of(view, bits.numpy().view(target.carrier), _converter(view, target))

        def touched() -> torch.Tensor:
            torch.autograd.graph.increment_version(tensor)  # autograd must learn that it has changed
            return tensor

        return Order([transfer], touched)
    order = dense_order(view, target)

    def copied() -> torch.Tensor:
        with torch.no_grad():
            return tensor.copy_(order.finish())

    return Order(order.transfers, copied)


def map_privately(view: View) -> torch.Tensor | None:
    _check_supported(view, view.record.dtype)
    if any(isinstance(pick, range) and len(pick) > 1 and pick.step < 0 for pick in view.box):
        return None
    array = mapped(view, private=True)
    return None if array is None else wrap(array, view.record.dtype)


def wrap(array: np.ndarray, dtype: DType) -> torch.Tensor:
    """A tensor over an array of the type's carrier."""
    if not array.size:
        return torch.empty(array.shape, dtype=getattr(torch, dtype.name), device="cpu")
    if dtype.in_ml_dtypes or dtype.is_packed:
        return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))
    return torch.from_numpy(array)


def _check_supported(view: View, dtype: DType) -> None:
    if not dtype.in_torch or not hasattr(torch, dtype.name):
        raise TypeError(f"tensor {view.name!r}: torch {torch.__version__} has no {dtype.name}; read it with numpy()")


def _converter(view: View, target: DType) -> Convert | None:
    source = view.record.dtype
    if not needs_cast(view, target):
        return None
    _check_supported(view, source)

    def convert(values: np.ndarray, out: np.ndarray) -> None:
        wrap(out, target).copy_(wrap(values, source))

    return convert
