"""The names and layouts that transformers gives a checkpoint's tensors as it loads them.

transformers renames and fuses weights, by a mapping of its own for each architecture. The model is built here on the
meta device, and that mapping is applied to records. Nothing is read, but torch and transformers are imported.
"""

import copy
import importlib.util
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lazyckpt._base.errors import CheckpointError
from lazyckpt._index.records import Record, Shape
from lazyckpt._model.config import Config, untied, without_quantization


def loaded_models(
    records: Mapping[str, Record], config: Config | None, why: str, classes: Sequence[str] = ()
) -> "Iterator[LoadedModel]":
    """The checkpoint as each of `classes` would load it, and then as the config's own class would.

    There are none if transformers does not know the model. `why` starts the error for an absent transformers.
    """
    if not config or not isinstance(config.get("model_type"), str):
        return
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise CheckpointError(
            f"{why}; transformers renames and fuses weights as it loads them, and is needed to tell how: "
            "pip install 'lazyckpt[transformers]'"
        )
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return
    seen, failure = set(), None
    for name in dict.fromkeys([*classes, *(config.get("architectures") or ()), "AutoModel"]):
        try:
            model = _empty_model(name, config)
        except Exception as error:  # a model's constructor may raise anything
            failure = error
            continue
        if model is not None and type(model) not in seen:
            seen.add(type(model))
            yield LoadedModel(model, records, config)
    if failure and not seen:
        raise CheckpointError(f"{why}, and transformers cannot build the model to tell its names: {failure!r}")


def as_saved(state: dict[str, Any], config: Config) -> dict[str, Any]:
    """What `save_pretrained` would write, for torch tensors that have the names and shapes of the model in memory.

    A trainer saves them so. Any other tensors are given back as they are.
    """
    from transformers.core_model_loading import revert_weight_conversion

    try:
        model = _empty_model(config["architectures"][0], config)
        own = model.state_dict()
    except Exception:  # transformers does not know the model, or its constructor has raised
        return state
    if any(name not in own or own[name].shape != tensor.shape for name, tensor in state.items()):
        return state
    saved = revert_weight_conversion(model, dict(state))
    return state if saved.keys() == state.keys() else saved  # if no name changes, they may be in either layout


def _config_object(config: Config) -> Any:
    import transformers

    # An implementation that the config names may be a kernel to download.
    fields = {key: value for key, value in without_quantization(config).items() if not key.endswith("_implementation")}
    # transformers writes an infinity in JSON as an object.
    fields = json.loads(json.dumps(fields), object_hook=lambda d: float(d["__float__"]) if "__float__" in d else d)
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(fields)


def _empty_model(class_name: str, config: Config) -> Any:
    import torch
    import transformers

    cls, settings = getattr(transformers, class_name, None), _config_object(config)
    with torch.device("meta"):
        if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel):
            text = settings.get_text_config()
            is_text_model = type(text) is cls.config_class
            return cls._from_config(text if is_text_model else settings, attn_implementation="eager")
        if type(settings) in getattr(cls, "_model_mapping", ()):
            return cls.from_config(settings, attn_implementation="eager", trust_remote_code=False)  # type: ignore[union-attr]
    return None


class _ConverterCall(NamedTuple):
    """One use of a converter. The meta tensors that went in and came out are known by their names."""

    rearrangement: Any
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    values: dict[Any, Any]


