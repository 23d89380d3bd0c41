"""The CPU time that a load to a device spends in Python. It needs no GPU.

The device is CPU memory, and reads and copies do nothing, so what is left is planning, allocating and scheduling.
"""

import gc
import os
import statistics
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import lazyckpt
from benchmarks import inputs
from lazyckpt._engine.gpu import cuda, registry
from lazyckpt._storage.local.file import LocalFile


def install_device(submitted: list) -> None:
    """Make "cpu:0" a device that is scheduled as CUDA is, with CUDA's pool."""

    class Copier(registry.DeviceCopier):
        is_async = True

        def submit(self, work):
            submitted.append(None)
            return super().submit(work)

    def copier_for(device):
        copier = Copier(device)
        copier.pool = cuda._pinned
        return copier

    registry.copier_for = copier_for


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


def measure(model: str, turns: int, submitted: list) -> None:
    with lazyckpt.open(inputs.path(model, "safetensors")) as checkpoint, ExitStack() as stack:

        def load() -> dict:
            return checkpoint.load("torch", device="cpu:0")

        if inputs.digest(load().items()) != inputs.expected_digest(model):  # with real reads and copies
            raise SystemExit(f"loading {model} gave a wrong result")
        stack.enter_context(patch.object(LocalFile, "_fill", lambda *_: None))
        stack.enter_context(patch.object(LocalFile, "read_to_addresses", lambda *_: None))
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
    buffers = len(submitted)
    per_buffer = " | ".join(f"{calls[library] / buffers:,.1f}" for library in ("numpy", "torch"))
    print(f"| {model.title()} | {statistics.median(times) * 1000:,.1f} ms | {buffers} | {per_buffer} |")


def run(turns: int) -> None:
    torch.set_num_threads(1)  # idle OpenMP threads spin, which would count as CPU time
    install_device(submitted := [])
    print(f"\n### The device path's Python\n\n| Input | CPU time, median of {turns} | Buffers ", end="")
    print("| numpy calls for each | torch calls for each |\n|---|--:|--:|--:|--:|")
    for model in ("dense", "many"):
        measure(model, turns, submitted)
