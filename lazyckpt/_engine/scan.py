"""Passing over any amount of tensor data in bounded memory."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from lazyckpt._base.errors import FormatError, IntegrityError
from lazyckpt._base.prefetch import batched
from lazyckpt._base.progress import progress_bar
from lazyckpt._base.threads import check_cancelled, run_parallel
from lazyckpt._base.tuning import tuning
from lazyckpt._engine.copies import Copy
from lazyckpt._engine.fill import fill
from lazyckpt._engine.memory import empty
from lazyckpt._engine.reordering import Spill, permuted, runs_across, stored_order
from lazyckpt._index.view import View, blocks

_WORKERS = 4

#: What a damaged file raises, as opposed to one that cannot be reached.
DAMAGE = (FormatError, IntegrityError, FileNotFoundError)


class Job(NamedTuple):
    """Views of one shape. `take` gets their matching parts, in the file's byte order."""

    views: tuple[View, ...]
    take: Callable[..., None]
    failed: Callable[[Exception], None] | None = None  # told of damage, which is otherwise raised
    in_c_order: bool = False  # if not, the elements come in the order that is cheapest to read

    @property
    def nbytes(self) -> int:
        return sum(view.size * view.record.dtype.itemsize for view in self.views)


def scan(jobs: Sequence[Job], title: str, progress: bool) -> None:
    """Read the jobs' views and call their `take`. Small jobs share a plan, and a large one goes part by part."""
    batches = list(batched(jobs, lambda job: job.nbytes, tuning.scan_batch))

    def work(batch: list[Job]) -> None:
        try:
            with closing(_rounds(batch)) as rounds:
                for outs in rounds:
                    for job, arrays in zip(batch, outs):
                        job.take(*arrays)
                        advance(sum(array.nbytes for array in arrays))
        except DAMAGE as error:
            if len(batch) > 1:
                for job in batch:  # to find out whose it is
                    work([job])
            elif batch[0].failed:
                batch[0].failed(error)
            else:
                raise

    with progress_bar(progress, title, sum(job.nbytes for job in jobs)) as advance:
        run_parallel(work, batches, _WORKERS)


def _rounds(batch: list[Job]) -> Generator[list[list[np.ndarray]], None, None]:
    """For each round of reading, the arrays of each job."""
    job = batch[0]
    if job.nbytes <= tuning.scan_batch:
        outs = [[empty(view.shape, view.record.dtype.stored) for view in each.views] for each in batch]
        fill([Copy(*pair) for each, arrays in zip(batch, outs) for pair in zip(each.views, arrays)])
        yield outs
        return
    with closing(
        read_parts(job.views, max(1, tuning.scan_batch * job.views[0].size // job.nbytes), job.in_c_order)
    ) as parts:
        yield from ([arrays] for arrays in parts)


def read_parts(
    views: Sequence[View], max_elements: int, in_c_order: bool = False
) -> Generator[list[np.ndarray], None, None]:
    """Matching parts, of up to `max_elements` elements, of views of one shape. No stored byte is read for two parts."""
    if not in_c_order:
        order = stored_order(views[0])
        views = [permuted(view, order) for view in views]
    with ExitStack() as stack:
        spills = [
            stack.enter_context(closing(Spill(view, view.record.dtype.stored)))
            if runs_across(view, max_elements)
            else None
            for view in views
        ]
        for block in blocks(views[0].shape, max_elements):
            check_cancelled()
            parts = [view.index(block) for view in views]
            arrays = [empty(part.shape, part.record.dtype.stored) for part in parts]
            fill([Copy(part, array) for part, array, spill in zip(parts, arrays, spills) if not spill])
            for array, spill in zip(arrays, spills):
                if spill:
                    spill.read(block, array)
            yield arrays


def numbers(part: np.ndarray, view: View) -> np.ndarray:
    """A part's values, flat, in a type that numpy computes with."""
    dtype = view.record.dtype
    values = part.astype(dtype.storage_dtype, copy=False).reshape(-1)
    if dtype.name == "complex32":
        return values.view(np.float16).astype(np.float32).view(np.complex64)
    with np.errstate(invalid="ignore"):
        return values.view(dtype.numpy).astype(np.float32) if dtype.in_ml_dtypes else values
