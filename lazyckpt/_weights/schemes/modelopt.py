"""NVIDIA's Model Optimizer: NVFP4, MXFP8 and FP8, for the whole model or layer by layer."""

from collections.abc import Mapping
from typing import Any

from lazyckpt._base.errors import CheckpointError
from lazyckpt._index.records import Record
from lazyckpt._weights.options import OptionReader, by_layer
from lazyckpt._weights.scaling import rescaled, scaled, scaled_fp4
from lazyckpt._weights.stored import QuantizedTensors

#: Each algorithm's group size. `None` is for a scale for each tensor or row.
_ALGORITHMS = {
    "nvfp4": 16,
    "w4a16_nvfp4": 16,
    "mxfp8": 32,
    "fp8_pb_wo": 128,
    "fp8": None,
    "fp8_per_channel_per_token": None,
}
#: The groups repeat what the algorithms say.
_HARMLESS = """config_groups exclude_modules ignore kv_cache_deployment_supported kv_cache_quantized_layers
    kv_cache_schema_version producer"""


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    algorithm = options.choice("quant_algo", (*_ALGORITHMS, "mixed_precision"))
    is_mixed = algorithm == "mixed_precision"
    entries = OptionReader(options.take("quantized_layers", {}), "quantized_layers").rest() if is_mixed else {}
    _check_options(options, algorithm)
    if any([options.take("kv_cache_quant_algo"), options.take("kv_cache_scheme")]):
        stored.drop_attention_scales()
    options.finish(_HARMLESS)
    layers = stored.stems("weight_scale")
    entries = by_layer(entries, {_owner(layer, entries): None for layer in layers}) if is_mixed else {}
    for layer in layers:
        name = f"{layer}weight"
        with stored.blame(f"{name}_scale"):
            own = _algorithm_of(entries.get(_owner(layer, entries))) if is_mixed else algorithm
            stored.give(name, _weight(stored, name, own), name)


def _owner(layer: str, entries: Mapping[str, Any]) -> str:
    """The name under which a layer is listed: its own, or that of the experts of which it is one."""
    name = layer.removesuffix(".")
    before, experts, _ = name.partition(".experts.")
    return f"{before}.experts" if experts and name not in entries and f"{before}.experts" in entries else name


def _algorithm_of(entry: Any) -> str:
    if entry is None:
        raise CheckpointError("the config's quantized_layers does not say how it is quantized")
    options = OptionReader(entry, "its entry in quantized_layers")
    algorithm = options.choice("quant_algo", _ALGORITHMS)
    _check_options(options, algorithm)
    options.finish()
    return algorithm


def _check_options(options: OptionReader, algorithm: str) -> None:
    if size := _ALGORITHMS.get(algorithm):
        options.choice("group_size", (size,), size)
    else:
        options.take("group_size")


def _weight(stored: QuantizedTensors, name: str, algorithm: str) -> Record:
    if "nvfp4" in algorithm:
        scales = rescaled(stored.take(f"{name}_scale", "float8_e4m3fn"), stored.take(f"{name}_scale_2"))
        return scaled_fp4(stored.take(name, "uint8"), scales, 16, stored.dtype)
    block = {"mxfp8": (1, 32), "fp8_pb_wo": (128, 128)}.get(algorithm)
    return scaled(stored.take(name, "float8_e4m3fn"), stored.take(f"{name}_scale"), block, stored.dtype)
