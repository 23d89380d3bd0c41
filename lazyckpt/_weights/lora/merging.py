"""Matching an adapter's tensors to the model's, and merging them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from lazyckpt._base.errors import CheckpointError, FormatError, blame
from lazyckpt._base.warnings import warn
from lazyckpt._index.cast_rule import is_wide_float
from lazyckpt._index.encodings.cast import as_type
from lazyckpt._index.encodings.reshape import reshaped
from lazyckpt._index.records import Record
from lazyckpt._model.config import given_config
from lazyckpt._model.folder import ModelFolder, shared_config
from lazyckpt._model.names import ADAPTER_CONFIG
from lazyckpt._storage.state import OpenState
from lazyckpt._weights.dequantize import quantized_part
from lazyckpt._weights.floats import transposed
from lazyckpt._weights.lora import arithmetic
from lazyckpt._weights.lora.settings import LoraSettings
from lazyckpt._weights.stored import CONV1D_LAYERS

Records = Mapping[str, Record]

_PREFIX = "base_model.model."
_PART = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|shared)\.weight")
HEAD = re.compile(r"(.*\.)?lm_head\.(weight|bias)")


def merged(base: Records, adapter: Records, scale: float, config: Any, open_state: OpenState) -> dict[str, Record]:
    if not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number, not {scale}")
    if config is not None:
        config = given_config(config, ADAPTER_CONFIG, open_state)
    elif (config := shared_config(ModelFolder.holding(adapter.values()), ADAPTER_CONFIG)) is None:
        raise CheckpointError(f"the adapter has no {ADAPTER_CONFIG} beside it, so its scaling is unknown; pass config=")
    settings = LoraSettings(config)
    layers: dict[str, dict[str, Record]] = defaultdict(dict)
    whole: dict[str, Record] = {}  # trained or resized tensors, which take the place of the model's
    for name, record in adapter.items():
        if match := _PART.fullmatch(name.removeprefix(_PREFIX)):
            layers[match[1]][match[2]] = record
        else:
            whole[name.removeprefix(_PREFIX).replace(".base_layer.", ".")] = record
    if not layers:
        raise CheckpointError("the adapter has no tensors named as PEFT names them, such as '….lora_A.weight'")
    in_base = _naming(base, [f"{layer}.weight" for layer in layers if f"{layer}.weight" not in whole])
    result = dict(base)
    for name, record in whole.items():
        with blame(record.file, name):
            result[in_base(name)] = _replacement(base, in_base(name), record, settings.is_saved_whole(name))
    flipped = _flipped_layers(result, {in_base(layer + "."): parts for layer, parts in layers.items()}, settings)
    for layer, parts in layers.items():
        with blame(next(iter(parts.values())).file, layer):
            stem, scaling = in_base(layer + "."), scale * settings.scaling(layer)
            weight = _target(result, f"{stem}weight")
            result[f"{stem}weight"] = _merged_weight(weight, parts, settings, layer, scaling, stem in flipped)
            if bias := parts.get("B.bias"):
                result[f"{stem}bias"] = _merged_bias(_target(result, f"{stem}bias"), bias, scaling)
    _check_ties(base, result, settings)
    return result


def _naming(base: Records, wanted: Collection[str]) -> Callable[[str], str]:
    """Find the function from the adapter's names to the model's.

    transformers loads a model with or without its head from one file, so either may have one more component at the
    start, such as "transformer" or "bert".
    """

    def count(naming: Callable[[str], str]) -> int:
        return sum(naming(name) in base for name in wanted)

    def adding(start: str) -> Callable[[str], str]:
        return lambda name: start + name

    def removing(start: str) -> Callable[[str], str]:
        return lambda name: name.removeprefix(start)

    if count(str) == len(wanted):
        return str
    ours, theirs = ({name.partition(".")[0] + "." for name in names} for names in (base, wanted))
    namings = [*map(removing, theirs - ours), *(map(adding, ours) if theirs.isdisjoint(ours) else ())]
    fitting = [naming for naming in namings if count(naming) == len(wanted)]
    if len(fitting) > 1:
        first, second = sorted(naming(next(iter(wanted))) for naming in fitting)[:2]
        raise CheckpointError(
            f"the adapter fits both {first!r} and {second!r}; choose a part of the model with under()"
        )
    return max([str, *namings], key=count)


def _target(model: Records, name: str) -> Record:
    record = model.get(name)
    if record is not None and is_wide_float(record.dtype) and f"{name}.absmax" not in model:
        return record
    if quantized_part(model):
        raise CheckpointError(f"the model is quantized, so it has no plain {name!r}; dequantize it first")
    if record is not None:
        raise CheckpointError(f"{name!r} is {record.dtype.name}, which an adapter cannot be added to")
    raise CheckpointError(f"the adapter has this, but the model has no {name!r}")


def _replacement(base: Records, name: str, record: Record, is_saved_whole: bool) -> Record:
    """Check and cast a tensor that replaces the model's. A new head or a larger embedding may have any shape."""
    may_differ = is_saved_whole or bool(EMBEDDING.fullmatch(name) or HEAD.fullmatch(name))
    if (name not in base and may_differ) or (name in base and not record.dtype.is_float):
        return record
    old = _target(base, name)
    if old.shape != record.shape and not may_differ:
        raise CheckpointError(f"its shape is {record.shape} in the adapter, and {old.shape} in the model")
    return as_type(record, old.dtype)


