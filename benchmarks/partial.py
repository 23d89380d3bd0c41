"""Loading a part of Dense, from disk and from S3: four layers, and one eighth of every matrix."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

import lazyckpt
from benchmarks import inputs, ranges, remote
from benchmarks.harness import Entrant, race
from benchmarks.ranges import Part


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


def race_on_disk(turns: int) -> None:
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
            # When it is cold, a reader may bring all of the file into the page cache.
            room = inputs.DENSE_ROOM if state == "cold" else inputs.DENSE_ROOM // 4
            race(f"Load {title} of Dense, {state}", entrants, check, turns, room)


def race_on_s3(turns: int) -> None:
    pt, safetensors = (remote.url("dense", extension) for extension in ("pt", "safetensors"))
    for extension in ("pt", "safetensors"):
        inputs.warm(inputs.path("dense", extension))
    with remote.shaped():
        for title, part in parts().items():
            entrants = [
                Entrant("lazyckpt, `.pt`", partial(with_lazyckpt, pt, part)),
                Entrant("Run:ai, by ranges", partial(ranges.with_runai, safetensors, part), "runai_model_streamer_s3"),
                Entrant("s3fs `cat_ranges`", partial(ranges.with_s3fs, safetensors, part), "s3fs"),
            ]
            # For columns the peers hold whole matrices, and s3fs holds them twice.
            room = 2 * inputs.DENSE_ROOM if "columns" in title else inputs.DENSE_ROOM // 2
            race(f"Load {title} of Dense from S3, shaped", entrants, checker(part), turns, room)


def run(turns: int) -> None:
    race_on_disk(turns)
    race_on_s3(turns)
