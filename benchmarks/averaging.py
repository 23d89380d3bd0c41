"""The average of three copies of Dense: writing it, its memory, and one row of it."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race

WORK = inputs.FOLDER / "averaging"
OUT = WORK / "out.safetensors"
COPIES = 3

_COMMAND = """
import sys
from lazyckpt._cli.main import main
assert main(['average', *sys.argv[1:]]) == 0 and 'torch' not in sys.modules
print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])
"""


def with_lazyckpt(source: Path) -> None:
    lazyckpt.save(lazyckpt.average([source] * COPIES), OUT)


def mean(tensors: list[torch.Tensor], scratch: torch.Tensor) -> torch.Tensor:
    """Sums in float32, in pieces that stay in the processor's cache. That is quicker than whole tensors."""
    out = torch.empty_like(tensors[0])
    for target, first, *others in zip(*(each.view(-1).split(scratch.shape[1]) for each in (out, *tensors))):
        total, term = scratch[:, : len(first)]
        total.copy_(first)
        for other in others:
            total += term.copy_(other)
        target.copy_(total.div_(len(tensors)))
    return out


def with_torch(source: Path) -> None:
    scratch = torch.empty(2, 1 << 18)
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(source, "pt")) for _ in range(COPIES)]
        save_file({name: mean([file.get_tensor(name) for file in files], scratch) for name in files[0].keys()}, OUT)  # noqa: SIM118
    with OUT.open("rb") as file:
        os.fsync(file.fileno())


def is_written(_: object = None) -> bool:
    with safe_open(OUT, "pt") as file:
        return inputs.is_dense({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118


def clear() -> None:
    OUT.unlink(missing_ok=True)
    os.sync()


def measure(source: Path) -> None:
    clear()
    command = [sys.executable, "-c", _COMMAND, *[str(source)] * COPIES, str(OUT)]
    peak = 1024 * int(subprocess.check_output(command, text=True).split()[-1])
    if not is_written():
        raise SystemExit("lazyckpt average gave a wrong result")
    soup = lazyckpt.average([source] * COPIES, mmap=False)
    before = soup.stats.bytes_read
    row = soup["lm_head.weight"][7].numpy()
    read = soup.stats.bytes_read - before
    print("\n### The average of three copies of Dense\n\n| Measure | Result |\n|---|--:|")
    print(f"| Peak memory of `lazyckpt average`, the whole process | {peak / 1e6:,.0f} MB |")
    print(f"| Read for one row of {row.nbytes:,} bytes | {read:,} bytes |", flush=True)


def run(turns: int) -> None:
    source = inputs.path("dense", "safetensors")
    WORK.mkdir(parents=True, exist_ok=True)

    def before() -> None:
        clear()
        inputs.warm(source)

    try:
        entrants = [
            Entrant("lazyckpt", lambda: with_lazyckpt(source), before=before),
            Entrant("safetensors and torch, summing in float32", lambda: with_torch(source), before=before),
        ]
        race("Write the average of three copies of Dense, warm", entrants, is_written, turns, 2 * source.stat().st_size)
        measure(source)
    finally:
        shutil.rmtree(WORK)
