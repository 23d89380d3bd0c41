"""List a checkpoint's tensors, or the checkpoints in the folder of a run, reading only their indexes.

examples:
  lazyckpt ls model.safetensors
  lazyckpt ls last.ckpt 'state_dict.layers.{0..3}.*'
  lazyckpt ls hf://openai-community/gpt2 --depth 2
  lazyckpt ls s3://bucket/run7/last.ckpt --all
  lazyckpt ls model-folder --json
  lazyckpt ls s3://bucket/run7
"""

import argparse
import dataclasses
from contextlib import closing
from typing import Any

from lazyckpt._base.sizes import format_size
from lazyckpt._checkpoint import summary
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.open import checkpoint_of, new_open_state
from lazyckpt._checkpoint.run import RunEntry, open_run
from lazyckpt._cli.options import SOURCE_HELP, add_layout_options, source_options, wants_tree
from lazyckpt._cli.output import column_width, print_json, print_lines
from lazyckpt._display.values import all_values
from lazyckpt._formats.opening import open_source
from lazyckpt._index.records import Record
from lazyckpt._tensor.tensor import record_of
from lazyckpt._tree.printing import format_shape, plural, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("patterns", metavar="PATTERN", nargs="*", default=[], help="list only the names that match")
    add_layout_options(parser)


def run(arguments: argparse.Namespace) -> int:
    as_tree, options = wants_tree(arguments), source_options(arguments)
    limits = options.pop("limits")
    with closing(new_open_state(**options)) as open_state:
        checkpoint: Checkpoint | None
        entries: list[RunEntry]
        if arguments.patterns:
            root = checkpoint_of(*open_source(arguments.source, open_state, limits), limits)
            checkpoint, entries = root.select(*arguments.patterns), []
        else:
            checkpoint, entries = open_run(arguments.source, open_state, limits)
        if arguments.json:
            steps = {"checkpoints": list(map(dataclasses.asdict, entries))} if entries else {}
            print_json(steps if checkpoint is None else _fields(checkpoint) | steps)
            return 0
        if checkpoint is not None and as_tree:
            from lazyckpt._display.terminal import print_overview

            print_overview(summary.overview(table_of(checkpoint), checkpoint.metadata), arguments.depth)
        elif checkpoint is not None:
            _print_lines(checkpoint)
        if entries:
            _print_run(entries, "" if checkpoint is None else "\n")
    return 0


def _print_run(entries: list[RunEntry], gap: str) -> None:
    rows = [("checkpoint", "step", "tensors", "size", "format")]
    for each in entries:
        figures = ("-", "-") if each.nbytes is None else (f"{each.tensors:,}", format_size(each.nbytes))
        step = "-" if each.step is None else str(each.step)
        rows.append((printable(each.name), step, *figures, each.format or printable(f"does not open: {each.error}")))
    name_width, *widths = (column_width(row[at] for row in rows) for at in range(4))
    print(end=gap)
    print_lines("  ".join([row[0].ljust(name_width), *map(str.rjust, row[1:4], widths), row[4]]) for row in rows)
    print(f"{plural(len(entries), 'checkpoint')}, {format_size(sum(each.nbytes or 0 for each in entries))}")


def _fields(checkpoint: Checkpoint) -> dict[str, Any]:
    tensors = [
        {"name": name, "shape": tensor.shape, "dtype": tensor.stored_as, "nbytes": tensor.nbytes}
        for name, tensor in checkpoint.items()
    ]
    about = {"format": checkpoint.format, "metadata": checkpoint.metadata, "globals": checkpoint.globals}
    foreign = summary.foreign_names(table_of(checkpoint))
    about["quantization"] = summary.quantization(table_of(checkpoint))
    values = all_values(table_of(checkpoint).index.tree, checkpoint)
    return {**about, "foreign": foreign, "nbytes": checkpoint.nbytes, "tensors": tensors, "values": values}


def _print_lines(checkpoint: Checkpoint) -> None:
    # A pickle can give one tensor a name for every two bytes, so each tensor is measured and formatted only once.
    sizes: dict[Record, int] = {}
    cells: dict[Record, tuple[str, str, str]] = {}
    rows, total = [], 0
    for name, tensor in checkpoint.items():
        record = record_of(tensor)
        if record not in cells:
            sizes[record] = tensor.stored_nbytes
            cells[record] = format_shape(tensor.shape), printable(tensor.stored_as), format_size(sizes[record])
        total += sizes[record]
        rows.append((printable(name) or '""', *cells[record]))
    name_width, shape_width, dtype_width, size_width = (column_width(row[at] for row in rows) for at in range(4))
    print_lines(
        f"{name:{name_width}}  {shape:{shape_width}}  {dtype:{dtype_width}}  {size:>{size_width}}"
        for name, shape, dtype, size in rows
    )
    print(f"{plural(len(rows), 'tensor')}, {format_size(total)}, {checkpoint.format}")
    if quantization := summary.quantization(table_of(checkpoint)):
        print(printable(f"Quantized: {quantization}"))
    if foreign := summary.foreign_names(table_of(checkpoint)):
        print(printable(f"Named by the pickle, and not run: {', '.join(foreign)}"))
