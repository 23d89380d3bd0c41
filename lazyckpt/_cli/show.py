"""Print a tensor and its statistics, a plain value, a subtree, or a table of statistics for a pattern.

examples:
  lazyckpt show model.safetensors model.norm.weight
  lazyckpt show last.ckpt 'state_dict.embed.weight[100:104, ::2]'
  lazyckpt show last.ckpt hyper_parameters
  lazyckpt show model-folder '*.mlp.*.weight'
  lazyckpt show model-folder 'lm_head.weight[[1, 5, 9]]' --json
"""

import argparse
import ast
import dataclasses
import math
import sys
from itertools import chain
from typing import Any

import numpy as np

from lazyckpt._base.sizes import format_size
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.patterns import UnknownName
from lazyckpt._checks.statistics import Bin, Statistics, statistics, statistics_of_each, widened
from lazyckpt._cli.options import SOURCE_HELP, open_source
from lazyckpt._cli.output import column_width, print_json, print_lines
from lazyckpt._display.values import as_data, indented, plain_values, values_at
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.names import natural_key
from lazyckpt._tree.printing import bar, format_shape, printable

_EDGE = 3  # values printed at either end of a long axis
_MAX_PRINTED = 1000  # elements of a tensor that is printed whole
_MAX_IN_JSON = 100_000
_MAX_PREVIEWED = 100_000  # elements at the ends of the axes, which multiply with each axis
_BAR_WIDTH = 40
_THINNEST_BAR = 1 / (8 * _BAR_WIDTH)  # an eighth of a character, so that a lone outlier shows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    about = "a tensor's name, with an index as numpy writes it if you wish; the path of a value; or a pattern"
    parser.add_argument("name", metavar="NAME", help=about)


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name
    with open_source(arguments.source, arguments) as checkpoint:
        if (tensor := _find(checkpoint, name)) is not None:
            _print_tensor(name, tensor, arguments.json)
        elif values := values_at(name, table_of(checkpoint).index.tree, checkpoint, checkpoint.metadata):
            data = as_data(values[0] if len(values) == 1 else values)
            if arguments.json:
                print_json({"name": name, "value": data})
            else:
                print_lines(map(printable, indented(data)))
        elif any(char in name for char in "*?[{"):
            _print_table(checkpoint.select(name), arguments.json)
        else:
            paths = (path for path, _ in plain_values(table_of(checkpoint).index.tree, checkpoint))
            problem = f"{table_of(checkpoint).provenance.name} has no value and no tensor {name!r}"
            raise UnknownName(name, problem, [*chain(checkpoint, paths, map(str, checkpoint.metadata))])
    return 0


def _print_tensor(name: str, tensor: LazyTensor, as_json: bool) -> None:
    found = statistics(tensor)
    if as_json:
        values = widened(tensor.numpy()).tolist() if _cells(tensor) <= _MAX_IN_JSON else None
        print_json(
            {
                **_fields(name, tensor, found),
                "histogram": list(map(dataclasses.asdict, found.histogram)),
                "values": values,
            }
        )
        return
    title = f"{name}  {format_shape(tensor.shape)}  {tensor.stored_as}  {format_size(tensor.nbytes)}"
    figures = _figures(found, digits=6)
    summaries = (
        "  ".join(f"{label} {figures[label]}" for label in labels if figures[label])
        for labels in (("min", "max", "mean", "NaN", "inf"), ("std", "norm"))
    )
    lines = [title.strip(), *_preview(tensor).splitlines(), *filter(None, summaries), *_drawn(found.histogram)]
    print_lines(map(printable, lines))


def _print_table(checkpoint: Checkpoint, as_json: bool) -> None:
    found = dict(zip(checkpoint, statistics_of_each(list(checkpoint.values()), progress=sys.stderr.isatty())))
    if as_json:
        print_json({"tensors": [_fields(name, tensor, found[name]) for name, tensor in checkpoint.items()]})
        return
    labels = ["min", "max", "mean", "std", "norm"]
    if any(each.nan_count or each.inf_count for each in found.values()):
        labels += ["NaN", "inf"]
    rows = [["name", "shape", *labels]]
    for name in sorted(found, key=natural_key) if sys.stdout.isatty() else found:
        figures = _figures(found[name], digits=3)
        rows.append(
            [printable(name), format_shape(checkpoint[name].shape), *(figures[label] or "-" for label in labels)]
        )
    if sys.stdout.isatty():
        from lazyckpt._display.terminal import Screen

        Screen().table(rows, expendable=1)
    else:
        widths = [column_width(column) for column in zip(*rows)]
        print_lines("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _fields(name: str, tensor: LazyTensor, found: Statistics) -> dict[str, Any]:
    figures = {key: value for key, value in vars(found).items() if key != "histogram"}
    return {"name": name, "shape": tensor.shape, "dtype": tensor.stored_as, "nbytes": tensor.nbytes, **figures}


def _figures(found: Statistics, digits: int) -> dict[str, str]:
    """Each statistic as text, which is empty where it has no meaning."""
    figures = {"min": found.min, "max": found.max, "mean": found.mean, "std": found.std, "norm": found.norm}
    return {
        label: "" if value is None else str(value) if isinstance(value, int) else f"{value:.{digits}g}"
        for label, value in {**figures, "NaN": found.nan_count, "inf": found.inf_count}.items()
    }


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
    """The size of the tensor's nested list, which an empty axis does not reduce."""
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


def _find(checkpoint: Checkpoint, text: str) -> LazyTensor | None:
    """The tensor or slice that the text names. A name may hold brackets itself, so the longest that fits wins."""
    if text in checkpoint:
        return checkpoint[text]
    starts = [at for at, char in enumerate(text) if char == "[" and text[:at] in checkpoint]
    if not starts:
        return None
    start = starts[-1]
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
