"""Runs the races and prints their tables as Markdown."""

import argparse
import importlib

from benchmarks.harness import describe_machine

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
    "gpu",
    "device_path",
    "converting",
    "saving",
    "uploading",
    "dequantizing",
    "tiles",
    "ranks",
    "training",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("races", nargs="*", metavar="RACE", help=f"any of {', '.join(RACES)}; all by default")
    parser.add_argument("--turns", type=int, default=5, help="timed turns for each reader")
    arguments = parser.parse_args()
    if unknown := set(arguments.races) - set(RACES):
        parser.error(f"no such race: {', '.join(sorted(unknown))}")
    print(describe_machine())
    for name in arguments.races or RACES:
        importlib.import_module(f"benchmarks.{name}").run(arguments.turns)


if __name__ == "__main__":
    main()
