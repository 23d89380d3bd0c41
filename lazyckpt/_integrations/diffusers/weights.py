"""A model's checkpoint as plain floats, and its passage through diffusers' converters as unread tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from lazyckpt._base.errors import CheckpointError
from lazyckpt._checkpoint.checkpoint import Checkpoint, model_of
from lazyckpt._index.cast_rule import is_wide_float
from lazyckpt._model.config import Config, quantization_of
from lazyckpt._modules.unread import Unread
from lazyckpt._weights.leftovers import quantized_part
from lazyckpt._weights.schemes import comfy


def unquantized(weights: Checkpoint, config: Config, dequantize: bool, dtype: torch.dtype) -> Checkpoint:
    """Dequantize the weights if they need it, or raise if that was not asked for."""
    if (sign := _sign_of_quantization(weights, config)) is None:
        return weights
    if not dequantize:
        raise CheckpointError(
            f"it is quantized, as {sign} shows; pass dequantize=True, or load this model with diffusers itself"
        )
    return weights.dequantize(dtype, config=config if quantization_of(config) else None)


def _sign_of_quantization(weights: Checkpoint, config: Config) -> str | None:
    """8-bit floats with nothing beside them that could be a scale are not quantized: diffusers just casts them."""
    if quantization_of(config):
        return "its quantization_config"
    model = model_of(weights)
    if comfy.is_marked(model):
        return "ComfyUI's mark"
    narrow = {
        name for name, record in model.records.items() if record.dtype.is_float and not is_wide_float(record.dtype)
    }
    others = {name: record for name, record in model.records.items() if name not in narrow}
    scales = (name for name in others if not name.endswith(".bias") and f"{name.rpartition('.')[0]}.weight" in narrow)
    name = quantized_part(others) or next(scales, None)
    return None if name is None else repr(name)


def as_lazy(state: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `as_unread`. A tensor that a converter has computed with stays real."""

    def lazy(tensor: Any) -> Any:
        if not isinstance(tensor, Unread):
            return tensor
        if tensor.is_read:
            return tensor.read()
        return tensor.lazy if tensor.cast is None else tensor.lazy.astype(tensor.dtype)

    return {name: lazy(tensor) for name, tensor in state.items()}
