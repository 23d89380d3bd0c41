"""Dequantizing and merging while converting: the time beside compressed-tensors' converter, and the memory."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race

WORK = inputs.FOLDER / "dequantizing"
SOURCE, ADAPTER, OUT = WORK / "source", WORK / "adapter", WORK / "out"
SHARDS = 4  # compressed-tensors gives each thread a file
RANK, ALPHA = 16, 32
Tensors = dict[str, torch.Tensor]

_PEAK = """import sys
from lazyckpt._cli.main import main
assert main(["convert", *sys.argv[1:]]) == 0 and "torch" not in sys.modules
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""


def dense(layers: int) -> Iterator[tuple[str, torch.Tensor]]:
    with safe_open(inputs.path("dense", "safetensors"), "pt") as file:
        for name in inputs.dense_shapes():
            if ".layers." not in name or int(name.split(".")[2]) < layers:
                yield name, file.get_tensor(name)


def as_block_fp8(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    """What is stored for a weight, and the weight that this means."""
    blocks = weight.float().reshape(-1, 128, weight.shape[1] // 128, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    stored = {"": codes.reshape(weight.shape), "_scale_inv": scales.squeeze((1, 3))}
    return stored, (codes.float() * scales).bfloat16().reshape(weight.shape)


def as_int4(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    groups = weight.reshape(len(weight), -1, 128)
    scales = groups.abs().amax(2, keepdim=True) / 7
    codes = (groups / scales).round().to(torch.int8)
    nibbles = (codes + 8).view(torch.uint8).reshape(weight.shape)
    packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    stored = {"_packed": packed, "_scale": scales.squeeze(2), "_shape": torch.tensor(weight.shape)}
    return stored, (codes * scales).reshape(weight.shape)


def write_source(layers: int, store: Callable[[torch.Tensor], tuple[Tensors, torch.Tensor]], config: dict) -> int:
    """Dense with its projections quantized. Gives the digest of the weights that it means."""
    shutil.rmtree(SOURCE, ignore_errors=True)
    SOURCE.mkdir(parents=True)
    shards: list[Tensors] = [{} for _ in range(SHARDS)]
    digest = 0
    for name, weight in dense(layers):
        stored, meant = store(weight) if "_proj" in name else ({"": weight}, weight)
        smallest = min(shards, key=lambda shard: sum(tensor.numel() for tensor in shard.values()))
        smallest.update({name + ending: tensor for ending, tensor in stored.items()})
        digest += inputs.digest([(name, meant)])
    places = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{SHARDS:05}.safetensors"
        save_file(shard, SOURCE / file, {"format": "pt"})
        places.update(dict.fromkeys(shard, file))
    (SOURCE / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (SOURCE / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    return digest


def written() -> Iterator[tuple[str, torch.Tensor]]:
    for path in OUT.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def clear() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    os.sync()


def sync() -> None:
    """lazyckpt makes its files durable, so the others must."""
    for path in OUT.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def with_compressed_tensors(scheme: str) -> None:
    from compressed_tensors.entrypoints import convert
    from loguru import logger

    logger.disable("compressed_tensors")
    if scheme == "block FP8":
        converter = convert.FP8BlockDequantizer(targets=["re:.*_proj$"])
    else:
        converter = convert.CompressedTensorsDequantizer(SOURCE, ignore=["re:.*embed_tokens"])
    convert.convert_checkpoint(SOURCE, OUT, converter, max_workers=min(SHARDS, os.cpu_count() or 1), device="cpu")
    sync()


def peak(source: Path, *options: str) -> str:
    clear()
    output = subprocess.check_output([sys.executable, "-c", _PEAK, str(source), f"{OUT}/", *options], text=True)
    return f"\nThe whole `lazyckpt convert` process took {int(output.split()[-1]) * 1024 / 1e6:,.0f} MB at its peak."


def dequantize(scheme: str, expected: int, turns: int) -> None:
    entrants = [
        Entrant("lazyckpt", lambda: lazyckpt.convert(SOURCE, f"{OUT}/", dequantize=True), before=clear),
        Entrant("compressed-tensors, sync", lambda: with_compressed_tensors(scheme), "compressed_tensors", clear),
    ]
    title = f"Convert Dense from {scheme} to bfloat16"
    race(title, entrants, lambda _: inputs.digest(written()) == expected, turns, room=inputs.DENSE_ROOM)
    print(peak(SOURCE, "--dequantize"))


def merge(layers: int, turns: int) -> None:
    """The adapter's values are small integers over 64, so that its products are exact in any order of summing."""
    generator, adapter = torch.Generator().manual_seed(0), {}
    for name, weight in dense(layers):
        if "_proj" in name:
            for part, shape in {"A": (RANK, weight.shape[1]), "B": (weight.shape[0], RANK)}.items():
                key = f"base_model.model.{name.removesuffix('weight')}lora_{part}.weight"
                adapter[key] = torch.randint(-8, 9, shape, generator=generator) / 64
    ADAPTER.mkdir(parents=True)
    save_file(adapter, ADAPTER / "adapter_model.safetensors")
    (ADAPTER / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}))

    def merged() -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in dense(layers):
            a, b = (adapter.get(f"base_model.model.{name.removesuffix('weight')}lora_{part}.weight") for part in "AB")
            yield name, weight if a is None else (weight + b @ a * (ALPHA / RANK)).bfloat16()

    def with_torch() -> None:
        OUT.mkdir()
        save_file(dict(merged()), OUT / "model.safetensors")
        sync()

    source, expected, names = inputs.path("dense", "safetensors"), inputs.digest(merged()), list(dict(dense(layers)))
    entrants = [
        Entrant("lazyckpt", lambda: lazyckpt.convert(source, f"{OUT}/", select=names, lora=ADAPTER), before=clear),
        Entrant("torch, a tensor at a time, `save_file`, sync", with_torch, before=clear),
    ]
    title = f"Merge an adapter of rank {RANK} into all of Dense's projections"
    race(title, entrants, lambda _: inputs.digest(written()) == expected, turns, room=inputs.DENSE_ROOM)
    print(peak(source, "--lora", str(ADAPTER)))


def run(turns: int, layers: int = 22) -> None:
    int4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}}
    packed = {"format": "pack-quantized", "config_groups": {"group_0": int4}, "ignore": ["lm_head"]}
    schemes = {
        "block FP8": (as_block_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        "INT4": (as_int4, {"quant_method": "compressed-tensors", "quantization_status": "compressed", **packed}),
    }
    try:
        for scheme, (store, config) in schemes.items():
            dequantize(scheme, write_source(layers, store, config), turns)
        merge(layers, turns)
    finally:
        shutil.rmtree(WORK, ignore_errors=True)
