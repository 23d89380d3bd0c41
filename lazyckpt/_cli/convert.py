"""Convert a checkpoint of any size, or a part of it, to another format or place, in bounded memory.

examples:
  lazyckpt convert last.ckpt model.safetensors --under state_dict --dtype bfloat16
  lazyckpt convert model-folder s3://models/run7/ --max-shard-size 5GB
  lazyckpt convert last.ckpt part.pt --select 'state_dict.layers.{0..3}.*' --rename '^state_dict\\.='
"""

import argparse
import os
import re
import sys
import warnings
from typing import TYPE_CHECKING, Any

from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._cli.options import _storage_option, add_source_options, open_source, storage_options
from lazyckpt._cli.output import print_json, print_lines
from lazyckpt._display.text import printable

if TYPE_CHECKING:
    from lazyckpt._writers.table import Row

_MOST_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def repeated(flag: str, metavar: str, help: str, type: Any = str) -> None:
        parser.add_argument(flag, action="append", default=[], type=type, metavar=metavar, help=help)

    parser.add_argument("source", metavar="SOURCE", help="a file, a folder, a shard index or a URL")
    parser.add_argument("dest", metavar="DEST", help="a file, whose extension gives the format, or a folder")
    parser.add_argument("--under", metavar="PREFIX", default="", help="take what lies under this prefix, and strip it")
    repeated("--select", "PATTERN", "take only the names that match")
    repeated("--exclude", "PATTERN", "leave out the names that match")
    repeated("--rename", "REGEX=TEXT", r"replace within each name, after selecting; \1 is the first group", _rule)
    parser.add_argument("--dtype", help="cast the floats of 16 bits or more, for example to bfloat16")
    parser.add_argument("--max-shard-size", metavar="SIZE", help="write shards of up to this size, such as 5GB")
    parser.add_argument("--format", help="the format to write, whatever the extension")
    parser.add_argument(
        "--tied", choices=("copy", "drop"), default="copy", help="what becomes of a tied tensor's other names"
    )
    repeated("--metadata", "KEY=VALUE", "a pair for the file's metadata", _pair)
    parser.add_argument("--manifest", action="store_true", help="also write a YAML file of digests")
    repeated("--dest-option", "KEY=VALUE", "as --storage-option, for DEST", _storage_option)
    parser.add_argument("--force", action="store_true", help="replace an existing checkpoint")
    add_source_options(parser)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"write {text!r} as KEY=VALUE")
    return key, value


def _rule(text: str) -> tuple[re.Pattern[str], str]:
    pattern, equals, replacement = text.rpartition("=")
    if not equals or not pattern:
        raise argparse.ArgumentTypeError(f"write {text!r} as REGEX=TEXT")
    try:
        compiled = re.compile(pattern)
        compiled.sub(replacement, "")
    except (re.error, IndexError) as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
    return compiled, replacement


def run(arguments: argparse.Namespace) -> int:
    from lazyckpt._writers.commit import DestinationExists

    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        try:
            result = _convert(arguments)
        except DestinationExists as error:
            raise FileExistsError(f"{error.path} exists; pass --force to replace it") from None
    result["warnings"] = [str(warning.message) for warning in caught]
    _report("warning", result["warnings"])
    _report("left out", [f"{name} ({what})" for name, what in result["left_out"].items()])
    if arguments.json:
        print_json(result)
    else:
        print_lines(map(printable, result["written"]))
    return 0


def _report(label: str, lines: list[str]) -> None:
    more = [f"{len(lines) - _MOST_SHOWN:,} more; --json lists them all"] if len(lines) > _MOST_SHOWN else []
    for line in lines[:_MOST_SHOWN] + more:
        print(f"lazyckpt: {label}: {printable(line)}", file=sys.stderr)


def _convert(arguments: argparse.Namespace) -> dict[str, Any]:
    from lazyckpt._writers import companions, pruning, table
    from lazyckpt._writers.destination import INDEX_SUFFIX, locate
    from lazyckpt._writers.save import save

    options = storage_options(argparse.Namespace(anon=False, storage_option=arguments.dest_option))
    with open_source(arguments.source, arguments) as root:
        assert root._context is not None
        beside = companions.find(arguments.source, root._context)
        dest, bare = arguments.dest, arguments.dest.rstrip("/")
        if (
            not table.by_extension(bare)
            and not bare.endswith(INDEX_SUFFIX)
            and (os.path.isdir(bare) or not os.path.exists(bare))
        ):
            is_folder = beside is not None or not (arguments.format or os.path.splitext(bare)[1])
            dest = bare + "/" if is_folder and bare and arguments.format != "zarr" else dest
        destination = locate(dest, arguments.format, options)
        to_copy = companions.plan(beside or {}, destination.store, arguments.force) if destination.is_in_folder else {}

        scope = root.under(arguments.under)
        selected = arguments.select or arguments.exclude or arguments.rename
        obj: Any = _selection(scope, arguments) if selected else scope
        if not obj and (selected or not destination.row.writer.nested):
            raise ValueError(f"{arguments.source}: there is no tensor to write")
        if destination.row.writer.nested and not selected and not arguments.max_shard_size:
            obj, left_out = pruning.prune(scope.tree)
        else:
            left_out = pruning.left_out_of_flat(scope.tree)
        metadata = _carried_metadata(root, destination.row) | dict(arguments.metadata)
        written = save(
            obj,
            dest,
            format=arguments.format,
            metadata=metadata,
            dtype=arguments.dtype,
            max_shard_size=arguments.max_shard_size,
            tied=arguments.tied,
            manifest=arguments.manifest,
            overwrite=arguments.force,
            storage_options=options,
            progress=sys.stderr.isatty(),
        )
        written += companions.copy(to_copy, destination.store)
    return {"format": destination.row.name, "written": written, "left_out": left_out}


def _selection(scope: Checkpoint, arguments: argparse.Namespace) -> Checkpoint:
    chosen = scope.select(*arguments.select, exclude=arguments.exclude)
    unused = dict.fromkeys(pattern for pattern, _ in arguments.rename)

    def renamed(name: str) -> str:
        for pattern, replacement in arguments.rename:
            name, count = pattern.subn(replacement, name)
            if count:
                unused.pop(pattern, None)
        return name

    chosen = chosen.rename(renamed)
    for pattern in unused:
        warnings.warn(f"--rename {pattern.pattern} matches no name", stacklevel=1)
    return chosen


def _carried_metadata(root: Checkpoint, row: "Row") -> dict[str, Any]:
    """Metadata means the same only within one format."""
    return dict(root.metadata) if root.format == row.name == "safetensors" else {}
