"""Keeping a model's `config.json` true of its converted weights."""

import posixpath
from collections.abc import Sequence
from functools import partial
from typing import Any

from lazyckpt._convert.weights import Weights
from lazyckpt._formats.filenames import WeightsName
from lazyckpt._index.cast_rule import CastRule
from lazyckpt._model.config import Edit, edited_file, with_dtype
from lazyckpt._model.names import CONFIG
from lazyckpt._storage.source import Source


def edits_for(dtype: Any) -> list[Edit]:
    """The edits that a conversion to `dtype` makes to a config."""
    target = CastRule(dtype).single
    # A config's type is the one to compute in, which an integer or an 8-bit float cannot be.
    return [partial(with_dtype, name=target.name)] if target and target.is_float and target.itemsize >= 2 else []


def edited(files: dict[str, Source], weights: Sequence[Weights], edits: Sequence[Edit]) -> dict[str, Source]:
    """The files to copy, with the edits made to each config that lies beside converted weights."""
    models = (each for each in weights if not WeightsName.parse(each.entry).is_adapter)
    paths = {posixpath.join(each.folder, CONFIG) for each in models} if edits else set()
    return {path: edited_file(file, edits) if path in paths else file for path, file in files.items()}
