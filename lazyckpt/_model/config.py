"""A model's JSON configs: finding, parsing, walking and rewriting them."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._formats.text import decode_json
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.urls import location_of

Config = Mapping[str, Any]
#: Returns a changed copy, and leaves its argument as it is.
Edit = Callable[[Config], Config]

#: Where a model's config has its quantization. The second is MLX's, and the third compressed-tensors' older name.
_QUANTIZATION_KEYS = ("quantization_config", "quantization", "compression_config")


def parse_config(file: Source) -> Config:
    with blame(file.name):
        return decode_json(bytes(file.read(0, file.size)), dict[str, Any], "config")


def given_config(config: Any, name: str, open_state: OpenState) -> Config:
    """Resolve a `config=` argument: a mapping, a config object, or the path or URL of the file `name` or its folder."""
    if isinstance(config, str | os.PathLike):
        location = location_of(os.fsdecode(config), open_state)
        try:
            return parse_config(location.open())
        except IsADirectoryError:
            return parse_config(location.child(name).open())
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, or the path of {name}, and not a {type(config).__name__}")
    return config


def edited_file(file: Source, edit: Edit) -> Source:
    """A config file with the edit made, in memory. If nothing changes, the result is `file` itself."""
    data = bytes(file.read(0, file.size))
    with blame(file.name):
        try:
            config = decode_json(data, Any, "config")
        except FormatError as error:
            raise FormatError(f"it has to be updated, and is not valid JSON: {error}") from None
    return config_file(edit(config)) if isinstance(config, dict) and edit(config) != config else file


def config_file(config: Config) -> Source:
    return BufferSource(f"{json.dumps(config, indent=2)}\n".encode(), OpenState())


def walk(config: Config, enters: Callable[[str], bool]) -> list[Config]:
    """A config, and then the configs nested in it under the keys that `enters` accepts, at any depth.

    A model of several parts has a nested config for each, such as `text_config`.
    """
    parts = [config]
    for part in parts:
        parts += [value for key, value in part.items() if isinstance(value, Mapping) and enters(key)]
    return parts


def _copy_for_editing(config: Config, enters: Callable[[str], bool]) -> list[dict[str, Any]]:
    """`walk` a copy of the config, so that the parts may be changed in place. The first part is the copy itself."""

    def copied(part: Config) -> dict[str, Any]:
        return {key: copied(value) if isinstance(value, Mapping) else value for key, value in part.items()}

    return walk(copied(config), enters)  # type: ignore[return-value]


def _is_text_model(key: str) -> bool:
    return key == "text_config"


def _is_sub_config(key: str) -> bool:
    return key.endswith("_config")


def _is_not_quantization(key: str) -> bool:
    return "quant" not in key and key not in _QUANTIZATION_KEYS


def quantization_of(config: Config) -> Config | None:
    """The quantization settings of a model or of its text model, if it has any."""
    for part in walk(config, _is_text_model):
        for key in _QUANTIZATION_KEYS:
            if settings := part.get(key):
                if not isinstance(settings, Mapping):
                    raise FormatError(f"the config's {key} is {settings!r}, and not a JSON object")
                return settings
    return None


def without_quantization(config: Config) -> Config:
    """A copy for dequantized weights."""
    parts = _copy_for_editing(config, _is_sub_config)
    for part in parts:
        for key in _QUANTIZATION_KEYS:
            part.pop(key, None)
    return parts[0]


def with_dtype(config: Config, name: str) -> Config:
    """A copy in which each part that states a dtype states this one."""
    parts = _copy_for_editing(config, _is_not_quantization)
    for part in parts:
        part.update({key: name for key in ("dtype", "torch_dtype") if isinstance(part.get(key), str)})
    return parts[0]


def with_fields(config: Config, fields: Mapping[str, Any]) -> Config:
    """A copy with these fields set. A dotted name, or some fields for a nested model's config, reach within."""
    result = dict(config)
    for name, value in fields.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"the fields of a config have names, and {name!r} is not one")
        key, _, rest = (name, "", "") if name in result else name.partition(".")
        old = result.get(key)
        if rest and not isinstance(old, Mapping | None):
            raise ValueError(f"{name!r} cannot be set, since the config's {key} is {old!r}")
        if rest:
            value = with_fields(old or {}, {rest: value})
        elif isinstance(old, Mapping) and isinstance(value, Mapping) and "model_type" in old.keys() - value.keys():
            value = with_fields(old, value)
        result[key] = value
    return result


def untied(config: Config) -> Config:
    """A copy for a model with a head of its own. The key is always set, since its absence may mean a tied head."""
    parts = _copy_for_editing(config, _is_text_model)
    for part in parts:
        part["tie_word_embeddings"] = False
    return parts[0]


def with_vocabulary_size(config: Config, old: int, new: int) -> Config:
    parts = _copy_for_editing(config, _is_text_model)
    for part in parts:
        if part.get("vocab_size") == old:
            part["vocab_size"] = new
    return parts[0]
