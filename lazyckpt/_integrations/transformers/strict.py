"""Refusing a model whose body the checkpoint did not fill, which transformers only logs."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from lazyckpt._base.messages import listed
from lazyckpt._modules.load_into import MismatchError, commonest_prefix

Shapes = Mapping[str, tuple[int, ...]]

_HEAD = re.compile(r"(^|\.)(\w*head|pooler|classifier|score|cls|qa_outputs|embed_out)\.")
_LAYER = re.compile(r"(.*?(?:^|\.)(\d+))\.")
_ADVICE = "or pass strict=False to leave them random"


def check_some_fit(model: Any, names: Collection[str]) -> None:
    """Raise if none of the checkpoint's names is the model's."""
    own = set(model.state_dict())
    if not own.isdisjoint(names):
        return
    own |= {name.removeprefix(f"{model.base_model_prefix}.") for name in own}
    prefix, found = commonest_prefix(names, own)
    advice = f"its first is {next(iter(names), None)!r}"
    if found:
        advice = f"pass lazyckpt.open(source).under({prefix!r}) as the source"
    raise MismatchError(f"none of its names is one of {type(model).__name__}'s; {advice}")


def check_body(model: Any, report: Mapping[str, Collection[str]], stored: Shapes) -> None:
    """Raise if a part of the body is random though the checkpoint has unused tensors for it, or a whole layer is.

    `report` is transformers' loading info. The body is the base model without a pooler or a head.
    """
    start = "" if model.base_model is model else f"{model.base_model_prefix}."
    parameters = model.named_parameters(remove_duplicate=False)
    body = {name: tuple(value.shape) for name, value in parameters if name.startswith(start) and not _HEAD.search(name)}
    missing = [name for name in body if name in report["missing_keys"]]
    if not missing:
        return
    kind = type(model).__name__
    if pairs := _counterparts(missing, body, sorted(report["unexpected_keys"]), stored):
        shown = listed([f"{theirs!r} for {ours!r}" for ours, theirs in pairs.items()], 3)
        raise MismatchError(
            f"{len(missing):,} of {kind}'s weights would be random, while tensors under other names are unused: "
            f"{shown}. Pass lazyckpt.open(source).rename(function) as the source, {_ADVICE}"
        )
    layers = defaultdict(set)
    for name in body:
        if match := _LAYER.match(name):
            layers[match[1]].add(name)
    if empty := [layer for layer, names in layers.items() if names.issubset(report["missing_keys"])]:
        raise MismatchError(
            f"it has no weights for {kind}'s {listed(empty, 4)}. Give a config that fits the checkpoint, {_ADVICE}"
        )


def _counterparts(missing: list[str], shapes: Shapes, unused: list[str], stored: Shapes) -> dict[str, str]:
    """For each missing weight, an unused tensor that seems to be meant for it or for its module."""
    by_clue: dict[Any, str] = {}
    for name in unused:
        for clue in () if _HEAD.search(name) else _clues(name, stored.get(name, ())):
            by_clue.setdefault(clue, name)
    found = {name: [by_clue[clue] for clue in _clues(name, shapes[name]) if clue in by_clue] for name in missing}
    return {name: others[0] for name, others in found.items() if others}


def _clues(name: str, shape: tuple[int, ...]) -> list[Any]:
    """What two names of one weight may share, most telling first. Each clue holds the number of the weight's layer."""
    layer = match[2] if (match := _LAYER.match(name)) else None
    parts = [part for part in name.split(".") if not part.startswith("_")]  # wrappers add such as `_orig_mod`
    clues: list[Any] = [("end", layer, *parts[-3:]), ("end", layer, *parts[-2:])]
    if len(shape) > 1:
        clues.append(("shape", layer, shape))
    # A fused weight is stored in parts below its module, and a weight that was wrapped below its own.
    modules = [tuple(parts[end - 2 : end]) for end in range(len(parts) - 1, 1, -1)]
    inner = [
        pair for pair in modules if layer is not None and pair[1] != layer and pair[1] in parts[parts.index(layer) :]
    ]
    return clues + [("module", layer, pair) for pair in inner]
