"""One model: built empty, given unread tensors by diffusers' own code, and then read or offloaded."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers.models.model_loading_utils import load_model_dict_into_meta
from diffusers.models.modeling_utils import no_init_weights

from lazyckpt._base.errors import CheckpointError, blame
from lazyckpt._base.messages import listed
from lazyckpt._base.warnings import warn
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._formats.text import decode_json
from lazyckpt._integrations import filling
from lazyckpt._integrations.diffusers import single_file
from lazyckpt._integrations.diffusers.lora import Lora
from lazyckpt._integrations.diffusers.options import ModelOptions
from lazyckpt._integrations.diffusers.weights import as_lazy, unquantized
from lazyckpt._integrations.source import ModelSource
from lazyckpt._model.config import Config, without_quantization
from lazyckpt._model.names import CONFIG
from lazyckpt._modules.load_into import MismatchError, commonest_prefix, some
from lazyckpt._modules.state import as_unread


def config_of(source: Any) -> Config:
    """The config in or beside a source, or the mapping itself."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, ModelSource):
        raise TypeError(f"config must be a dict, a path or a URL, and not a {type(source).__name__}")
    with blame(source.name):
        if source.folder is not None and source.folder.is_pipeline and source.folder.config() is None:
            raise CheckpointError("it is a pipeline; pass a pipeline's class, or subfolder= the name of a component")
        path = Path(source.config_path(with_code=False))
        return decode_json((path / CONFIG if path.is_dir() else path).read_bytes(), dict[str, Any], "config")


def load_model(
    cls: Any, source: ModelSource, config: Config, lora: Lora | None, options: ModelOptions, fields: Mapping[str, Any]
) -> Any:
    """`fields` change the config."""
    if isinstance(options.dtype, Mapping):
        raise TypeError(f"a dict of dtypes is for a pipeline, and {cls.__name__} is a model")
    weights = source.weights(options.variant, options.use_safetensors, None)
    dtype = options.dtype or torch.get_default_dtype()
    with blame(source.name):
        weights = single_file.without_trainer_state(unquantized(weights, config, options.dequantize, dtype))
        model = _empty(cls, without_quantization(config), fields, dtype)
        state = _state_dict(model, weights)
        if lora is not None and lora.fits(weights) and not lora.fits(state):  # it has the single file's names
            state = _state_dict(model, lora.merged(weights, dtype))
        elif lora is not None:
            state = as_unread(lora.merged(Checkpoint(as_lazy(state)), dtype, model.config))
        _check(model, state)
    kept = model._keep_in_fp32_modules or []
    load_model_dict_into_meta(
        model,
        OrderedDict(state),
        dtype=options.dtype,
        keep_in_fp32_modules=kept if isinstance(kept, list) else [kept],
        device_map={"": options.device} if options.device is not None and options.offload is None else None,
    )
    if options.offload is not None:
        filling.offload_all(model, options.offload, options.device)
    else:
        filling.read_all(model, options.progress, options.copy)
        if options.device is not None:
            model.to(options.device)  # the buffers that the constructor computed
    model.register_to_config(_name_or_path=source.name)
    return model.eval()


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _empty(cls: Any, config: Config, fields: Mapping[str, Any], dtype: torch.dtype) -> Any:
    with _default_dtype(dtype), no_init_weights(), init_empty_weights():
        model, unused = cls.from_config(dict(config), return_unused_kwargs=True, **fields)
    if unknown := [name for name in fields if name in unused and name not in config]:
        raise TypeError(f"{unknown[0]}= is neither an option of from_pretrained nor a field of {cls.__name__}'s config")
    return model


def _state_dict(model: Any, weights: Checkpoint) -> dict[str, Any]:
    """Unread tensors under the model's names, where the checkpoint has those, older ones or the original layout's."""
    state = as_unread(weights)
    model._fix_state_dict_keys_on_load(state)
    own = set(model.state_dict())
    if own <= state.keys() or state.keys() <= own:
        return state
    candidates = [state, _below_prefix(state, own)]
    try:
        candidates.insert(1, single_file.converted(type(model), weights, model.config))
    except MismatchError:
        if all(map(own.isdisjoint, candidates)):
            raise
    return max(candidates, key=lambda each: len(own & each.keys()))


def _below_prefix(state: Mapping[str, Any], own: set[str]) -> dict[str, Any]:
    """The whole model, if it lies below a prefix, as in a trainer's file. Otherwise empty."""
    prefix, found = commonest_prefix(state, own)
    if found < len(own):
        return {}
    other, found = commonest_prefix((name for name in state if not name.startswith(f"{prefix}.")), own)
    if found == len(own):
        raise MismatchError(
            f"it has the model under both {prefix!r} and {other!r}; pass lazyckpt.open(source).under(...) as the source"
        )
    return {name.removeprefix(f"{prefix}."): each for name, each in state.items() if name.startswith(f"{prefix}.")}


def _check(model: Any, state: Mapping[str, Any]) -> None:
    """Raise for a weight that would stay unfilled, which diffusers only logs."""
    kind, own = type(model).__name__, model.state_dict()
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    unused = [name for name in state if name not in own and not any(re.search(each, name) for each in ignored)]
    if missing := [name for name in own if name not in state and not name.endswith(".num_batches_tracked")]:
        others = f", and has tensors that the model lacks: {listed(list(map(repr, unused)), 3)}" if unused else ""
        raise MismatchError(f"it has no values for {kind}'s {some(missing)}{others}")
    for name, tensor in own.items():
        if name in state and state[name].shape != tensor.shape:
            raise MismatchError(
                f"{name!r} has the shape {tuple(state[name].shape)}, and by the config it is {tuple(tensor.shape)}"
            )
    if unused:
        warn(f"{kind} has no place for {some(unused)}, which the checkpoint has", stacklevel=5)
