"""A conversion's `dequantize` and `lora`: the weights that it then writes, and the files that must change with them."""

import posixpath
from collections.abc import Mapping
from functools import partial
from typing import Any

from lazyckpt._base.warnings import warn
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._convert import configs, drop, prune
from lazyckpt._convert.select import Choice
from lazyckpt._convert.weights import Weights
from lazyckpt._formats.filenames import WeightsName
from lazyckpt._index.cast_rule import CastRule, is_wide_float
from lazyckpt._index.records import Record
from lazyckpt._model.config import Edit, untied, with_vocabulary_size, without_quantization
from lazyckpt._model.names import ADAPTER_CONFIG, QUANTIZER_FILES
from lazyckpt._storage.source import Source
from lazyckpt._tensor.tensor import record_of
from lazyckpt._weights.lora.target import EMBEDDING, HEAD

_ADAPTER = "an adapter, which would be applied on top of the merged one"


class Transform:
    def __init__(self, dequantize: bool, lora: Any, dtype: Any) -> None:
        self._dequantize, self._lora = dequantize, lora
        single = CastRule(dtype).single
        # Where a cast follows, it gets values that have not been rounded yet.
        self._dtype = "bfloat16" if dtype is None else single.name if single and is_wide_float(single) else "float32"
        self._merge_edits: list[Edit] = []

    def chosen(self, weights: list[Weights], left_out: dict[str, str]) -> list[Weights]:
        """Leave out an adapter that lies beside a merged model, since transformers would apply it once more."""
        if self._lora is None:
            return weights
        adapters = [each for each in weights if not each.folder and WeightsName.parse(each.entry).is_adapter]
        left_out.update((each.path, _ADAPTER) for each in adapters)
        kept = [each for each in weights if each.path not in left_out]
        if not any(each.is_main for each in kept):
            raise ValueError("the source is not one model that an adapter can be merged into; name the model's folder")
        return kept

    def apply(self, weights: Weights, choice: Choice, keep_objects: bool) -> tuple[Checkpoint, Choice, dict[str, str]]:
        """The checkpoint to choose from, what is still to be chosen, and what has been left out."""
        merges = self._lora is not None and weights.is_main
        if not self._dequantize and not merges:
            return weights.checkpoint, choice, {}
        scope = drop.without(weights.checkpoint.under(choice.under), choice.drop)
        view = scope.dequantize(self._dtype) if self._dequantize else scope
        if merges:
            base, view = view, view.merge_lora(self._lora)
            self._note_merge(_records(base), _records(view))
        elif _records(view) == _records(scope):  # nothing was quantized, so the structure can be kept
            return weights.checkpoint, choice, {}
        if keep_objects:
            raise ValueError("objects cannot be kept when weights are dequantized or merged")
        return view, choice._replace(under="", drop=()), prune.left_out_of_flat(scope.tree)

    def files(self, files: dict[str, Source], weights: list[Weights], left_out: dict[str, str]) -> dict[str, Source]:
        """The files to copy, once `apply` has seen all the weights."""
        if self._dequantize:
            stale = (posixpath.join(each.folder, name) for each in weights for name in QUANTIZER_FILES)
            left_out.update((path, "the quantizer's settings") for path in stale if path in files)
            files = configs.edited(files, weights, [without_quantization])
        if self._lora is not None and ADAPTER_CONFIG in files:
            left_out[ADAPTER_CONFIG] = _ADAPTER
        files = configs.edited(files, [each for each in weights if each.is_main], self._merge_edits)
        return {path: file for path, file in files.items() if path not in left_out}

    def _note_merge(self, base: Mapping[str, Record], merged: Mapping[str, Record]) -> None:
        changed = [name for name, record in merged.items() if base.get(name) is not record]
        if any(map(HEAD.fullmatch, merged)) and any(HEAD.fullmatch(n) or EMBEDDING.fullmatch(n) for n in changed):
            self._merge_edits.append(untied)
        for name in changed:
            if name in base and base[name].shape == merged[name].shape:
                continue
            if name in base and EMBEDDING.fullmatch(name):
                old, new = base[name].shape[0], merged[name].shape[0]
                self._merge_edits.append(partial(with_vocabulary_size, old=old, new=new))
            elif not HEAD.fullmatch(name):
                message = (
                    f"the adapter brings a new {name!r}; the model's class and labels in config.json may not fit it"
                )
                warn(message)


def _records(checkpoint: Checkpoint) -> dict[str, Record]:
    return {name: record_of(tensor) for name, tensor in checkpoint.items()}