class LoadedModel(Mapping[str, Record]):
    """A checkpoint's tensors, under the names and in the layouts of one class of model."""

    def __init__(self, model: Any, records: Mapping[str, Record], config: Config) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping

        self._model, self._records, self._config, self._state = model, records, config, model.state_dict()
        #: The shape of each tensor that the model has, whether or not the checkpoint fills it.
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in self._state.items()}
        #: The stored names that the model has no use for.
        self.unexpected: list[str] = []
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        #: Where each tensor comes from: a stored name, a conversion, or one that failed.
        self._origins: dict[str, str | _ConverterCall | Exception] = {}
        sources: dict[str, dict[str, str]] = defaultdict(dict)
        for stored in sorted(records, key=loading.dot_natural_key):
            name, pattern = self._renamed(stored)
            if name not in self.shapes:
                self.unexpected.append(stored)
            elif pattern is None:
                self._origins.setdefault(name, stored)
            else:
                sources[name][stored] = pattern
        legacy = [each.source_patterns for each in get_checkpoint_conversion_mapping("legacy")]
        own = [each for each in self._renamings if each.source_patterns not in legacy]
        #: The architecture's renamings, if the checkpoint has the names that they start from.
        self._style = own if any(each.was_used() for each in own) else []
        for name, patterns in sources.items():
            try:
                conversion = self._converted(name, patterns)
                self._origins.update(dict.fromkeys(conversion.outputs, conversion))
            except Exception as error:  # a converter may raise anything, which matters only if its tensor is wanted
                self._origins[name] = error

    def __iter__(self) -> Iterator[str]:
        return iter(self._origins)

    def __len__(self) -> int:
        return len(self._origins)

    def __contains__(self, name: object) -> bool:
        return name in self._origins

    def __getitem__(self, name: str) -> Record:
        from lazyckpt._model.rearranging import joined

        return joined(self._value(name))

    def slices(self, name: str) -> list[Record]:
        """A tensor's slices along its first axis, such as the experts of a fused weight."""
        from lazyckpt._model.rearranging import slices

        return slices(self._value(name))

    @property
    def ties(self) -> list[list[str]]:
        """The groups of names that share a weight. The first of each is the one that the others are tied to."""
        groups: dict[str, list[str]] = {}
        for name, source in self._model.all_tied_weights_keys.items():
            groups.setdefault(source, [source]).append(name)
        return list(groups.values())

    @property
    def missing(self) -> list[str]:
        """The model's tensors that the checkpoint does not fill, directly or through a tie."""
        tied = {name for group in self.ties if any(map(self.__contains__, group)) for name in group}
        return [name for name in self.shapes if name not in self and name not in tied]

    @property
    def can_untie(self) -> bool:
        """Whether `tie_word_embeddings=False` changes nothing else. T5 takes it to mean that outputs are not scaled."""
        before, after = (untied(_config_object(each).to_dict()) for each in (self._config, untied(self._config)))
        return before == after

    def parameters_of(self, module: str) -> list[str]:
        """The names of a module's own parameters, in the module's order."""
        return [name for name in self.shapes if name.rpartition(".")[0] == module]

    def is_transposed(self, module: str) -> bool:
        """Whether a module of fused experts has each expert's weight as (inputs, outputs)."""
        return getattr(self._model.get_submodule(module), "is_transposed", False)

    def loaded_name(self, name: str) -> str:
        """The model's name for a tensor that has an older one. The name of a tensor that is converted stays."""
        renamed, pattern = self._renamed(name)
        return renamed if pattern is None and renamed in self.shapes and name not in self.shapes else name

    def stored(self, changes: Mapping[str, Record | list[Record]]) -> dict[str, Record]:
        """The stored tensors that have to change, or be added, for the model's to change so. A list is of `slices`."""
        from lazyckpt._model.rearranging import joined

        result: dict[str, Record] = {}
        conversions: dict[int, _ConverterCall] = {}
        for name, value in changes.items():
            origin = self._origin(name) if name in self else self._new_name(name)
            if isinstance(origin, str):
                result[origin] = joined(value)
            elif joined(value).shape != origin.outputs[name].shape:
                raise CheckpointError(f"{name!r} is stored in another layout, so its shape cannot change")
            else:
                conversions[id(origin)] = origin
        for rearrangement, inputs, outputs, values in conversions.values():
            changed = rearrangement.backward(values, {outputs[n]: changes[n] for n in outputs if n in changes})
            result.update((name, joined(changed[tensor])) for name, tensor in inputs.items() if tensor in changed)
        return result

    def _renamed(self, stored: str) -> tuple[str, str | None]:
        """The model's name for a stored one, and the pattern of the converter that takes it, if one does."""
        from transformers.core_model_loading import rename_source_key

        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(stored, self._renamings, self._converters, prefix, self._state)
        if name not in self.shapes and stored in self.shapes:
            return rename_source_key(stored, [], [], prefix, self._state)
        return name, pattern

    def _converted(self, name: str, patterns: Mapping[str, str]) -> _ConverterCall:
        import torch

        from lazyckpt._model.rearranging import Rearrangement

        first = next(iter(patterns.values()))
        converter = copy.deepcopy(next(each for each in reversed(self._converters) if first in each.source_patterns))
        with torch.inference_mode(False):  # where torch does not break operations into the basic ones
            inputs: dict[str, Any] = {each: torch.empty(self._records[each].shape, device="meta") for each in patterns}
            for stored, pattern in patterns.items():
                converter.add_tensor(name, stored, pattern, inputs[stored])
            with Rearrangement() as rearrangement:
                converted = converter.convert(name, model=self._model, config=self._model.config)
        outputs = {key: each[0] if isinstance(each, list) else each for key, each in converted.items()}
        values = rearrangement.forward({tensor: self._records[stored] for stored, tensor in inputs.items()})
        return _ConverterCall(rearrangement, inputs, outputs, values)

    def _origin(self, name: str) -> str | _ConverterCall:
        if isinstance(origin := self._origins[name], Exception):
            raise CheckpointError(f"transformers makes {name!r} in a way that cannot be followed: {origin}")
        return origin

    def _value(self, name: str) -> Record | list[Record]:
        origin = self._origin(name)
        return self._records[origin] if isinstance(origin, str) else origin.values[origin.outputs[name]]

    def _new_name(self, name: str) -> str:
        """The name to store a tensor under that the checkpoint lacks, in the style of the checkpoint's other names."""
        from transformers.core_model_loading import PrefixChange, apply_renamings

        style = [each for each in self._style[::-1] if not isinstance(each, PrefixChange)]
        undoing: list[Any] = [each.reverse_transform() for each in style]
        for stored in (apply_renamings(name, undoing), name):
            if stored not in self._records and self._renamed(stored) == (name, None):
                return stored
        if name in self._records:
            raise CheckpointError(f"{name!r} cannot be added, since the checkpoint has another tensor of that name")
        return name
