"""Messages and values between ranks, passed so that an error on one leaves no other waiting.

One rule sees to that: wherever a rank can fail, the next thing that the others do together is `gather`. A rank that
has failed joins that call with its error, and all of them raise it.
"""

import math
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lazyckpt._base.errors import CheckpointError
from lazyckpt._engine.gpu import registry as devices
from lazyckpt._frameworks.torch.dtensors import is_distributed
from lazyckpt._index.records import Shape
from lazyckpt._tree.walk import find_all

T = TypeVar("T")
_ALIGNMENT = 64
#: The last collectives of each process group. Otherwise gloo's thread may be the one to free them, which takes the GIL,
#: and so aborts the process if Python is exiting by then.
_recent: "weakref.WeakKeyDictionary[Any, deque[Any]]" = weakref.WeakKeyDictionary()


class Part(NamedTuple):
    """Some values in a message. `move` gets their place in it, to fill before sending or to empty after receiving."""

    shape: Shape
    dtype: np.dtype
    move: Callable[[np.ndarray], None]

    @property
    def room(self) -> int:
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        return nbytes + -nbytes % _ALIGNMENT


class Group:
    """A call that all the ranks of a process group make, as a context manager. Make it in the caller's thread."""

    def __init__(self, process_group: Any) -> None:
        _check_process_group(process_group)
        self._group = process_group
        self.rank: int = dist.get_rank(process_group)
        self.size: int = dist.get_world_size(process_group)
        # NCCL and its like carry only what is on the rank's device, which is the current one of the calling thread.
        kinds = [backend.partition(":")[0] for backend in dist.get_backend_config(process_group).split(",")]
        self._copier = None if "cpu" in kinds else devices.copier_for(torch.device(kinds[0]))
        self._device = self._copier.device if self._copier else torch.device("cpu")
        self._outgoing = self._incoming = np.empty(0, np.uint8)
        self._has_failed = False  # and all the ranks know it
        self._is_broken = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.gather("finishing")
        elif isinstance(error, Exception):
            self.report(error)

    def gather(self, step: str, value: T | None = None) -> list[T]:
        """Gather a value from every rank. `step` says what the ranks are doing, which must be the same."""
        steps, values, errors = zip(*self._all_gather((step, value, None)))
        for rank, error in enumerate(errors):
            if error is not None:
                self._has_failed = True
                error.add_note(f"This happened on rank {rank} of the group.")
                raise error
        if len(set(steps)) > 1:
            self._has_failed = True
            rank = next(rank for rank, each in enumerate(steps) if each != steps[0])
            raise ValueError(
                f"all ranks must make the same call, but rank 0 is {steps[0]} and rank {rank} {steps[rank]}"
            )
        return list(values)

    def report(self, error: Exception) -> None:
        """Have the other ranks raise this error, unless they are raising one already."""
        if not self._has_failed and not self._is_broken:
            self._has_failed = True
            self._all_gather(("", None, _portable(error)))

    def wait(self) -> None:
        """Until all the ranks are here. Unlike `gather`, it is for use after a failure."""
        if not self._is_broken:
            self._all_gather(None)

    def check_same(self, step: str, things: Mapping[str, str]) -> None:
        """Raise on all ranks unless they have the same things, which are descriptions by name."""
        first, *others = self.gather(step, things)
        for rank, theirs in enumerate(others, 1):
            if theirs != first:
                self._has_failed = True
                name = next(name for name in (*first, *theirs) if first.get(name) != theirs.get(name))
                raise ValueError(
                    f"the ranks are not {step} the same things: {name} is {first.get(name, 'absent')} on rank 0, "
                    f"and {theirs.get(name, 'absent')} on rank {rank}"
                )

    def exchange(self, sends: Sequence[Sequence[Part]], receives: Sequence[Sequence[Part]]) -> None:
        """Pass values around. Each list has the parts for, or from, every rank. They are good only if this returns.

        In turn n, each rank sends to the one n further on, so it holds just one message in each direction.
        """
        self._outgoing, self._incoming = _with_room(self._outgoing, sends), _with_room(self._incoming, receives)
        buffers = [torch.from_numpy(buffer) for buffer in (self._outgoing, self._incoming)]
        staged = [
            each if self._device.type == "cpu" else torch.empty_like(each, device=self._device) for each in buffers
        ]
        self.gather("about to exchange values")
        errors: list[Exception] = []  # they wait, since the other ranks count on the remaining turns
        for turn in range(self.size):
            target, source = (self.rank + turn) % self.size, (self.rank - turn) % self.size
            _move(sends[target], self._outgoing, errors)
            if turn:
                self._swap(buffers, staged, (target, source), (_room(sends[target]), _room(receives[source])))
            _move(receives[source], self._incoming if turn else self._outgoing, errors)
        if errors:
            raise errors[0]
        self.gather("exchanging values")

    def _swap(
        self, buffers: list[torch.Tensor], staged: list[torch.Tensor], peers: tuple[int, int], sizes: tuple[int, int]
    ) -> None:
        """Send and receive once. Arguments are (send, receive) pairs; on the host, `staged` is `buffers`."""
        with self._communicating():
            if staged[0] is not buffers[0]:
                staged[0][: sizes[0]].copy_(buffers[0][: sizes[0]])
            operations = [
                dist.P2POp(function, tensor[:size], dist.get_global_rank(self._group, peer), self._group)
                for function, tensor, peer, size in zip((dist.isend, dist.irecv), staged, peers, sizes)
                if size
            ]
            for work in dist.batch_isend_irecv(operations) if operations else ():
                work.wait()
            if staged[1] is not buffers[1]:
                buffers[1][: sizes[1]].copy_(staged[1][: sizes[1]])

    def _all_gather(self, message: Any) -> list[Any]:
        data = bytearray(pickle.dumps(message))  # here, where a failure can still be reported
        with self._communicating():
            sizes = self._stacked(torch.tensor([len(data)]))[:, 0].tolist()
            padded = torch.frombuffer(data.ljust(max(sizes)), dtype=torch.uint8)
            rows = self._stacked(padded).numpy()
        return [pickle.loads(row[:size].data) for row, size in zip(rows, sizes)]

    def _stacked(self, row: torch.Tensor) -> torch.Tensor:
        """The rows of all ranks, which have one length, in the host's memory."""
        rows = torch.empty((self.size, len(row)), dtype=row.dtype, device=self._device)
        work = dist.all_gather(list(rows), row.to(self._device), self._group, async_op=True)
        _recent.setdefault(self._group, deque(maxlen=4)).append(work)
        work.wait()
        return rows.cpu()

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        """If this fails, as when a rank has died, nothing more can be said to the others."""
        self._is_broken = True
        with torch.device("cpu"), self._copier.selected() if self._copier else nullcontext():
            yield
        self._is_broken = False


