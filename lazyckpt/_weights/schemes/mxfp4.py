"""The experts of gpt-oss: 4-bit floats in blocks of 32, each with a power of two for its scale."""

from lazyckpt._base.errors import FormatError
from lazyckpt._index.encodings.reshape import reshaped
from lazyckpt._weights.floats import transposed
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.scaling import scaled_fp4
from lazyckpt._weights.stored import QuantizedTensors


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    options.finish("dequantize modules_to_not_convert")
    for name in stored.stems("_blocks"):
        with stored.blame(f"{name}_blocks"):
            blocks = stored.take(f"{name}_blocks", "uint8")
            if len(blocks.shape) != 4 or blocks.shape[3] != 16:
                raise FormatError(f"its shape is {blocks.shape}, and not (experts, outputs, blocks, 16)")
            pairs = reshaped(blocks, (*blocks.shape[:2], 16 * blocks.shape[2]))
            weight = scaled_fp4(pairs, stored.take(f"{name}_scales", "uint8", "float8_e8m0fnu"), 32, stored.dtype)
            stored.give(name, transposed(weight), f"{name}_blocks")  # the model has (experts, inputs, outputs)