def _flipped_layers(model: Records, layers: Mapping[str, Records], settings: LoraSettings) -> set[str]:
    """The linear layers whose weights are stored as (inputs, outputs).

    `fan_in_fan_out` is one flag for all the layers, and PEFT overrules it by each layer's class. So it decides only
    where the shapes cannot.
    """
    attention = next((record.shape for name, record in model.items() if name.endswith("c_attn.weight")), ())
    if len(attention) == 2 and attention[1] in (2 * attention[0], 3 * attention[0]):  # GPT-2, or one of its kin
        return {stem for stem in layers if stem.split(".")[-2] in CONV1D_LAYERS}
    flipped, square = {}, []
    for stem, parts in layers.items():
        weight, a = model.get(f"{stem}weight"), parts.get("A.weight")
        if weight and a and len(weight.shape) == len(a.shape) == 2:
            if weight.shape[0] == weight.shape[1]:
                square.append(stem)
            else:
                flipped[stem] = weight.shape[0] == a.shape[1]
    if square and (not settings.fan_in_fan_out) in flipped.values():
        raise CheckpointError(
            f"fan_in_fan_out={settings.fan_in_fan_out} does not hold for all the layers, "
            f"so it is unknown which way round the square '{square[0]}weight' is"
        )
    return {stem for stem in flipped if flipped[stem]} | set(square if settings.fan_in_fan_out else ())


def _merged_weight(
    weight: Record, parts: Records, settings: LoraSettings, layer: str, scaling: float, is_flipped: bool
) -> Record:
    is_embedding = "embedding_A" in parts or "embedding_B" in parts
    needed = ["embedding_A", "embedding_B"] if is_embedding else ["A.weight", "B.weight"]
    needed += ["magnitude_vector"] * settings.is_dora
    if parts.keys() - {"B.bias"} != set(needed):
        found, expected = (", ".join(f"lora_{part}" for part in each) for each in (parts, needed))
        raise FormatError(f"the adapter has {found} for it, where use_dora={settings.is_dora} implies {expected}")
    if not all(is_wide_float(part.dtype) for part in parts.values()):
        raise FormatError("the adapter's tensors for it are not floats of 16 bits or more")
    a, b, rank = parts[needed[0]], parts[needed[1]], settings.rank(layer)
    is_flipped |= is_embedding
    shape = weight.shape[::-1] if is_flipped else weight.shape
    if len(shape) < 2 or (a.shape, b.shape) != ((rank, *shape[1:]), (shape[0], rank, *[1] * (len(shape) - 2))):
        raise CheckpointError(
            f"the adapter's shapes {a.shape} and {b.shape} do not fit a weight of shape {weight.shape} at rank {rank}"
        )
    b = reshaped(b, b.shape[:2])
    left, right = (transposed(a), transposed(b)) if is_flipped else (b, a)
    if not settings.is_dora:
        return arithmetic.updated(weight, left, right, scaling)
    lengths = parts["magnitude_vector"]
    if math.prod(lengths.shape) != shape[0]:
        raise CheckpointError(f"the adapter's magnitudes have the shape {lengths.shape}, for {shape[0]} outputs")
    with_lengths = arithmetic.with_column_lengths if is_flipped else arithmetic.with_row_lengths
    return with_lengths(weight, left, right, scaling, reshaped(lengths, (-1,)))


def _merged_bias(bias: Record, added: Record, scaling: float) -> Record:
    if len(bias.shape) != 1 or added.shape != bias.shape:
        raise CheckpointError(f"the adapter's bias has the shape {added.shape}, and the model's {bias.shape}")
    return arithmetic.added(bias, added, scaling)


def _check_ties(base: Records, result: Records, settings: LoraSettings) -> None:
    """Warn or raise if the adapter changes an embedding, and with it a tied head that the file does not store."""
    changed = [name for name in base if result[name] is not base[name] and EMBEDDING.fullmatch(name)]
    if not changed or settings.keeps_ties or any(map(HEAD.fullmatch, result)):
        return
    if (shared_config(ModelFolder.holding([base[changed[0]]])) or {}).get("tie_word_embeddings"):
        message = f"the adapter changes {changed[0]!r} and not the model's head, which is tied to it"
        if settings.is_saved_whole(changed[0]):
            raise CheckpointError(f"{message}; give the model an 'lm_head.weight' of its own first")
        warn(f"{message}; as in PEFT's own merge, the head changes too", stacklevel=4)
