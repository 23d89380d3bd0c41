"""Parsing the command line, and turning errors into messages and exit statuses."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from lazyckpt._display.text import printable
from lazyckpt._errors import CheckpointError
from lazyckpt._version import __version__

COMMANDS = ("ls", "show", "convert", "verify", "diff")
_EXAMPLES = """examples:
  lazyckpt ls hf://openai-community/gpt2
  lazyckpt convert last.ckpt model.safetensors --under state_dict
  lazyckpt show --help"""


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lazyckpt",
        description="Look into, convert and compare model checkpoints without loading them or running their pickles.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"lazyckpt {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:  # import no more than will run
        module = importlib.import_module(f"lazyckpt._cli.{name}")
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
        command.set_defaults(run=module.run)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = _parser(argv).parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except (CheckpointError, OSError, LookupError, ValueError, TypeError, ImportError, MemoryError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        print(f"lazyckpt: {printable(named or str(error) or type(error).__name__)}", file=sys.stderr)
        return 2
