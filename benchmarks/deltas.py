"""Deltas of Dense with 2% of its values changed: their size, writing and loading them, and a conversion's memory."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import zstandard
from safetensors import safe_open
from safetensors.numpy import save_file
from zlib_ng import zlib_ng

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race

WORK = inputs.FOLDER / "deltas"
OUT = WORK / "out"
INDEX = "model.safetensors.index.json"
STEPS, SHARE = 10, 0.02
PEER = "numpy and zstandard on whole tensors, a thread for each core"

_CONVERT = """
import sys
from lazyckpt._cli.main import main
assert main(["convert", *sys.argv[1:]]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""

Tensors = dict[str, torch.Tensor]


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(torch.uint8).numpy().reshape(-1)


def take_step(tensors: Tensors, seed: int) -> None:
    """Move a random 2% of the values to a neighbouring bfloat16, as a small step of an optimizer does."""
    random = np.random.default_rng(seed)
    for tensor in tensors.values():
        bits = bytes_of(tensor).view(np.uint16)
        places = np.cumsum(random.geometric(SHARE, int(1.1 * SHARE * len(bits)) + 100)) - 1
        places = places[places < len(bits)]
        bits[places] += random.choice(np.array([1, 0xFFFF], np.uint16), len(places))


def step_folder(step: int) -> Path:
    return WORK / f"weight_v{step:06}"


def prepare(base: Path) -> list[int]:
    """Write the chain of deltas, once. Returns the digest of each step."""
    if not (digests := WORK / "digests.json").exists():
        shutil.rmtree(WORK, ignore_errors=True)
        tensors, found = lazyckpt.open(base).load("torch"), [inputs.expected_digest("dense")]
        for step in range(1, STEPS + 1):
            previous = {name: tensor.clone() for name, tensor in tensors.items()}
            take_step(tensors, step)
            lazyckpt.save(tensors, step_folder(step), base=previous)
            found.append(inputs.digest(tensors.items()))
            del previous
        digests.write_text(json.dumps(found))
    return json.loads(digests.read_text())


def write_with_numpy(new: Tensors, old: Tensors) -> None:
    def encode(name: str) -> tuple[np.ndarray, str]:
        data = bytes_of(new[name])
        frame = zstandard.ZstdCompressor(level=1).compress(data ^ bytes_of(old[name]))
        return np.frombuffer(frame, np.uint8), f"{zlib_ng.adler32(data):08x}"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        frames, digests = zip(*pool.map(encode, new))
    OUT.mkdir()
    save_file(dict(zip(new, frames)), file := OUT / "model-00000-of-00001.safetensors", dict(zip(new, digests)))
    index = json.loads((step_folder(1) / INDEX).read_text()) | {"weight_map": dict.fromkeys(new, file.name)}
    (OUT / INDEX).write_text(json.dumps(index))
    for path in (file, OUT / INDEX):
        with path.open("rb") as written:
            os.fsync(written.fileno())


def mapped(file: Path) -> Tensors:
    with safe_open(file, "pt") as opened:
        return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118


def load_with_numpy(base: Path, folder: Path) -> Tensors:
    old, frames, digests = mapped(base), {}, {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "np") as opened:
            frames |= {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
            digests |= opened.metadata()

    def decode(name: str) -> torch.Tensor:
        data = bytes_of(old[name]) ^ np.frombuffer(zstandard.decompress(frames[name]), np.uint8)
        assert f"{zlib_ng.adler32(data):08x}" == digests[name]
        return torch.from_numpy(data).view(old[name].dtype).reshape(old[name].shape)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return old | dict(zip(frames, pool.map(decode, frames)))


def load(base: Path, steps: int) -> Tensors:
    with lazyckpt.open(base) as checkpoint:
        return checkpoint.apply_delta(*map(step_folder, range(1, steps + 1))).load("torch")


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def clear() -> None:
    shutil.rmtree(OUT, ignore_errors=True)


def time_writing(base: Path, digest: int, turns: int) -> None:
    new = load(base, 1)

    def is_right(_: object) -> bool:
        return inputs.digest(load_with_numpy(base, OUT).items()) == digest

    entrants = [
        Entrant("lazyckpt", lambda: lazyckpt.save(new, OUT, base=base), before=clear),
        Entrant(PEER, lambda: write_with_numpy(new, mapped(base)), before=clear),
    ]
    race("Writing a delta of Dense, from memory and a cached base", entrants, is_right, turns)


def time_loading(base: Path, digests: list[int], turns: int) -> None:
    entrants = [
        Entrant("lazyckpt, the base and one delta", lambda: (1, load(base, 1))),
        Entrant(f"{PEER}, the base and one delta", lambda: (1, load_with_numpy(base, step_folder(1)))),
        Entrant("lazyckpt, the base alone", lambda: (0, load(base, 0))),
        Entrant("lazyckpt, the base and ten deltas", lambda: (STEPS, load(base, STEPS))),
    ]

    def is_right(result: tuple[int, Tensors]) -> bool:
        return inputs.digest(result[1].items()) == digests[result[0]]

    race("Loading Dense with deltas, cached", entrants, is_right, turns, inputs.DENSE_ROOM)


def peak_of(*arguments: object) -> str:
    clear()
    command = [sys.executable, "-c", _CONVERT, *map(str, arguments)]
    kib = int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])
    return f"{kib * 1024 / 1e6:,.0f} MB"


def measure_sizes(base: Path, digests: list[int]) -> None:
    last = WORK / "last.safetensors"
    applying = peak_of(base, last, "--force", *(f"--delta={step_folder(n)}" for n in range(1, STEPS + 1)))
    assert inputs.digest(mapped(last).items()) == digests[-1]
    writing = peak_of(last, OUT, "--base", base)
    last.unlink()
    assert inputs.digest(load_with_numpy(base, OUT).items()) == digests[-1]
    size = size_of(step_folder(1))
    print("\n### Sizes of deltas of Dense\n\n| What | Size |\n|---|--:|")
    print(f"| One delta, with 2% of the values changed | {size / 1e6:,.1f} MB, {size / base.stat().st_size:.2%} |")
    print(f"| Peak memory of `convert --delta`, with ten deltas | {applying} |")
    print(f"| Peak memory of `convert --base` | {writing} |", flush=True)


def run(turns: int) -> None:
    base = inputs.path("dense", "safetensors")
    inputs.warm(base)
    digests = prepare(base)
    try:
        time_writing(base, digests[1], turns)
        time_loading(base, digests, turns)
        measure_sizes(base, digests)
    finally:
        clear()
