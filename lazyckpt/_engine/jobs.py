"""Work that leads to more work, such as finding chunks, fetching them and decoding them, on one pool of threads."""

import heapq
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from lazyckpt._base.threads import POLL, check_cancelled, run_parallel

#: A job may return further jobs, which any thread can take.
PoolJob = Callable[[], "Sequence[PoolJob] | None"]


def run_jobs(jobs: Iterable[PoolJob], workers: int) -> None:
    """Run jobs and the jobs that they return. Later steps go first, so fetched bytes never pile up in memory."""
    fresh, turns, changed = iter(jobs), count(), threading.Condition()
    waiting: list[tuple[int, int, PoolJob]] = []  # a heap, by the steps that led to a job, negated, and then by age
    running = 0

    def take() -> tuple[int, PoolJob] | None:
        nonlocal running
        with changed:
            while True:
                check_cancelled()
                rank, _, job = heapq.heappop(waiting) if waiting else (0, 0, next(fresh, None))
                if job is not None:
                    running += 1
                    return rank, job
                if not running:
                    changed.notify_all()
                    return None
                changed.wait(POLL)

    def step() -> bool:
        nonlocal running
        if (taken := take()) is None:
            return False
        further = taken[1]() or ()
        with changed:
            running -= 1
            for job in further:
                heapq.heappush(waiting, (taken[0] - 1, next(turns), job))
            changed.notify(max(0, len(further) - 1))  # this thread takes one itself
        return True

    def work(_: int) -> None:
        while step():
            pass

    run_parallel(work, range(workers), workers)


def run_in_order(jobs: Iterable[PoolJob]) -> None:
    """Do the jobs and all that they lead to in this thread, in order, as a stream that only goes forward needs."""
    for job in jobs:
        check_cancelled()
        run_in_order(job() or ())
