"""A model's configuration, its class and its generation settings, as transformers would settle them."""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.initialization import meta_device_safe_creation_ops

from lazyckpt._model.config import Config
from lazyckpt._model.names import CONFIG, GENERATION_CONFIG

#: Options of `from_pretrained` that a configuration would take for its own.
_NOT_FOR_THE_CONFIG = ("dtype", "torch_dtype", "quantization_config", "generation_config", "fusion_config")


def is_auto(cls: Any) -> bool:
    return not issubclass(cls, PreTrainedModel)


def read_config(cls: Any, path: str, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The configuration in a local folder or file, changed by the options that name its fields; and the others."""
    kept = {name: options[name] for name in (*_NOT_FOR_THE_CONFIG, "trust_remote_code") if name in options}
    offered = {name: value for name, value in options.items() if name not in kept}
    if is_auto(cls):
        reader, offered["trust_remote_code"] = AutoConfig, options["trust_remote_code"]
    else:
        reader = cls.config_class
    config, unused = reader.from_pretrained(path, return_unused_kwargs=True, **offered)
    return config, {name: value for name, value in options.items() if name in unused or name in kept}


def model_class(cls: Any, config: PreTrainedConfig, options: Mapping[str, Any]) -> tuple[Any, PreTrainedConfig]:
    """The class that an Auto class stands for, and the part of the configuration that it takes.

    An Auto class's `from_pretrained` needs a path, so unless its table settles the matter, the class is asked to build
    an empty model. That takes a tenth of a load that copies nothing.
    """
    if not is_auto(cls):
        return cls, config
    listed = getattr(cls, "_model_mapping", {}).get(type(config), None)
    if getattr(listed, "config_class", None) is type(config) and not getattr(config, "auto_map", None):
        return listed, config
    passed = {name: options[name] for name in ("trust_remote_code", "attn_implementation") if name in options}
    with torch.device("meta"), meta_device_safe_creation_ops():
        empty = cls.from_config(copy.deepcopy(config), **passed)
    if type(empty.config) is type(config) or not isinstance(text := config.get_text_config(), type(empty.config)):
        return type(empty), config
    text = copy.deepcopy(text)  # the language model of one that also takes images or sound
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    return type(empty), text


def as_json(config: PreTrainedConfig) -> Config:
    return json.loads(config.to_json_string(use_diff=False))


def with_changes(config: PreTrainedConfig, old: Config, new: Config) -> PreTrainedConfig:
    """A copy with the changes that a view made to the configuration's JSON."""
    config = copy.deepcopy(config)
    for key in old.keys() - new.keys():
        vars(config).pop(key, None)
    for key, value in new.items():
        if key in old and value == old[key]:
            continue
        if isinstance(part := getattr(config, key, None), PreTrainedConfig):
            value = with_changes(part, old[key], value)
        elif key == "id2label":
            value = {int(number): label for number, label in value.items()}
        setattr(config, key, value)
    return config


def generation_config(folder: str, overrides: Mapping[str, Any]) -> Any:
    """Read the generation settings, which older models keep in their config. `None` if there is neither file."""
    if os.path.exists(os.path.join(folder, GENERATION_CONFIG)):
        return GenerationConfig.from_pretrained(folder, **overrides)
    if os.path.exists(os.path.join(folder, CONFIG)):
        return GenerationConfig.from_pretrained(folder, CONFIG, _from_model_config=True, **overrides)
    return None
