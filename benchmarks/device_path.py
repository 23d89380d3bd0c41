"""The Python that a load to a device takes, beside release 124bccd. It needs no GPU.

The device is CPU memory, and reads and copies do nothing, so what is left is planning, allocating and scheduling.
The release is taken from the folder that `LAZYCKPT_BENCH_RELEASE` names, or else from this repository's history.
"""

import argparse
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import describe_machine

RELEASE = "124bccd"
ROOT = Path(__file__).parent.parent
MODELS = ("dense", "many")


def install_device(submitted: list) -> type:
    """Make "cpu:0" a device that is scheduled as CUDA is, with CUDA's pool. Gives the class of local files."""
    is_release = (Path(lazyckpt.__file__).parent / "_devices").is_dir()
    package = "lazyckpt._devices" if is_release else "lazyckpt._engine.gpu"
    cuda = importlib.import_module(f"{package}.cuda")
    table = importlib.import_module(f"{package}.table" if is_release else f"{package}.registry")

    class Copier(table.Link if is_release else table.DeviceCopier):
        is_async = True

        def submit(self, work):
            submitted.append(None)
            return super().submit(work)

    def copier_for(device):
        copier = Copier(device)
        copier.pool = cuda._pinned
        return copier

    setattr(table, "link_to" if is_release else "copier_for", copier_for)
    return importlib.import_module(
        "lazyckpt._sources.local" if is_release else "lazyckpt._storage.local.file"
    ).LocalFile


def count_calls(load) -> Counter:
    """Calls of numpy's functions and methods, and of torch's operators. numpy's operators and ufuncs go unseen."""
    calls, numpy_folder = [], os.path.dirname(np.__file__)

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ != "__get__":  # an attribute, such as a shape
                calls.append("torch")
            return function(*args, **(kwargs or {}))

    def watch(frame, event, function):
        if event == "call":
            caller = frame.f_back and frame.f_back.f_code.co_filename
            if frame.f_code.co_filename.startswith(numpy_folder) and caller and not caller.startswith(numpy_folder):
                calls.append("numpy")
        elif event == "c_call" and not frame.f_code.co_filename.startswith(numpy_folder):
            module = function.__module__ or type(function.__self__).__module__
            if module.startswith("numpy"):
                calls.append("numpy")

    def counted(function, *args):
        with Counting():
            sys.setprofile(watch)
            try:
                return function(*args)
            finally:
                sys.setprofile(None)

    run_thread = threading.Thread.run
    with patch.object(threading.Thread, "run", lambda thread: counted(run_thread, thread)):
        counted(load)
    return Counter(calls)


def no_copy(target, source, non_blocking=False):
    if torch.overrides.has_torch_function_unary(target):  # the calls are being counted
        return torch.overrides.handle_torch_function(no_copy, (target,), target, source)
    return target


def measure(model: str, turns: int, file_class: type, submitted: list) -> dict:
    with lazyckpt.open(inputs.path(model, "safetensors")) as checkpoint, ExitStack() as stack:

        def load() -> dict:
            return checkpoint.load("torch", device="cpu:0")

        if inputs.digest(load().items()) != inputs.expected_digest(model):  # with real reads and copies
            raise SystemExit(f"{lazyckpt.__file__} gave a wrong result for {model}")
        stack.enter_context(patch.object(file_class, "_fill", lambda *_: None))
        stack.enter_context(patch.object(file_class, "read_to_addresses", lambda *_: None, create=True))
        stack.enter_context(patch.object(torch.Tensor, "copy_", no_copy))
        times = []
        for _ in range(turns):
            gc.collect()
            start = time.process_time()
            tensors = load()
            times.append(time.process_time() - start)
            del tensors
        submitted.clear()
        calls = count_calls(load)
    return {"seconds": min(times), "buffers": len(submitted), "numpy": calls["numpy"], "torch": calls["torch"]}


def in_checkout(folder: Path, turns: int) -> dict:
    """The measurements, from a process that imports the lazyckpt in this folder."""
    command = [sys.executable, "-m", "benchmarks.device_path", "--measure", "--turns", str(turns)]
    with tempfile.TemporaryDirectory() as both:
        Path(both, "lazyckpt").symlink_to(folder.resolve() / "lazyckpt")
        Path(both, "benchmarks").symlink_to(ROOT / "benchmarks")
        # Idle OpenMP threads spin, which would count as CPU time.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": both}
        return json.loads(subprocess.run(command, cwd=both, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def in_release(turns: int) -> dict | None:
    if folder := os.environ.get("LAZYCKPT_BENCH_RELEASE"):
        return in_checkout(Path(folder), turns)
    archive = subprocess.run(["git", "archive", RELEASE, "lazyckpt"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        return None
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        return in_checkout(Path(folder), turns)


def run(turns: int) -> None:
    ours, released = in_checkout(ROOT, turns), in_release(turns)
    print(
        f"\n### The device path's Python\n\n| Input | Version | CPU time, least of {turns} | Relative | Buffers ",
        end="",
    )
    print("| numpy calls for each | torch calls for each |\n|---|---|--:|--:|--:|--:|--:|")
    for model in MODELS:
        for version, results in {"this one": ours, RELEASE: released}.items():
            if results:
                seconds, buffers, in_numpy, in_torch = results[model].values()
                print(
                    f"| {model.title()} | {version} | {seconds * 1000:,.1f} ms "
                    f"| {seconds / (released or ours)[model]['seconds']:.2f} | {buffers} "
                    f"| {in_numpy / buffers:,.1f} | {in_torch / buffers:,.1f} |"
                )
    if not released:
        print(f"\nRelease {RELEASE} is skipped: it is not in git's history, and LAZYCKPT_BENCH_RELEASE is not set.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device_path", description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="timed turns for each version")
    parser.add_argument("--measure", action="store_true", help="print this checkout's figures alone, as JSON")
    arguments = parser.parse_args()
    if arguments.measure:
        uses: list = []
        local_file = install_device(uses)
        print(json.dumps({model: measure(model, arguments.turns, local_file, uses) for model in MODELS}))
    else:
        print(describe_machine())
        run(arguments.turns)
