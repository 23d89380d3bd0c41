"""compressed-tensors, which llm-compressor writes: integers of 1 to 8 bits, FP8, NVFP4 and the MX formats."""

import re
from typing import NamedTuple

from lazyckpt._base.errors import CheckpointError, FormatError
from lazyckpt._index.records import Record, Shape, checked_shape
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.packing import unpacked
from lazyckpt._weights.scaling import Block, Groups, rescaled, scaled, scaled_fp4
from lazyckpt._weights.stored import QuantizedTensors

_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    *("mixed-precision", "dense"),  # each group has its own; only activations are quantized
)


class _GroupSettings(NamedTuple):
    is_float: bool
    bits: int
    symmetric: bool
    block: Block | None  # `None` for one scale in all, or for each expert


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    options.choice("format", _FORMATS, "dense")
    OptionReader(options.take("sparsity_config", {}), "sparsity_config").choice("format", ("dense",), "dense")
    has_attention_scales = bool(options.take("kv_cache_scheme"))
    groups: list[tuple[list[str], _GroupSettings]] = []
    for name, group in OptionReader(options.take("config_groups", {}), "config_groups").rest().items():
        own = OptionReader(group, f"the config group {name}")
        own.choice("format", _FORMATS, "dense")
        targets, weights = own.take("targets", []), own.take("weights")
        own.finish("input_activations output_activations")
        if weights:
            groups.append((list(map(str, targets)), _settings(OptionReader(weights, f"the config group {name}"))))
        else:
            has_attention_scales = True
    options.finish("global_compression_ratio ignore quantization_status version")
    if has_attention_scales:
        stored.drop_attention_scales()
    shape_names = [f"{layer}weight_shape" for layer in stored.stems("weight_shape")]
    shapes = {name: array.tolist() for name, array in zip(shape_names, stored.read(shape_names))}
    for layer in stored.stems("weight_scale"):
        name = f"{layer}weight"
        with stored.blame(f"{name}_scale"):
            shape = checked_shape(shapes[f"{name}_shape"]) if f"{name}_shape" in shapes else None
            weight = _only_fit(stored, name, shape, _candidates(layer.removesuffix("."), groups))
            stored.give(name, weight, f"{name}_packed" if f"{name}_packed" in stored.records else name)


def _settings(options: OptionReader) -> _GroupSettings:
    is_float = options.choice("type", ("int", "float"), "int") == "float"
    bits = options.choice("num_bits", (4, 8) if is_float else range(1, 9), 8)
    strategy = options.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"))
    block: Block | None = None
    if strategy == "block":
        block = options.block("block_structure")
    elif strategy != "tensor":
        block = (None if strategy == "channel" else options.size("group_size"),)
    symmetric = options.choice("symmetric", (True,) if is_float else (True, False), True)
    options.choice("dynamic", (False,), False)
    options.finish("actorder block_structure group_size observer observer_kwargs scale_dtype zp_dtype")
    return _GroupSettings(is_float, bits, symmetric, block)


def _candidates(layer: str, groups: list[tuple[list[str], _GroupSettings]]) -> list[_GroupSettings]:
    """A target is a layer's name, a regular expression, or a class, which a file does not record."""
    try:
        named = [own for targets, own in groups if layer in targets] or [
            own
            for targets, own in groups
            if any(target.startswith("re:") and re.match(target[3:], layer) for target in targets)
        ]
    except re.error as error:
        raise FormatError(f"the config's target {error.pattern!r} is not a regular expression: {error}") from None
    by_class = [own for targets, own in groups if any(target.isidentifier() for target in targets)]
    return list(dict.fromkeys(named or by_class or [own for _, own in groups]))


def _only_fit(stored: QuantizedTensors, name: str, shape: Shape | None, candidates: list[_GroupSettings]) -> Record:
    weights = []
    failure = CheckpointError("no group in the config quantizes weights")
    for settings in candidates:
        try:
            weights.append(_weight(stored, name, shape, settings))
        except CheckpointError as error:
            failure = error
    if len(weights) > 1:
        raise CheckpointError("several groups in the config fit it, and their targets do not say which is its own")
    if not weights:
        raise failure
    return weights[0]


def _weight(stored: QuantizedTensors, name: str, shape: Shape | None, settings: _GroupSettings) -> Record:
    scales, block = stored.take(f"{name}_scale"), settings.block
    if settings.is_float and settings.bits == 4:
        if not block or len(block) != 1 or block[0] is None:
            raise CheckpointError("4-bit floats are supported only in groups")
        if scales.dtype.name == "float8_e4m3fn":
            scales = rescaled(scales, stored.take(f"{name}_global_scale"), divides=True)
        return scaled_fp4(stored.take(f"{name}_packed", "uint8"), scales, block[0], stored.dtype)
    # Symmetric weights have no zero points, or some that are all zero.
    zeros = stored.take_if_there(f"{name}_zero_point") if settings.symmetric else stored.take(f"{name}_zero_point")
    if f"{name}_packed" in stored.records and not settings.is_float:
        words = stored.take(f"{name}_packed", "int32")
        if not shape or shape[:-1] != words.shape[:-1]:
            raise FormatError(f"it needs '{name}_shape', with a shape that fits the codes")
        codes = unpacked(words, settings.bits, length=shape[-1], signed=True)
        if zeros and zeros.dtype.name == "int32" and len(zeros.shape) == len(shape) > 1:  # packed along the rows
            zeros = unpacked(zeros, settings.bits, axis=-2, length=shape[-2], signed=True)
    else:
        codes = stored.take(name, *(("float8_e4m3fn", "float8_e5m2") if settings.is_float else ("int8",)))
    numbers = stored.take_if_there(f"{name}_g_idx")
    groups = Groups(numbers, len(codes.shape) - 1, in_order=False) if numbers else None
    return scaled(codes, scales, block, stored.dtype, zeros=zeros, groups=groups)
