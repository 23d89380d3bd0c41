"""Results as numpy arrays."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lazyckpt._engine.copies import Convert, Copy, RunCopies
from lazyckpt._engine.fast_paths import mapped_run, read_run, run_as_stored, small_run, take_rows
from lazyckpt._engine.memory import empty, empty_for, empty_for_all, unstacked
from lazyckpt._frameworks.base import Framework, Mapped, ReadTask, combined
from lazyckpt._index.casts import cast, check_castable
from lazyckpt._index.dtypes import DType, from_numpy
from lazyckpt._index.view import View


class Numpy(Framework):
    def __init__(self, device: Any = None) -> None:
        if device is not None and str(device) != "cpu":
            raise ValueError(f"numpy arrays cannot be on {device!r}; pass framework='torch'")

    def read_task(self, views: Sequence[View], dtype: DType | None) -> ReadTask:
        if not (run := run_as_stored(views[0], dtype)):
            return combined([array_task(view, dtype) for view in views])
        own = views[0].record.dtype
        stacks, addresses = empty_for_all(views, own.storage_dtype)

        def finish() -> list[np.ndarray]:
            return list(unstacked(stack.view(own.numpy) for stack in stacks))

        return ReadTask([], finish, runs=[RunCopies(views, *run, addresses, stacks)])

    def read_quickly(self, view: View) -> np.ndarray | None:
        dtype = view.record.dtype
        if run := small_run(view):
            array = empty(view.shape, dtype.numpy)
            read_run(view, run, array.ctypes.data)
            return array
        rows = take_rows(view)
        return None if rows is None else rows.view(dtype.numpy)

    def map(self, views: Sequence[View], dtype: DType | None) -> Mapped:
        results = {}
        for position, array in map_runs(views, dtype, private=False):
            array.flags.writeable = False
            results[position] = array.view(views[0].record.dtype.numpy), array
        return results


def map_runs(views: Sequence[View], dtype: DType | None, private: bool) -> Iterator[tuple[int, np.ndarray]]:
    """The positions of those among views of one kind that can be mapped, each with its map in the storage dtype."""
    if run := run_as_stored(views[0], dtype):
        for position, view in enumerate(views):
            if (array := mapped_run(view, run, private)) is not None:
                yield position, array


def array_task(view: View, dtype: DType | None) -> ReadTask:
    """Read any view into a new array, which is the result."""
    target = dtype or view.record.dtype
    out = empty_for(view, target.storage_dtype)
    return ReadTask([Copy(view, out, converter(view, target))], partial(out.view, target.numpy))


def task_into(view: View, array: np.ndarray) -> ReadTask:
    if not array.flags.writeable:
        raise ValueError(f"the array for {view.name!r} is read-only")
    target = from_numpy(array.dtype)
    out = np.asarray(array).view(target.stored if not array.dtype.isnative else target.storage_dtype)
    return ReadTask([Copy(view, out, converter(view, target))], lambda: array)


def needs_cast(view: View, target: DType) -> bool:
    source = view.record.dtype
    if source.name == target.name or (
        source.is_packed and source.storage_dtype == target.storage_dtype and not target.is_float
    ):
        return False
    try:
        check_castable(source, target)
    except TypeError as error:
        raise TypeError(f"tensor {view.name!r}: {error}") from None
    return True


def converter(view: View, target: DType) -> Convert | None:
    source = view.record.dtype
    return (lambda values, out: cast(values, source, out, target)) if needs_cast(view, target) else None
