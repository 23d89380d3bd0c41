"""The schemes, by the `quant_method` that a config gives."""

import importlib
from collections.abc import Callable

from lazyckpt._model.config import Config
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.stored import QuantizedTensors

#: Each module has `dequantize(stored, options)`.
SCHEMES = {
    "awq": "awq",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed_tensors",
    "fbgemm_fp8": "fp8",
    "fp8": "fp8",
    "gptq": "gptq",
    "mlx": "mlx",
    "modelopt": "modelopt",
    "modelopt_mixed": "modelopt",
    "mxfp4": "mxfp4",
    "mxfp8": "mxfp8",
}


def scheme(method: str) -> Callable[[QuantizedTensors, OptionReader], None]:
    return importlib.import_module(f"{__package__}.{SCHEMES[method]}").dequantize


def method_of(settings: Config) -> object:
    """The `quant_method`. GPTQModel also calls it `method`. Three writers leave it out, and are known by other keys."""
    if method := settings.get("quant_method") or settings.get("method"):
        return getattr(method, "value", method)
    if "quant_algo" in settings:
        return "modelopt"
    if "load_in_4bit" in settings:
        return "bitsandbytes"
    return "mlx" if {"bits", "group_size"} <= settings.keys() else None
