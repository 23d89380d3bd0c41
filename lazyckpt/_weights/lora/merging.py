"""Merging an adapter's tensors into the model's."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lazyckpt._base.errors import CheckpointError, FormatError, blame
from lazyckpt._base.messages import listed
from lazyckpt._base.warnings import warn
from lazyckpt._index.cast_rule import is_wide_float
from lazyckpt._index.encodings.cast import as_type
from lazyckpt._index.encodings.reshape import reshaped
from lazyckpt._index.encodings.tiles import as_record, as_view
from lazyckpt._index.records import Record, Shape
from lazyckpt._model.files import Changes, Model
from lazyckpt._storage.state import OpenState
from lazyckpt._weights.floats import transposed
from lazyckpt._weights.leftovers import quantized_part
from lazyckpt._weights.lora import arithmetic, companions
from lazyckpt._weights.lora.adapter import Adapter, Layer, read_adapter
from lazyckpt._weights.lora.settings import LoraSettings
from lazyckpt._weights.lora.target import EMBEDDING, HEAD, Records, Target, find_target, module_of
from lazyckpt._weights.stored import CONV1D_LAYERS

#: From this version on, PEFT's factors for fused experts surely follow the module's `is_transposed`.
_ORIENTED_SINCE = (0, 20)


def merged(base: Model, saved: Model, scale: float, config: Any, open_state: OpenState) -> Changes:
    if not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number, not {scale}")
    adapter = read_adapter(saved, base, config, open_state)
    target = find_target(base, adapter)
    model, settings = _MergedTensors(base.records, target), adapter.settings
    for name, record in adapter.whole.items():
        with blame(record.file, name):
            model.replace(target.name(name), record, settings.is_saved_whole(name))
    for name, record in adapter.rows.items():
        with blame(record.file, name):
            model.replace_rows(target.name(f"{name}.weight"), settings.tokens(name), record)
    experts = _merge_parameters(model, adapter, scale)
    _merge_layers(model, adapter, scale)
    apart = [group for group in target.ties if _settle_tie(model, group, adapter)]
    for name in (name for group in target.ties for name in group if apart and name not in target.records):
        if tied := model.get(name):  # the config unties all or nothing, so each weight has to be stored
            model.changes[name] = tied
    records = {**base.records, **target.stored({**model.changes, **experts})}
    new_config = companions.config_for(base, target, model.changes, settings, bool(apart))
    return Changes(records, new_config, *companions.files_for(base, saved))


class _MergedTensors:
    """The model's tensors while they are being changed, under the target's names."""

    def __init__(self, stored: Records, target: Target) -> None:
        self._stored, self.target = stored, target
        self.changes: dict[str, Record] = {}

    def get(self, name: str) -> Record | None:
        return self.changes.get(name) or self.target.get(name)

    def plain(self, name: str) -> Record:
        """A tensor that an adapter can be added to."""
        record = self.get(name)
        if record is not None and is_wide_float(record.dtype) and f"{name}.absmax" not in self._stored:
            return record
        if quantized_part(self._stored):
            raise CheckpointError(f"the model is quantized, so it has no plain {name!r}; dequantize it first")
        if record is not None:
            raise CheckpointError(f"{name!r} is {record.dtype.name}, which an adapter cannot be added to")
        raise CheckpointError(f"the adapter has this, but the model has no {name!r}")

    def replace(self, name: str, record: Record, is_saved_whole: bool) -> None:
        """Put a tensor in place of the model's. A new head or a larger embedding may have another length."""
        if name in self.changes:
            raise FormatError("the adapter has another tensor that means the same")
        may_differ = is_saved_whole or bool(EMBEDDING.fullmatch(name) or HEAD.fullmatch(name))
        old = self.get(name)
        if old is None and self._may_be_new(name, is_saved_whole):
            self.changes[name] = record
            return
        if old is None or old.dtype.is_float or record.dtype.is_float:
            old = self.plain(name)
            if not is_wide_float(record.dtype):
                raise FormatError(f"it is {record.dtype.name} in the adapter, and {old.dtype.name} in the model")
        is_resized = may_differ and len(old.shape) == len(record.shape) and old.shape[1:] == record.shape[1:]
        if old.shape != record.shape and not is_resized and not (is_saved_whole and not _is_in_layer(name)):
            raise CheckpointError(f"its shape is {record.shape} in the adapter, and {old.shape} in the model")
        self.changes[name] = as_type(record, old.dtype) if old.dtype.is_float else record

    def _may_be_new(self, name: str, is_saved_whole: bool) -> bool:
        """Whether a tensor that the base lacks is a head, or belongs to a module that was added for training."""
        loaded, names = self.target.loaded, self.target.records
        known = names if loaded is None else loaded.shapes
        if name in known or (HEAD.fullmatch(name) and not any(map(HEAD.fullmatch, known))):
            return is_saved_whole or bool(HEAD.fullmatch(name))
        if _is_in_layer(name):
            return is_saved_whole and not any(each.startswith(f"{name.partition('.')[0]}.") for each in known)
        modules = {each.rpartition(".")[0] for each in known}
        return is_saved_whole and not any(name.startswith(f"{module}.") for module in modules)

    def replace_rows(self, name: str, indices: list[int], rows: Record) -> None:
        weight = self.plain(name)
        length = (*weight.shape, 0)[0]
        if outside := [index for index in indices if not 0 <= index < length]:
            raise CheckpointError(
                f"the adapter trains the tokens {listed(outside)}, but {name!r} has {length:,} rows; "
                "if the embedding was resized, save the adapter with save_embedding_layers=True"
            )
        if rows.shape != (len(set(indices)), *weight.shape[1:]) or rows.shape[0] != len(indices):
            raise FormatError(f"the trained rows have the shape {rows.shape}, for the tokens {listed(indices)}")
        self.changes[name] = arithmetic.with_rows(weight, indices, rows)


