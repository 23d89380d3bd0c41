"""Print a tensor's values, with their min, max, mean, NaN count and histogram.

examples:
  lazyckpt show model.safetensors model.norm.weight
  lazyckpt show last.ckpt 'state_dict.embed.weight[100:104, ::2]'
  lazyckpt show model-folder 'lm_head.weight[[1, 5, 9]]' --json
"""

import argparse
import ast
import dataclasses
import math
import sys
from typing import Any

import numpy as np

from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._api.tensor import LazyTensor
from lazyckpt._checks.statistics import Bin, Statistics, statistics, widened
from lazyckpt._cli.options import SOURCE_HELP, open_source
from lazyckpt._cli.output import print_json, print_lines
from lazyckpt._sizes import format_size
from lazyckpt._tree.printing import bar, format_shape, printable

_EDGE = 3  # values printed at either end of a long axis
_MAX_PRINTED = 1000  # elements of a tensor that is printed whole
_MAX_IN_JSON = 100_000
_MAX_PREVIEWED = 100_000  # elements at the ends of the axes, which multiply with each axis
_BAR_WIDTH = 40
_THINNEST_BAR = 1 / (8 * _BAR_WIDTH)  # an eighth of a character, so that a lone outlier shows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("name", metavar="NAME[SLICE]", help="a tensor's name, and an index as numpy writes it")


def run(arguments: argparse.Namespace) -> int:
    with open_source(arguments.source, arguments) as checkpoint:
        tensor = _find(checkpoint, arguments.name)
        found = statistics(tensor)
        if arguments.json:
            values = widened(tensor.numpy()).tolist() if _cells(tensor) <= _MAX_IN_JSON else None
            about = {"name": arguments.name, "shape": tensor.shape, "dtype": tensor.stored_as, "nbytes": tensor.nbytes}
            print_json({**about, **dataclasses.asdict(found), "values": values})
        else:
            title = f"{arguments.name}  {format_shape(tensor.shape)}  {tensor.stored_as}  {format_size(tensor.nbytes)}"
            lines = [title.strip(), *_preview(tensor).splitlines(), _figures(found), *_drawn(found.histogram)]
            print_lines(map(printable, lines))
    return 0


def _figures(found: Statistics) -> str:
    figures = {"min": found.min, "max": found.max, "mean": found.mean, "NaN": found.nan_count, "inf": found.inf_count}
    return "  ".join(
        f"{label} {value}" if isinstance(value, int) else f"{label} {value:.6g}"
        for label, value in figures.items()
        if value is not None
    )


def _drawn(bins: list[Bin]) -> list[str]:
    if len(bins) < 2:
        return []
    tallest = max(each.count for each in bins)
    has_blocks = (sys.stdout.encoding or "").lower().startswith("utf")
    lines = [""]
    for each in bins:
        share = max(each.count / tallest, _THINNEST_BAR) if each.count else 0
        drawn = bar(share, _BAR_WIDTH) if has_blocks else "#" * math.ceil(share * _BAR_WIDTH)
        span = f"{each.low:.4g}" if each.low == each.high else f"{each.low:.4g} to {each.high:<10.4g}"
        lines.append(f"{span:>24} {drawn:{_BAR_WIDTH}} {each.count:,}")
    return lines


def _cells(tensor: LazyTensor) -> int:
    """How long its nested list is, which an empty axis does not shorten."""
    return math.prod(max(1, length) for length in tensor.shape)


def _preview(tensor: LazyTensor) -> str:
    if tensor.numel() <= _MAX_PRINTED:
        return np.array2string(widened(tensor.numpy()), precision=6)
    for axis, length in enumerate(tensor.shape):
        if length > 2 * _EDGE + 1:  # keep one position in the middle, for numpy to print as dots
            earlier_axes = [slice(None)] * axis
            ends = [*range(_EDGE + 1), *range(length - _EDGE, length)]
            tensor = tensor[(*earlier_axes, ends)]
    if tensor.numel() > _MAX_PREVIEWED:
        return "(too many axes to print; take a slice)"
    return np.array2string(widened(tensor.numpy()), precision=6, threshold=0, edgeitems=_EDGE)


def _find(checkpoint: Checkpoint, text: str) -> LazyTensor:
    """A name may hold brackets itself, so the longest name that fits wins."""
    if text in checkpoint or "[" not in text:
        return checkpoint[text]
    starts = [at for at, char in enumerate(text) if char == "["]
    start = next((at for at in reversed(starts) if text[:at] in checkpoint), starts[0])
    tensor = checkpoint[text[:start]]
    try:
        keys = _parse_keys(text[start:])
    except (SyntaxError, ValueError):
        raise ValueError(f"{text[start:]!r} is not an index; write it like [0, 2:8, ::2] or [[1, 5]]") from None
    for key in keys:
        tensor = tensor[key]
    return tensor


def _parse_keys(brackets: str) -> list[Any]:
    """The keys of text such as `[0, 2:8][::2]`, from left to right. Nothing in it is run."""
    node = ast.parse(f"tensor{brackets}", mode="eval").body
    keys: list[Any] = []
    while isinstance(node, ast.Subscript):
        keys.insert(0, _literal(node.slice))
        node = node.value
    if not isinstance(node, ast.Name):
        raise ValueError("there is more than brackets")
    return keys


def _literal(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Slice):
        return slice(_literal(node.lower), _literal(node.upper), _literal(node.step))
    if isinstance(node, ast.Tuple):
        return tuple(map(_literal, node.elts))
    return None if node is None else ast.literal_eval(node)
