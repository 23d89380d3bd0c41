"""Giving the model's own names to experts that a quantizer split or stacked, and refusing what cannot be undone."""

import re
from collections import defaultdict
from collections.abc import Mapping

from lazyckpt._base.errors import CheckpointError
from lazyckpt._index.dtypes import DType
from lazyckpt._index.encodings.cast import as_type
from lazyckpt._index.encodings.tiles import as_record, as_view, concatenated, stacked
from lazyckpt._index.records import Record
from lazyckpt._model.config import Config, walk
from lazyckpt._weights.floats import transposed

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_SPLIT = re.compile(r"(.*\.experts\.|experts\.)(\d{1,6})\.(gate_proj|up_proj|down_proj)\.weight")
#: The models that store all experts in `gate_up_proj` and `down_proj`, each of shape (experts, inputs, outputs).
_FUSED = {"llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text"}
_FUSED_NAME = re.compile(r"(gate_up|down)_proj(_bias)?")

_STACKED = re.compile(r"(.*\.|)switch_mlp\.(gate_proj|up_proj|down_proj)\.weight")
#: The models in which mlx-lm changes nothing but to stack the experts, with their names for `_PROJECTIONS`.
_MLX_STACKS = {
    **dict.fromkeys(("deepseek", "deepseek_v2", "deepseek_v3", "glm4_moe", "olmoe"), _PROJECTIONS),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe"), _PROJECTIONS),
    **dict.fromkeys(("mixtral", "phimoe"), ("w1", "w3", "w2")),
}
#: The families in which mlx-lm adds 1 to the norms, or folds multipliers into the weights.
_MLX_CHANGES_VALUES = ("qwen3_next", "qwen3_5", "step3p5", "falcon_h1")
#: Modules that only MLX has: stacked experts, and the halves of DeepSeek's `kv_b_proj`.
_MLX_NAME = re.compile(r"(\A|\.)(switch_mlp|switch_glu|embed_q|unembed_out|experts\.[a-z_]+_proj)\.")


def in_model_names(records: dict[str, Record], config: Config, method: str, dtype: DType) -> dict[str, Record]:
    parts = walk(config, lambda key: key == "text_config")
    kinds = [kind for part in parts if isinstance(kind := part.get("model_type"), str)]
    if method == "mlx":
        return _from_mlx(records, kinds)
    if _FUSED.intersection(kinds):
        counts = [part[key] for part in parts for key in ("num_local_experts", "num_experts") if part.get(key)]
        records = _fused(records, counts[-1] if counts else None, dtype)
    if kind := next((kind for kind in kinds if kind in _FUSED or kind == "gpt_oss"), None):
        for name in records:
            _, experts, rest = name.partition(".experts.")
            if experts and not _FUSED_NAME.fullmatch(rest):
                raise CheckpointError(
                    f"the quantizer renamed the experts: {kind} has them in gate_up_proj and down_proj, "
                    f"and lazyckpt cannot make those from {name!r}"
                )
    return records


def _fused(records: Mapping[str, Record], count: object, dtype: DType) -> dict[str, Record]:
    """Join experts that were made into linear layers. `count` is their number, if the config has it."""
    modules: dict[str, dict[tuple[int, str], Record]] = defaultdict(dict)
    result = {}
    for name, record in records.items():
        if found := _SPLIT.fullmatch(name):
            modules[found[1]][int(found[2]), found[3]] = record
        else:
            result[name] = record
    for module, layers in modules.items():
        numbers = range(count if isinstance(count, int) else max(layers)[0] + 1)
        is_whole = len(layers) == 3 * len(numbers) and max(layers)[0] == numbers[-1]
        shapes = {record.shape[:: -1 if role == "down_proj" else 1] for (_, role), record in layers.items()}
        if not is_whole or [len(shape) for shape in shapes] != [2] or f"{module}down_proj" in result:
            raise CheckpointError(
                f"the quantizer split '{module}gate_up_proj' and '{module}down_proj' into layers, and the checkpoint "
                f"does not have just those of {len(numbers)} like experts; select after dequantizing"
            )
        gate, up, down = (
            stacked([transposed(as_type(layers[number, role], dtype)) for number in numbers]) for role in _PROJECTIONS
        )
        result |= {f"{module}gate_up_proj": concatenated([gate, up], -1), f"{module}down_proj": down}
    return result


def _from_mlx(records: Mapping[str, Record], kinds: list[str]) -> dict[str, Record]:
    advice = "dequantize it with mlx-lm to use it in MLX, or else start from the original model"
    if kind := next((kind for kind in kinds if kind.startswith(_MLX_CHANGES_VALUES)), None):
        raise CheckpointError(f"mlx-lm changes the norms or other weights of a {kind} model, with rounding; {advice}")
    own_names = dict(zip(_PROJECTIONS, _MLX_STACKS.get(kinds[0], ()) if kinds else ()))
    result = {}
    for name, record in records.items():
        if own_names and len(record.shape) == 3 and (found := _STACKED.fullmatch(name)):
            for number in range(record.shape[0]):
                expert = f"{found[1]}experts.{number}.{own_names[found[2]]}.weight"
                if expert in records:
                    raise CheckpointError(f"the checkpoint has {expert!r} both as it is and within {name!r}")
                result[expert] = as_record(as_view(record).index(number))
        elif _MLX_NAME.search(name):
            model = f"a {kinds[0]} model" if kinds else "a model whose config has no model_type"
            raise CheckpointError(f"{name!r} is MLX's name, and lazyckpt does not know what {model} calls it; {advice}")
        elif "conv" in name and len(record.shape) == 3 and record.shape[2] == 1 < record.shape[1]:
            raise CheckpointError(f"{name!r} has its axes in MLX's order, and not in the model's; {advice}")
        else:
            result[name] = record
    return result
