"""Compare two checkpoints of any formats, tensor by tensor. The exit status is 1 if they differ.

examples:
  lazyckpt diff base-model fine-tuned-model
  lazyckpt diff last.ckpt model.safetensors --under-a state_dict --rtol 0.01
"""

import argparse
import dataclasses
import sys
from typing import Any

from lazyckpt._cli.options import add_source_options, open_source
from lazyckpt._cli.output import print_json, print_lines
from lazyckpt._display.text import format_shape, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a file, a folder, a shard index or a URL")
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--rtol", type=float, default=0, help="values agree within ATOL + RTOL * |b|")
    parser.add_argument("--atol", type=float, default=0)
    parser.add_argument("--under-a", metavar="PREFIX", default="", help="compare what lies under this prefix in A")
    parser.add_argument("--under-b", metavar="PREFIX", default="", help="the same for B")
    add_source_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from lazyckpt._checks.diff import diff

    with open_source(arguments.a, arguments) as first, open_source(arguments.b, arguments) as second:
        a, b = first.under(arguments.under_a), second.under(arguments.under_b)
        found = diff(a, b, rtol=arguments.rtol, atol=arguments.atol, progress=sys.stderr.isatty())
    if arguments.json:
        print_json(dataclasses.asdict(found))
        return int(bool(found))
    width = min(72, max(map(len, found.changed), default=0))
    same = len(a) - len(found.removed) - len(found.changed)
    lines = [
        *(f"- {name}" for name in found.removed),
        *(f"+ {name}" for name in found.added),
        *(f"~ {name:{width}}  {_describe(change)}" for name, change in found.changed.items()),
        f"{len(found.changed)} changed, {len(found.added)} added, {len(found.removed)} removed, {same} the same",
    ]
    print_lines(map(printable, lines))
    return int(bool(found))


def _describe(change: Any) -> str:
    pairs = (list(map(format_shape, change.shapes)), change.dtypes)
    parts = [f"{old} -> {new}" for old, new in pairs if old != new]
    if change.max_abs is not None:
        parts.append(f"max_abs {change.max_abs:<9.3g}  rel_l2 {change.rel_l2:.3g}")
    return "  ".join(parts) or "other contents"
