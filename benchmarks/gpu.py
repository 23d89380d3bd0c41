"""Loading Dense onto a CUDA device. `python -m benchmarks.gpu` makes its own input and needs no network."""

import argparse
import importlib.util
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import safetensors
import torch
from safetensors.torch import load_file

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, describe_machine, race

OURS, SAFETENSORS, LIMIT = "lazyckpt, safetensors", "safetensors", "a bare copy from pinned memory"
DIRECT, BUFFERED, PREFETCH = "InstantTensor, direct I/O", "InstantTensor, buffered", "safetensors, `prefetch`"


def with_lazyckpt(path: str, device: str) -> dict:
    with lazyckpt.open(path) as checkpoint:
        return checkpoint.load("torch", device=device)


def with_torch(path: str, device: str) -> dict:
    return torch.load(path, map_location=device)


def with_runai(path: str, device: str) -> dict:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        return {name: tensor.to(device) for name, tensor in streamer.get_tensors()}


def with_fastsafetensors(path: str, device: str) -> dict:
    """Its tensors are cloned, on the GPU, since in some versions their memory goes when the file is closed."""
    from fastsafetensors import fastsafe_open

    with fastsafe_open(filenames=[path], nogds=True, device=device) as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def with_instanttensor(path: str, device: str, buffered: bool = False) -> dict:
    """Its default is direct I/O, which ignores the page cache."""
    from instanttensor import BackendPolicy, safe_open

    backend = BackendPolicy.BUFFERED if buffered else None
    with safe_open(path, framework="pt", device=device, copy=True, backend=backend) as file:
        return dict(file.tensors())


def with_prefetch(path: str, device: str) -> dict:
    """Its tensors are views of a few shared allocations."""
    with safetensors.safe_open(path, "pt", device=device) as file, file.prefetch() as loader:
        return dict(iter(loader))


def with_flashpack(path: str, device: str) -> dict:
    """Its tensors are views of one allocation."""
    from flashpack.deserialization import iterate_from_flash_tensor, read_flashpack_file

    return dict(iterate_from_flash_tensor(*read_flashpack_file(path, device)))


def dense_file(extension: str) -> Path:
    """flashpack reads only its own format, so it is given a copy of Dense in that."""
    if extension != "flashpack":
        return inputs.path("dense", extension)
    path = inputs.FOLDER / "dense.flashpack"
    if not path.exists():
        from flashpack import pack_to_file

        pack_to_file(load_file(inputs.path("dense", "safetensors")), str(path), target_dtype=None)
        os.sync()
    return path


Reader = Callable[[str, str], dict]
READERS: list[tuple[str, str, Reader, str | None]] = [
    (OURS, "safetensors", with_lazyckpt, None),
    ("lazyckpt, `.pt`", "pt", with_lazyckpt, None),
    ("`torch.load`", "pt", with_torch, None),
    (SAFETENSORS, "safetensors", load_file, None),
    ("Run:ai", "safetensors", with_runai, "runai_model_streamer"),
    ("fastsafetensors", "safetensors", with_fastsafetensors, "fastsafetensors"),
    (DIRECT, "safetensors", with_instanttensor, "instanttensor"),
    (BUFFERED, "safetensors", partial(with_instanttensor, buffered=True), "instanttensor"),
    ("flashpack", "flashpack", with_flashpack, "flashpack"),
    (PREFETCH, "safetensors", with_prefetch, "safetensors"),
]


def is_installed(name: str, needs: str | None) -> bool:
    if name == PREFETCH:  # from safetensors 0.9 on
        return hasattr(safetensors.safe_open, "prefetch")
    return not needs or importlib.util.find_spec(needs) is not None


def finished(device: str, load: Callable[[], dict]) -> dict:
    tensors = load()
    torch.get_device_module(device).synchronize(device)
    return tensors


