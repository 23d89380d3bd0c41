"""GPTQ: codes of shape (inputs, outputs), packed along the inputs, whose groups may be scattered."""

import re

from lazyckpt._base.errors import FormatError
from lazyckpt._weights.floats import transposed
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.packing import unpacked
from lazyckpt._weights.scaling import Groups, scaled
from lazyckpt._weights.schemes.gptq_v1 import gptqmodel_version, v1_zero_points
from lazyckpt._weights.stored import QuantizedTensors

#: Kernels, and how the codes were chosen.
_HARMLESS = """act_group_aware backend batch_size block_name_to_quantize cache_block_outputs damp_auto_increment
    damp_percent dataset disable_exllama exllama_config hyb_act lm_head max_input_length model_file_base_name mse
    model_name_or_path model_seqlen module_name_preceding_first_block modules_in_block_to_quantize
    modules_to_not_convert pad_token_id static_groups sym tokenizer true_sequential use_cuda_fp16 use_exllama"""
_BITS = (2, 3, 4, 8)
_FORMATS = ("gptq", "gptq_v2")


class Overrides:
    """GPTQModel's `dynamic`: the settings of the layers whose names match a pattern. The first match counts."""

    def __init__(self, options: OptionReader) -> None:
        patterns = OptionReader(options.take("dynamic", {}), "dynamic").rest()
        try:  # a pattern that starts with "-:" only leaves layers unquantized
            self._rules = [(re.compile(p.removeprefix("+:")), own) for p, own in patterns.items() if p[:2] != "-:"]
        except re.error as error:
            raise FormatError(f"the pattern {error.pattern!r} in dynamic is not valid: {error}") from None

    def of(self, layer: str) -> OptionReader:
        matching = (own for pattern, own in self._rules if pattern.match(layer.removesuffix(".")))
        return OptionReader(next(matching, None) or {}, "its entry in dynamic")


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    usual_bits, usual_size = options.choice("bits", _BITS), options.size("group_size", 128)
    desc_act = options.choice("desc_act", (False, True), True)
    format = options.choice("checkpoint_format", _FORMATS, options.choice("format", _FORMATS, "gptq"))
    options.choice("is_marlin_format", (False,), False)
    options.choice("pack_dtype", ("int32",), "int32")
    overrides, version = Overrides(options), gptqmodel_version(options.take("meta"))
    options.finish(_HARMLESS)
    for layer in stored.stems("qweight"):
        with stored.blame(f"{layer}qweight"):
            own = overrides.of(layer)
            bits, size = own.choice("bits", _BITS, usual_bits), own.size("group_size", usual_size or -1)
            in_order = not own.choice("desc_act", (False, True), desc_act)
            own.finish(_HARMLESS)
            codes = unpacked(stored.take(f"{layer}qweight", "int32"), bits, axis=0)
            words = stored.take(f"{layer}qzeros", "int32")
            zeros = v1_zero_points(words, bits, version) if format == "gptq" else unpacked(words, bits)
            numbers = stored.take_if_there(f"{layer}g_idx") if in_order else stored.take(f"{layer}g_idx")
            groups = Groups(numbers, 0, in_order) if numbers else None
            weight = scaled(codes, stored.take(f"{layer}scales"), (size, 1), stored.dtype, zeros=zeros, groups=groups)
            stored.give(f"{layer}weight", weight if stored.is_conv1d(layer) else transposed(weight), f"{layer}qweight")
