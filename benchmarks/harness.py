"""Timing entrants in turns, measuring memory, and printing the results."""

import ctypes
import gc
import importlib.metadata
import importlib.util
import mmap
import multiprocessing
import os
import platform
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Entrant:
    name: str
    run: Callable[[], Any]
    needs: str | None = None  # a module without which it is skipped
    before: Callable[[], None] | None = None  # not timed


def _start_afresh(room: int) -> None:
    # A program loads once. Without this, malloc would hand one turn the pages that another had already touched.
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    # A virtual machine's host takes free pages away, and a turn would pay for them according to who ran before it.
    if room:
        with mmap.mmap(-1, room, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(-(-room // mmap.PAGESIZE))


def race(
    title: str, entrants: Sequence[Entrant], check: Callable[[Any], bool], turns: int, room: int = 0
) -> dict[str, float]:
    """Print and return each entrant's median time. The first entrant is ours. Every result is checked.

    `room` is the memory that a turn will ask the system for.
    """
    present = [entrant for entrant in entrants if not entrant.needs or importlib.util.find_spec(entrant.needs)]
    times: dict[str, list[float]] = {entrant.name: [] for entrant in present}
    order = random.Random(0)  # so that no entrant always inherits the machine from the same other one
    for turn in range(turns + 1):
        for entrant in order.sample(present, len(present)):
            if entrant.before:
                entrant.before()
            _start_afresh(room)
            start = time.perf_counter()
            result = entrant.run()
            elapsed = time.perf_counter() - start
            if not check(result):
                raise SystemExit(f"{title}: {entrant.name} gave a wrong result")
            del result
            if turn:  # the first turn pays for imports
                times[entrant.name].append(elapsed)
    medians = {name: statistics.median(each) for name, each in times.items()}
    ours = medians[entrants[0].name]
    print(f"\n### {title}\n\n| Reader | Median of {turns} | Range | Time relative to lazyckpt |\n|---|--:|--:|--:|")
    for entrant in entrants:
        if each := times.get(entrant.name):
            median, spread = medians[entrant.name], f"{min(each) * 1000:,.0f} to {max(each) * 1000:,.0f}"
            print(f"| {entrant.name} | {median * 1000:,.0f} ms | {spread} | {median / ours:.2f} |", flush=True)
        else:
            print(f"| {entrant.name} | skipped: {entrant.needs} is not installed | | |", flush=True)
    return medians


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(field + ":")[2].split()[0])


def _measure(work: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[int, Any]:
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    baseline = resident()
    result = work(*arguments)
    return resident("VmHWM") - baseline, result


def peak_memory(work: Callable[..., Any], *arguments: Any) -> tuple[int, Any]:
    """The peak resident size of a fresh process that does the work, less its size after imports; and the result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, work, arguments).result()


def describe_machine() -> str:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    installed = {
        package.name.lower().replace("_", "-"): package.version for package in importlib.metadata.distributions()
    }
    packages = ("numpy", "torch", "safetensors", "ztensor", "runai-model-streamer", "s3fs")
    versions = ", ".join(f"{name} {installed[name]}" for name in packages if name in installed)
    return (
        f"{os.cpu_count()} cores of {cpu or platform.machine()}, {memory:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, {versions}."
    )
