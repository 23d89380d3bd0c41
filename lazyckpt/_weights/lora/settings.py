"""Reading `adapter_config.json`, and refusing any setting that would make a merge wrong."""

import math
import re
from typing import Any

from lazyckpt._base.errors import FormatError
from lazyckpt._model.config import Config
from lazyckpt._weights.options import OptionReader

#: Settings that choose the layers, which the adapter's tensors show anyway, or matter only for training.
_HARMLESS = """astra_config auto_mapping base_model_name_or_path bias corda_config eva_config exclude_modules
    inference_mode layers_pattern layers_to_transform loftq_config lora_bias lora_dropout lora_ga_config megatron_core
    peft_version qalora_group_size revision runtime_config target_modules task_type velora_config"""
#: The ways to start an adapter that leave the base model alone. PiSSA, OLoRA, CorDA, LoftQ and others rewrite it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class LoraSettings:
    def __init__(self, config: Config) -> None:
        options = OptionReader(config, "the adapter's config")
        options.choice("peft_type", ("lora",), "lora")
        start = options.take("init_lora_weights", True)
        if start not in _PLAIN_STARTS:
            raise options.unsupported("init_lora_weights", start, "such an adapter belongs to altered base weights")
        self._rank, self._alpha = options.take("r", 8), options.take("lora_alpha", 8)
        self._ranks, self._alphas = (
            OptionReader(options.take(key, {}), key).rest() for key in ("rank_pattern", "alpha_pattern")
        )
        self._is_rslora = options.choice("use_rslora", (False, True), False)
        self.is_dora = options.choice("use_dora", (False, True), False)
        self.fan_in_fan_out = options.choice("fan_in_fan_out", (False, True), False)
        self.keeps_ties = options.choice("ensure_weight_tying", (False, True), False)
        self._saved = [*options.take("modules_to_save", []), *options.take("modules_to_tie", [])]
        options.finish(f"{_HARMLESS} target_modules_to_tie", off=(None, False, {}, []))

    def rank(self, layer: str) -> int:
        rank = _for_layer(self._ranks, layer, self._rank)
        if type(rank) is not int or rank < 1:
            raise FormatError(f"the adapter's config gives it the rank {rank!r}; it must be a whole number, unquoted")
        return rank

    def scaling(self, layer: str) -> float:
        rank, alpha = self.rank(layer), _for_layer(self._alphas, layer, self._alpha)
        if type(alpha) not in (int, float):
            raise FormatError(f"the adapter's config gives it the alpha {alpha!r}; it must be a number, unquoted")
        return alpha / (math.sqrt(rank) if self._is_rslora else rank)

    def is_saved_whole(self, name: str) -> bool:
        """Whether a tensor is within one of the `modules_to_save`, which are known by how their names end."""
        return any(f"{module}." in name for module in self._saved)


def _for_layer(patterns: dict[str, Any], layer: str, usual: Any) -> Any:
    """The value of the first pattern that matches whole components at the end of a layer's name."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return value
        except re.error as error:
            raise FormatError(f"the adapter's pattern {pattern!r} is not a regular expression: {error}") from None
    return usual
