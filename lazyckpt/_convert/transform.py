"""A conversion's `config`, `deltas`, `dequantize` and `lora`, which make the view that its tensors are chosen from."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of, with_table
from lazyckpt._convert import drop, prune
from lazyckpt._convert.select import Choice
from lazyckpt._convert.weights import Weights
from lazyckpt._index.cast_rule import CastRule, is_wide_float
from lazyckpt._model.names import ADAPTER_CONFIG


class Transform:
    def __init__(
        self,
        config: Mapping[str, Any] | None,
        deltas: tuple[Any, ...],
        base_version: int | None,
        dequantize: bool,
        lora: Any,
        dtype: Any,
    ) -> None:
        if base_version is not None and not deltas:
            raise ValueError("base_version is the version to which deltas are applied, and there are none")
        self._deltas, self._base_version = deltas, base_version
        self._config, self._dequantize, self._lora = config, dequantize, lora
        single = CastRule(dtype).single
        # Where a cast follows, it gets values that have not been rounded yet.
        self._dtype = "bfloat16" if dtype is None else single.name if single and is_wide_float(single) else "float32"

    def _merges(self, weights: list[Weights]) -> bool:
        """Whether the result has an adapter merged in, by this conversion or by the view that it was given."""
        return self._lora is not None or any(ADAPTER_CONFIG in table_of(w.checkpoint).files.dropped for w in weights)

    def chosen(self, weights: list[Weights], left_out: dict[str, str]) -> list[Weights]:
        """Leave out an adapter that lies beside a merged model, since transformers would apply it once more."""
        if self._config is not None and not any(each.is_main for each in weights):
            raise ValueError("the source is not one model whose config can be changed; name the model's folder")
        if self._deltas and not any(each.is_main for each in weights):
            raise ValueError("the source is not one model that deltas can be applied to; name the model's folder")
        if not self._merges(weights):
            return weights
        adapters = [each.path for each in weights if not each.folder and each.is_adapter]
        left_out.update(dict.fromkeys(adapters, "an adapter, which would be applied on top of the merged one"))
        kept = [each for each in weights if each.path not in adapters]
        if not any(each.is_main for each in kept):
            raise ValueError("the source is not one model that an adapter can be merged into; name the model's folder")
        return kept

    def apply(self, weights: Weights, choice: Choice, keep_objects: bool) -> tuple[Checkpoint, Choice, dict[str, str]]:
        """The checkpoint to choose from, what is still to be chosen, and what has been left out."""
        root, merges = weights.checkpoint, self._lora is not None and weights.is_main
        if self._config is not None and not weights.folder and (weights.is_main or not weights.is_adapter):
            root = root.replace(config=self._config)
        patches = bool(self._deltas) and weights.is_main
        if not self._dequantize and not merges and not patches:
            return root, choice, {}
        scope = drop.without(root.under(choice.under), choice.drop)
        view = scope
        if patches:  # before `drop`, since the deltas may change what that removes
            view = root.under(choice.under).apply_delta(*self._deltas, base_version=self._base_version)
            view = with_table(view, table_of(view).subset(scope)) if choice.drop else view
        view = view.dequantize(self._dtype) if self._dequantize else view
        if merges:
            view = view.merge_lora(self._lora)
        elif table_of(view).records() == table_of(scope).records():  # nothing was quantized, so the structure is kept
            table = replace(table_of(scope), files=table_of(view).files, lineage=table_of(view).lineage)
            return with_table(view, table), choice._replace(under="", drop=()), {}
        if keep_objects:
            raise ValueError("objects cannot be kept when weights are patched, dequantized or merged")
        return view, choice._replace(under="", drop=()), prune.left_out_of_flat(scope.tree)
