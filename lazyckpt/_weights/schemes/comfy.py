"""ComfyUI's files, which have no config.

A layer's mark is JSON, in its `comfy_quant` tensor or in the file's metadata. Older files have one `scaled_fp8` tensor,
and a `scale_weight` for each layer.
"""

from collections.abc import Mapping
from typing import Any

from lazyckpt._base.errors import CheckpointError, FormatError
from lazyckpt._formats.text import decode_json
from lazyckpt._index.dtypes import E2M1, FLOAT32
from lazyckpt._index.encodings.tiles import as_record
from lazyckpt._index.records import Record, checked_shape
from lazyckpt._index.view import View
from lazyckpt._model.files import Model
from lazyckpt._weights.options import OptionReader, by_layer
from lazyckpt._weights.packing import unpacked
from lazyckpt._weights.scaling import rescaled, scaled
from lazyckpt._weights.schemes.comfy_layouts import unrotated, untiled
from lazyckpt._weights.stored import QuantizedTensors

_MARKS, _SETTINGS = METADATA_KEYS = ("_quantization_metadata", "quantization_config")
_FP8 = ("float8_e4m3fn", "float8_e5m2")
_FORMATS = (*_FP8, "mxfp8", "nvfp4", "int8_tensorwise")
#: Kernels, and what the scales' shape says too.
_HARMLESS = "full_precision_matrix_mult orig_dtype per_row"


def is_marked(model: Model) -> bool:
    return _MARKS in model.metadata or any(name.endswith(("comfy_quant", "scaled_fp8")) for name in model.records)


def dequantize(stored: QuantizedTensors, metadata: Mapping[str, Any]) -> None:
    marks = _marks(stored, metadata)
    for layer, mark in marks.items():
        name = f"{layer}weight"
        with stored.blame(name if name in stored.records else f"{layer}comfy_quant"):
            options = OptionReader(mark, "its ComfyUI mark")
            format = options.choice("format", _FORMATS)
            if format == "nvfp4" and "modelopt" in str(metadata.get(_SETTINGS)):
                raise CheckpointError(
                    "Model Optimizer gave it a ComfyUI mark, and the two order NVFP4's codes and scales differently; "
                    "the file does not say which order it has"
                )
            try:
                stored.give(name, _weight(stored, layer, format, options), name)
            except CheckpointError as error:
                raise type(error)(f"it is marked as ComfyUI's {format}, but {error}") from None
    for prefix in stored.stems("scaled_fp8"):
        stored.take(f"{prefix}scaled_fp8")
        for layer in stored.stems("scale_weight"):
            if layer.startswith(prefix) and layer not in marks:
                with stored.blame(f"{layer}scale_weight"):
                    codes = stored.take(name := f"{layer}weight", *_FP8, "bfloat16", "float16", "float32")
                    stored.give(name, scaled(codes, stored.take(f"{layer}scale_weight"), None, stored.dtype), name)


def _marks(stored: QuantizedTensors, metadata: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each layer's mark. The metadata's marks for layers that the view lacks are passed over."""
    marks, layers = {}, stored.stems("comfy_quant")
    for layer, array in zip(layers, stored.read([f"{layer}comfy_quant" for layer in layers])):
        with stored.blame(f"{layer}comfy_quant"):
            marks[layer] = _flat(decode_json(array.tobytes(), dict[str, Any], "ComfyUI mark"))
    if _MARKS not in metadata:
        return marks
    header = OptionReader(decode_json(str(metadata[_MARKS]).encode(), Any, f"ComfyUI {_MARKS}"), f"ComfyUI's {_MARKS}")
    listed = OptionReader(header.take("layers"), f"the layers in ComfyUI's {_MARKS}").rest()
    header.choice("format_version", ("1.0",), "1.0")
    header.finish()
    with_scales = set(stored.stems(".weight_scale"))
    candidates = [layer for layer in stored.stems(".weight") if layer in listed or layer in with_scales]
    for layer, mark in by_layer(listed, candidates).items():
        mark, other = _flat({"format": mark} if isinstance(mark, str) else mark), marks.get(f"{layer}.", {})
        if any(other.get(key, value) != value for key, value in mark.items()):
            raise FormatError(f"ComfyUI's {_MARKS} and '{layer}.comfy_quant' disagree")
        marks[f"{layer}."] = other | mark
    return marks


def _flat(mark: Any) -> dict[str, Any]:
    """A mark may have some of its settings under `params`."""
    options = OptionReader(mark, "a ComfyUI mark")
    return OptionReader(options.take("params", {}), "the params of a ComfyUI mark").rest() | options.rest()


def _weight(stored: QuantizedTensors, layer: str, format: str, options: OptionReader) -> Record:
    name = f"{layer}weight"
    if format == "int8_tensorwise":
        codes, scales = stored.take(name, "int8"), stored.take(f"{name}_scale", "float32", "float16", "bfloat16")
        size = options.choice("convrot_groupsize", (4, 16, 64, 256, 1024), 256)
        if options.choice("convrot", (False, True), False):
            weight = unrotated(scaled(codes, scales, None, FLOAT32), size, stored.dtype)
        else:
            weight = scaled(codes, scales, None, stored.dtype)
    elif format == "nvfp4":
        size = options.choice("group_size", (16,), 16)
        codes = unpacked(stored.take(name, "uint8"), 4, order=(1, 0))  # the high half of a byte is first
        scales = untiled(stored.take(f"{name}_scale", "float8_e4m3fn"), codes.shape, size)
        weight = scaled(codes, rescaled(scales, stored.take(f"{name}_scale_2")), (size,), stored.dtype, table=E2M1)
    elif format == "mxfp8":
        size, codes = options.choice("group_size", (32,), 32), stored.take(name, "float8_e4m3fn")
        scales = untiled(stored.take(f"{name}_scale", "uint8", "float8_e8m0fnu"), codes.shape, size)
        weight = scaled(codes, scales, (size,), stored.dtype)
    else:
        weight = scaled(stored.take(name, *_FP8), stored.take(f"{name}_scale"), None, stored.dtype)
    shape = checked_shape(options.take("orig_shape", weight.shape))  # the kernels' padding is cut off
    if len(shape) != len(weight.shape) or not all(0 <= padded - n < 32 for n, padded in zip(shape, weight.shape)):
        raise FormatError(f"its orig_shape {shape} does not fit the shape {weight.shape}")
    options.finish(_HARMLESS)
    return as_record(View.of_box(weight, "", tuple(map(range, shape))))
