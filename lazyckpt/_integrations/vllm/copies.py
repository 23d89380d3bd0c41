"""Putting off the copies of unread tensors, so that they can be read straight to their destinations, in one plan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from lazyckpt._frameworks.base import ReadTask, execute
from lazyckpt._frameworks.registry import tasks_into
from lazyckpt._frameworks.torch.tensors import about_to_be_filled, is_ordinary
from lazyckpt._modules.unread import Unread, with_values
from lazyckpt._tensor.tensor import LazyTensor, view_of

aten = torch.ops.aten
#: These reach a tensor's memory without passing through the dispatcher. A Triton kernel is given `data_ptr`.
_PAST_DISPATCHER = {
    *(getattr(torch.Tensor, name) for name in ("data_ptr", "untyped_storage", "storage", "numpy", "tolist")),
    *(getattr(torch.Tensor, name) for name in ("__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__")),
    torch.Tensor.__cuda_array_interface__.__get__,
}


class Footprint(NamedTuple):
    """The bytes of a storage between a tensor's first element and its last, and how many of those are its own."""

    start: int
    stop: int
    nbytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Footprint":
        start, size = int(tensor.storage_offset()), tensor.element_size()
        last = start + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
        return cls(start * size, (last + 1) * size, tensor.nbytes) if tensor.numel() else cls(0, 0, 0)

    def meets(self, other: "Footprint") -> bool:
        return self.start < other.stop and other.start < self.stop


class DeferredCopy(NamedTuple):
    source: LazyTensor
    target: torch.Tensor
    footprint: Footprint


def storage_of(tensor: torch.Tensor) -> int | None:
    """A number for a tensor's storage, also on the meta device. `None` if its values are not simply memory."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if is_ordinary(tensor) else None


class DeferredCopies(TorchDispatchMode):
    """Notes each `copy_` of an `Unread`, and makes it only when something else touches its target.

    The caller makes those that are left, with `take_tasks`. All writes are counted, to tell what stays unfilled.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pending: dict[int | None, list[DeferredCopy]] = {}
        self._written: dict[int | None, set[Footprint]] = defaultdict(set)
        #: A stored tensor of integers or small floats that was copied, as it is, into a matrix of wider floats.
        self.widened: str | None = None

    @contextmanager
    def noting(self) -> Iterator[None]:
        with _MemoryAccess(self), self:
            yield

    def take_tasks(self) -> list[ReadTask]:
        """The reads that make all the remaining copies."""
        return self._tasks_for(list(self._pending))

    def bytes_written(self, tensor: torch.Tensor) -> int:
        """How much has been copied or written to a tensor. It may be too high, and is never too low."""
        footprint = Footprint.of(tensor)
        return sum(each.nbytes for each in self._written.get(storage_of(tensor), ()) if each.meets(footprint))

    def settle(self, tensors: Iterable[Any], whole: bool = False) -> None:
        """Make the copies that these tensors, or their `whole` storages, are waiting for."""
        due = {
            storage
            for tensor in tensors
            if isinstance(tensor, torch.Tensor) and (storage := storage_of(tensor)) in self._pending
            if whole or any(map(Footprint.of(tensor).meets, (copy.footprint for copy in self._pending[storage])))
        }
        if due:
            execute(self._tasks_for(due))

    def _tasks_for(self, storages: Iterable[int | None]) -> list[ReadTask]:
        """A storage's copies are made together, so that the last of any that overlap wins."""
        copies = [copy for storage in storages for copy in self._pending.pop(storage)]
        for copy in copies:
            if copy.target.is_contiguous():
                about_to_be_filled(copy.target)
        return tasks_into((view_of(copy.source), copy.target) for copy in copies)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.is_view:
            # Under `inference_mode`, those that may copy, such as `reshape`, arrive before torch has decided.
            if function.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
                with self:
                    return function.decompose(*args, **kwargs)
            return function(*args, **kwargs)
        if function._schema.is_mutable:
            for tensor in _changed_by(function, args, kwargs):
                self._written[storage_of(tensor)].add(Footprint.of(tensor))
        if function is aten.copy_.default and self._defer(*args[:2]):
            return args[0]
        self.settle(tree_leaves((args, kwargs)))
        return function(*args, **kwargs)

    def _defer(self, target: torch.Tensor, source: Any) -> bool:
        if not isinstance(source, Unread) or source.is_read or not is_ordinary(target):
            return False
        if target.shape != (1,) * (target.ndim - source.ndim) + tuple(source.shape):
            return False  # torch broadcasts it, or says why it cannot
        if target.is_meta or not target.numel():  # vLLM tries its loaders on the meta device, to count elements
            return True
        if target.ndim > 1 and target.is_floating_point() and target.element_size() > 1:
            is_code = source.element_size() == 1 or not source.is_floating_point()
            self.widened = view_of(source.lazy).name if is_code else self.widened
        lazy = source.lazy if source.cast is None or source.dtype == target.dtype else source.lazy.astype(source.dtype)
        lazy = lazy if source.shape == target.shape else lazy.reshape(tuple(target.shape))
        # An alias, since the tensor itself may be given another shape or storage before it is filled.
        copy = DeferredCopy(lazy, aten.alias.default(target), Footprint.of(target))
        self._pending.setdefault(storage_of(target), []).append(copy)
        return True


def _changed_by(function: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    for position, argument in enumerate(function._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            for each in tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name)):
                if isinstance(each, torch.Tensor) and is_ordinary(each):
                    yield each


class _MemoryAccess(TorchFunctionMode):
    """Sees to the uses of a tensor that the dispatcher never hears of."""

    def __init__(self, copies: DeferredCopies) -> None:
        super().__init__()
        self._copies = copies

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PAST_DISPATCHER:
            with _disable_current_modes():
                self._copies.settle(args[:1], whole=True)
        elif function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            args = (args[0], with_values(args[1]))
        return function(*args, **(kwargs or {}))
