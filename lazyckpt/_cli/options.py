"""The options that say how to open a source, shared by all commands."""

import argparse
import json
import sys
from typing import Any

from lazyckpt._base.limits import Limits
from lazyckpt._base.sizes import parse_size
from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._checkpoint.open import CACHE_SIZE, open
from lazyckpt._storage.state import CONNECTIONS

SOURCE_HELP = "a file, a folder, a shard index or a URL"

#: Endings of options whose values are text even when they look like numbers.
_ALWAYS_TEXT = ("key", "secret", "token", "password", "name", "profile", "revision", "_id", "Id", "Owner")


def add_repeated(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str, type: Any = str) -> None:
    parser.add_argument(flag, action="append", default=[], type=type, metavar=metavar, help=help)


def add_layout_options(parser: argparse.ArgumentParser) -> None:
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument("--all", action="store_true", help="a line for each tensor; the default in a pipe")
    layout.add_argument("--tree", action="store_true", help="a folded tree; the default on a terminal")
    parser.add_argument("--depth", type=positive, metavar="N", help="a tree of N levels, however long it gets")


def wants_tree(arguments: argparse.Namespace) -> bool:
    if arguments.depth and (arguments.all or arguments.json):
        raise ValueError("--depth is for the tree, and does not go with --all or --json")
    return not (arguments.json or arguments.all) and bool(arguments.tree or arguments.depth or sys.stdout.isatty())


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--anon", action="store_true", help="read a public bucket without credentials")
    about = "an option for a URL's filesystem, such as profile=research or client_kwargs.region_name=eu-west-1"
    add_repeated(parser, "--storage-option", "KEY=VALUE", about, storage_option)
    about = "how many requests may be in flight to a server (default: %(default)s)"
    parser.add_argument("--connections", type=positive, default=CONNECTIONS, metavar="N", help=about)
    parser.add_argument("--cache", metavar="DIR", help="keep remote bytes in this folder between runs")
    parser.add_argument(
        "--cache-size", default=CACHE_SIZE, metavar="SIZE", help="the most that the cache holds (default: %(default)s)"
    )
    about = f"change a limit, or lift it with 'none': {', '.join(Limits.__struct_fields__)}"
    add_repeated(parser, "--limit", "FIELD=VALUE", about, _limit)


def source_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options for the source, as the keyword arguments that `open` and `convert` take."""
    pairs = arguments.storage_option
    if arguments.anon:
        pairs = [("anon", True), *pairs]
    return {
        "storage_options": nested(pairs),
        "limits": Limits(**dict(arguments.limit)),
        "cache": arguments.cache,
        "cache_size": arguments.cache_size,
        "connections": arguments.connections,
    }


def open_source(source: str, arguments: argparse.Namespace) -> Checkpoint:
    return open(source, **source_options(arguments))


def nested(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Storage options as a dict. Dots in a key nest."""
    options: dict[str, Any] = {}
    for key, value in pairs:
        *parents, last = key.split(".")
        level = options
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                raise ValueError(f"--storage-option {key} does not fit the value given for {parent}")
        level[last] = value
    return options


def key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:  # the text may be a secret, and is not repeated
        raise argparse.ArgumentTypeError("write it as KEY=VALUE")
    return key, value


def storage_option(text: str) -> tuple[str, Any]:
    key, value = key_and_value(text)
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    if key.rpartition(".")[2].endswith(_ALWAYS_TEXT):
        return key, value
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _limit(text: str) -> tuple[str, Any]:
    field, _, value = text.partition("=")
    field = field.replace("-", "_")
    if field not in Limits.__struct_fields__:
        raise argparse.ArgumentTypeError(f"{field!r} is not one of {', '.join(Limits.__struct_fields__)}")
    if value.lower() == "none":
        return field, None
    if value == "0":  # a limit, though not a size
        return field, 0
    try:
        return field, parse_size(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
