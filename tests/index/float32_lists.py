"""Which tensors transformers keeps in float32, found by building its models on the meta device."""

import ast
import importlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_LISTED = re.compile(r'_keep_in_fp32_modules\w* = [\[{(]\s*["#]')
_FLOAT32 = re.compile(r"torch\.float(32)?\b|\.float\(\)")
_HEADS = ("ForConditionalGeneration", "ForCausalLM", "ForPreTraining", "Model", "")


def _may_keep_some(source: str) -> bool:
    """Whether a modeling file has a list, or a constructor that seems to make a saved tensor in float32."""
    constructors = re.findall(r"    def __init__\(.*?(?=\n    def |\n    @|\nclass |\Z)", source, re.DOTALL)
    saved = re.compile(r"Parameter\(|(register_buffer|Buffer)\((?!(.*\n){0,3}?.*persistent=False)|nn\.\w+\(.*float")
    return bool(_LISTED.search(source)) or any(_FLOAT32.search(each) and saved.search(each) for each in constructors)


def model_classes() -> Iterator[type]:
    """The fullest class of each architecture that may keep tensors in float32."""
    for file in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        if _may_keep_some(source := file.read_text()):
            names = ast.literal_eval(source.rpartition("__all__ = ")[2])
            names = [name for name in names if "PreTrained" not in name]
            try:
                module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
            except ImportError:
                continue
            classes = [getattr(module, name) for name in names]
            classes = [each for each in classes if issubclass(each, transformers.PreTrainedModel)]
            yield min(
                classes, key=lambda each: ([*map(each.__name__.endswith, _HEADS)].index(True), len(each.__name__))
            )


def architectures() -> Iterator[tuple[type, type]]:
    """Each of those classes with its config's class, and with those of the model types that borrow its code."""
    for cls in model_classes():
        borrowing = [kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name == cls.__name__]
        for config_class in dict.fromkeys([cls.config_class, *(transformers.CONFIG_MAPPING[k] for k in borrowing)]):
            yield cls, config_class


def build(cls: type, config_class: type) -> transformers.PreTrainedModel:
    with torch.device("meta"):
        return cls._from_config(config_class(), dtype=torch.bfloat16)


def kept_by_name(model: transformers.PreTrainedModel, dtype: torch.dtype) -> dict[str, bool]:
    """Whether each float is loaded as float32, under its name in the model and under its name in a saved file."""
    backwards = [each.reverse_transform() for each in get_model_conversion_mapping(model, add_legacy=False)[::-1]]
    renamings = [each for each in backwards if isinstance(each, WeightRenaming)]
    converters = [each for each in backwards if isinstance(each, WeightConverter)]
    patterns = list(model._get_dtype_plan(dtype))
    kept: dict[str, bool] = {}
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not re.search(r"\.\d\d+\.", name):  # the later layers repeat the first
            is_kept = tensor.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns)
            for each in (name, rename_source_key(name, renamings, converters, reverse=True)[0].replace("*", "0")):
                kept[each] = kept.get(each, False) or is_kept
    return kept


def listed(cls: type, dtype: torch.dtype) -> dict[str, bool]:
    """`kept_by_name` for a class that cannot be built: a name for each entry of its lists."""
    entries = [
        *(cls._keep_in_fp32_modules_strict or ()),
        *((dtype == torch.float16 and cls._keep_in_fp32_modules) or ()),
    ]
    return {f"model.{entry}": True for entry in entries}
