"""A pipeline: lazyckpt loads each component, and diffusers puts them together."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from transformers import PreTrainedModel

from lazyckpt._base.errors import CheckpointError, blame
from lazyckpt._base.sizes import format_size
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._formats.filenames import names_by_rank
from lazyckpt._formats.pipeline import components_in
from lazyckpt._integrations.diffusers import classes, single_file
from lazyckpt._integrations.diffusers.lora import Lora
from lazyckpt._integrations.diffusers.model import config_of, load_model
from lazyckpt._integrations.diffusers.options import ModelOptions
from lazyckpt._integrations.diffusers.weights import unquantized
from lazyckpt._integrations.source import ModelSource
from lazyckpt._integrations.transformers import loading, tokenizer
from lazyckpt._model.config import quantization_of
from lazyckpt._model.folder import ModelFolder
from lazyckpt._model.names import CONFIG, PIPELINE_INDEX
from lazyckpt._modules.load_into import MismatchError, some
from lazyckpt._modules.offload.sharing import SharedBudget


class _Component(NamedTuple):
    name: str
    cls: Any
    #: Its own folder.
    source: ModelSource
    options: ModelOptions

    @property
    def has_weights(self) -> bool:
        return issubclass(self.cls, torch.nn.Module)

    @property
    def is_upcast(self) -> bool:
        """Whether the pipeline may cast it to float32 and back as it runs, which an offloaded model cannot be."""
        is_half = self.has_weights and self.options.dtype is torch.float16
        return is_half and bool(config_of(self.source).get("force_upcast"))


def load_pipeline(
    cls: Any, source: ModelSource, config: Any, lora: Lora | None, options: ModelOptions, given: dict[str, Any]
) -> Any:
    """With `config`, which is a pipeline's folder, `source` is a single file. `given` is passed on to diffusers."""
    if config is not None and (not isinstance(config, ModelSource) or (source.folder and source.folder.is_pipeline)):
        raise TypeError("for a pipeline, config= is the path or URL of its folder, and the source is a single file")
    home = source if config is None else config
    folder, index = _index(home)
    with blame(home.name):
        kind = None if given.get("custom_pipeline") else classes.pipeline_class(cls, index, options.is_trusted)
    named = components_in(index)
    needed = named if kind is None else [name for name in named if name in kind._get_signature_keys(kind)[0]]
    own = [name for name in needed if name not in given]
    loras = {} if lora is None else lora.parts([*needed, *given], kind)
    for name in loras.keys() - own:
        if given[name] is not None:
            raise ValueError(
                f"the LoRA changes the {name}, which you have passed; load that with its own part as lora="
            )

    with ExitStack() as stack:
        components = {}
        for name in own:
            # The oldest pipelines have all their files in one folder.
            is_flat = folder.listing is not None and name not in folder.listing and CONFIG in folder.listing
            part = stack.enter_context(home.within("" if is_flat else name))
            with blame(part.name):
                part_class = classes.component_class(index[name][0], index[name][1], part, options.is_trusted)
            components[name] = _Component(name, part_class, part, _with_variant(options.for_component(name), part))
        variants = {each.options.variant for each in components.values() if each.has_weights}
        if options.variant and variants == {None}:
            raise FileNotFoundError(f"no component of {home.name} has the variant {options.variant!r}")
        single = None if config is None else source
        loaded = _load_components(components, single, loras, options.offload)

    with tempfile.TemporaryDirectory(prefix="lazyckpt-") as local:
        # With null entries diffusers takes the components as they are, and imports nothing that the index names.
        Path(local, PIPELINE_INDEX).write_text(json.dumps({**index, **dict.fromkeys(named, (None, None))}))
        for name, location in folder.settings_files(["pipeline.py"], True) if options.is_trusted else ():
            if "/" not in name:
                with suppress(FileNotFoundError):
                    Path(local, name).write_bytes(location.read_start(location.open().size))
        pipeline = cls.from_pretrained(local, trust_remote_code=options.is_trusted, **loaded, **given)
    pipeline.register_to_config(_name_or_path=source.name)
    return pipeline


def _index(home: ModelSource) -> tuple[ModelFolder, Mapping[str, Any]]:
    with blame(home.name):
        if home.folder is None:
            raise CheckpointError(
                "a pipeline is a folder; for a single file, pass config= the folder of a pipeline of the same kind"
            )
        if (index := home.folder.config(PIPELINE_INDEX)) is None:
            raise CheckpointError(f"it has no {PIPELINE_INDEX}, so it is no pipeline; for one model, pass its class")
    return home.folder, index


