"""NVIDIA's Model Optimizer: NVFP4, and FP8 with a scale for each tensor or row."""

from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.scaling import rescaled, scaled, scaled_fp4
from lazyckpt._weights.stored import QuantizedTensors

_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    is_fp4 = "nvfp4" in options.choice("quant_algo", _ALGORITHMS)
    size = options.choice("group_size", (16,), 16) if is_fp4 else options.take("group_size")
    for key in ("has_zero_point", "pre_quant_scale"):
        options.choice(key, (False,), False)
    if any([options.take("kv_cache_quant_algo"), options.take("kv_cache_scheme")]):
        stored.drop_attention_scales()
    options.finish("config_groups exclude_modules ignore producer")  # the groups repeat what the algorithm says
    for layer in stored.stems("weight_scale"):
        name = f"{layer}weight"
        with stored.blame(f"{name}_scale"):
            if is_fp4:
                scales = rescaled(stored.take(f"{name}_scale", "float8_e4m3fn"), stored.take(f"{name}_scale_2"))
                weight = scaled_fp4(stored.take(name, "uint8"), scales, size, stored.dtype)
            else:
                weight = scaled(stored.take(name, "float8_e4m3fn"), stored.take(f"{name}_scale"), None, stored.dtype)
            stored.give(name, weight, name)
