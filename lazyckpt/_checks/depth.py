"""How much each numbered layer of a model has changed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby

from lazyckpt._engine.comparison import Comparison, relative_norm

_LAYER = re.compile(r"((?:.*?[./_])??)([0-9]{1,9})[./]", re.DOTALL)  # the first number, as in `model.layers.3.`


def change_by_depth(pairs: Mapping[str, Comparison]) -> dict[str, float | None]:
    """The relative change of each layer, in order, for the stacks of layers in which anything has changed."""
    stacks: dict[str, dict[str, list[Comparison]]] = defaultdict(lambda: defaultdict(list))
    for name, pair in pairs.items():
        if match := _LAYER.match(name):
            stacks[match[1]][match[2]].append(pair)
    return {
        stack + number: relative_norm(layers[number])
        for stack, layers in stacks.items()
        if len(layers) > 1 and any(pair.differs for layer in layers.values() for pair in layer)
        for number in sorted(layers, key=int)
    }


def depth_rows(by_depth: Mapping[str, float | None]) -> Iterator[tuple[str, float | None]]:
    """The layers, with one label such as `h.{0..9}` for each run of those that have not changed."""
    for (stack, is_same), group in groupby(by_depth, lambda name: (name.rstrip("0123456789"), by_depth[name] == 0)):
        names = list(group)
        if is_same and len(names) > 1:
            yield f"{stack}{{{names[0][len(stack) :]}..{names[-1][len(stack) :]}}}", 0.0
        else:
            yield from ((name, by_depth[name]) for name in names)
