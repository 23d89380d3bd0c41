"""Check a checkpoint's structure and every checksum that it has. The exit status is 1 if it is damaged.

examples:
  lazyckpt verify last.ckpt
  lazyckpt verify last.ckpt --finite
  lazyckpt verify model.safetensors --manifest model.yaml
"""

import argparse
import dataclasses
import sys

from lazyckpt._checks.verify import Verification, verify
from lazyckpt._cli.options import SOURCE_HELP, open_source
from lazyckpt._cli.output import print_json, print_lines
from lazyckpt._errors import FormatError, IntegrityError
from lazyckpt._tree.printing import plural, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("--finite", action="store_true", help="also look for NaN and infinity")
    parser.add_argument("--manifest", metavar="FILE", help="also check against this YAML file of digests")


def run(arguments: argparse.Namespace) -> int:
    try:
        checkpoint = open_source(arguments.source, arguments)
    except (FormatError, IntegrityError) as error:  # to find that out is what was asked
        result = Verification(problems=[str(error)])
    else:
        with checkpoint:
            result = verify(
                checkpoint, manifest=arguments.manifest, finite=arguments.finite, progress=sys.stderr.isatty()
            )
    if arguments.json:
        print_json({"ok": result.ok, **dataclasses.asdict(result)})
    else:
        damage = [f"{name}: {cause}" for name, cause in result.damaged.items()]
        print_lines(map(printable, [*result.problems, *damage, _verdict(result)]))
    return 0 if result.ok else 1


def _verdict(result: Verification) -> str:
    if result.ok:
        verdict = "No damage found"
    elif result.damaged:
        verdict = f"{plural(len(result.damaged), 'tensor')} damaged"
    else:
        verdict = "The file is damaged"
    if result.checked:
        verdict += f". {plural(result.checked, 'tensor')} had a checksum checked"
        if result.unchecked:
            verdict += f", and {result.unchecked:,} had no checksum"
    elif result.unchecked:
        verdict += ". There was no checksum to check, so changed values would go unnoticed"
    return verdict + "."
