"""MLX: codes packed in 32-bit words, with a scale and a bias for each group of a row; or small floats."""

from lazyckpt._base.errors import FormatError
from lazyckpt._index.records import Record
from lazyckpt._weights.options import OptionReader, by_layer, is_off
from lazyckpt._weights.packing import unpacked
from lazyckpt._weights.scaling import scaled, scaled_fp4
from lazyckpt._weights.stored import QuantizedTensors

_SIZES = (32, 64, 128)


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    usual = _settings(options)
    of_layers = {}  # any other key is the name of a layer, with its own settings or whether it is quantized
    for key, value in options.rest().items():
        if is_off(value):
            continue
        if isinstance(value, dict):
            of_layers[key] = _settings(own := OptionReader(value, f"the quantization of {key}"))
            own.finish()
        elif value is not True or not any(name.startswith(f"{key}.") for name in stored.records):
            raise options.unsupported(key, value, "it may change the weights")
    layers = [each for each in stored.stems(".scales") if {f"{each}.weight", f"{each}.biases"} & stored.records.keys()]
    of_layers = by_layer(of_layers, layers)
    for layer in layers:
        with stored.blame(f"{layer}.scales"):
            weight = _weight(stored, layer, *of_layers.get(layer, usual))
            stored.give(f"{layer}.weight", weight, f"{layer}.weight")


def _settings(options: OptionReader) -> tuple[str, int, int | None]:
    """What a layer's settings leave out has MLX's default, and not the model's. The size is then left to the shapes."""
    mode = options.choice("mode", ("affine", "mxfp4"), "affine")
    size = options.choice("group_size", (*_SIZES, None))
    bits = options.choice("bits", ((2, 3, 4, 5, 6, 8, None) if mode == "affine" else (4, None)))
    return (mode, bits, size) if bits else (mode, 4, size or (64 if mode == "affine" else 32))


def _weight(stored: QuantizedTensors, layer: str, mode: str, bits: int, size: int | None) -> Record:
    words, groups = stored.take(f"{layer}.weight", "uint32"), stored.take(f"{layer}.scales").shape[-1:]
    if size is None:
        size = next((each for each in _SIZES if words.shape[-1:] == tuple(n * each * bits // 32 for n in groups)), 64)
    if words.shape and words.shape[-1] * 32 % (bits * size):
        raise FormatError(f"rows of {words.shape[-1]} words are not whole groups of {size} codes of {bits} bits")
    if mode == "mxfp4":
        return scaled_fp4(words, stored.take(f"{layer}.scales", "uint8"), size, stored.dtype)
    scales, biases = stored.take(f"{layer}.scales"), stored.take(f"{layer}.biases")
    return scaled(unpacked(words, bits), scales, (size,), stored.dtype, biases=biases)
