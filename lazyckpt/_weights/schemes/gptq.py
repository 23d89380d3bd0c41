"""GPTQ: codes of shape (inputs, outputs), packed along the inputs, whose groups may be scattered."""

from lazyckpt._weights.floats import transposed
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.packing import unpacked
from lazyckpt._weights.scaling import Groups, scaled
from lazyckpt._weights.stored import QuantizedTensors

#: Kernels, and how the codes were chosen.
_HARMLESS = """act_group_aware backend batch_size block_name_to_quantize cache_block_outputs damp_auto_increment
    damp_percent dataset disable_exllama exllama_config lm_head max_input_length meta model_file_base_name
    model_name_or_path model_seqlen module_name_preceding_first_block modules_in_block_to_quantize
    modules_to_not_convert pad_token_id static_groups sym tokenizer true_sequential use_cuda_fp16 use_exllama"""
_FORMATS = ("gptq", "gptq_v2")


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    bits, size = options.choice("bits", (2, 3, 4, 8)), options.size("group_size", 128)
    in_order = not options.choice("desc_act", (False, True), True)
    format = options.choice("checkpoint_format", _FORMATS, options.choice("format", _FORMATS, "gptq"))
    options.choice("is_marlin_format", (False,), False)
    options.choice("pack_dtype", ("int32",), "int32")
    overrides = OptionReader(options.take("dynamic", {}), "dynamic").rest()
    if any(not pattern.startswith("-:") for pattern in overrides):  # those only leave layers out
        raise options.unsupported("dynamic", overrides, "it gives some layers settings of their own")
    options.finish(_HARMLESS)
    for layer in stored.stems("qweight"):
        with stored.blame(f"{layer}qweight"):
            codes = unpacked(stored.take(f"{layer}qweight", "int32"), bits, axis=0)
            # The first version stores each zero point less one.
            zeros = unpacked(stored.take(f"{layer}qzeros", "int32"), bits, plus=int(format == "gptq"))
            numbers = stored.take_if_there(f"{layer}g_idx") if in_order else stored.take(f"{layer}g_idx")
            groups = Groups(numbers, 0, in_order) if numbers else None
            weight = scaled(codes, stored.take(f"{layer}scales"), (size, 1), stored.dtype, zeros=zeros, groups=groups)
            stored.give(f"{layer}weight", weight if stored.is_conv1d(layer) else transposed(weight), f"{layer}qweight")
