"""A Llama of Dense's size that runs within a budget, from a cold disk: `offload` beside accelerate's disk offload."""

import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import accelerate
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, peak_memory, race

BUDGET = 500_000_000
#: A step of generating, where reading takes the longer; and a prompt, where computing does.
PASSES = {"one token": 1, "16 tokens": 16}


def build(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    with accelerate.init_empty_weights():
        model = LlamaForCausalLM._from_config(LlamaConfig(num_hidden_layers=layers, **sizes), dtype=torch.bfloat16)
    return model.eval()


def weights_of(model: torch.nn.Module) -> lazyckpt.Checkpoint:
    return lazyckpt.open(inputs.path("dense", "safetensors")).select(*model.state_dict())


@torch.no_grad()
def logits(model: torch.nn.Module, tokens: int = 1) -> torch.Tensor:
    return model(torch.arange(tokens)[None], use_cache=False).logits


def is_right(expected: torch.Tensor, result: torch.Tensor | None) -> bool:
    return result is None or torch.equal(result, expected)


def two_passes(layers: int) -> list[float]:
    model, seconds = build(layers), []
    with weights_of(model).offload(model, max_memory=BUDGET):
        for _ in range(2):
            inputs.evict(inputs.path("dense", "safetensors"))
            start = time.perf_counter()
            logits(model)
            seconds.append(time.perf_counter() - start)
    return seconds


def with_accelerate(layers: int, folder: str) -> torch.nn.Module:
    """Through transformers, which has it read the checkpoint's own file, and fill the same budget with layers.

    It gets a copy of the file: the pages that one entrant has mapped cannot be dropped from the cache for another.
    """
    build(layers).config.save_pretrained(folder)
    shutil.copyfile(inputs.path("dense", "safetensors"), Path(folder, "model.safetensors"))
    os.sync()
    options = {"device_map": "auto", "max_memory": {"cpu": BUDGET}, "offload_folder": f"{folder}/offload"}
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)


def run(turns: int, layers: int = 22) -> None:
    path = inputs.path("dense", "safetensors")
    loaded, ours = build(layers), build(layers)
    checkpoint = weights_of(ours)
    checkpoint.load_into(loaded)

    def evict() -> None:
        time.sleep(0.2)  # so that what is read ahead for the next pass is not timed with another's
        inputs.evict(path)
        inputs.evict(Path(folder, "model.safetensors"))

    with checkpoint.offload(ours, max_memory=BUDGET), tempfile.TemporaryDirectory(dir=inputs.FOLDER) as folder:
        theirs = with_accelerate(layers, folder)
        logits(ours)
        streamed = checkpoint.select(*(name for name, weight in ours.named_parameters() if weight.is_meta))

        def read() -> None:
            for _ in streamed.stream("torch", max_memory="256MiB"):
                pass

        reading = f"only reading the {streamed.nbytes / 1e6:,.0f} MB that are not resident"
        for name, tokens in PASSES.items():
            entrants = [
                Entrant("lazyckpt, `offload`", partial(logits, ours, tokens), before=evict),
                Entrant("accelerate's disk offload", partial(logits, theirs, tokens), before=evict),
                Entrant(reading, read, before=evict),
                Entrant("only computing, with all weights in memory", partial(logits, loaded, tokens)),
            ]
            title = f"A pass of {name} within {BUDGET / 1e6:.0f} MB, cold"
            race(title, entrants, partial(is_right, logits(loaded, tokens)), turns, inputs.DENSE_ROOM)
    peak, (first, second) = peak_memory(two_passes, layers)
    print(f"\nPeak memory: {peak / 1e6:,.0f} MB. The first pass takes {first:.2f} s, and the second {second:.2f} s.")
