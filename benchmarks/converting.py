"""Converting `.pt` to safetensors: the time beside torch's, and the memory whatever the size."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race

WORK = inputs.FOLDER / "converting"
OUT = WORK / "out.safetensors"

_CONVERT = "from lazyckpt._cli.main import main; assert main(['convert', *sys.argv[1:]]) == 0"
_PEAK = "assert 'torch' not in sys.modules; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def with_lazyckpt(source: Path, check: bool = True) -> None:
    with lazyckpt.open(source) as checkpoint:
        lazyckpt.save(checkpoint, OUT, check=check)


def with_torch(source: Path, mmap: bool = False) -> None:
    save_file(torch.load(source, mmap=mmap), OUT)
    with OUT.open("rb") as file:
        os.fsync(file.fileno())


def written_digest() -> int:
    with safe_open(OUT, "pt") as file:
        return inputs.digest((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def clear() -> None:
    OUT.unlink(missing_ok=True)
    os.sync()


def time_it(turns: int) -> None:
    source, expected = inputs.path("dense", "pt"), inputs.expected_digest("dense")

    def before() -> None:
        clear()
        inputs.evict(source)

    entrants = [
        Entrant("lazyckpt", lambda: with_lazyckpt(source), before=before),
        Entrant("lazyckpt with `check=False`", lambda: with_lazyckpt(source, check=False), before=before),
        Entrant("`torch.load`, `save_file`, sync", lambda: with_torch(source), before=before),
        Entrant("`torch.load(mmap=True)`, `save_file`, sync", lambda: with_torch(source, mmap=True), before=before),
    ]
    title = "Convert Dense from `.pt` to safetensors, cold"
    # `torch.load` holds all of the tensors, and the page cache takes all that is written.
    race(title, entrants, lambda _: written_digest() == expected, turns, room=2 * source.stat().st_size)


def measure(title: str, source: Path, expected: int, *options: str) -> None:
    """Print the peak resident size of a whole process, its interpreter and imports included."""
    clear()
    command = [sys.executable, "-c", f"import sys\n{_CONVERT}\n{_PEAK}", str(source), str(OUT), *options]
    peak = 1024 * int(subprocess.check_output(command, text=True).split()[-1])
    if written_digest() != expected:
        raise SystemExit(f"{title} gave a wrong result")
    print(f"| {title} | {OUT.stat().st_size / 1e9:,.1f} GB | {peak / 1e6:,.0f} MB |", flush=True)


def memory_of_dense() -> None:
    dense, expected = inputs.path("dense", "pt"), inputs.expected_digest("dense")
    measure("Dense", dense, expected)
    halves = inputs.digest((name, tensor.half()) for name, tensor in torch.load(dense, mmap=True).items())
    measure("Dense, cast to float16", dense, halves, "--dtype", "float16")


def memory_of_one_tensor() -> None:
    source = WORK / "one.pt"
    tensor = torch.empty(32_768, 32_768, dtype=torch.bfloat16).uniform_(generator=torch.Generator().manual_seed(0))
    torch.save({"w": tensor}, source)
    measure("One tensor", source, inputs.digest([("w", tensor)]))
    measure("One tensor, cast to float16", source, inputs.digest([("w", tensor.half())]), "--dtype", "float16")
    torch.save({"w": tensor.T}, source)
    measure("One tensor, saved transposed", source, inputs.digest([("w", tensor.T)]))
    source.unlink()


def memory_of_four_times() -> None:
    dense, source = inputs.path("dense", "pt"), WORK / "four.pt"
    clear()
    if shutil.disk_usage(WORK).free < 9 * dense.stat().st_size:
        print("| Dense four times over | skipped: it needs 20 GB of disk | |")
        return
    # Each copy is mapped apart, so that torch takes none for a tie, and holds none in memory.
    tensors = {f"{n}.{name}": tensor for n in range(4) for name, tensor in torch.load(dense, mmap=True).items()}
    torch.save(tensors, source)
    expected = inputs.digest(tensors.items())
    del tensors
    measure("Dense four times over", source, expected)
    source.unlink()


def run(turns: int) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    try:
        time_it(turns)
        print("\n### Peak memory of the whole process, from `.pt` to safetensors\n")
        print("| Work | Written | Peak |\n|---|--:|--:|")
        memory_of_dense()
        memory_of_one_tensor()
        memory_of_four_times()
    finally:
        shutil.rmtree(WORK)
