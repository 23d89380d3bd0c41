"""Passing over any amount of tensor data in bounded memory."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._api.opening import open
from lazyckpt._api.tensor import LazyTensor
from lazyckpt._batching import batched
from lazyckpt._engine.copies import Copy
from lazyckpt._engine.memory import empty
from lazyckpt._engine.reading import fill
from lazyckpt._errors import FormatError, IntegrityError
from lazyckpt._frameworks.bits import dense, record_in_memory
from lazyckpt._index.view import View, blocks
from lazyckpt._limits import Limits
from lazyckpt._progress import progress_bar
from lazyckpt._sizes import MIB
from lazyckpt._threads import check_cancelled, run_parallel
from lazyckpt._tree.names import name_leaves

_BATCH = 16 * MIB
_WORKERS = 4

#: What a damaged file raises, as opposed to one that cannot be reached.
DAMAGE = (FormatError, IntegrityError, FileNotFoundError)


class Job(NamedTuple):
    """Views of one shape. `take` gets their matching parts, in C order and in the file's byte order."""

    views: tuple[View, ...]
    take: Callable[..., None]
    failed: Callable[[Exception], None] | None = None  # told of damage, which is otherwise raised

    @property
    def nbytes(self) -> int:
        return sum(view.size * view.record.dtype.itemsize for view in self.views)


def scan(jobs: Sequence[Job], title: str, progress: bool) -> None:
    """Small jobs share a plan, and a large one goes part by part."""
    batches = list(batched(jobs, lambda job: job.nbytes, _BATCH))

    def work(batch: list[Job]) -> None:
        try:
            for parts in _rounds(batch):
                check_cancelled()
                outs = [[empty(view.shape, view.record.dtype.stored) for view in views] for views in parts]
                fill([Copy(*pair) for views, arrays in zip(parts, outs) for pair in zip(views, arrays)])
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


def _rounds(batch: list[Job]) -> Iterator[list[tuple[View, ...]]]:
    job = batch[0]
    if job.nbytes <= _BATCH:
        yield [each.views for each in batch]
        return
    first = job.views[0]
    for block in blocks(first.shape, max(1, _BATCH * first.size // job.nbytes)):
        yield [tuple(view.index(block) for view in job.views)]


def numbers(part: np.ndarray, view: View) -> np.ndarray:
    """A part's values, flat, in a type that numpy computes with."""
    dtype = view.record.dtype
    values = part.astype(dtype.carrier, copy=False).reshape(-1)
    if dtype.name == "complex32":
        return values.view(np.float16).astype(np.float32).view(np.complex64)
    with np.errstate(invalid="ignore"):
        return values.view(dtype.numpy).astype(np.float32) if dtype.in_ml_dtypes else values


def as_checkpoint(obj: Any) -> Checkpoint:
    """A checkpoint, a path to one, or any structure of arrays and tensors, those in memory too."""
    if isinstance(obj, Checkpoint):
        return obj
    if isinstance(obj, str | bytes | os.PathLike) or hasattr(obj, "read"):
        return open(obj)
    tensors = name_leaves(obj, Limits(max_tensors=None))
    named = {
        name: tensor if isinstance(tensor, LazyTensor) else LazyTensor(record_in_memory(dense(tensor)), "")
        for name, tensor in tensors.items()
        if not (isinstance(tensor, np.ndarray) and tensor.dtype.hasobject)
    }
    if not named and not (isinstance(obj, Mapping) and not obj):
        raise TypeError(f"expected a checkpoint, a path, or a structure that holds tensors, not {type(obj).__name__}")
    return Checkpoint(named)
