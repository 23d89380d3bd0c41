"""Opening the sources of a call, and choosing the loader for its class."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import diffusers

from lazyckpt._base.sizes import parse_size
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._integrations.diffusers import classes
from lazyckpt._integrations.diffusers.lora import Lora
from lazyckpt._integrations.diffusers.model import config_of, load_model
from lazyckpt._integrations.diffusers.options import take_model_options
from lazyckpt._integrations.diffusers.pipeline import load_pipeline, load_weightless
from lazyckpt._integrations.source import ModelSource, take_open_options
from lazyckpt._storage.urls import share_options


def load(
    cls: Any,
    source: Any,
    offload: int | str | None,
    dequantize: bool,
    adapter: Any,
    scale: float,
    copy: bool,
    options: dict[str, Any],
) -> Any:
    classes.check_loadable(cls)
    if adapter is None and scale != 1:
        raise TypeError("lora_scale= needs lora=")
    open_options = take_open_options(source, options)
    chosen = take_model_options(options, None if offload is None else parse_size(offload), dequantize, copy)
    subfolder, config = options.pop("subfolder", None), options.pop("config", None)
    with ExitStack() as stack:
        weights = stack.enter_context(ModelSource(source, "", open_options))
        with_weights = [weights]

        def opened(other: Any) -> ModelSource:
            return stack.enter_context(ModelSource(other, "", _options_for(other, weights.name, open_options)))

        lora = None
        if adapter is not None:
            with_weights.append(opened(_as_source(adapter)))
            lora = Lora(with_weights[-1].weights(None, None, None), scale)
        if isinstance(config, str | os.PathLike):
            with_weights.append(config := opened(config))
        if subfolder and isinstance(config, ModelSource) and weights.folder is None:  # as in `from_single_file`
            config = stack.enter_context(config.within(subfolder))
        elif subfolder:
            weights = stack.enter_context(weights.within(subfolder))

        if classes.is_pipeline(cls):
            result = load_pipeline(cls, weights, config, lora, chosen, options)
        elif cls is diffusers.AutoModel or issubclass(cls, diffusers.ModelMixin):
            config = config_of(weights) if config is None else config_of(config)
            result = load_model(classes.model_class(cls, config), weights, config, lora, chosen, options)
        elif offload is not None or dequantize or lora is not None or config is not None:
            raise TypeError(f"offload=, dequantize=, lora= and config= are for models, and {cls.__name__} is not one")
        else:
            result = load_weightless(cls, weights, chosen.is_trusted, options)
        for each in with_weights if offload is not None else ():
            each.keep_open()
        return result


def _as_source(adapter: Any) -> Any:
    if not isinstance(adapter, Mapping) or isinstance(adapter, Checkpoint):
        return adapter
    tensors = Checkpoint(adapter)
    if not any(name.endswith(".alpha") for name in tensors):
        raise ValueError("a dict of a LoRA's tensors has no alphas, and no header to give its scaling; pass its file")
    return tensors


def _options_for(other: Any, source: str, open_options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the source's options that suit its LoRA or its config."""
    if isinstance(other, Checkpoint):
        return {}
    options = {name: value for name, value in open_options.items() if name != "format"}
    storage = options.pop("storage_options", None)
    if storage and isinstance(other, str | os.PathLike) and share_options(source, os.fsdecode(other)):
        options["storage_options"] = {name: value for name, value in storage.items() if name != "revision"}
    return options
