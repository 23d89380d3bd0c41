"""Reading PEFT's settings for an adapter, and refusing any that would make a merge wrong."""

import math
import re
from typing import Any

from lazyckpt._base.errors import FormatError
from lazyckpt._model.config import Config
from lazyckpt._weights.options import OptionReader

#: Settings that choose the layers, which the adapter's tensors show anyway, or matter only for training.
_HARMLESS = """astra_config base_model_name_or_path bias corda_config eva_config exclude_modules
    inference_mode layers_pattern layers_to_transform loftq_config lora_dropout lora_ga_config megatron_core
    qalora_group_size revision runtime_config target_modules velora_config"""
#: The ways to start an adapter that leave the base model alone. PiSSA, OLoRA, CorDA, LoftQ and others rewrite it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

#: The settings that a layer's scaling follows from.
SCALING_KEYS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
#: For each `task_type`, how the names of transformers' classes for it end.
_TASK_CLASSES = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "",
}
#: The tasks for which PEFT trains a head that the base may lack.
_TASKS_WITH_HEADS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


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
        self.has_bias = options.choice("lora_bias", (False, True), False)
        parameters = options.take("target_parameters", [])
        self.parameters = [parameters] if isinstance(parameters, str) else list(parameters)
        self.token_indices = options.take("trainable_token_indices")
        self.version = tuple(map(int, re.findall(r"\d+", str(options.take("peft_version", "")))[:2]))
        task, mapping = options.take("task_type"), options.take("auto_mapping")
        #: How the name of the trained model's class ends, if the adapter brings a head for its task.
        self.head_class = _TASK_CLASSES[task] if task in _TASKS_WITH_HEADS else None
        #: The classes of transformers that the adapter was trained with, as far as it says.
        self.classes = [f"AutoModel{ending}" for name, ending in _TASK_CLASSES.items() if name == task]
        if isinstance(mapping, dict) and "base_model_class" in mapping:
            self.classes.insert(0, str(mapping["base_model_class"]))
        options.finish(f"{_HARMLESS} target_modules_to_tie")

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

    def is_target_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.parameters)

    def tokens(self, layer: str) -> list[int]:
        """The rows of an embedding that `trainable_token_indices` names."""
        indices = self.token_indices
        if isinstance(indices, dict):  # a tied layer that is not named has the rows of the one that is
            named = [rows for ending, rows in indices.items() if layer.endswith(ending)]
            indices = (named or [*indices.values(), None])[0]
        if not isinstance(indices, list) or any(type(each) is not int for each in indices):
            raise FormatError(f"the adapter has trained rows for it, but trainable_token_indices={indices!r:.200}")
        return indices


def _for_layer(patterns: dict[str, Any], layer: str, usual: Any) -> Any:
    """The value of the first pattern that matches whole components at the end of a layer's name."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return value
        except re.error as error:
            raise FormatError(f"the adapter's pattern {pattern!r} is not a regular expression: {error}") from None
    return usual
