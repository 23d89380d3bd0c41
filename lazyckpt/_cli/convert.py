"""Convert a checkpoint of any size, or a part of it, to another format or place, in bounded memory.

examples:
  lazyckpt convert last.ckpt model.safetensors --under state_dict --dtype bfloat16
  lazyckpt convert last.ckpt small.ckpt --drop optimizer_states --keep-objects
  lazyckpt convert model-folder s3://models/run7/ --max-shard-size 5GB
  lazyckpt convert quantized-model merged/ --dequantize --lora adapter-folder
  lazyckpt convert base-model step-2/ --delta weight_v000001 --delta weight_v000002
  lazyckpt convert last.ckpt part.pt --select 'state_dict.layers.{0..3}.*' --rename '^state_dict\\.='
"""

import argparse
import dataclasses
import json
import re
import sys
from typing import Any

from lazyckpt._base.sizes import format_size
from lazyckpt._base.warnings import collected
from lazyckpt._cli.options import SOURCE_HELP, add_repeated, key_and_value, nested, source_options, storage_option
from lazyckpt._cli.output import print_json, print_lines
from lazyckpt._tree.printing import plural, printable

DEST_HELP = "a file, whose extension gives the format, or a folder"

_MAX_SHOWN = 10  # lines of each kind on stderr
_MAX_UNGROUPED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("dest", metavar="DEST", help=DEST_HELP)
    add_choice_options(parser)
    add_repeated(parser, "--delta", "DELTA", "apply a delta, given by its path or URL; repeat it for each step")
    parser.add_argument("--base-version", metavar="N", type=int, help="the version that the first --delta follows")
    parser.add_argument("--lora", metavar="ADAPTER", help="merge in a LoRA adapter, given by its path or URL")
    add_output_options(parser)


def add_choice_options(parser: argparse.ArgumentParser) -> None:
    add_repeated(parser, "--config", "KEY=VALUE", "change a field of config.json first; VALUE is JSON or text", _field)
    parser.add_argument("--under", metavar="PREFIX", default="", help="take what lies under this prefix, and strip it")
    add_repeated(parser, "--drop", "PATH", "remove this subtree, and keep the structure of the rest")
    add_repeated(parser, "--select", "PATTERN", "take only the names that match")
    add_repeated(parser, "--exclude", "PATTERN", "leave out the names that match")
    add_repeated(
        parser, "--rename", "REGEX=TEXT", r"replace within each name, after selecting; \1 is the first group", _rule
    )
    parser.add_argument("--dequantize", action="store_true", help="undo quantization, to --dtype or else to bfloat16")


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", help="make DEST a folder that holds only the changes from this checkpoint")
    parser.add_argument("--dtype", help="cast the weights of 16 bits or more, for example to bfloat16")
    parser.add_argument("--max-shard-size", metavar="SIZE", help="write shards of up to this size, such as 5GB")
    parser.add_argument("--format", help="the format to write, whatever the extension")
    parser.add_argument(
        "--tied", choices=("copy", "drop"), default="copy", help="what becomes of a tied tensor's other names"
    )
    parser.add_argument(
        "--keep-objects", action="store_true", help="write unknown objects back; DEST is then as unsafe as SOURCE"
    )
    add_repeated(parser, "--metadata", "KEY=VALUE", "a pair for the file's metadata", key_and_value)
    parser.add_argument("--manifest", action="store_true", help="also write a YAML file of digests")
    add_repeated(parser, "--dest-option", "KEY=VALUE", "as --storage-option, for DEST", storage_option)
    parser.add_argument("--no-check", action="store_true", help="ignore SOURCE's checksums, to salvage a damaged file")
    parser.add_argument("--force", action="store_true", help="replace an existing checkpoint")
    parser.add_argument("--dry-run", action="store_true", help="list what would be written and left out; write nothing")


def _field(text: str) -> tuple[str, Any]:
    key, value = key_and_value(text)
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError as error:
        if value.lstrip().startswith(("{", "[")):
            raise argparse.ArgumentTypeError(f"the value of {key} is not valid JSON: {error}") from None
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
    return write(
        arguments.source,
        arguments,
        config=dict(arguments.config) or None,
        under=arguments.under,
        drop=arguments.drop,
        select=arguments.select,
        exclude=arguments.exclude,
        dequantize=arguments.dequantize,
        deltas=arguments.delta,
        base_version=arguments.base_version,
        lora=arguments.lora,
        **source_options(arguments),
    )


def write(source: Any, arguments: argparse.Namespace, **options: Any) -> int:
    """Convert with these options of `convert`, and those of the arguments that rename and write. Print the result."""
    from lazyckpt._convert.convert import DryRun, convert
    from lazyckpt._save.commit import DestinationExists

    try:
        with collected():  # the result lists them
            result = convert(
                source,
                arguments.dest,
                rename=arguments.rename,
                base=arguments.base,
                format=arguments.format,
                metadata=dict(arguments.metadata),
                dtype=arguments.dtype,
                max_shard_size=arguments.max_shard_size,
                tied=arguments.tied,
                keep_objects=arguments.keep_objects,
                manifest=arguments.manifest,
                overwrite=arguments.force,
                check=not arguments.no_check,
                dest_options=nested(arguments.dest_option),
                dry_run=arguments.dry_run,
                progress=sys.stderr.isatty(),
                **options,
            )
    except DestinationExists as error:
        raise FileExistsError(f"{error.args[0]} exists; pass --force to replace it") from None
    _report("warning", result.warnings)
    left_out = _grouped(result.left_out)
    _report("left out", left_out, max_lines=len(left_out) if arguments.dry_run else _MAX_SHOWN)
    if arguments.json:
        print_json(dataclasses.asdict(result))
    elif isinstance(result, DryRun):
        print_lines(f"{format_size(size):>9}  {printable(path)}" for path, size in result.sizes.items())
        total = format_size(sum(result.sizes.values()))
        print(f"{total:>9}  in {plural(len(result.sizes), 'file')}; nothing was written")
    else:
        print_lines(map(printable, result.written))
    return 0


def _grouped(left_out: dict[str, str]) -> list[str]:
    """A line for each thing, but one line for many values under one key, such as the counters of Lightning's loops."""
    groups: dict[tuple[str, bool], list[str]] = {}
    for name, what in left_out.items():
        is_value = what.isidentifier()  # the name of a type, where a file has a reason
        groups.setdefault((name.partition(".")[0] if is_value else name, is_value), []).append(f"{name} ({what})")
    return [
        line
        for (key, _), lines in groups.items()
        for line in (lines if len(lines) <= _MAX_UNGROUPED else [f"{len(lines):,} values under {key}"])
    ]


def _report(label: str, lines: list[str], max_lines: int = _MAX_SHOWN) -> None:
    shown = lines[:max_lines]
    if len(lines) > max_lines:
        shown.append(f"{len(lines) - max_lines:,} more; --json lists them all")
    for line in shown:
        print(f"lazyckpt: {label}: {printable(line)}", file=sys.stderr)
