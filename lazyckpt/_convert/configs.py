"""Keeping a model's `config.json` true of its converted weights."""

import json
import posixpath
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._convert.survey import Weights
from lazyckpt._formats.filenames import WeightsName
from lazyckpt._index.casts import CastRule
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.source import Source

Config = dict[str, Any]
#: Gives a changed copy, and leaves its argument as it is.
Edit = Callable[[Config], Config]


def edits_for(dtype: Any) -> list[Edit]:
    """What the options of a conversion change in a config."""
    target = CastRule(dtype).single
    # A config's type is the one to compute in, which an integer or an 8-bit float cannot be.
    return [partial(_with_dtype, name=target.name)] if target and target.is_float and target.itemsize >= 2 else []


def edited(files: dict[str, Source], weights: Sequence[Weights], edits: Sequence[Edit]) -> dict[str, Source]:
    """The files to copy, with the edits made to each config that lies beside converted weights."""
    models = (each for each in weights if not WeightsName.parse(each.entry).is_adapter)
    paths = {posixpath.join(each.folder, "config.json") for each in models} if edits else set()
    return {path: _edited(file, edits) if path in paths else file for path, file in files.items()}


def _edited(file: Source, edits: Sequence[Edit]) -> Source:
    with blame(file.name):
        try:
            config = original = json.loads(file.read(0, file.size))
        except (ValueError, RecursionError) as error:
            raise FormatError(f"it has to be updated, and is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        return file
    for edit in edits:
        config = edit(config)
    return file if config == original else BufferSource(f"{json.dumps(config, indent=2)}\n".encode(), file.open_state)


def _with_dtype(config: Config, name: str) -> Config:
    """A model of several parts has a config within the config for each, such as `text_config`."""
    changed = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and isinstance(value, str):
            changed[key] = name
        elif isinstance(value, dict) and "quant" not in key and key != "compression_config":
            changed[key] = _with_dtype(value, name)
    return changed
