"""Generating from a random mixture of experts that is larger than this machine's memory.

It needs that much disk, so `python -m benchmarks` leaves it out: run `python -m benchmarks.huge`.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.generation import BaseStreamer

import lazyckpt
from benchmarks import inputs, sparse
from benchmarks.harness import describe_machine, peak_memory
from lazyckpt.transformers import from_pretrained

LAYER = {"width": 2048, "experts": 128, "inner": 768, "routed": 8}  # as in Qwen3-30B-A3B: 1.2 GB
PROMPT = 16


def layers_beyond_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    layer = 3 * 2 * LAYER["width"] * LAYER["inner"] * LAYER["experts"]
    return math.ceil(1.15 * memory / layer)


def write(config: Qwen3MoeConfig, folder: Path) -> Iterator[Path]:
    """Write a shard for each layer, and yield it once it is on the disk and out of the page cache."""
    config.save_pretrained(folder)
    files = {}
    for number, tensors in enumerate(sparse.weights_of(config), 1):
        file = folder / f"model-{number:05}-of-{config.num_hidden_layers + 1:05}.safetensors"
        lazyckpt.save(tensors, file)
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
        inputs.evict(file)
        files |= dict.fromkeys(tensors, file.name)
        yield file
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


class Clock(BaseStreamer):
    """Notes the time and the bytes read at the start, and after each new token."""

    def __init__(self, checkpoint: lazyckpt.Checkpoint) -> None:
        self.checkpoint, self.marks = checkpoint, []

    def put(self, value: torch.Tensor) -> None:
        self.marks.append((time.perf_counter(), self.checkpoint.stats.bytes_read))

    def end(self) -> None:
        pass


def generate(folder: Path, budget: str, tokens: int) -> str:
    torch.manual_seed(0)
    with lazyckpt.open(folder) as checkpoint:
        model, clock = from_pretrained(Qwen3MoeForCausalLM, checkpoint, offload=budget), Clock(checkpoint)
        # Greedy decoding of a random model soon repeats one token, whose experts would all be in memory.
        options = {"max_new_tokens": tokens, "do_sample": True, "top_k": 0, "streamer": clock}
        new = model.generate(torch.arange(PROMPT)[None], **options)[0, PROMPT:]
    (start, _), (first, before), *_, (last, after) = clock.marks
    return (
        f"{checkpoint.nbytes / 1e9:.1f} GB within {budget}, cold. A prompt of {PROMPT} tokens takes "
        f"{first - start:.1f} s. The {len(new) - 1} tokens after the first, of which {len(new[1:].unique())} differ, "
        f"come at {(len(new) - 1) / (last - first):.2f} a second, and each reads "
        f"{(after - before) / (len(new) - 1) / 1e6:,.0f} MB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.huge", description=__doc__)
    parser.add_argument("--budget", default="8GB")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--layers", type=int, default=layers_beyond_memory(), help="of 1.2 GB each")
    arguments = parser.parse_args()
    print(describe_machine())
    inputs.FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=inputs.FOLDER) as folder:
        for file in write(sparse.config_of(arguments.layers, **LAYER), Path(folder)):
            print(f"Wrote {file.name}", file=sys.stderr)
        peak, report = peak_memory(generate, Path(folder), arguments.budget, arguments.tokens)
    print(f"\n{report} Peak memory is {peak / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
