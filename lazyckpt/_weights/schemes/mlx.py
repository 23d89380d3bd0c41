"""MLX: codes packed in 32-bit words, with a scale and a bias for each group of a row; or small floats."""

from lazyckpt._base.errors import FormatError
from lazyckpt._index.records import Record
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.packing import unpacked
from lazyckpt._weights.scaling import scaled, scaled_fp4
from lazyckpt._weights.stored import QuantizedTensors


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    usual = _settings(options)
    of_layers = {}  # any other key is the name of a layer, with its own settings or whether it is quantized
    for key, value in options.rest().items():
        if isinstance(value, dict):
            of_layers[key] = _settings(own := OptionReader(value, f"the quantization of {key}"))
            own.finish()
        elif not isinstance(value, bool) or not any(name.startswith(f"{key}.") for name in stored.records):
            raise options.unsupported(key, value, "it may change the weights")
    for layer in stored.stems(".scales"):
        if f"{layer}.weight" in stored.records or f"{layer}.biases" in stored.records:
            with stored.blame(f"{layer}.scales"):
                weight = _weight(stored, layer, *of_layers.get(layer, usual))
                stored.give(f"{layer}.weight", weight, f"{layer}.weight")


def _settings(options: OptionReader) -> tuple[str, int, int]:
    mode = options.choice("mode", ("affine", "mxfp4"), "affine")
    bits = options.choice("bits", (2, 3, 4, 5, 6, 8) if mode == "affine" else (4,))
    return mode, bits, options.choice("group_size", (32, 64, 128))


def _weight(stored: QuantizedTensors, layer: str, mode: str, bits: int, size: int) -> Record:
    words = stored.take(f"{layer}.weight", "uint32")
    if words.shape and words.shape[-1] * 32 % (bits * size):
        raise FormatError(f"rows of {words.shape[-1]} words are not whole groups of {size} codes of {bits} bits")
    if mode == "mxfp4":
        return scaled_fp4(words, stored.take(f"{layer}.scales", "uint8"), size, stored.dtype)
    scales, biases = stored.take(f"{layer}.scales"), stored.take(f"{layer}.biases")
    return scaled(unpacked(words, bits), scales, (size,), stored.dtype, biases=biases)
