"""Print a tensor's values, with their min, max, mean, NaN count and histogram.

examples:
  lazyckpt show model.safetensors model.norm.weight
  lazyckpt show last.ckpt 'state_dict.embed.weight[100:104, ::2]'
  lazyckpt show model-folder 'lm_head.weight[[1, 5, 9]]' --json
"""

import argparse
import ast
import math
import sys
from typing import Any

import numpy as np

from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._api.tensor import LazyTensor
from lazyckpt._cli.options import add_source_options, open_source
from lazyckpt._cli.output import print_json, print_lines
from lazyckpt._cli.summary import histogram, summarise, widened
from lazyckpt._display.text import bar, format_shape, printable
from lazyckpt._sizes import format_size

_EDGE = 3
_MAX_PRINTED = 1000
_MAX_IN_JSON = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder, a shard index or a URL")
    parser.add_argument("name", metavar="NAME[SLICE]", help="a tensor's name, and an index as numpy writes it")
    add_source_options(parser)


def run(arguments: argparse.Namespace) -> int:
    with open_source(arguments.source, arguments) as checkpoint:
        tensor = _find(checkpoint, arguments.name)
        summary, finite_range = summarise(tensor)
        bins = histogram(tensor, *finite_range) if finite_range else []
        if arguments.json:
            values = widened(tensor.numpy()).tolist() if _cells(tensor) <= _MAX_IN_JSON else None
            about = {"name": arguments.name, "shape": tensor.shape, "dtype": tensor.stored_as}
            print_json({**about, "nbytes": tensor.nbytes, **summary, "histogram": bins, "values": values})
            return 0
        title = f"{arguments.name}  {format_shape(tensor.shape)}  {tensor.stored_as}  {format_size(tensor.nbytes)}"
        figures = "  ".join(
            f"{label} {value if isinstance(value, int) else format(value, '.6g')}"
            for label, value in zip(("min", "max", "mean", "NaN", "inf"), summary.values())
            if value is not None
        )
        print_lines(map(printable, [title.strip(), *_preview(tensor).splitlines(), figures, *_drawn(bins)]))
    return 0


def _drawn(bins: list[dict[str, Any]]) -> list[str]:
    if len(bins) < 2:
        return []
    tallest = max(each["count"] for each in bins)
    blocks = (sys.stdout.encoding or "").lower().startswith("utf")
    lines = [""]
    for each in bins:
        share = max(each["count"] / tallest, 1 / 320) if each["count"] else 0  # a lone outlier must show
        drawn = bar(share, 40) if blocks else "#" * math.ceil(share * 40)
        span = f"{each['low']:.4g}" if each["low"] == each["high"] else f"{each['low']:.4g} to {each['high']:<10.4g}"
        lines.append(f"{span:>24} {drawn:40} {each['count']:,}")
    return lines


def _cells(tensor: LazyTensor) -> int:
    """How long its nested list is, which an empty axis does not shorten."""
    return int(np.prod([max(1, length) for length in tensor.shape], dtype=object))


def _preview(tensor: LazyTensor) -> str:
    if tensor.numel() <= _MAX_PRINTED:
        return np.array2string(widened(tensor.numpy()), precision=6)
    for axis, length in enumerate(tensor.shape):
        if length > 2 * _EDGE + 1:  # keep one position in the middle, for numpy to print as dots
            tensor = tensor[(*[slice(None)] * axis, [*range(_EDGE + 1), *range(length - _EDGE, length)])]
    if tensor.numel() > 100 * _MAX_PRINTED:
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
        node, keys = ast.parse("_" + text[start:], mode="eval").body, []
        while isinstance(node, ast.Subscript):
            keys.append(_literal(node.slice))
            node = node.value
        if not isinstance(node, ast.Name):
            raise ValueError
    except (SyntaxError, ValueError):
        raise ValueError(f"{text[start:]!r} is not an index; write it like [0, 2:8, ::2] or [[1, 5]]") from None
    for key in reversed(keys):
        tensor = tensor[key]
    return tensor


def _literal(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Slice):
        return slice(_literal(node.lower), _literal(node.upper), _literal(node.step))
    if isinstance(node, ast.Tuple):
        return tuple(map(_literal, node.elts))
    return None if node is None else ast.literal_eval(node)
