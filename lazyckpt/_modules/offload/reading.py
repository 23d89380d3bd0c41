"""Bringing weights into memory, and knowing a weight's memory again.

One that only passes through is mapped where it can be. Its pages are then used where the disk put them, and the cores
are left to the model: a pass over a cached file takes a third as long as with copies.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from lazyckpt._base.threads import check_cancelled
from lazyckpt._engine import fast_paths
from lazyckpt._engine.gpu import registry
from lazyckpt._frameworks.registry import get_framework
from lazyckpt._frameworks.torch.tensors import wrap
from lazyckpt._index.dtypes import parse_dtype
from lazyckpt._modules.offload.weights import Weight
from lazyckpt._modules.writing import with_class_of
from lazyckpt._tensor import materialize

_CPU = torch.device("cpu")
#: The memory of each weight that is not resident, for as long as any tensor shows it.
_passing: "WeakKeyDictionary[torch.UntypedStorage, Weight]" = WeakKeyDictionary()


def reader_of(weights: Sequence[Weight]) -> Callable[[], list[torch.Tensor]]:
    """Any thread may call the result. A read to a device follows the stream of the thread that calls this."""
    devices = {weight.device for weight in weights}
    made = {device: get_framework("torch", None if device == _CPU else device) for device in devices}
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
            if not weight.is_permanent:
                _passing[values.untyped_storage()] = weight


def read_parts(wanted: Iterable[tuple[Weight, Any]]) -> list[torch.Tensor]:
    """Some rows of each weight, from one plan. A backward pass that needs them reads them again."""
    parts = [weight.part(index) for weight, index in wanted]
    for part in parts:
        part.is_rows = True
    results = reader_of(parts)()
    _passing.update((values.untyped_storage(), part) for part, values in zip(parts, results))
    return results


def passing_weight(tensor: torch.Tensor) -> Weight | None:
    """The weight whose memory the tensor shows, unless that is resident."""
    with torch._C.DisableTorchFunctionSubclass():
        return _passing.get(tensor.untyped_storage()) if torch._C._has_storage(tensor) else None


def record_use(weights: Iterable[Weight]) -> None:
    """Keep their memory from being used again before the current stream is done with it."""
    for weight in weights:
        if weight.device != _CPU and weight.values is not None and (copier := registry.copier_for(weight.device)):
            copier.record_use(weight.values)


def check_unchanged(weights: Iterable[Weight]) -> None:
    """A map shows the file as it is now, and the next pass may come long after its first weights were mapped."""
    for weight in filter(may_be_mapped, weights):
        fast_paths.check_unchanged(weight.view)


def may_be_mapped(weight: Weight) -> bool:
    """The writer of safetensors renames. `torch.save` cuts the file short, which kills the reader of a map."""
    record = weight.view.record
    if weight.is_permanent or weight.is_rows or weight.device != _CPU or record.blob is None:
        return False
    is_cast = parse_dtype(weight.template.dtype).name != record.dtype.name
    return record.blob.source.name.endswith(".safetensors") and not is_cast


def _read(weights: Sequence[Weight], items: materialize.ReadSpec) -> list[torch.Tensor]:
    with torch.inference_mode(False):  # a weight may outlive that mode, and must count its changes
        results = {}
        for row, weight in enumerate(weights):
            check_cancelled()
            if may_be_mapped(weight) and (array := fast_paths.paged_in(weight.view)) is not None:
                results[row] = wrap(array, weight.view.record.dtype)
        if rest := [row for row in range(len(weights)) if row not in results]:
            results.update(zip(rest, materialize.read(items.take(rest), ties=False)))
        return [results[row] for row in range(len(weights))]
