"""Loading Dense from disk into torch tensors: with memory of their own, and as maps."""

import mmap
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import lazyckpt
from benchmarks import bare, inputs
from benchmarks.harness import Entrant, peak_memory, race


def with_lazyckpt(path: str, **options: bool) -> dict:
    with lazyckpt.open(path, **options) as checkpoint:
        return checkpoint.load("torch")


def cloned(tensors: dict) -> dict:
    """These readers hand out views of the file, which are not read until they are touched."""
    return {name: tensor.clone() for name, tensor in tensors.items()}


def with_ztensor(path: str) -> dict:
    import ztensor

    with ztensor.open(path) as source:
        return {tensor.name: torch.from_dlpack(tensor).clone() for tensor in source.values()}


def with_runai(path: str) -> dict:
    """Its tensors are kept as it gives them, which is sound while its buffer holds the whole model."""
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        return dict(streamer.get_tensors())


READERS: list[tuple[str, str, Callable[[str], dict], str | None]] = [
    ("lazyckpt, `.pt`", "pt", with_lazyckpt, None),
    ("lazyckpt, safetensors", "safetensors", with_lazyckpt, None),
    ("`torch.load`", "pt", torch.load, None),
    ("`torch.load(mmap=True)`, cloned", "pt", lambda path: cloned(torch.load(path, mmap=True)), None),
    ("safetensors, cloned", "safetensors", lambda path: cloned(load_file(path)), None),
    ("ztensor, `.pt`, cloned", "pt", with_ztensor, "ztensor"),
    ("Run:ai, safetensors", "safetensors", with_runai, "runai_model_streamer"),
]
LIMITS = {
    "cold": {
        "a bare read, by direct I/O": partial(bare.read, direct=True),
        "a bare read that fills the page cache": bare.read_through_cache,
    },
    "warm": {"a bare read": partial(bare.read, direct=False)},
}


def load_digest(path: str) -> int:
    return inputs.digest(with_lazyckpt(path).items())


def stream_digest(path: str) -> int:
    with lazyckpt.open(path) as checkpoint:
        return inputs.digest(checkpoint.stream("torch", max_memory="256MiB"))


def four_loads(read: Callable[[str], dict], path: str) -> dict:
    for _ in range(3):
        read(path)
    return read(path)


def race_restarts(turns: int) -> None:
    """Run:ai reads by direct I/O, which is quick once and leaves nothing in the cache for the next load."""
    path = inputs.path("dense", "safetensors")
    entrants = [
        Entrant(name, partial(four_loads, read, str(path)), needs, partial(inputs.evict, path))
        for name, read, needs in (("lazyckpt", with_lazyckpt, None), ("Run:ai", with_runai, "runai_model_streamer"))
    ]
    race("Load Dense four times, starting cold", entrants, inputs.is_dense, turns, 2 * inputs.DENSE_ROOM)


def mapped(path: str) -> dict:
    with lazyckpt.open(path) as checkpoint:
        return checkpoint.load("torch", copy=False)


def touched(read: Callable[[str], dict], path: str) -> dict:
    """Read a byte of every page, so that no reader leaves work for later."""
    tensors = read(path)
    for tensor in tensors.values():
        tensor.view(torch.uint8).numpy().reshape(-1)[:: mmap.PAGESIZE].max()
    return tensors


def race_without_a_copy(state: str, prepare: Callable[[Path], None], turns: int) -> None:
    path = inputs.path("dense", "safetensors")
    readers = [
        ("lazyckpt, `copy=False`", mapped, None),
        ("Run:ai", with_runai, "runai_model_streamer"),
        ("safetensors", load_file, None),
    ]
    entrants = [
        Entrant(name, partial(touched, read, str(path)), needs, partial(prepare, path)) for name, read, needs in readers
    ]
    race(f"Load Dense without a copy, {state}", entrants, inputs.is_dense, turns, inputs.DENSE_ROOM)


def run(turns: int) -> None:
    expected = inputs.expected_digest("dense")
    states = {"cold": inputs.evict, "warm": inputs.warm}
    direct = ("lazyckpt, `.pt`, `direct_io=True`", "pt", partial(with_lazyckpt, direct_io=True), None)
    for state, prepare in states.items():
        entrants = []
        for name, extension, read, needs in [*READERS[:2], direct, *READERS[2:]] if state == "cold" else READERS:
            path = inputs.path("dense", extension)
            entrants.append(Entrant(name, partial(read, str(path)), needs, partial(prepare, path)))
        path = inputs.path("dense", "safetensors")
        for name, read in LIMITS[state].items():
            entrants.append(Entrant(name, partial(read, str(path)), before=partial(prepare, path)))
        room = inputs.DENSE_ROOM * (2 if state == "cold" else 1)  # the page cache needs as much again
        race(f"Load Dense, {state}", entrants, inputs.is_dense, turns, room)
        race_without_a_copy(state, prepare, turns)
    race_restarts(turns)

    path = inputs.path("dense", "pt")
    size = lazyckpt.open(path).nbytes
    print(f"\n### Peak memory over Dense as `.pt`, whose tensors take {size / 1e6:,.0f} MB\n")
    print("| Work | Cold | Warm |\n|---|--:|--:|")
    for name, work in (('`load("torch")`', load_digest), ('`stream("torch", max_memory="256MiB")`', stream_digest)):
        peaks = []
        for prepare in states.values():
            prepare(path)
            peak, found = peak_memory(work, str(path))
            if found != expected:
                raise SystemExit(f"{name} gave a wrong result")
            peaks.append(f"{peak / 1e6:,.0f} MB")
        print(f"| {name} | {' | '.join(peaks)} |", flush=True)
