"""The options of a call that say how each model is loaded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lazyckpt._frameworks.torch.tensors import parse_device
from lazyckpt._index.cast_rule import is_wide_float
from lazyckpt._index.dtypes import parse_dtype
from lazyckpt._modules.offload.sharing import SharedBudget

_INSTEAD = {
    "quantization_config": "load that component with diffusers, and pass it to the pipeline",
    "max_memory": "pass offload= a budget",
    "offload_folder": "pass offload= a budget, which writes nothing",
    "original_config": "pass config= a folder in diffusers' layout",
    **dict.fromkeys(("use_flashpack", "use_onnx", "load_connected_pipeline"), "use diffusers' own from_pretrained"),
}


class ModelOptions(NamedTuple):
    offload: int | SharedBudget | None
    dequantize: bool
    copy: bool
    #: For a pipeline, it may be a mapping from the names of components, and "default".
    dtype: Any
    device: torch.device | None
    variant: str | None
    use_safetensors: bool | None
    progress: bool
    is_trusted: bool

    def for_component(self, name: str) -> "ModelOptions":
        if not isinstance(self.dtype, Mapping):
            return self
        return self._replace(dtype=self.dtype.get(name, self.dtype.get("default", torch.float32)))


def take_model_options(options: dict[str, Any], offload: int | None, dequantize: bool, copy: bool) -> ModelOptions:
    """Remove these options from the caller's, and check them."""
    for name, advice in _INSTEAD.items():
        if options.pop(name, None):
            raise TypeError(f"{name}= is not supported; {advice}")
    options.pop("low_cpu_mem_usage", None)  # which it always is
    dtype, old_name = options.pop("dtype", None), options.pop("torch_dtype", None)
    if dtype is not None and old_name is not None:
        raise TypeError("pass dtype= or torch_dtype=, and not both")
    dtype = old_name if dtype is None else dtype
    return ModelOptions(
        offload,
        dequantize,
        copy,
        {name: _float(each) for name, each in dtype.items()} if isinstance(dtype, Mapping) else _float(dtype),
        _device(options.pop("device_map", None)),
        options.pop("variant", None),
        options.pop("use_safetensors", None),
        options.pop("progress", False),
        bool(options.pop("trust_remote_code", False)),
    )


def _float(dtype: Any) -> torch.dtype | None:
    if dtype is None:
        return None
    if not is_wide_float(parsed := parse_dtype(dtype)):
        raise ValueError(f"dtype must be bfloat16, float16, float32 or float64, and not {parsed.name}")
    return getattr(torch, parsed.name)


def _device(device_map: Any) -> torch.device | None:
    if isinstance(device_map, Mapping) and device_map.keys() == {""}:
        device_map = device_map[""]
    if isinstance(device_map, Mapping) or device_map in ("auto", "balanced", "balanced_low_0", "sequential", "disk"):
        raise ValueError("device_map must name one device, such as 'cuda'; for a model that does not fit, add offload=")
    return None if device_map is None else parse_device(device_map)
