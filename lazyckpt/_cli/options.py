"""The options that say how to open a source, shared by all commands."""

import argparse
from typing import Any

from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._api.opening import open
from lazyckpt._limits import Limits
from lazyckpt._sizes import parse_size


def add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--limit",
        action="append",
        default=[],
        type=_limit,
        metavar="FIELD=VALUE",
        help=f"change a limit, or lift it with 'none': {', '.join(Limits.__struct_fields__)}",
    )


def open_source(source: str, arguments: argparse.Namespace) -> Checkpoint:
    return open(source, limits=Limits(**dict(arguments.limit)))


def _limit(text: str) -> tuple[str, Any]:
    field, _, value = text.partition("=")
    field = field.replace("-", "_")
    if field not in Limits.__struct_fields__:
        raise argparse.ArgumentTypeError(f"{field!r} is not one of {', '.join(Limits.__struct_fields__)}")
    try:
        return field, None if value.lower() == "none" else parse_size(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
