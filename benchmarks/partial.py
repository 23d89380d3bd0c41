"""Loading a part of Dense, from disk and from S3: four layers, and one eighth of every matrix."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

import lazyckpt
from benchmarks import inputs, remote
from benchmarks.harness import Entrant, race
from benchmarks.loading import with_runai

Part = dict[str, tuple[slice, ...]]


def parts() -> dict[str, Part]:
    shapes = inputs.dense_shapes()
    layers = tuple(f"model.layers.{n}." for n in range(8, 12))
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2}

    def eighth(length: int) -> slice:
        return slice(3 * length // 8, 4 * length // 8)

    return {
        "four layers": {name: (slice(None),) for name in shapes if name.startswith(layers)},
        "an eighth by rows": {name: (eighth(shape[0]),) for name, shape in matrices.items()},
        "an eighth by columns": {name: (slice(None), eighth(shape[1])) for name, shape in matrices.items()},
    }


def with_lazyckpt(source: str, part: Part) -> dict:
    with lazyckpt.open(source) as checkpoint:
        return lazyckpt.materialize({name: checkpoint[name][index] for name, index in part.items()}, "torch")


def with_safetensors(path: str, part: Part) -> dict:
    with safe_open(path, "pt") as file:
        return {name: _own(file.get_slice(name)[index]) for name, index in part.items()}


def with_torch(path: str | Path, part: Part) -> dict:
    return _taken(torch.load(path, mmap=True), part)


def _taken(tensors: dict, part: Part) -> dict:
    return {name: _own(tensors[name][index]) for name, index in part.items()}


def _own(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def checker(part: Part) -> Callable[[dict], bool]:
    expected = inputs.digest(with_torch(inputs.path("dense", "pt"), part).items())
    return lambda tensors: inputs.digest(tensors.items()) == expected


def run(turns: int) -> None:
    readers = [
        ("lazyckpt, `.pt`", "pt", with_lazyckpt),
        ("lazyckpt, safetensors", "safetensors", with_lazyckpt),
        ("safetensors `get_slice`, cloned", "safetensors", with_safetensors),
        ("`torch.load(mmap=True)`, cloned", "pt", with_torch),
    ]
    for title, part in parts().items():
        check = checker(part)
        for state, prepare in {"cold": inputs.evict, "warm": inputs.warm}.items():
            paths = [inputs.path("dense", extension) for _, extension, _ in readers]
            entrants = [
                Entrant(name, partial(read, str(path), part), before=partial(prepare, path))
                for (name, _, read), path in zip(readers, paths)
            ]
            race(f"Load {title} of Dense, {state}", entrants, check, turns, inputs.DENSE_ROOM // 4)
    # Neither `get_slice` nor `mmap` works on S3, so the peer there has to load it all.
    with remote.shaped():
        pt, safetensors = (remote.url("dense", extension) for extension in ("pt", "safetensors"))
        for title, part in parts().items():
            entrants = [
                Entrant("lazyckpt, `.pt`", partial(with_lazyckpt, pt, part)),
                Entrant(
                    "Run:ai, loading all",
                    lambda part=part: _taken(with_runai(safetensors), part),
                    "runai_model_streamer_s3",
                ),
            ]
            race(f"Load {title} of Dense from S3, shaped", entrants, checker(part), turns)
