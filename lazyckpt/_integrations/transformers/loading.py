"""`from_pretrained` for a model: transformers builds it from unread tensors, which are then read or offloaded."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedConfig
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from lazyckpt._base.errors import CheckpointError, blame
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._integrations import filling
from lazyckpt._integrations.source import ModelSource, with_config
from lazyckpt._integrations.transformers import configs, strict
from lazyckpt._integrations.transformers.stored import LazySlice, ReadOnDemand
from lazyckpt._model.config import quantization_of
from lazyckpt._model.names import ADAPTER_CONFIG, CODE_FOLDER, MODEL_FILES
from lazyckpt._modules.offload.sharing import SharedBudget, parse_budget
from lazyckpt._modules.state import as_unread
from lazyckpt._storage.urls import share_options
from lazyckpt._tensor.tensor import LazyTensor

_DISTRIBUTING = ("distributed_config", "device_mesh", "tp_plan", "tp_size")
_SPREADING = {"auto", "balanced", "balanced_low_0", "sequential", "disk"}  # values of `device_map`


class Loading(NamedTuple):
    """The options of `from_pretrained` that are lazyckpt's own."""

    offload: int | str | SharedBudget | None
    dequantize: bool
    lora: Any
    strict: bool
    copy: bool


def load_model(
    cls: Any, source: ModelSource, loading: Loading, open_options: Mapping[str, Any], options: dict[str, Any]
) -> Any:
    if is_deepspeed_zero3_enabled():
        raise CheckpointError("DeepSpeed's ZeRO-3 is enabled, and loads in a way of its own that is not supported")
    if options.pop("gguf_file", None) is not None:
        raise TypeError("gguf_file= is not supported; transformers reads such a file only from a local folder")
    if options.pop("state_dict", None) is not None:
        raise TypeError("state_dict= is not supported; pass lazyckpt.open(source).replace(state_dict) as the source")
    gives_report = options.pop("output_loading_info", False)
    budget = None if loading.offload is None else parse_budget(loading.offload)
    variant, use_safetensors = options.pop("variant", None), options.pop("use_safetensors", None)
    progress, is_trusted, given = (
        options.pop("progress", False),
        options["trust_remote_code"],
        options.pop("config", None),
    )
    with ExitStack() as stack:
        beside = source.local_copy(MODEL_FILES, is_trusted)
        if loading.lora is None:
            _refuse_adapter(source, beside)
        if isinstance(given, PreTrainedConfig):
            config, rest = given, options
        elif given is None:
            config, rest = configs.read_config(cls, with_config(beside, source.name), options)
        else:
            shared = open_options if share_options(source.name, os.fsdecode(given)) else {}
            other = stack.enter_context(ModelSource(given, "", shared))
            config, rest = configs.read_config(cls, other.config_path(is_trusted), options)
        checkpoint = source.weights(variant, use_safetensors, getattr(config, "transformers_weights", None))
        if loading.dequantize or loading.lora is not None:
            checkpoint, config = _transformed(checkpoint, config, loading, rest)
        if loading.lora is not None:  # an adapter may bring generation settings
            source.use_files_of(checkpoint)
            beside = source.local_copy(MODEL_FILES, is_trusted)
        _refuse_torchao(config, source.name)
        chosen, config = configs.model_class(cls, config, rest)
    if beside is not None and rest.get("generation_config") is None and chosen.can_generate():
        overrides = {} if configs.is_auto(cls) else {name: options[name] for name in options.keys() - rest.keys()}
        rest["generation_config"] = configs.generation_config(beside, overrides)

    obstacle = _needs_real_tensors(config, rest)
    if budget is not None and obstacle:
        raise ValueError(f"offload= cannot be combined with {obstacle}")
    device = None if budget is None else _offload_device(rest.pop("device_map", None))
    tensors = _in_loading_order(checkpoint)
    for extra in source.extra_weights(getattr(type(config), "extra_files", ())):  # experimental in transformers
        tensors.update(extra.items())
    with ThreadPoolExecutor(1) as queue:
        state = as_unread(tensors, partial(ReadOnDemand, queue=queue) if obstacle else LazySlice)
        model, report = chosen.from_pretrained(None, config=config, state_dict=state, output_loading_info=True, **rest)

    if loading.strict:
        with blame(source.name):
            if not any(isinstance(value, LazySlice) and value.is_wanted for value in state.values()):
                strict.check_some_fit(model, state)
            strict.check_body(model, report, {name: tuple(lazy.shape) for name, lazy in tensors.items()})
    if budget is None:
        filling.read_all(model, progress, loading.copy)
    else:
        filling.offload_all(model, budget, device)
        if model.can_generate():
            model.generation_config.disable_compile = True  # on a GPU, `generate` would compile it by itself
        source.keep_open()
    model.name_or_path = model.config.name_or_path = source.name
    if is_trusted and beside is not None and os.path.exists(os.path.join(beside, CODE_FOLDER, "generate.py")):
        model.generate = partial(model.load_custom_generate(beside, trust_remote_code=True), model=model)
    return (model, report) if gives_report else model


