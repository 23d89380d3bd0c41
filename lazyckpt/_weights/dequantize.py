"""From a checkpoint's records to those of the unquantized model; and how a checkpoint is quantized, in words."""

from collections.abc import Mapping
from typing import Any

from lazyckpt._base.errors import CheckpointError
from lazyckpt._index.cast_rule import is_wide_float
from lazyckpt._index.dtypes import DTYPES, DType, parse_dtype
from lazyckpt._index.encodings.cast import Cast
from lazyckpt._index.records import Record
from lazyckpt._model.config import Config, given_config, quantization_of
from lazyckpt._model.folder import ModelFolder, shared_config
from lazyckpt._model.names import CONFIG, QUANTIZER_FILES
from lazyckpt._storage.state import OpenState
from lazyckpt._weights.options import OptionReader
from lazyckpt._weights.schemes.registry import SCHEMES, method_of, scheme
from lazyckpt._weights.stored import QuantizedTensors

#: How the names end that only a quantized checkpoint has.
_PARTS = (
    *("qweight", "qzeros", ".absmax", ".quant_map", ".SCB", ".scale_weight", ".pre_quant_scale", "_scale_inv"),
    *(f"weight_{part}" for part in ("packed", "scale", "scale_2", "global_scale", "zero_point", "g_idx")),
)
_CODES = {"int8", "uint8", "uint32", "float4_e2m1fn_x2", *(name for name in DTYPES if name.startswith("float8"))}


def dequantized(records: Mapping[str, Record], dtype: Any, config: Any, open_state: OpenState) -> dict[str, Record]:
    target = parse_dtype(dtype)
    if not is_wide_float(target):
        raise ValueError(f"weights are dequantized to bfloat16, float16, float32 or float64, and not {target.name}")
    if config is not None:
        model = given_config(config, CONFIG, open_state)
        settings = quantization_of(model) or (model if method_of(model) else None)
    elif any(map(_own_type, records.values())):
        model, settings = {}, None  # such a file says all that there is to know
    else:
        model, settings = _settings_beside(records)
    stored = QuantizedTensors(records, target, model.get("model_type"))
    if settings is not None:
        options = OptionReader({**settings, "quant_method": method_of(settings)}, "the quantization config")
        scheme(options.choice("quant_method", SCHEMES))(stored, options)
    floats = {record: _floats(record, target) for record in records.values() if _own_type(record)}  # ties are kept
    result = {name: floats.get(record, record) for name, record in stored.result().items()}
    if (name := quantized_part(result)) is None:
        return result
    if settings is not None:
        raise CheckpointError(
            f"{name!r} looks quantized, but is no part of a whole {method_of(settings)} weight; "
            "if you have selected or renamed tensors, do that after dequantizing"
        )
    where = "no config.json beside the weights" if config is None else "nothing in config="
    raise CheckpointError(
        f"{name!r} looks quantized, but {where} says how; pass config=, such as {{'quant_method': 'fp8'}}"
    )


def quantized_part(records: Mapping[str, Record]) -> str | None:
    """The name of a tensor that holds codes or scales, if there is one. No I/O."""
    for name, record in records.items():
        may_be_codes = record.dtype.name in _CODES and len(record.shape) > 1
        if name.endswith(_PARTS) or (may_be_codes and (record.dtype.is_float or name.endswith(("weight", "_blocks")))):
            return name
    return None


def describe(records: Mapping[str, Record]) -> str | None:
    """Describe the quantization, as in "gptq, 4 bits". The config is read only if the tensors look quantized."""
    if types := dict.fromkeys(record.stored_as for record in records.values() if record.encoding and _own_type(record)):
        return ", ".join(types)
    if (name := quantized_part(records)) is None:
        return None
    try:
        _, settings = _settings_beside({name: records[name]})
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


def _settings_beside(records: Mapping[str, Record]) -> tuple[Config, Config | None]:
    """The model's config, and the quantization settings from that or from the quantizer's own file."""
    folders = ModelFolder.holding(records.values())
    model = shared_config(folders) or {}
    if settings := quantization_of(model):
        return model, settings
    for file, method in QUANTIZER_FILES.items() if quantized_part(records) else ():
        if own := shared_config(folders, file):
            return model, {"quant_method": method, **(quantization_of(own) or own)}
    return model, None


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
