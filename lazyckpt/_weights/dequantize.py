"""From a quantized model to the unquantized one; and how a checkpoint is quantized, in words."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lazyckpt._base.errors import CheckpointError
from lazyckpt._formats.gguf import tensor_scales
from lazyckpt._index.cast_rule import is_wide_float
from lazyckpt._index.dtypes import DTYPES, DType, parse_dtype
from lazyckpt._index.encodings.cast import Cast
from lazyckpt._index.records import Record
from lazyckpt._model.config import Config, given_config, quantization_of, without_quantization
from lazyckpt._model.files import Changes, Model
from lazyckpt._model.names import CONFIG, QUANTIZER_FILES
from lazyckpt._storage.state import OpenState
from lazyckpt._weights.leftovers import check_none_left, quantized_part
from lazyckpt._weights.model_names import in_model_names
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.schemes import comfy
from lazyckpt._weights.schemes.registry import SCHEMES, method_of, scheme
from lazyckpt._weights.stored import QuantizedTensors


def dequantized(model: Model, dtype: Any, config: Any, open_state: OpenState) -> Changes:
    target = parse_dtype(dtype)
    if not is_wide_float(target):
        raise ValueError(f"weights are dequantized to bfloat16, float16, float32 or float64, and not {target.name}")
    given = None if config is None else given_config(config, CONFIG, open_state)
    own = _readable_config(model)
    described = given if given and (given.get("model_type") or not own) else own or {}
    stored = QuantizedTensors(tensor_scales.applied(model.records), target, described.get("model_type"))
    _drop_gguf_scales(stored)
    method = "NVFP4" if stored.weights() else None
    if comfy.is_marked(model):  # the marks count, and no config does: other schemes use the same names and shapes
        method = "ComfyUI"
        comfy.dequantize(stored, model.metadata)
    elif (settings := _settings(model, given)) is not None:
        options = OptionReader({**settings, "quant_method": method_of(settings)}, "the quantization config")
        method = options.choice("quant_method", SCHEMES)
        options.choice("method", (method,), method)
        scheme(method)(stored, options)
    if method is not None:
        stored.drop_input_scales()
    records = stored.result()
    if method is not None:
        check_none_left(records, stored.weights(), method)
        records = in_model_names(records, described, method, target)
    elif (name := quantized_part(records)) is not None:
        where = "no config.json beside the weights" if given is None else "nothing in config="
        raise CheckpointError(f"{name!r} looks quantized, but {where} says how; pass config= with its scheme")
    floats = {record: _floats(record, target) for record in records.values() if _own_type(record)}  # ties are kept
    old = own or (described if described.get("model_type") else {})
    new = without_quantization(old)
    return Changes(
        {name: floats.get(record, record) for name, record in records.items()},
        config=None if new == (own or {}) else new,
        dropped_files=dict.fromkeys(QUANTIZER_FILES, "the quantizer's settings"),
        dropped_metadata=comfy.METADATA_KEYS,
    )


def _readable_config(model: Model) -> Config | None:
    """The view's config. One that cannot be read is an error only where the scheme has to come from it."""
    with suppress(CheckpointError):
        return model.files.config
    return None


def _settings(model: Model, given: Config | None) -> Config | None:
    """The quantization settings: from `config=`, or else from the view's config or from the quantizer's own file."""
    if given is not None:
        return quantization_of(given) or (given if method_of(given) else None)
    if any(map(_own_type, model.records.values())):
        return None  # such a file says all that there is to know
    if settings := quantization_of(model.files.config or {}):
        return settings
    for file, method in QUANTIZER_FILES.items() if quantized_part(model.records) else ():
        if own := model.files.json(file):
            return {"quant_method": own.get("method", method), **(quantization_of(own) or own)}
    return None


def _drop_gguf_scales(stored: QuantizedTensors) -> None:
    """Drop what lies beside GGUF's NVFP4 weights. The values of such a weight include its `.scale`."""
    for layer in stored.stems(".weight"):
        weight = stored.records[name := f"{layer}.weight"]
        if weight.stored_as == "NVFP4":
            if tensor_scales.includes(weight, stored.records.get(f"{layer}.scale")):
                stored.take(f"{layer}.scale")
            stored.give(name, weight, name)


def describe(model: Model) -> str | None:
    """Describe the quantization, as in "gptq, 4 bits". The config is read only if the tensors look quantized."""
    records = model.records
    if types := dict.fromkeys(record.stored_as for record in records.values() if record.encoding and _own_type(record)):
        return ", ".join(types)
    if (name := quantized_part(records)) is None:
        return None
    if comfy.is_marked(model):
        return "ComfyUI"
    try:
        settings = _settings(model, None)
    except (CheckpointError, OSError) as error:
        return f"its config cannot be read ({error})"
    if settings is None:
        return f"{name} is {records[name].dtype.name}, and no config says how"
    groups = settings.get("config_groups")
    weights = (
        [each.get("weights") for each in groups.values() if isinstance(each, dict)] if type(groups) is dict else []
    )
    details = [_details(each) for each in (settings, *weights) if isinstance(each, Mapping)]
    return ", ".join([str(method_of(settings)), *dict.fromkeys(detail for each in details for detail in each)])


def _details(settings: Config) -> list[str]:
    phrases = {
        **dict.fromkeys(("quant_algo", "bnb_4bit_quant_type", "mode", "type"), "{}"),
        **dict.fromkeys(("bits", "num_bits"), "{} bits"),
        "group_size": "groups of {}",
        **dict.fromkeys(("weight_block_size", "block_structure"), "blocks of {}"),
    }
    if settings.get("load_in_8bit"):
        return ["8 bits"]
    details = [phrase.format(settings[key]) for key, phrase in phrases.items() if settings.get(key) not in (None, -1)]
    return [*details, f"per {settings['strategy']}"] if settings.get("strategy") in ("tensor", "channel") else details


def _own_type(record: Record) -> bool:
    """Whether a record has one of the quantized types of GGUF or torch, which carry their scales with them."""
    return record.stored_as not in DTYPES and record.encoding is not None and bool(record.encoding.stored_as)


class _Floats(Cast):
    """A cast that, unlike any other, does not report the stored type as its own."""

    def __init__(self, record: Record, dtype: DType) -> None:
        super().__init__(record, dtype)
        self.stored_as = None

    def stored(self) -> tuple[Record, ...]:
        return ()


def _floats(record: Record, dtype: DType) -> Record:
    return Record(dtype, record.shape, encoding=_Floats(record, dtype))
