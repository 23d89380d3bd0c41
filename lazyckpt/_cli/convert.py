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
from lazyckpt._cli.options import add_source_options, open_source, storage_option, storage_options
from lazyckpt._cli.output import print_json, print_lines
from lazyckpt._display.text import printable

if TYPE_CHECKING:
    from lazyckpt._formats.table import Flavour

_MOST_SHOWN = 10
_OF_A_MANIFEST = frozenset({"converter", "format_version", "source_sha256"})
_BOOKKEEPING = _OF_A_MANIFEST | {"format", "total_size", "total_parameters"}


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
    repeated("--dest-option", "KEY=VALUE", "as --storage-option, for DEST", storage_option)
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
    from lazyckpt._saving.commit import DestinationExists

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
    from lazyckpt._saving import companions, pruning
    from lazyckpt._saving.destination import locate
    from lazyckpt._saving.save import Derived, save

    options = storage_options(argparse.Namespace(anon=False, storage_option=arguments.dest_option))
    with open_source(arguments.source, arguments) as root:
        assert root._open_state is not None
        beside = companions.find(arguments.source, root._open_state)
        dest = _spelled(arguments.dest, arguments.format, from_folder=beside is not None)
        store, _, flavour, is_in_folder = locate(dest, arguments.format, options)
        to_copy = companions.plan(beside, store, arguments.force) if beside and is_in_folder else {}

        scope = root.under(arguments.under)
        is_selected = arguments.select or arguments.exclude or arguments.rename
        keeps_tree = flavour.name == "torch-zip" or (flavour.name == root.format and flavour.writer.nested)
        obj: Any
        if keeps_tree and not is_selected and not arguments.max_shard_size:
            tree, left_out = (
                pruning.prune(scope.tree, root._limits) if flavour.name == "torch-zip" else (scope.tree, {})
            )
            obj = Derived(tree, scope)
        else:
            obj, left_out = _selection(scope, arguments), pruning.left_out_of_flat(scope.tree)
            if not obj:
                raise ValueError(f"{arguments.source}: there is no tensor to write")
        carried = _carried_metadata(root, flavour)
        if lost := root.metadata.keys() - carried.keys() - _BOOKKEEPING:
            left_out["the metadata"] = ", ".join(sorted(lost)[:5]) + ", ..." * (len(lost) > 5)
        written = save(
            obj,
            dest,
            format=arguments.format,
            metadata=carried | dict(arguments.metadata),
            dtype=arguments.dtype,
            max_shard_size=arguments.max_shard_size,
            tied=arguments.tied,
            manifest=arguments.manifest,
            overwrite=arguments.force,
            storage_options=options,
            progress=sys.stderr.isatty(),
        )
        written += companions.copy(to_copy, store)
    return {"format": flavour.name, "written": written, "left_out": left_out}


def _spelled(dest: str, format: str | None, from_folder: bool) -> str:
    """The destination, with a slash if it is meant as a folder that may not exist yet."""
    from lazyckpt._formats import table

    if not dest or dest.endswith("/") or os.path.exists(dest) or table.flavour_by_extension(dest):
        return dest
    return dest + "/" if from_folder or not (format or os.path.splitext(dest)[1]) else dest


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


def _carried_metadata(root: Checkpoint, flavour: "Flavour") -> dict[str, Any]:
    """Metadata means the same only within one format, and ToRSh's safetensors are of two."""
    formats = {root.format, "torsh"} if "torsh_metadata" in root.metadata else {root.format}
    if flavour.name.partition("-")[0] not in formats or not flavour.writer.takes_metadata:
        return {}
    stale = _OF_A_MANIFEST if "source_sha256" in root.metadata else ()
    return {key: value for key, value in root.metadata.items() if key not in stale}