def _is_in_layer(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


def _scaling(layer: Layer, settings: LoraSettings) -> float:
    return settings.scaling(layer.key) if layer.scaling is None else layer.scaling


def _parameters(target: Target, layer: str, settings: LoraSettings) -> list[str]:
    """The adapter's names for the `target_parameters` in a layer's module, in the module's order."""
    if not settings.parameters:
        return []
    module = module_of(layer)
    endings = (name.rpartition(".")[2] for name in target.parameters_of(target.name(f"{module}.")[:-1]))
    return [name for ending in endings if settings.is_target_parameter(name := f"{module}.{ending}")]


def _merge_layers(model: _MergedTensors, adapter: Adapter, scale: float) -> None:
    """Merge into the linear layers, embeddings and convolutions."""
    target, settings = model.target, adapter.settings
    layers = {name: layer for name, layer in adapter.layers.items() if not _parameters(target, name, settings)}
    stems = {name: target.name(f"{name}.") for name in layers}
    if len(set(stems.values())) < len(stems):
        raise FormatError("several of the adapter's layers fit the same weight")
    flipped = _flipped_layers(model, {stems[name]: layer.parts for name, layer in layers.items()}, settings)
    for name, layer in layers.items():
        with blame(next(iter(layer.parts.values())).file, name):
            stem, scaling = stems[name], scale * _scaling(layer, settings)
            weight = model.plain(f"{stem}weight")
            model.changes[f"{stem}weight"] = _merged_weight(weight, layer, settings, scaling, stem in flipped)
            if bias := layer.parts.get("B.bias"):
                model.changes[f"{stem}bias"] = _merged_bias(model.plain(f"{stem}bias"), bias, scaling)


def _merge_parameters(model: _MergedTensors, adapter: Adapter, scale: float) -> dict[str, list[Record]]:
    """Merge into the `target_parameters`. The result has the fused experts, one by one."""
    target, settings = model.target, adapter.settings
    modules: dict[str, list[str]] = defaultdict(list)
    for name in sorted(adapter.layers, key=len, reverse=True):  # the innermost wrapper is the first parameter's
        modules[module_of(name)].append(name)
    parameters = {module: names for module in modules if (names := _parameters(target, module, settings))}
    # PEFT adds targets of its own for a mixture of experts, which may name nothing in the model.
    names_nothing = target.loaded is not None and not any(map(settings.is_target_parameter, target.loaded.shapes))
    if settings.parameters and not parameters and not names_nothing:
        raise CheckpointError(f"the adapter has target_parameters={settings.parameters}, but no tensors that fit them")
    experts = {}
    for module, keys in parameters.items():
        with blame(None, module):
            if len(keys) != len(modules[module]):
                raise FormatError(f"the adapter has {len(modules[module])} pairs of tensors for {listed(keys)}")
            if len(keys) > 1 and target.loaded is None:
                raise CheckpointError(
                    f"only the model's class knows which of the adapter's tensors are for {listed(keys)}, and the "
                    "base has no config.json of a model that transformers knows"
                )
            layers = {target.name(k): adapter.layers[n]._replace(key=k) for k, n in zip(keys, modules[module])}
            weights = {name: model.plain(name) for name in layers}
            for name, layer in layers.items():
                _check_parts(layer.parts, ["A.weight", "B.weight"])
                scaling = scale * _scaling(layer, settings)
                if len(weights[name].shape) != 3:
                    model.changes[name] = _merged_weight(weights[name], layer, settings, scaling, False)
                elif name in model.changes:
                    raise FormatError(f"the adapter both replaces {name!r} and adds to it")
                else:
                    is_flipped = _are_experts_flipped(target, weights, layers, settings)
                    experts[name] = _merged_experts(target.slices(name), layer, settings, scaling, is_flipped)
    return experts


def _are_experts_flipped(target: Target, weights: Records, layers: Mapping[str, Layer], settings: LoraSettings) -> bool:
    """Whether PEFT took a module's experts for (inputs, outputs). Its first versions always did."""
    for name, weight in weights.items():
        if len(weight.shape) == 3 and weight.shape[1] != weight.shape[2]:
            return layers[name].parts["A.weight"].shape[1:] == weight.shape[1:2]
    if target.loaded is not None:
        if target.loaded.is_transposed(name.rpartition(".")[0]):
            return True
        if settings.version >= _ORIENTED_SINCE:
            return False
    raise CheckpointError(
        f"the experts of {name!r} are square, and which way round PEFT took them depends on its version and on the "
        "model's class; that takes a peft_version of 0.20 or later, and a model that transformers knows"
    )


def _merged_experts(
    weights: Sequence[Record], layer: Layer, settings: LoraSettings, scaling: float, is_flipped: bool
) -> list[Record]:
    """Each expert has adjacent rows of A, and every nth column of B."""
    a, b, count, rank = layer.parts["A.weight"], layer.parts["B.weight"], len(weights), settings.rank(layer.key)
    shape: Shape = weights[0].shape
    outputs, inputs = shape[::-1] if is_flipped else shape
    if (a.shape, b.shape) != ((count * rank, inputs), (outputs, count * rank)):
        raise CheckpointError(
            f"the adapter's shapes {a.shape} and {b.shape} do not fit {count} experts of shape {shape} at rank {rank}"
        )
    result = []
    for number, weight in enumerate(weights):
        down = as_record(as_view(a).index(slice(number * rank, (number + 1) * rank)))
        up = as_record(as_view(b).index((slice(None), slice(number, None, count))))
        left, right = (transposed(down), transposed(up)) if is_flipped else (up, down)
        result.append(arithmetic.updated(weight, left, right, scaling))
    return result


def _check_parts(parts: Records, needed: Sequence[str]) -> None:
    if parts.keys() != set(needed):
        found, expected = (", ".join(f"lora_{part}" for part in each) for each in (parts, needed))
        raise FormatError(f"the adapter has {found} for it, where its settings imply {expected}")
    if not all(is_wide_float(part.dtype) for part in parts.values()):
        raise FormatError("the adapter's tensors for it are not floats of 16 bits or more")


def _flipped_layers(model: _MergedTensors, layers: Mapping[str, Records], settings: LoraSettings) -> set[str]:
    """The linear layers whose weights are stored as (inputs, outputs).

    `fan_in_fan_out` is one flag for all the layers, and PEFT overrules it by each layer's class. So it decides only
    where the shapes cannot.
    """
    records = model.target.records
    attention = next((records[name].shape for name in records if name.endswith("c_attn.weight")), ())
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


def _merged_weight(weight: Record, layer: Layer, settings: LoraSettings, scaling: float, is_flipped: bool) -> Record:
    parts = layer.parts
    is_dora = settings.is_dora or (layer.scaling is not None and "magnitude_vector" in parts)
    is_embedding = "embedding_A" in parts or "embedding_B" in parts
    needed = ["embedding_A", "embedding_B"] if is_embedding else ["A.weight", "B.weight"]
    needed += ["magnitude_vector"] * is_dora
    needed += ["B.bias"] * ("B.bias" in parts and (settings.has_bias or layer.scaling is not None))
    _check_parts(parts, needed)
    a, b = parts[needed[0]], parts[needed[1]]
    rank = settings.rank(layer.key) if layer.scaling is None else (*a.shape, 1)[0]
    is_flipped |= is_embedding
    shape = weight.shape[::-1] if is_flipped else weight.shape
    if len(shape) < 2 or (a.shape, b.shape) != ((rank, *shape[1:]), (shape[0], rank, *[1] * (len(shape) - 2))):
        raise CheckpointError(
            f"the adapter's shapes {a.shape} and {b.shape} do not fit a weight of shape {weight.shape} at rank {rank}"
        )
    b = reshaped(b, b.shape[:2])
    left, right = (transposed(a), transposed(b)) if is_flipped else (b, a)
    if not is_dora:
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


def _settle_tie(model: _MergedTensors, group: Sequence[str], adapter: Adapter) -> bool:
    """Change tied weights together, or leave them apart, as they were in training. Returns whether they are apart."""
    target, settings, changes, (first, *others) = model.target, adapter.settings, model.changes, group
    if changes.keys().isdisjoint(group):
        return False
    rows = {target.name(f"{name}.weight"): settings.tokens(name) for name in adapter.rows}
    added = {target.name(f"{name}.weight") for name in adapter.layers}
    trained = {target.name(name) for name in adapter.whole if settings.is_saved_whole(name)}
    if first in rows:
        is_shared = all(rows.get(name, rows[first]) == rows[first] and name not in added | trained for name in others)
    else:
        is_alone = not any(name in changes or name in target.records for name in others)
        is_shared = is_alone and (settings.keeps_ties or first not in trained)
    if not is_shared:
        if target.loaded is None and not any(name in changes or name in target.records for name in others):
            raise CheckpointError(
                f"the adapter changes {first!r} and not the model's head, which is tied to it; "
                "give the model an 'lm_head.weight' of its own first"
            )
        return True
    if first in added and not settings.keeps_ties:
        message = f"the adapter changes {first!r} and not the model's head, which is tied to it"
        warn(f"{message}; as in PEFT's own merge, the head changes too", stacklevel=4)
    shared = changes[first]
    for name in group:
        changes.pop(name, None)
    changes.update((name, shared) for name in group if name in target.records)
    return False