def first_call(read: Reader, path: str, device: str) -> tuple[float, int]:
    """In a new process whose CUDA context exists: imports, pinning and device allocations are all timed."""
    finished(device, lambda: {"": torch.zeros(1, device=device)})
    start = time.perf_counter()
    tensors = finished(device, partial(read, path, device))
    return time.perf_counter() - start, inputs.digest(tensors.items())


def first_calls(device: str) -> set[str]:
    """Prints their times, and gives the names of the peers that do not work here."""
    broken = set()
    print("\n### Dense to the GPU, warm: the first call of a process\n\n| Reader | Time |\n|---|--:|")
    for name, extension, read, needs in READERS:
        if not is_installed(name, needs):
            broken.add(name)
            print(f"| {name} | skipped: it is not installed |", flush=True)
            continue
        path = dense_file(extension)
        inputs.warm(path)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            call = pool.submit(first_call, read, str(path), device)
        if needs and call.exception():
            broken.add(name)
            print(f"| {name} | failed, and is left out: {type(call.exception()).__name__} |", flush=True)
            continue
        seconds, found = call.result()
        if found != inputs.expected_digest("dense"):
            raise SystemExit(f"{name} gave a wrong result")
        print(f"| {name} | {seconds * 1000:,.0f} ms |", flush=True)
    return broken


def bare_copy(device: str) -> Callable[[], dict]:
    """The limit: one copy of all the bytes, between memory that is ready at both ends."""
    tensors = load_file(inputs.path("dense", "safetensors"))
    host = torch.cat([tensor.view(-1) for tensor in tensors.values()])
    host = host if device == "cpu" else host.pin_memory()
    there = torch.empty_like(host, device=device)
    parts = there.split([tensor.numel() for tensor in tensors.values()])
    views = {name: part.view(tensor.shape) for (name, tensor), part in zip(tensors.items(), parts)}

    def copy() -> dict:
        there.copy_(host, non_blocking=True)
        return views

    return copy


def races(turns: int, device: str) -> None:
    broken = first_calls(device)
    expected = torch.load(inputs.path("dense", "pt"), map_location=device)

    def check(tensors: dict) -> bool:
        right = tensors.keys() == expected.keys() and all(
            tensors[name].dtype == tensor.dtype and torch.equal(tensors[name], tensor)
            for name, tensor in expected.items()
        )
        with torch.inference_mode():
            for tensor in tensors.values():
                tensor.zero_()  # the next reader is given this memory, and must not find the right values in it
        torch.get_device_module(device).synchronize(device)
        return right

    medians = {}
    for state, prepare in {"warm": inputs.warm, "cold": inputs.evict}.items():
        entrants = []
        for name, extension, read, needs in READERS:
            if name not in broken and name != (DIRECT if state == "warm" else BUFFERED):
                path = dense_file(extension)
                load = partial(finished, device, partial(read, str(path), device))
                entrants.append(Entrant(name, load, needs, partial(prepare, path)))
        if state == "warm":
            entrants.append(Entrant(LIMIT, partial(finished, device, bare_copy(device))))
        title = f"Dense to the GPU, {state}"
        medians[state] = race(title, entrants, check, turns)
    warm, cold = medians["warm"], medians["cold"]
    best_peer = min(seconds for name, seconds in cold.items() if not name.startswith("lazyckpt"))
    print(
        f"\nWarm, lazyckpt is {warm[SAFETENSORS] / warm[OURS]:.1f} x as fast as safetensors, and reaches "
        f"{warm[LIMIT] / warm[OURS]:.0%} of the bare copy's speed; the goal is 3 x or 80%. "
        f"Cold, it is {best_peer / cold[OURS]:.2f} x as fast as the best peer; the goal is 1 x."
    )


def run(turns: int) -> None:
    if not torch.cuda.is_available():
        print("\n### Dense to the GPU\n\nSkipped: CUDA is not available.")
        return
    print(f"\nOn one {torch.cuda.get_device_name(0)}.")
    races(turns, "cuda:0")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="timed turns for each reader")
    turns = parser.parse_args().turns
    print(describe_machine())
    run(turns)
