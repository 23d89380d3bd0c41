"""Runs the races and prints their tables as Markdown."""

import argparse
import subprocess
import sys

from benchmarks import results
from benchmarks.harness import describe_machine

TURNS = 5
RACES = [
    "opening",
    "scaling",
    "hostile",
    "loading",
    "small",
    "partial",
    "remote",
    "azure",
    "chunks",
    "containers",
    "loops",
    "models",
    "offloading",
    "experts",
    "pretrained",
    "serving",
    "dcp",
    "gpu",
    "device_path",
    "converting",
    "saving",
    "uploading",
    "dequantizing",
    "averaging",
    "deltas",
    "tiles",
    "ranks",
    "training",
]


def run(name: str, turns: int) -> str | None:
    """Print and return a race's output, or None if it fails. Each has a fresh process, so none inherits a heap."""
    command = [sys.executable, "-u", "-c", f"from benchmarks.{name} import run; run({turns})"]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    return None if process.returncode else "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("races", nargs="*", metavar="RACE", help=f"any of {', '.join(RACES)}; all by default")
    parser.add_argument("--turns", type=int, default=TURNS, help="timed turns for each reader")
    parser.add_argument("--record", action="store_true", help="write the figures into the manual")
    arguments = parser.parse_args()
    if unknown := set(arguments.races) - set(RACES):
        parser.error(f"no such race: {', '.join(sorted(unknown))}")
    if arguments.record and arguments.turns < TURNS:
        parser.error(f"a recorded figure needs at least {TURNS} turns")
    print(machine := describe_machine(), flush=True)
    failed = []
    for name in arguments.races or RACES:
        if (output := run(name, arguments.turns)) is None:
            failed.append(name)
        elif arguments.record:
            results.record(name, f"{machine}\n{output}", RACES)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
