"""Parsing the command line, and turning errors into messages and exit statuses."""

import argparse
import os
import sys
from collections.abc import Sequence

from lazyckpt._cli import ls, show
from lazyckpt._cli.output import printable
from lazyckpt._errors import CheckpointError
from lazyckpt._version import __version__

COMMANDS = {"ls": ls, "show": show}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lazyckpt", description="Look into model checkpoints without loading them or running their pickles."
    )
    parser.add_argument("--version", action="version", version=f"lazyckpt {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status = COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except (CheckpointError, OSError, LookupError, ValueError, TypeError, ImportError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        print(f"lazyckpt: {printable(named or str(error))}", file=sys.stderr)
        return 2
