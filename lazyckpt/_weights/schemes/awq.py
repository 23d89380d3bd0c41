"""AWQ in its GEMM layout: 4-bit codes of shape (inputs, outputs), packed along the outputs."""

from lazyckpt._base.errors import CheckpointError
from lazyckpt._weights.floats import transposed
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.packing import unpacked
from lazyckpt._weights.scaling import scaled
from lazyckpt._weights.schemes.gptq import Overrides
from lazyckpt._weights.stored import QuantizedTensors

_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
#: Kernels, and how the codes were chosen. transformers writes some of GPTQ's settings for AWQ too.
_HARMLESS = """act_group_aware batch_size block_name_to_quantize cache_block_outputs damp_percent dataset do_fuse
    exllama_config fuse_max_seq_len lm_head max_input_length meta model_seqlen module_name_preceding_first_block
    modules_in_block_to_quantize modules_to_fuse modules_to_not_convert pad_token_id sym tokenizer true_sequential"""


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    options.choice("bits", (4,), options.take("w_bit", 4))
    size = options.size("group_size", options.take("q_group_size", 128))
    for key in ("version", "format", "checkpoint_format"):
        options.choice(key, ("gemm",), "gemm")
    options.choice("zero_point", (True, False), True)  # the layout has zero points even then, which are all 8
    options.choice("desc_act", (False,), False)
    options.choice("pack_dtype", ("int32",), "int32")
    if (backend := options.take("backend")) == "llm-awq":
        raise options.unsupported("backend", backend, "it packs the codes in another way")
    overrides = Overrides(options)
    options.finish(_HARMLESS)
    for layer in stored.stems("qweight"):
        with stored.blame(f"{layer}qweight"):
            own = overrides.of(layer)
            own.choice("bits", (4,), 4)
            block = (own.size("group_size", size or -1), 1)
            own.finish(_HARMLESS)
            codes = unpacked(stored.take(f"{layer}qweight", "int32"), 4, order=_ORDER)
            zeros = unpacked(stored.take(f"{layer}qzeros", "int32"), 4, order=_ORDER)
            weight = scaled(codes, stored.take(f"{layer}scales"), block, stored.dtype, zeros=zeros)
            stored.give(f"{layer}weight", transposed(weight), f"{layer}qweight")
    for layer in stored.stems(".scales"):
        if f"{layer}.qweight" not in stored.records:
            raise CheckpointError(f"'{layer}.scales' divides an activation, which the unquantized model does not do")
