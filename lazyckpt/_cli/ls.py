"""List a checkpoint's tensors, reading only its index.

examples:
  lazyckpt ls model.safetensors
  lazyckpt ls last.ckpt 'state_dict.layers.{0..3}.*'
  lazyckpt ls model-folder --json
"""

import argparse

from lazyckpt._cli.options import add_source_options, open_source
from lazyckpt._cli.output import format_shape, print_json, print_lines, printable
from lazyckpt._sizes import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder or a shard index")
    parser.add_argument("patterns", metavar="PATTERN", nargs="*", default=[], help="list only the names that match")
    add_source_options(parser)


def run(arguments: argparse.Namespace) -> int:
    with open_source(arguments.source, arguments) as root:
        checkpoint = root.select(*arguments.patterns) if arguments.patterns else root
        tensors = dict(checkpoint.items())
        total = sum(tensor.nbytes for tensor in tensors.values())
        if arguments.json:
            listed = [
                {"name": name, "shape": tensor.shape, "dtype": tensor.stored_as, "nbytes": tensor.nbytes}
                for name, tensor in tensors.items()
            ]
            about = {"format": root.format, "metadata": root.metadata, "globals": checkpoint.globals}
            print_json({**about, "nbytes": total, "tensors": listed})
            return 0
    rows = [
        (printable(name) or '""', format_shape(tensor.shape), printable(tensor.stored_as), format_size(tensor.nbytes))
        for name, tensor in tensors.items()
    ]
    a, b, c, d = (min(72, max((len(row[column]) for row in rows), default=0)) for column in range(4))
    print_lines(f"{name:{a}}  {shape:{b}}  {dtype:{c}}  {size:>{d}}" for name, shape, dtype, size in rows)
    print(f"{len(rows):,} tensor{'' if len(rows) == 1 else 's'}, {format_size(total)}, {root.format}")
    return 0
