"""The checkpoints that the races read, written once by torch and safetensors."""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from zlib_ng.zlib_ng import crc32

FOLDER = Path(os.environ.get("LAZYCKPT_BENCH_DIR", Path(tempfile.gettempdir()) / "lazyckpt-benchmarks"))
DENSE_ROOM = 3 << 30  # ample memory for Dense
Shapes = dict[str, tuple[int, ...]]


def dense_shapes() -> Shapes:
    """A Llama of 22 layers: 201 tensors, 2.2 GB in bfloat16."""
    width, inner, keys, words = 2048, 5632, 256, 32000
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    return {
        "model.embed_tokens.weight": (words, width),
        **{f"model.layers.{n}.{part}.weight": shape for n in range(22) for part, shape in layer.items()},
        "model.norm.weight": (width,),
        "lm_head.weight": (words, width),
    }


def many_shapes() -> Shapes:
    """A mixture of experts: 30,000 tensors of 64 x 64."""
    return {
        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight": (64, 64)
        for layer in range(40)
        for expert in range(250)
        for part in ("gate", "up", "down")
    }


SHAPES: dict[str, Callable[[], Shapes]] = {"dense": dense_shapes, "many": many_shapes}


def path(model: str, extension: str) -> Path:
    """`model` is "dense" or "many", and `extension` "pt" or "safetensors"."""
    files = {kind: FOLDER / f"{model}.{kind}" for kind in ("pt", "safetensors", "digest")}
    if not all(file.exists() for file in files.values()):
        from safetensors.torch import save_file

        FOLDER.mkdir(parents=True, exist_ok=True)
        generator = torch.Generator().manual_seed(0)
        tensors = {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in SHAPES[model]().items()}
        torch.save(tensors, files["pt"])
        save_file(tensors, files["safetensors"])
        os.sync()
        files["digest"].write_text(str(digest(tensors.items())))  # last: it marks the others as complete
    return files[extension]


def digest(tensors: Iterable[tuple[str, torch.Tensor]]) -> int:
    """Covers names, shapes, types and every byte, in any order."""
    total = 0
    for name, tensor in tensors:
        about = crc32(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        total += crc32(tensor.detach().cpu().contiguous().view(torch.uint8).numpy(), about)
    return total


def expected_digest(model: str) -> int:
    return int(path(model, "digest").read_text())


def is_dense(tensors: dict) -> bool:
    return digest(tensors.items()) == expected_digest("dense")


def evict(file: Path) -> None:
    """Drop a file from the page cache."""
    with file.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(file: Path) -> None:
    buffer = bytearray(1 << 24)
    with file.open("rb", buffering=0) as opened:
        while opened.readinto(buffer):
            pass
