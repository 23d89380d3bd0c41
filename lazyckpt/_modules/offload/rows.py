"""The torch functions that need only some rows of a weight, or can take a block of rows at a time.

Each has the signature of torch's own, with a `Weight` for the placeholder. `NotImplemented` asks for the whole weight.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lazyckpt._modules.offload.gradients import rereading
from lazyckpt._modules.offload.readonly import guarded
from lazyckpt._modules.offload.weights import Weight


def _is_plain_integers(index: Any) -> bool:
    return type(index) is Tensor and index.dtype in (torch.int32, torch.int64) and torch._C._has_storage(index)


def _distinct_rows(weight: Weight, index: Tensor, from_end: bool) -> tuple[Tensor, Tensor]:
    """Each row that the index names, and the index of the same elements among those."""
    numbers, places = np.unique(index.cpu().numpy(), return_inverse=True)
    if not from_end and numbers.size and numbers[0] < 0:
        raise IndexError(f"index {numbers[0]} is out of range for {weight.name!r}")
    return weight.lender.rows(weight, numbers), torch.from_numpy(places.reshape(index.shape)).to(
        index.device, index.dtype
    )


def _getitem(weight: Weight, key: Any) -> Any:
    first, *rest = key if type(key) is tuple and key else (key,)
    if type(first) is list and first and all(type(item) is int for item in first):
        first = torch.tensor(first, device="cpu")
    elif isinstance(first, np.ndarray | np.integer) and first.dtype.kind == "i":
        first = torch.tensor(first, dtype=torch.int64, device="cpu")
    elif type(first) is Tensor and first.dtype == torch.bool and first.shape == weight.template.shape[:1]:
        first = first.nonzero()[:, 0]
    if type(first) is int or (_is_plain_integers(first) and not first.ndim):
        number = range(len(weight.template))[int(first)]
        rows, first = weight.lender.rows(weight, slice(number, number + 1)), 0
    elif type(first) is slice:
        wanted = range(len(weight.template))[first]
        if wanted.step < 0 or len(wanted) == len(weight.template):
            return NotImplemented
        rows, first = weight.lender.rows(weight, slice(wanted.start, wanted.stop, wanted.step)), slice(None)
    elif _is_plain_integers(first):
        rows, first = _distinct_rows(weight, first, from_end=True)
    else:
        return NotImplemented
    return guarded(rows[(first, *rest)])


def _is_first_axis(weight: Weight, dim: Any) -> bool:
    return type(dim) is int and dim in (0, -weight.template.ndim)


def _select(input: Weight, dim: Any, index: Any) -> Any:
    return _getitem(input, index) if _is_first_axis(input, dim) and type(index) is int else NotImplemented


def _narrow(input: Weight, dim: Any, start: Any, length: Any) -> Any:
    if not _is_first_axis(input, dim) or not 0 <= start <= start + length <= len(input.template):
        return NotImplemented
    return _getitem(input, slice(start, start + length))


def _index_select(input: Weight, dim: Any, index: Any, **options: Any) -> Any:
    if not _is_first_axis(input, dim) or not _is_plain_integers(index):
        return NotImplemented
    rows, places = _distinct_rows(input, index, from_end=False)
    return torch.index_select(rows, 0, places, **options)


def _embedding(input: Any, weight: Weight, padding_idx: Any = None, max_norm: Any = None, **_: Any) -> Any:
    """The other options concern only the table's gradient. `max_norm` changes the table."""
    if max_norm is not None or not _is_plain_integers(input):
        return NotImplemented
    rows, places = _distinct_rows(weight, input, from_end=False)
    return functional.embedding(places, rows)


def _embedding_bag(input: Any, weight: Weight, padding_idx: Any = None, **options: Any) -> Any:
    if options.get("max_norm") is not None or not _is_plain_integers(input):
        return NotImplemented
    rows, places = _distinct_rows(weight, input, from_end=False)
    if padding_idx is not None:
        padding = places[input == range(len(weight.template))[padding_idx]]
        padding_idx = int(padding[0]) if len(padding) else None
    with rereading([rows]):
        return functional.embedding_bag(places, rows, padding_idx=padding_idx, **options)


def linear(input: Any, weight: Weight, bias: Any = None) -> Any:
    if weight.template.ndim != 2 or not weight.lender.is_too_large(weight):
        return NotImplemented
    if bias is not None and bias.shape != weight.template.shape[:1]:
        return NotImplemented
    results, start = [], 0
    with weight.lender.blocks(weight) as blocks:
        for block in blocks:
            stop = start + len(block.template)
            product = partial(_product, input, block, None if bias is None else bias[start:stop])
            results.append(weight.lender.run_function([block], product, is_block=True))
            start = stop
    return torch.cat(results, -1)


def _product(input: Tensor, block: Weight, bias: Tensor | None) -> Tensor:
    assert block.values is not None
    return functional.linear(input, block.values, bias)


#: For each function, the position and the keyword of the weight, and what takes the function's place.
BY_ROWS: dict[Any, tuple[int, str, Callable[..., Any]]] = {
    Tensor.__getitem__: (0, "self", _getitem),
    functional.embedding: (1, "weight", _embedding),
    functional.embedding_bag: (1, "weight", _embedding_bag),
    functional.linear: (1, "weight", linear),
    **{owner.select: (0, "input", _select) for owner in (torch, Tensor)},
    **{owner.narrow: (0, "input", _narrow) for owner in (torch, Tensor)},
    **{owner.index_select: (0, "input", _index_select) for owner in (torch, Tensor)},
}
