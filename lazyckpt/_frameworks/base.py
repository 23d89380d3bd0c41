"""The interface of a framework: it turns views into read tasks, and `execute` runs those."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from lazyckpt._base.progress import progress_bar
from lazyckpt._engine.copies import Copy, RunCopies
from lazyckpt._engine.fill import fill
from lazyckpt._index.dtypes import DType
from lazyckpt._index.view import View

if TYPE_CHECKING:
    from lazyckpt._engine.gpu.slots import DeviceCopies


class ReadTask(msgspec.Struct, gc=False):
    """The copies that a result needs, and how to make the result once they are done."""

    copies: list[Copy]
    finish: Callable[[], Any]
    device_copies: "Sequence[DeviceCopies]" = ()  # into a GPU's memory
    runs: Sequence[RunCopies] = ()  # into the host's memory, by the fast path for many tensors


def combined(tasks: Sequence[ReadTask]) -> ReadTask:
    """A task whose result is the list of the tasks' results."""
    return ReadTask(
        [copy for task in tasks for copy in task.copies],
        lambda: [task.finish() for task in tasks],
        [copies for task in tasks for copies in task.device_copies],
        [runs for task in tasks for runs in task.runs],
    )


def execute(tasks: Sequence[ReadTask], progress: bool = False) -> list[Any]:
    """Run the tasks in one plan, and return their results."""
    task = combined(tasks)
    total = 0
    if progress:
        total += sum(copy.target.nbytes for copy in task.copies)
        total += sum(copies.targets[0].nbytes * len(copies.targets) for copies in task.device_copies)
        total += sum(runs.length * len(runs.views) for runs in task.runs)
    with progress_bar(progress, "Reading", total) as advance:
        fill(task.copies, advance if progress else None, runs=task.runs)
        if task.device_copies:
            from lazyckpt._engine.gpu.loading import fill_devices

            fill_devices(task.device_copies, advance if progress else None)
    return task.finish()


#: By the position of a view: the result, and the map that holds its values.
Mapped = dict[int, tuple[Any, np.ndarray]]


class Framework(ABC):
    device: Any = None
    #: Whether results take the host's memory.
    on_host = True
    #: Whether it has quantized tensors of its own.
    keeps_quantized = False
    #: Whether `placing` depends on the name.
    goes_by_name = False

    def placing(self, name: str) -> "Framework":
        """The framework that puts the tensor of this name on its device."""
        return self

    @abstractmethod
    def read_task(self, views: Sequence[View], dtype: DType | None) -> ReadTask:
        """Read views into new memory, as `dtype` or else as saved. The task's result is a list with an item for each.

        The views must differ only in where their records lie, so that the first decides how all are read.
        """

    def read_quickly(self, view: View) -> Any:
        """The result as saved, by a fast path, or `None` if it needs a read task."""
        return None

    def map(self, views: Sequence[View], dtype: DType | None) -> Mapped:
        """The results, for views as `read_task` takes them, that can be maps of their files. Nothing is read."""
        return {}

    def size(self, view: View, dtype: DType | None) -> int:
        """The memory that the view's result takes."""
        return view.size * (dtype or view.record.dtype).itemsize

    def plain(self, value: Any) -> Any:
        """A leaf that is not a tensor, as this framework would have it."""
        return value
