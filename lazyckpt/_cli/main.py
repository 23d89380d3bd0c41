"""Parsing the command line, and turning errors into messages and exit statuses."""

import argparse
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lazyckpt._cli.options import add_source_options
from lazyckpt._cli.output import COULD_NOT_RUN, EXPECTED_ERRORS, print_error
from lazyckpt._tree.printing import printable
from lazyckpt._version import __version__

COMMANDS = ("ls", "show", "convert", "average", "verify", "diff")
_INTERRUPTED = 130  # as a shell reports Ctrl-C
_TERMINATED = 143  # and SIGTERM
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
    names = argv[:1] if argv and argv[0] in COMMANDS else COMMANDS  # import no more than will run
    for name in names:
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
        add_source_options(command)
        command.set_defaults(run=module.run)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


class _Terminated(KeyboardInterrupt):
    """SIGTERM has arrived."""


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Have SIGTERM stop the command as Ctrl-C does, so that a save removes its temporary files."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends two, and the second would stop the cleaning up
        raise _Terminated

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        arguments = _parser(argv).parse_args(argv)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
        with _unwinding_on_sigterm():
            status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except _Terminated:
        return _TERMINATED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except EXPECTED_ERRORS as error:
        print_error(error)
        return COULD_NOT_RUN
    except Exception:  # a bug. Left to Python it would exit with 1, which means differences or damage
        import traceback

        for line in traceback.format_exc().splitlines():
            print(printable(line), file=sys.stderr)
        return COULD_NOT_RUN
