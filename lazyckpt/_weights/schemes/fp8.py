"""8-bit floats with a scale for each block, row or tensor; and the 4-bit experts that some such models have."""

import math

from lazyckpt._base.errors import CheckpointError
from lazyckpt._index.records import Record
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.scaling import scaled, scaled_fp4
from lazyckpt._weights.stored import QuantizedTensors

_HARMLESS = """activation_scheme activation_scale_ub dequantize ignored_layers modules_to_convert
    modules_to_not_convert"""


def dequantize(stored: QuantizedTensors, options: OptionReader, usual_block: tuple[int, int] = (128, 128)) -> None:
    block = options.block("weight_block_size", usual_block)
    options.choice("fmt", ("e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"), "e4m3")
    options.choice("scale_fmt", ("float", "ue8m0"), "float")
    options.choice("expert_dtype", ("fp8", "fp4"), "fp8")
    if options.take("kv_cache_scheme"):
        stored.drop_attention_scales()
    options.finish(_HARMLESS)
    for name, codes in stored.records.items():
        is_fp4 = codes.dtype.name in ("int8", "float4_e2m1fn_x2")
        if is_fp4 or codes.dtype.name.startswith(("float8_e4m3", "float8_e5m2")):
            with stored.blame(name):
                if (scales := _scales(stored, name)) is None:
                    continue
                if is_fp4:
                    weight = scaled_fp4(codes, scales, 32, stored.dtype)
                else:
                    weight = scaled(codes, scales, block if _is_grid(codes, scales) else None, stored.dtype)
                stored.give(name, weight, name)


def _scales(stored: QuantizedTensors, name: str) -> Record | None:
    """Take a weight's scales. Whatever their name says, the codes are multiplied by them."""
    names = [f"{name}_scale_inv", f"{name}_scale"]
    if name.endswith(".weight"):
        names += [name.removesuffix("weight") + ending for ending in ("scale", "scale_weight")]
    found = [each for each in names if each in stored.records]
    if len(found) > 1:
        raise CheckpointError(f"it has two scales, {found[0]!r} and {found[1]!r}")
    return stored.take(found[0]) if found else None


def _is_grid(codes: Record, scales: Record) -> bool:
    """Whether there is a scale for each block, and not for each row or for a whole matrix."""
    if len(scales.shape) != len(codes.shape) or math.prod(scales.shape[-2:]) == 1:
        return False
    return any(count not in (1, length) for count, length in zip(scales.shape, codes.shape))
