"""Opening a checkpoint and listing its names and shapes."""

import compileall
import subprocess
import sys

import msgspec
import torch
from safetensors import safe_open

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race


def with_lazyckpt(path: str) -> dict:
    with lazyckpt.open(path) as checkpoint:
        return {name: tensor.shape for name, tensor in checkpoint.items()}


def with_ztensor(path: str) -> dict:
    import ztensor

    with ztensor.open(path) as source:
        return {tensor.name: tensor.shape for tensor in source.values()}


def with_torch(path: str) -> dict:
    return {name: tensor.shape for name, tensor in torch.load(path, mmap=True, weights_only=True).items()}


def with_safetensors(path: str) -> dict:
    with safe_open(path, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def bare_decode(path: str) -> dict:
    """The limit: the header through the fastest JSON decoder, with nothing checked."""
    with open(path, "rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    return {name: entry.shape for name, entry in msgspec.json.decode(header, type=dict[str, _Entry]).items()}


def run(turns: int) -> None:
    expected = inputs.many_shapes()
    pt, safetensors = (str(inputs.path("many", extension)) for extension in ("pt", "safetensors"))

    def check(shapes: dict) -> bool:
        return {name: tuple(shape) for name, shape in shapes.items()} == expected

    entrants = [
        Entrant("lazyckpt", lambda: with_lazyckpt(pt)),
        Entrant("ztensor", lambda: with_ztensor(pt), "ztensor"),
        Entrant("`torch.load(mmap=True)`", lambda: with_torch(pt)),
    ]
    race("Open and list Many as `.pt`", entrants, check, turns)
    entrants = [
        Entrant("lazyckpt", lambda: with_lazyckpt(safetensors)),
        Entrant("`safe_open`", lambda: with_safetensors(safetensors)),
        Entrant("ztensor", lambda: with_ztensor(safetensors), "ztensor"),
        Entrant("a bare decode of the header", lambda: bare_decode(safetensors)),
    ]
    race("Open and list Many as safetensors", entrants, check, turns)

    def python(*arguments: str) -> str:
        dense = str(inputs.path("dense", "pt"))
        return subprocess.run([sys.executable, *arguments, dense], capture_output=True, text=True, check=True).stdout

    compileall.compile_dir(lazyckpt.__path__[0], quiet=1)  # as installing does, and did for torch
    one_liner = "import sys, torch; [print(k, v.shape) for k, v in torch.load(sys.argv[1], mmap=True).items()]"
    entrants = [
        Entrant("`lazyckpt ls`", lambda: python("-m", "lazyckpt", "ls")),
        Entrant("a torch one-liner", lambda: python("-c", one_liner)),
    ]
    race(
        "List Dense as `.pt`, whole process",
        entrants,
        lambda out: set(inputs.dense_shapes()) <= set(out.split()),
        turns,
    )