def _refuse_adapter(source: ModelSource, beside: str | None) -> None:
    """Raise if the folder has an adapter. transformers would apply it, so to skip it would give another model."""
    if beside is not None and source.is_chosen_from and os.path.exists(os.path.join(beside, ADAPTER_CONFIG)):
        with blame(source.name):
            raise CheckpointError(
                "it holds a PEFT adapter; pass the base model as the source, and this folder as lora="
            )


def _refuse_torchao(config: Any, source: str) -> None:
    """Raise for weights that torchao quantized. transformers rebuilds those from the headers of local files."""
    if (quantization_of(configs.as_json(config)) or {}).get("quant_method") == "torchao":
        with blame(source):
            raise CheckpointError(
                "its weights are quantized by torchao, which transformers loads only from files that it opens itself; "
                "pass dequantize=True, or use the class's own from_pretrained"
            )


def _transformed(
    checkpoint: Checkpoint, config: Any, loading: Loading, options: Mapping[str, Any]
) -> tuple[Checkpoint, Any]:
    """Dequantize and merge. Returns the view, and the configuration with the changes that the view has made."""
    view = stated = checkpoint.replace(config=configs.as_json(config))
    if loading.dequantize:  # to the model's dtype, so that the weights are rounded once
        choices = (options.get("dtype"), options.get("torch_dtype"), config.dtype, "bfloat16")
        view = view.dequantize(next(each for each in choices if each not in (None, "auto") and type(each) is not dict))
    if loading.lora is not None:
        view = view.merge_lora(loading.lora)
    return view, configs.with_changes(config, stated.config or {}, view.config or {})


def _devices(device_map: Any) -> set[Any]:
    return set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}


def _offload_device(device_map: Any) -> Any:
    """The one device of a `device_map`. For transformers, a bare "cuda" is the GPU of the process's local rank."""
    return f"cuda:{int(os.environ.get('LOCAL_RANK', 0))}" if device_map == "cuda" else _devices(device_map).pop()


def _needs_real_tensors(config: Any, options: Mapping[str, Any]) -> str | None:
    """Name the option, if any, that hands the weights to code which may use their memory directly or move them."""
    if options.get("quantization_config") is not None:
        return "quantization_config="
    if any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True))):
        return "a model that stays quantized; pass dequantize=True"
    if distributing := [name for name in _DISTRIBUTING if options.get(name) is not None]:
        return f"{distributing[0]}="
    if len(devices := _devices(options.get("device_map"))) != 1 or devices & _SPREADING:
        return "a device_map of several devices; name one, as in device_map='cuda'"
    return None


def _in_loading_order(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """Order the tensors as safetensors does, by name: with no dtype given, transformers takes the first float's."""
    items = checkpoint.items()
    return dict(sorted(items, key=lambda item: item[0]) if checkpoint.format == "safetensors" else items)
