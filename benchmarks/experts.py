"""Sparse, a mixture of experts, within a budget: from a cold disk beside accelerate, and from S3 beside a download."""

import itertools
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import Qwen3MoeForCausalLM

import lazyckpt
from benchmarks import inputs, sparse
from benchmarks.harness import Entrant, peak_memory, race
from benchmarks.remote import BUCKET, shaped
from lazyckpt.transformers import from_pretrained

BUDGET = 600_000_000


class Pass(NamedTuple):
    tokens: list[int]
    implementation: str  # of transformers' experts. Each sums in an order of its own
    logits: torch.Tensor


@torch.no_grad()
def one_pass(model: torch.nn.Module, tokens: list[int], implementation: str = "eager") -> Pass:
    return Pass(tokens, implementation, model(torch.tensor([tokens]), use_cache=False).logits)


def new_tokens(model: torch.nn.Module, implementation: str = "eager") -> Callable[[], Pass]:
    """Each call runs another token, or its experts would be those that the last call left in memory."""
    tokens = itertools.count()
    return lambda: one_pass(model, [next(tokens)], implementation)


def is_right(loaded: Qwen3MoeForCausalLM, result: Pass) -> bool:
    loaded.set_experts_implementation(result.implementation)
    return torch.equal(result.logits, one_pass(loaded, result.tokens).logits)


def offloaded(source: object) -> Qwen3MoeForCausalLM:
    return from_pretrained(Qwen3MoeForCausalLM, source, offload=BUDGET)


def race_from_disk(loaded: Qwen3MoeForCausalLM, turns: int) -> None:
    folder = sparse.folder()
    with lazyckpt.open(folder) as checkpoint, tempfile.TemporaryDirectory(dir=inputs.FOLDER) as copy:
        ours, reads = offloaded(checkpoint), []
        options = {"device_map": "auto", "max_memory": {"cpu": BUDGET}, "offload_folder": copy}
        theirs = Qwen3MoeForCausalLM.from_pretrained(folder, **options)
        os.sync()

        def evict(model: Qwen3MoeForCausalLM | None = None, implementation: str = "eager") -> None:
            if model is not None:
                model.set_experts_implementation(implementation)
            else:
                reads.append(checkpoint.stats.bytes_read)
            for file in (folder / "model.safetensors", *Path(copy).iterdir()):
                inputs.evict(file)

        entrants = [Entrant("lazyckpt, `offload`", new_tokens(ours), before=evict)]
        for kind in ("auto", "eager"):
            name = f"accelerate's disk offload, `{kind}` experts"
            entrants.append(Entrant(name, new_tokens(theirs, kind), before=partial(evict, theirs, kind)))
        name = "only computing, with all weights in memory"
        entrants.append(Entrant(name, new_tokens(loaded), before=partial(loaded.set_experts_implementation, "eager")))
        title = f"A token of Sparse within {BUDGET / 1e6:.0f} MB, cold"
        race(title, entrants, partial(is_right, loaded), turns, BUDGET)
        first, *later = (b - a for a, b in itertools.pairwise([*reads, checkpoint.stats.bytes_read]))
    print(
        f"\nThe first token reads {first / 1e6:,.0f} MB. The others read a median of "
        f"{statistics.median(later) / 1e6:,.0f} MB, and at most {max(later) / 1e6:,.0f} MB."
    )


def race_from_s3(loaded: Qwen3MoeForCausalLM, turns: int) -> None:
    import s3fs

    url = f"s3://{BUCKET}/{sparse.folder().name}"
    inputs.warm(sparse.folder() / "model.safetensors")

    def streamed(tokens: list[int]) -> Pass:
        return one_pass(offloaded(url), tokens)

    def downloaded(tokens: list[int]) -> Pass:
        """transformers maps the copy, with no budget. Its deletion is not timed."""
        settings = {"max_concurrency": 32, "config_kwargs": {"max_pool_connections": 32}}
        s3fs.S3FileSystem(skip_instance_cache=True, **settings).get(f"{url}/", f"{copy}/", recursive=True)
        return one_pass(Qwen3MoeForCausalLM.from_pretrained(copy, experts_implementation="eager"), tokens)

    def delete() -> None:
        for file in Path(copy).iterdir():
            file.unlink()

    with shaped(), tempfile.TemporaryDirectory(dir=inputs.FOLDER) as copy:
        entrants = [
            Entrant("lazyckpt, `offload`, for a prompt of one token", partial(streamed, [0]), before=delete),
            Entrant("lazyckpt, `offload`, for a prompt of 16", partial(streamed, list(range(16))), before=delete),
            Entrant("s3fs with 32 connections, then transformers", partial(downloaded, [0]), before=delete),
        ]
        title = "Sparse from shaped S3 to its first token"
        race(title, entrants, partial(is_right, loaded), turns, inputs.DENSE_ROOM)


def generate() -> None:
    offloaded(sparse.folder()).generate(torch.arange(128)[None], max_new_tokens=16, do_sample=False)


def run(turns: int) -> None:
    loaded = Qwen3MoeForCausalLM.from_pretrained(sparse.folder())
    for parameter in loaded.parameters():  # a mapped page cannot be dropped from the cache
        parameter.data = parameter.data.clone()
    race_from_disk(loaded, turns)
    peak, _ = peak_memory(generate)
    print(f"\nPeak memory for a prompt of 128 tokens and 16 more: {peak / 1e6:,.0f} MB.", flush=True)
    race_from_s3(loaded, turns)
