"""Compare two checkpoints of any formats, tensor by tensor. The exit status is 1 if their tensors differ.

examples:
  lazyckpt diff base-model fine-tuned-model
  lazyckpt diff last.ckpt model.safetensors --under-a state_dict --rtol 0.01
"""

import argparse
import dataclasses
import sys

from lazyckpt._checks.diff import Change, Difference, diff
from lazyckpt._cli.options import SOURCE_HELP, open_source
from lazyckpt._cli.output import column_width, print_json, print_lines
from lazyckpt._tree.printing import format_shape, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=SOURCE_HELP)
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--rtol", type=float, default=0, help="values agree within ATOL + RTOL * |b|")
    parser.add_argument("--atol", type=float, default=0)
    parser.add_argument(
        "--values", action="store_true", help="let plain values, such as an epoch, count as differences"
    )
    parser.add_argument("--under-a", metavar="PREFIX", default="", help="compare what lies under this prefix in A")
    parser.add_argument("--under-b", metavar="PREFIX", default="", help="the same for B")


def run(arguments: argparse.Namespace) -> int:
    with open_source(arguments.a, arguments) as root_a, open_source(arguments.b, arguments) as root_b:
        first, second = root_a.under(arguments.under_a), root_b.under(arguments.under_b)
        found = diff(
            first,
            second,
            rtol=arguments.rtol,
            atol=arguments.atol,
            values=arguments.values,
            progress=sys.stderr.isatty(),
        )
    if arguments.json:
        print_json({key: value for key, value in dataclasses.asdict(found).items() if key != "counts_values"})
    else:
        print_lines(map(printable, _lines(found, len(first))))
    return 1 if found else 0


def _lines(found: Difference, tensors_in_first: int) -> list[str]:
    width = column_width(found.changed)
    same = tensors_in_first - len(found.removed) - len(found.changed)
    summary = f"{len(found.changed)} changed, {len(found.added)} added, {len(found.removed)} removed, {same} the same"
    if found.values:
        summary += f"; plain values that differ: {len(found.values):,}"
    return [
        *(f"- {name}" for name in found.removed),
        *(f"+ {name}" for name in found.added),
        *(f"~ {name:{width}}  {_describe(change)}" for name, change in found.changed.items()),
        *(f"* {path}  {each.old or '(absent)'} -> {each.new or '(absent)'}" for path, each in found.values.items()),
        summary,
    ]


def _describe(change: Change) -> str:
    pairs = (list(map(format_shape, change.shapes)), change.dtypes)
    parts = [f"{old} -> {new}" for old, new in pairs if old != new]
    if change.max_abs is not None:
        parts.append(f"max_abs {change.max_abs:<9.3g}  rel_l2 {change.rel_l2:.3g}")
    return "  ".join(parts) or "other contents"
