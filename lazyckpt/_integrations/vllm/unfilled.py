"""Checking that a load fills all of a model's parameters.

vLLM's own check passes over linear layers and quantized models, and takes one expert or shard for the whole.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module, Parameter
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.default_loader import _CONFIG_BUILT_PARAMS

from lazyckpt._base.errors import CheckpointError
from lazyckpt._integrations.vllm.copies import DeferredCopies, storage_of
from lazyckpt._integrations.vllm.weights import ModelWeights

#: Each parameter by name, and the memory that it had before the load.
Before = Mapping[str, tuple[Parameter, torch.Tensor]]


def check_filled(
    model: Module, weights: ModelWeights, before: Before, copies: DeferredCopies, reported: set[str] | None
) -> None:
    """`reported` has the names that the model says it has loaded, if it says."""
    config = weights.model_config
    if copies.widened and config.quantization is None:
        raise CheckpointError(f'{copies.widened!r} is quantized, and the model is not; pass "dequantize": true')
    if not weights.settings.enable_weights_track:
        return
    unfilled = []
    for name, share in _shares(model, before, copies, reported):
        if share or config.runner_type != "draft":  # a draft is given some of the target's layers later
            unfilled.append(f"{name!r} (only {share:.0%} of it is filled)" if share else repr(name))
    if unfilled:
        raise CheckpointError(f"it does not fill these parameters of the model: {', '.join(unfilled[:5])}")


def _shares(
    model: Module, before: Before, copies: DeferredCopies, reported: set[str] | None
) -> Iterator[tuple[str, float]]:
    """The parameters that lack values, each with the share of it that has them."""
    after = dict(model.named_parameters(remove_duplicate=False))
    for name, (parameter, memory) in before.items():
        is_replaced = name not in after or storage_of(after[name]) != storage_of(memory)
        if is_replaced or storage_of(memory) is None or not memory.numel() or _is_optional(model, name, memory):
            continue
        if written := copies.bytes_written(memory):
            needed = getattr(parameter, "weight_loader_numel", memory.numel()) * memory.element_size()
            if written < needed and _is_written_whole(parameter):
                yield name, written / needed
        elif hasattr(parameter, "weight_loader") if reported is None else name not in reported:
            yield name, 0


def _is_optional(model: Module, name: str, memory: torch.Tensor) -> bool:
    """Whether vLLM has a default for the parameter, or computes it, as it does the scales of online quantization."""
    path, _, attribute = name.rpartition(".")
    method: Any = getattr(model.get_submodule(path), "quant_method", None)
    is_computed = getattr(method, "uses_meta_device", False) and (not memory.is_meta or "scale" in attribute)
    return is_computed or isinstance(method, BaseKVCacheMethod) or attribute in _CONFIG_BUILT_PARAMS


def _is_written_whole(parameter: Parameter) -> bool:
    """Sharded weights and stacks of experts are, unless they are padded. One scale may stand for a row of them."""
    is_padded = getattr(parameter, "fill_on_reload", False) and not hasattr(parameter, "weight_loader_numel")
    return not is_padded and (parameter.ndim > 2 or hasattr(parameter, "output_dim") or hasattr(parameter, "input_dim"))
