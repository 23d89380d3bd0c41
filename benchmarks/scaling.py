"""Whether the cost of opening grows in step with the index."""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, peak_memory, race

COUNTS = (30_000, 300_000)


def checkpoint_of(count: int, extension: str) -> Path:
    path = inputs.FOLDER / f"tiny-{count}.{extension}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {f"model.layers.{n // 750:03}.experts.{n % 750}.weight": torch.ones(2, 2) for n in range(count)}
        (torch.save if extension == "pt" else save_file)(tensors, partial_path := path.with_suffix(".part"))
        partial_path.rename(path)
    return path


def count_tensors(path: Path) -> int:
    return len(lazyckpt.open(path))


def run(turns: int) -> None:
    for extension in ("pt", "safetensors"):
        paths = {count: checkpoint_of(count, extension) for count in COUNTS}
        entrants = [
            Entrant(f"{count:,} tensors", partial(lambda path, count: count_tensors(path) == count, path, count))
            for count, path in paths.items()
        ]
        race(f"Open ten times the tensors, as `.{extension}`", entrants, bool, turns)
        small, large = (peak_memory(count_tensors, path)[0] / 1e6 for path in paths.values())
        print(f"\nPeak memory: {small:,.0f} MB and {large:,.0f} MB, {large / small:.1f} times as much.")
