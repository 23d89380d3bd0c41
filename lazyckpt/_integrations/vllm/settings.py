"""The load format's `model_loader_extra_config`, and the view of a checkpoint that it describes."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from lazyckpt._base.limits import Limits
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._checkpoint.open import open
from lazyckpt._integrations.source import OPEN_OPTIONS


class Settings(msgspec.Struct, frozen=True):
    source: str | list[str] | None = None
    under: str = ""
    deltas: str | list[str] = []
    base_version: int | None = None
    dequantize: bool = False
    lora: str | None = None
    #: vLLM's own key. If it is false, parameters may stay unfilled.
    enable_weights_track: bool = True
    open_options: dict[str, Any] = {}

    @property
    def is_remote(self) -> bool:
        """It is told from the text alone, so that all ranks agree."""
        return any("://" in each for each in _as_list(self.source or []))

    def view(self, source: Any, dtype: Any, config: Mapping[str, Any]) -> Checkpoint:
        """Open a source and transform it. `config` stands in, for an adapter's sake, if the source has none."""
        view = open(source, **self.open_options).under(self.under)
        if self.deltas:
            view = view.apply_delta(*_as_list(self.deltas), base_version=self.base_version)
        if self.dequantize:
            view = view.dequantize(dtype)
        if self.lora is not None:
            view = (view if view.config else view.replace(config=config)).merge_lora(self.lora)
        return view


def parse_settings(extra_config: Any) -> Settings:
    if not isinstance(extra_config, Mapping):
        raise TypeError(f"model_loader_extra_config must be a dict, and not a {type(extra_config).__name__}")
    own = [name for name in Settings.__struct_fields__ if name != "open_options"]
    if unknown := extra_config.keys() - {*own, *OPEN_OPTIONS}:
        known = ", ".join([*own, *OPEN_OPTIONS])
        raise ValueError(f"model_loader_extra_config has the unknown key {min(unknown)!r}; lazyckpt takes {known}")
    fields = {name: _with_text_paths(extra_config[name]) for name in own if name in extra_config}
    options = {name: extra_config[name] for name in OPEN_OPTIONS if name in extra_config}
    if isinstance(options.get("limits"), Mapping):
        options["limits"] = Limits(**options["limits"])
    try:
        return msgspec.convert({**fields, "open_options": options}, Settings)
    except msgspec.ValidationError as error:
        raise TypeError(f"model_loader_extra_config: {error}") from None


def _with_text_paths(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_with_text_paths, value))
    return os.fsdecode(value) if isinstance(value, os.PathLike) else value


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
