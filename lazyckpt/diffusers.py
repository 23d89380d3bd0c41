"""diffusers' `from_pretrained`, for every format and source."""

from typing import Any as _Any

from lazyckpt._base.errors import require as _require

__all__ = ["from_pretrained"]


def from_pretrained(
    cls: _Any,
    source: _Any,
    *,
    offload: int | str | None = None,
    dequantize: bool = False,
    lora: _Any = None,
    lora_scale: float = 1.0,
    copy: bool = True,
    **options: _Any,
) -> _Any:
    """Load what `cls.from_pretrained` would, with no copy of the weights on disk.

    `cls` is a pipeline, model or scheduler class of diffusers, Auto or concrete. `source` is whatever `lazyckpt.open`
    takes, or a `Checkpoint`. A single file in its original layout needs `config`, the folder of the same model or
    pipeline in diffusers' layout. Without `trust_remote_code=True`, classes come from diffusers and transformers alone.

    `offload` is one memory budget for all the components, whose weights are then read as they run. `dequantize` gives
    the unquantized model of a quantized checkpoint, and `lora` is then merged in, times `lora_scale`. With `copy=False`
    the weights are maps of a local file where they can be. `options` are those of `lazyckpt.open` and of
    `cls.from_pretrained`.
    """
    _require("diffusers", "diffusers")
    _require("transformers", "diffusers")
    from lazyckpt._integrations.diffusers.loading import load

    return load(cls, source, offload, dequantize, lora, lora_scale, copy, options)
