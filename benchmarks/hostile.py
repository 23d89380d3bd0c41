"""The time and memory that the worst known pickles of a megabyte can take, whether they open or are refused."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import lazyckpt
from benchmarks.harness import peak_memory
from lazyckpt._cli.main import main


def materialize(path: str) -> None:
    with contextlib.suppress(lazyckpt.LimitError):
        print(lazyckpt.materialize(lazyckpt.open(path).tree))


JOBS: dict[str, Callable[[str], object]] = {
    "open": lambda path: main(["ls", path, "no such name"]),
    "`ls --tree`": lambda path: main(["ls", "--tree", path]),
    "`ls --all`": lambda path: main(["ls", "--all", path]),
    "materialize and print the tree": materialize,
    "`convert` to `.pt`": lambda path: main(["convert", path, f"{path}.pt", "--force"]),
    "`convert --manifest` to safetensors": lambda path: main(["convert", path, f"{path}.sft", "--force", "--manifest"]),
}


def seconds_of(job: str, path: str) -> float:
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        start = time.process_time()
        JOBS[job](path)
        return time.process_time() - start


def worst_of(title: str, makers: dict[str, Callable[[], bytes]]) -> None:
    print(f"\n### The worst of {len(makers)} {title}\n")
    print("| Work | Most CPU time | On | Most memory | On |\n|---|--:|---|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, str(n)) for n, name in enumerate(makers)}
        for name, make in makers.items():
            paths[name].write_bytes(make())
        for job in JOBS:
            costs = {name: peak_memory(seconds_of, job, str(path)) for name, path in paths.items()}
            largest, slowest = (max(costs, key=lambda name, n=n: costs[name][n]) for n in (0, 1))
            print(f"| {job} | {costs[slowest][1]:.1f} s | {slowest} | {costs[largest][0] / 1e6:.0f} MB | {largest} |")


def run(turns: int) -> None:
    from tests.formats.test_pickle_hazards import COSTLY, HARMLESS, HONEST, HOSTILE  # here, since they need torch

    worst_of("hostile pickles", HOSTILE | HARMLESS | COSTLY)
    worst_of("dense pickles that Python wrote", {name: make for name, (make, _) in HONEST.items()})
