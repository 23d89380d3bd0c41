"""The view that `lazyckpt average` converts: the mean of what the options of `convert` take from each input."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lazyckpt._checkpoint.average import average
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._convert.drop import without
from lazyckpt._convert.select import Choice
from lazyckpt._index.cast_rule import CastRule, is_wide_float


def average_of_chosen(
    inputs: Sequence[Checkpoint],
    weights: Iterable[float] | None,
    config: Mapping[str, Any] | None,
    choice: Choice,
    dequantize: bool,
    dtype: Any,
) -> Checkpoint:
    """Only the chosen tensors have to agree. Renaming, and the cast to `dtype`, are left to the conversion."""
    single, unrounded = CastRule(dtype).single, None
    if single and is_wide_float(single):  # the cast gets values that have not been rounded yet
        unrounded = "float64" if single.name == "float64" else "float32"

    def chosen(view: Checkpoint) -> Checkpoint:
        view = without(view.replace(config=config).under(choice.under), choice.drop)
        if dequantize:
            view = view.dequantize(unrounded or "bfloat16")
        return view.select(*choice.select, exclude=choice.exclude) if choice.select or choice.exclude else view

    return average(map(chosen, inputs), weights=weights, dtype=unrounded)
