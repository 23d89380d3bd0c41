"""The config and the companion files of a converted model, which are those that its views have."""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from lazyckpt._checkpoint.checkpoint import table_of
from lazyckpt._convert.weights import Weights
from lazyckpt._index.cast_rule import CastRule
from lazyckpt._model.config import config_file, edited_file, with_dtype
from lazyckpt._model.names import ADAPTER_CONFIG, CONFIG, QUANTIZER_FILES
from lazyckpt._save.destination import Destination
from lazyckpt._storage.source import Source

_MISFIT = "it does not fit the tensors"


def files_of(
    results: Sequence[Weights], stored: Mapping[str, Source], dtype: Any, left_out: dict[str, str]
) -> dict[str, Source]:
    """The files to write beside the converted weights: the `stored` ones, as the views have changed them."""
    files = dict(stored)
    # The first model of each folder is the one that the folder's config describes.
    models: dict[str, Weights] = {}
    for each in sorted(results, key=lambda each: each.is_adapter):
        models.setdefault(each.folder, each)
    for folder, each in models.items():
        table, within = table_of(each.checkpoint), partial(posixpath.join, folder)
        for name, reason in table.files.dropped.items():
            if files.pop(within(name), None):
                left_out[within(name)] = reason
        files.update({within(name): file for name, file in table.files.added.items()})
        if table.may_change_config:
            if (config := each.checkpoint.config) is None:
                if files.pop(within(CONFIG), None) or table.files.config is not None:
                    left_out[within(CONFIG)] = _MISFIT
            elif within(CONFIG) not in files or config != table.files.origin.json(CONFIG):
                files[within(CONFIG)] = config_file(config)
        if (stated := _model_dtype(dtype)) and within(CONFIG) in files and not each.is_adapter:
            files[within(CONFIG)] = edited_file(files[within(CONFIG)], partial(with_dtype, name=stated))
    return files


def _model_dtype(dtype: Any) -> str | None:
    """A config's type is the one to compute in, which an integer or an 8-bit float cannot be."""
    target = CastRule(dtype).single
    return target.name if target and target.is_float and target.itemsize >= 2 else None


def refuse_stale(destination: Destination, dropped: Collection[str], left_out: Mapping[str, str]) -> None:
    """Raise if a file that is in the destination already would make the result load as another model.

    `dropped` names the companion files that the view has removed.
    """
    unwanted = {
        name: "it would be used in place of the adapter's own" for name in dropped if name not in QUANTIZER_FILES
    }
    if ADAPTER_CONFIG in dropped:
        unwanted[ADAPTER_CONFIG] = "transformers would apply that adapter on top of the merged one"
    if left_out.get(CONFIG) == _MISFIT:
        unwanted[CONFIG] = "it would be taken to describe the new tensors, which do not fit their source's config"
    if unwanted and (found := sorted(unwanted.keys() & destination.folder.scan().keys())):
        raise ValueError(f"the destination has a file {found[0]}, and {unwanted[found[0]]}; write elsewhere")
