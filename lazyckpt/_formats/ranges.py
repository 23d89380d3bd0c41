"""Reading the many small ranges over which an index may be spread.

The engine's plan is for tensors: it reads through gaps that would make opening a file a read of its data, and it
cannot use the bytes that a `Probe` already holds.
"""

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

from lazyckpt._base.threads import run_parallel

Key = TypeVar("Key")
Result = TypeVar("Result")


def read_ranges(
    read: Callable[[int, int], bytes | bytearray],
    ranges: Mapping[Key, tuple[int, int]],
    use: Callable[[Key, memoryview], Result],
    *,
    gap: int = 0,
    longest: float = math.inf,
    workers: int = 1,
) -> dict[Key, Result]:
    """Call `use` on the bytes of each (start, stop) range, and return the results. Ranges must not overlap.

    Ranges up to `gap` bytes apart share a request, as long as that stays within `longest`.
    """
    runs: list[list[Key]] = []
    run_start = run_stop = 0
    for key in sorted(ranges, key=ranges.__getitem__):
        start, stop = ranges[key]
        if not runs or start - run_stop > gap or stop - run_start > longest:
            runs.append([])
            run_start = start
        runs[-1].append(key)
        run_stop = stop

    def read_run(run: list[Key]) -> dict[Key, Result]:
        first, last = ranges[run[0]][0], ranges[run[-1]][1]
        data = memoryview(read(first, last - first))
        return {key: use(key, data[ranges[key][0] - first : ranges[key][1] - first]) for key in run}

    return {key: result for found in run_parallel(read_run, runs, workers) for key, result in found.items()}
