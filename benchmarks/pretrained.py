"""From a model in distant S3, or in the page cache, to its first logits."""

import tempfile
from functools import partial
from pathlib import Path

import s3fs
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

from benchmarks import inputs
from benchmarks.harness import Entrant, peak_memory, race
from benchmarks.remote import BUCKET, shaped
from lazyckpt.transformers import from_pretrained

NAME = "dense-llama"
URL = f"s3://{BUCKET}/{NAME}"
TOKENS = torch.tensor([[1]])  # one, since the race is not about how fast this CPU multiplies bfloat16


def dense_llama() -> Path:
    """Dense as transformers would have saved it."""
    weights, folder = inputs.path("dense", "safetensors"), inputs.FOLDER / NAME
    shapes = inputs.dense_shapes()
    words, width = shapes["lm_head.weight"]
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=shapes["model.layers.0.mlp.up_proj.weight"][0],
        num_hidden_layers=sum(name.endswith("up_proj.weight") for name in shapes),
        num_attention_heads=width // 64,
        num_key_value_heads=shapes["model.layers.0.self_attn.k_proj.weight"][0] // 64,
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    if not (folder / "model.safetensors").exists():
        (folder / "model.safetensors").hardlink_to(weights)
    return folder


def first_logits(model: LlamaForCausalLM) -> tuple[LlamaForCausalLM, torch.Tensor]:
    with torch.no_grad():
        return model, model(TOKENS).logits


def with_lazyckpt() -> tuple[LlamaForCausalLM, torch.Tensor]:
    return first_logits(from_pretrained(AutoModelForCausalLM, URL))


def with_s3fs(connections: int | None = None) -> tuple[LlamaForCausalLM, torch.Tensor]:
    settings = {"max_concurrency": connections, "config_kwargs": {"max_pool_connections": connections}}
    with tempfile.TemporaryDirectory(dir=inputs.FOLDER) as folder:
        fs = s3fs.S3FileSystem(skip_instance_cache=True, **(settings if connections else {}))
        fs.get(f"{URL}/", folder, recursive=True)
        return first_logits(AutoModelForCausalLM.from_pretrained(folder))


def weights_digest() -> int:
    logging.disable_progress_bar()
    return inputs.digest(with_lazyckpt()[0].state_dict().items())


def is_model(expected: torch.Tensor, result: tuple[LlamaForCausalLM, torch.Tensor]) -> bool:
    return torch.equal(result[1], expected) and inputs.is_dense(result[0].state_dict())


def race_cached(turns: int) -> None:
    logging.disable_progress_bar()
    folder = dense_llama()
    loaders = {
        "lazyckpt, `copy=False`": partial(from_pretrained, AutoModelForCausalLM, copy=False),
        "lazyckpt": partial(from_pretrained, AutoModelForCausalLM),
        "transformers": AutoModelForCausalLM.from_pretrained,
    }

    def with_loader(name: str) -> tuple[LlamaForCausalLM, torch.Tensor]:
        return first_logits(loaders[name](folder))

    warm = partial(inputs.warm, folder / "model.safetensors")
    entrants = [Entrant(name, partial(with_loader, name), before=warm) for name in loaders]
    is_right = partial(is_model, with_loader("transformers")[1])
    race("Dense as a Llama, from a cached folder to its first logits", entrants, is_right, turns, inputs.DENSE_ROOM)


def run(turns: int) -> None:
    race_cached(3 * turns)  # it is short, and close
    reference, expected = first_logits(AutoModelForCausalLM.from_pretrained(dense_llama()))
    size = sum(parameter.nbytes for parameter in reference.parameters())
    del reference
    is_right = partial(is_model, expected)
    entrants = [
        Entrant("lazyckpt", with_lazyckpt),
        Entrant("s3fs, then `from_pretrained`", with_s3fs),
        Entrant("s3fs with 32 connections, then `from_pretrained`", partial(with_s3fs, 32)),
    ]
    with shaped():
        race("Dense as a Llama, from shaped S3 to its first logits", entrants, is_right, turns, inputs.DENSE_ROOM)
        peak, digest = peak_memory(weights_digest)
    if digest != inputs.expected_digest("dense"):
        raise SystemExit("from_pretrained gave a wrong result")
    print(f"\nPeak memory: the model's {size / 1e6:,.0f} MB plus {(peak - size) / 1e6:,.0f} MB.")
