"""torch's own sparse and quantized tensors, put together from their parts."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from msgspec.structs import replace

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._frameworks.base import ReadTask
from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.quantized import Quantized
from lazyckpt._index.encodings.sparse import Sparse
from lazyckpt._index.view import View

DenseTask = Callable[[View, DType | None], ReadTask]


def _combined(view: View, tasks: list[ReadTask], build: Callable[..., torch.Tensor]) -> ReadTask:
    def finish() -> torch.Tensor:
        with blame(view.record.file, view.name), _checked_by_torch():
            return build(*(task.finish() for task in tasks))

    return ReadTask([copy for task in tasks for copy in task.copies], finish)


@contextmanager
def _checked_by_torch() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "beta", "deprecated"
            yield
    except RuntimeError as error:
        raise FormatError(f"torch refuses it: {error}") from None


def sparse(view: View, encoding: Sparse, dtype: DType | None, dense: DenseTask) -> ReadTask:
    """The whole tensor keeps its layout. A slice is COO, the one layout that fits any shape."""
    if not view.is_whole:
        return _combined(view, [dense(view, dtype)], lambda values: values.to_sparse())
    *indices, values = (View.whole(part, view.name) for part in encoding.parts)

    def build(*parts: torch.Tensor) -> torch.Tensor:
        # An index out of range would have torch write out of bounds later.
        encoding.coordinates([part.numpy() for part in parts[:-1]])
        if encoding.layout == "sparse_coo":
            return torch.sparse_coo_tensor(
                parts[0], parts[1], view.shape, is_coalesced=encoding.coalesced, check_invariants=True, device="cpu"
            )
        layout = getattr(torch, encoding.layout)
        return torch.sparse_compressed_tensor(
            parts[0], parts[1], parts[2], view.shape, layout=layout, check_invariants=False, device="cpu"
        )

    return _combined(view, [*(dense(part, None) for part in indices), dense(values, dtype)], build)


def quantized(view: View, encoding: Quantized, dense: DenseTask) -> ReadTask:
    codes, scales, zeros = encoding.parts
    channels = () if encoding.axis is None else (view.box[encoding.axis],)
    parts = [replace(view, record=codes), *(View.of_box(part, view.name, channels) for part in (scales, zeros))]
    dtype = getattr(torch, encoding.stored_as)

    def build(ints: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        shape = view.shape
        if encoding.axis in view.axes:
            axis = view.axes.index(encoding.axis)
        elif encoding.axis is not None and zero.is_floating_point():
            # One channel is left, and only the per-channel scheme has fractional zero points.
            shape, axis = shape or (1,), 0
            scale, zero = scale.repeat(shape[0]), zero.repeat(shape[0])
        else:
            axis = None
        if axis is None:
            made = torch._empty_affine_quantized(
                shape, scale=float(scale), zero_point=int(zero), dtype=dtype, device="cpu"
            )
        else:
            made = torch._empty_per_channel_affine_quantized(
                shape, scales=scale, zero_points=zero, axis=axis, dtype=dtype, device="cpu"
            )
        data = ints.numpy().reshape(-1).view(np.uint8)
        if encoding.packed_bits:
            data = _pack(data, encoding.packed_bits)
        if data.size:
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(made.untyped_storage()).numpy()[: data.size] = data
        return made

    return _combined(view, [dense(part, None) for part in parts], build)


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    grouped = np.pad(codes, (0, -len(codes) % (8 // bits))).reshape(-1, 8 // bits)
    return np.bitwise_or.reduce(grouped << np.arange(0, 8, bits, dtype=np.uint8), axis=1)
