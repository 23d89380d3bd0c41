"""Bringing weights into memory.

One that only passes through is mapped where it can be. Its pages are then used where the disk put them, and the cores
are left to the model: a pass over a cached file takes a third as long as with copies.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from lazyckpt._base.threads import check_cancelled
from lazyckpt._engine import fast_paths
from lazyckpt._frameworks.registry import get_framework
from lazyckpt._frameworks.torch.tensors import wrap
from lazyckpt._index.dtypes import parse_dtype
from lazyckpt._modules.offload.weights import Weight
from lazyckpt._modules.writing import with_class_of
from lazyckpt._tensor import materialize


def reader_of(weights: Sequence[Weight]) -> Callable[[], list[torch.Tensor]]:
    """Any thread may call the result. A read to a device follows the stream of the thread that calls this."""
    devices = {weight.device for weight in weights}
    made = {device: get_framework("torch", None if device.type == "cpu" else device) for device in devices}
    items = materialize.ReadSpec(
        [weight.view for weight in weights],
        [parse_dtype(weight.template.dtype) for weight in weights],
        [made[weight.device] for weight in weights],
    )
    return partial(_read, weights, items)


def keep(weights: Sequence[Weight], results: list[torch.Tensor]) -> None:
    with torch.inference_mode(False):
        for weight, values in zip(weights, results):
            weight.values = with_class_of(weight.template, values)


def check_unchanged(weights: Sequence[Weight]) -> None:
    """A map shows the file as it is now, and the next pass may come long after its first weights were mapped."""
    for weight in filter(_may_be_mapped, weights):
        fast_paths.check_unchanged(weight.view)


def _read(weights: Sequence[Weight], items: materialize.ReadSpec) -> list[torch.Tensor]:
    with torch.inference_mode(False):  # a weight may outlive that mode, and must count its changes
        results = {}
        for row, weight in enumerate(weights):
            check_cancelled()
            if _may_be_mapped(weight) and (array := fast_paths.paged_in(weight.view)) is not None:
                results[row] = wrap(array, weight.view.record.dtype)
        if rest := [row for row in range(len(weights)) if row not in results]:
            results.update(zip(rest, materialize.read(items.take(rest), ties=False)))
        return [results[row] for row in range(len(weights))]


def _may_be_mapped(weight: Weight) -> bool:
    is_cast = parse_dtype(weight.template.dtype).name != weight.view.record.dtype.name
    return not weight.is_resident and weight.device.type == "cpu" and not is_cast
