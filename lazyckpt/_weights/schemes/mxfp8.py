"""MXFP8: the layout of `fp8`, with a power of two for each 32 values of a row."""

from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.schemes import fp8
from lazyckpt._weights.stored import QuantizedTensors


def dequantize(stored: QuantizedTensors, options: OptionReader) -> None:
    fp8.dequantize(stored, options, usual_block=(1, 32))
