"""Check a checkpoint's structure and every checksum that it has. The exit status is 1 if it is damaged.

examples:
  lazyckpt verify last.ckpt
  lazyckpt verify checkpoints/*.ckpt --finite
  lazyckpt verify model.safetensors --manifest model.yaml
"""

import argparse
import dataclasses
import sys
from typing import Any

from lazyckpt._base.messages import listed
from lazyckpt._checks.verify import Verification, verify_source
from lazyckpt._cli.options import SOURCE_HELP, source_options
from lazyckpt._cli.output import COULD_NOT_RUN, EXPECTED_ERRORS, message_of, print_error, print_json, print_lines
from lazyckpt._storage.retry import scrubbed
from lazyckpt._tree.printing import plural, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=f"{SOURCE_HELP}; each is checked by itself")
    parser.add_argument("--finite", action="store_true", help="also look for NaN and infinity")
    parser.add_argument("--manifest", metavar="FILE", help="also check against this YAML file of digests")


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.sources) > 1:
        return _run_several(arguments)
    result = _verified(arguments.sources[0], arguments)
    if arguments.json:
        print_json(_fields(result))
    else:
        print_lines(map(printable, [*_findings(result), _verdict(result)]))
    return 0 if result.ok else 1


def _run_several(arguments: argparse.Namespace) -> int:
    """Verify each source. One that cannot be checked does not stop the others."""
    if arguments.manifest:
        raise ValueError("a manifest describes one checkpoint; give --manifest a single source")
    reports: list[dict[str, Any]] = []
    for source in arguments.sources:
        name = scrubbed(source) if "://" in source else source  # a URL may hold a password or a signature
        try:
            result = _verified(source, arguments)
        except EXPECTED_ERRORS as error:
            print_error(error)
            reports.append({"source": name, "ok": False, "error": message_of(error)})
            continue
        reports.append({"source": name, **_fields(result)})
        if not arguments.json:
            print_lines(map(printable, [f"{name}: {_verdict(result)}", *(f"  {each}" for each in _findings(result))]))
            sys.stdout.flush()
    sound, failed = sum(each["ok"] for each in reports), sum("error" in each for each in reports)
    damaged = len(reports) - sound - failed
    if arguments.json:
        print_json({"ok": sound == len(reports), "sources": reports})
    else:
        print(
            f"{len(reports):,} sources: {damaged:,} damaged"
            + (f", {failed:,} could not be checked." if failed else ".")
        )
    return COULD_NOT_RUN if failed else 1 if damaged else 0


def _verified(source: str, arguments: argparse.Namespace) -> Verification:
    options = source_options(arguments)
    return verify_source(source, options, arguments.manifest, arguments.finite, progress=sys.stderr.isatty())


def _fields(result: Verification) -> dict[str, Any]:
    return {"ok": result.ok, **dataclasses.asdict(result)}


def _findings(result: Verification) -> list[str]:
    return [*result.problems, *(f"{name}: {cause}" for name, cause in result.damaged.items())]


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
    if result.absent_chunks:
        verdict += f". {plural(result.absent_chunks, 'chunk')} absent (lost or never written), read as the fill value"
    if result.training_state:
        verdict += f". Training state was checked too: {listed(result.training_state, 5)}"
    return verdict + "."
