"""Compare two checkpoints of any formats, tensor by tensor. The exit status is 1 if their tensors differ.

examples:
  lazyckpt diff base-model fine-tuned-model
  lazyckpt diff epoch1.ckpt epoch9.ckpt --under state_dict --select '*.attn.*'
  lazyckpt diff last.ckpt model.safetensors --under-a state_dict --rtol 0.01
"""

import argparse
import dataclasses
import shlex
import sys

from lazyckpt._checks.diff import Change, Difference, diff, summary_of
from lazyckpt._checks.values import old_and_new
from lazyckpt._cli.options import SOURCE_HELP, add_layout_options, add_repeated, open_source, positive, wants_tree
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
    parser.add_argument("--under", metavar="PREFIX", default="", help="compare what lies under this prefix in both")
    parser.add_argument("--under-a", metavar="PREFIX", help="another prefix for A")
    parser.add_argument("--under-b", metavar="PREFIX", help="another prefix for B")
    add_repeated(parser, "--select", "PATTERN", "compare only the names that match, once the prefix is stripped")
    add_layout_options(parser)
    about = "how many of the largest changes come before the tree (default: %(default)s)"
    parser.add_argument("--top", type=positive, default=10, metavar="N", help=about)


def run(arguments: argparse.Namespace) -> int:
    as_tree = wants_tree(arguments)
    with open_source(arguments.a, arguments) as root_a, open_source(arguments.b, arguments) as root_b:
        given = [arguments.under if own is None else own for own in (arguments.under_a, arguments.under_b)]
        first, second = root_a.under(given[0]), root_b.under(given[1])
        found = diff(
            first,
            second,
            rtol=arguments.rtol,
            atol=arguments.atol,
            values=arguments.values,
            select=arguments.select,
            progress=sys.stderr.isatty(),
        )
        if arguments.json:
            fields = dataclasses.asdict(found)
            print_json({key: fields[key] for key in ("added", "removed", "changed", "values", "by_depth", "prefixes")})
        elif as_tree:
            from lazyckpt._cli.diff_trees import print_differences

            print_differences(found, first, second, arguments.top, arguments.depth)
            print(summary_of(found))
        else:
            print_lines(map(printable, _lines(found)))
        if found.prefixes and not arguments.json:
            print(printable(_advice(given, found.prefixes)), file=sys.stdout if as_tree else sys.stderr)
    return 1 if found else 0


def _advice(given: list[str], prefixes: tuple[str, str]) -> str:
    whole = (".".join(filter(None, (old.rstrip("./"), new))) for old, new in zip(given, prefixes))
    options = (f"--under-{side} {shlex.quote(prefix)}" for side, prefix in zip("ab", whole) if prefix)
    return f"No name matches; try {' '.join(options)}"


def _lines(found: Difference) -> list[str]:
    width = column_width(found.changed)
    return [
        *(f"- {name}" for name in found.removed),
        *(f"+ {name}" for name in found.added),
        *(f"~ {name:{width}}  {_describe(change)}" for name, change in found.changed.items()),
        *(f"* {path}  {old_and_new(each)}" for path, each in found.values.items()),
        summary_of(found),
    ]


def _describe(change: Change) -> str:
    pairs = (list(map(format_shape, change.shapes)), change.dtypes)
    parts = [f"{old} -> {new}" for old, new in pairs if old != new]
    if change.max_abs is not None:
        parts.append(f"max_abs {change.max_abs:<9.3g}  rel_l2 {change.rel_l2:.3g}")
    return "  ".join(parts) or "other contents"