def _check_process_group(group: Any) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "group is a torch process group that this rank belongs to, such as torch.distributed.group.WORLD or "
            f"mesh.get_group(), and not {group!r}"
        )


def check_spare(group: Any, obj: Any) -> None:
    """Calls on one group from two threads meet in any order, so a background save cannot share training's group."""
    _check_process_group(group)
    meshes = {tensor.device_mesh for tensor in find_all(obj, torch.Tensor) if is_distributed(tensor)}  # type: ignore[attr-defined]
    busy = [dist.group.WORLD, *(each for mesh in meshes if mesh.get_coordinate() for each in mesh.get_all_groups())]
    if any(group is each for each in busy):
        raise ValueError(
            "a background save cannot share a group with training; make one for it at the start, with "
            "torch.distributed.new_group(backend='gloo')"
        )


def _portable(error: Exception) -> Exception:
    """The error, or its text if it does not survive pickling."""
    with suppress(Exception):
        if type(copy := pickle.loads(pickle.dumps(error))) is type(error) and str(copy) == str(error):
            return error
    return CheckpointError(f"{type(error).__name__}: {error}")


def _room(parts: Sequence[Part]) -> int:
    return sum(part.room for part in parts)


def _with_room(buffer: np.ndarray, messages: Sequence[Sequence[Part]]) -> np.ndarray:
    needed = max(map(_room, messages))
    return buffer if len(buffer) >= needed else np.empty(needed, np.uint8)


def _move(parts: Sequence[Part], buffer: np.ndarray, errors: list[Exception]) -> None:
    try:
        for part, start in zip(parts, accumulate((part.room for part in parts), initial=0)):
            part.move(np.ndarray(part.shape, part.dtype, buffer, start))
    except Exception as error:
        errors.append(error)