def _with_variant(options: ModelOptions, source: ModelSource) -> ModelOptions:
    """A component that lacks the variant has its plain weights, as in diffusers."""
    if options.variant and source.folder is not None:
        try:
            source.folder.first_of(names_by_rank(options.variant))
        except FileNotFoundError:
            return options._replace(variant=None)
    return options


def _load_components(
    components: Mapping[str, _Component], single: ModelSource | None, loras: Mapping[str, Lora], offload: Any
) -> dict[str, Any]:
    """With a budget, those that have to stay in memory come first, and the others share what they leave."""
    resident = [name for name, each in components.items() if offload is None or each.is_upcast]
    loaded = {name: _load(components[name], single, loras.get(name), None) for name in resident}
    if offload is not None:
        reserved = sum(4 * parameter.numel() for model in loaded.values() for parameter in model.parameters())
        if reserved >= offload:
            raise ValueError(
                f"offload= must be more than {format_size(reserved)} for the {' and '.join(resident)}, which has "
                "force_upcast and so stays in memory with dtype=float16"
            )
        budget = SharedBudget(offload - reserved)
        loaded |= {n: _load(each, single, loras.get(n), budget) for n, each in components.items() if n not in loaded}
    return loaded


def _load(component: _Component, single: ModelSource | None, lora: Lora | None, budget: SharedBudget | None) -> Any:
    cls, source, options = component.cls, component.source, component.options._replace(offload=budget)
    with blame(source.name):
        if issubclass(cls, PreTrainedModel):
            return _load_from_transformers(component._replace(options=options), single, lora)
        if issubclass(cls, diffusers.ModelMixin) and issubclass(cls, diffusers.ConfigMixin):
            return load_model(cls, single or source, config_of(source), lora, options, {})
        if component.has_weights or not (issubclass(cls, diffusers.ConfigMixin) or _is_from_transformers(cls)):
            raise CheckpointError(f"{cls.__name__} loads in a way of its own; load this component, and pass it")
        if lora is not None:
            raise CheckpointError(f"the LoRA has tensors for it, and a {cls.__name__} has no weights")
        return load_weightless(cls, source, options.is_trusted, {})


def _is_from_transformers(cls: type) -> bool:
    return "transformers" in classes.libraries_of(cls)


def load_weightless(cls: Any, source: ModelSource, is_trusted: bool, options: dict[str, Any]) -> Any:
    """A scheduler, a tokenizer or a processor."""
    if _is_from_transformers(cls):
        return tokenizer.load_small(cls, source, {**options, "trust_remote_code": is_trusted})
    if (path := source.local_copy([cls.config_name], with_code=False)) is None:
        raise ValueError(f"{source.name} is in no folder, so it has no {cls.config_name}; pass a path or URL")
    return cls.from_pretrained(path, **options)


def _load_from_transformers(component: _Component, single: ModelSource | None, lora: Lora | None) -> Any:
    name, cls, source, options = component
    config, dtype, weights = config_of(source), options.dtype, None
    if single is not None:
        dtype = dtype or torch.float32
        stored = unquantized(single.weights(None, None, None), {}, options.dequantize, dtype)
        stored = single_file.without_trainer_state(stored)
        found = single_file.text_encoder_in(stored, name, cls, source.config_path(with_code=False))
        weights = None if found is None else Checkpoint(found).replace(config=config)
    if weights is None:
        weights = source.weights(options.variant, options.use_safetensors, None)
        if options.dequantize or not quantization_of(config):  # transformers can keep a model quantized
            stated = dtype or config.get("dtype") or config.get("torch_dtype") or torch.float32
            weights = unquantized(weights, config, options.dequantize, stated)
    if lora is not None:
        weights = lora.merged(weights, dtype)
    how = loading.Loading(options.offload, dequantize=False, lora=None, strict=False, copy=options.copy)
    passed = {"dtype": dtype, "device_map": options.device, "progress": options.progress, "output_loading_info": True}
    with ModelSource(weights, "", {}) as view:
        model, report = loading.load_model(cls, view, how, {}, {**passed, "trust_remote_code": options.is_trusted})
    if report["missing_keys"]:
        raise MismatchError(f"it has no values for {cls.__name__}'s {some(sorted(report['missing_keys']))}")
    model.name_or_path = model.config.name_or_path = source.name
    return model
