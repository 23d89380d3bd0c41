"""The lazy subclass of `torch.Tensor`. It lets a library's loading code run first, and all the reads follow at once."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lazyckpt._base.sizes import MIB
from lazyckpt._frameworks.registry import get_framework
from lazyckpt._index.dtypes import DType, parse_dtype
from lazyckpt._tensor.concatenate import concatenate, stack
from lazyckpt._tensor.tensor import LazyTensor, read_one, record_of, view_of
from lazyckpt._tree.copying import Rebuilder

aten = torch.ops.aten
_COMPARED_AT_ONCE = 16 * MIB
_CPU = torch.device("cpu")
_OWN_ATTRIBUTES = ("lazy", "memory", "replay", "_is_param")


def _cast(lazy: LazyTensor, dtype: torch.dtype) -> DType | None:
    target = parse_dtype(dtype)
    return None if target.name == record_of(lazy).dtype.name else target


def _read(lazy: LazyTensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return read_one(lazy, get_framework("torch", str(device), resizable=True), _cast(lazy, dtype))


@dataclass(eq=False)
class UnreadStorage:
    """The memory that a tensor and its views share. It is read only if something computes with one of them."""

    lazy: LazyTensor
    values: torch.Tensor | None = None
    #: Whether shape operations, copies and casts are put off. If not, everything but `detach` reads.
    defers: bool = True


class Unread(torch.Tensor):
    """A stand-in for a real tensor. Shape operations, copies and casts give another `Unread`, and all else reads."""

    #: The elements, in their stored dtype. The cast to `dtype` is left to the read.
    lazy: LazyTensor
    memory: UnreadStorage
    #: Gives this tensor from the values of its memory, of which it may be a view.
    replay: Callable[[torch.Tensor], torch.Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, lazy: LazyTensor, dtype: torch.dtype | None = None, device: torch.device = _CPU, **layout: Any
    ) -> Any:
        dtype = dtype or getattr(torch, record_of(lazy).dtype.name)
        with torch.inference_mode(False):  # torch would refuse an inference tensor as the view of an ordinary one
            self = torch.Tensor._make_wrapper_subclass(cls, lazy.shape, dtype=dtype, device=device, **layout)
        self.lazy, self.memory, self.replay = lazy, UnreadStorage(lazy), lambda values: values
        return self

    def __init__(
        self, lazy: LazyTensor, dtype: torch.dtype | None = None, device: torch.device = _CPU, **layout: Any
    ) -> None:
        pass

    @classmethod
    def read_on_use(cls, lazy: LazyTensor) -> "Unread":
        """Make a tensor whose operations give real tensors, for a module's hooks, which may keep a result anywhere."""
        self = cls(lazy)
        self.memory.defers = False
        return self

    @property
    def is_read(self) -> bool:
        return self.memory.values is not None

    @property
    def cast(self) -> DType | None:
        """The type that a read of `lazy` has to cast to, if any."""
        return _cast(self.lazy, self.dtype)

    def foreign_attributes(self) -> dict[str, Any]:
        """The attributes that other code, such as transformers, has set on the tensor."""
        return {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}

    def read(self) -> torch.Tensor:
        """A real tensor. What is written to it shows in all the views of its memory."""
        if self.memory.values is None:
            self.memory.values = _read(self.memory.lazy, self.dtype, self.device)
        return self.replay(self.memory.values)

    # These reach for a tensor's memory without passing through torch's dispatcher.

    def data_ptr(self) -> int:
        return self.read().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.read().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        values = values.read() if isinstance(values, Unread) else values.detach()
        self.memory, self.replay = UnreadStorage(self.lazy, values), lambda values: values

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Unread({self.lazy!r}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        inputs = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
        is_detach = function is aten.detach.default
        if inputs and all(isinstance(t, Unread) and not t.is_read and (t.memory.defers or is_detach) for t in inputs):
            result = _without_reading(function, args, kwargs)
            if result is not NotImplemented:
                return result
        args, kwargs = with_values((args, kwargs))
        return function(*args, **kwargs)


def with_values(structure: Any) -> Any:
    """A copy of a structure, with a real tensor in place of each `Unread`."""
    return Rebuilder(lambda leaf: leaf.read() if isinstance(leaf, Unread) else leaf)(structure)


def _sliced(lazy: LazyTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> LazyTensor:
    return lazy[(*[slice(None)] * (dim % lazy.ndim), slice(start, end, step))]


#: The views that move elements, as functions of torch's own arguments.
_MOVES: dict[Any, Callable[..., LazyTensor]] = {
    aten.t: LazyTensor.t,
    aten.transpose: LazyTensor.transpose,
    aten.permute: LazyTensor.permute,
    aten.slice: _sliced,
    aten.select: LazyTensor.select,
}
#: The views that keep the elements in their order.
_RESHAPES = {aten.alias, aten.detach, aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze}
_JOINS = {aten.cat: concatenate, aten.stack: stack}
_NEEDING_NO_VALUES = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.new_empty, aten.new_zeros}


def _without_reading(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of one of torch's operations, or `NotImplemented` if that takes values."""
    operation, first = function.overloadpacket, args[0]
    if (operation in _MOVES or operation in _RESHAPES) and function is not aten.view.dtype:
        return _view(function, first, args[1:], kwargs)
    if operation in (aten.split, aten.split_with_sizes, aten.unbind):
        dim = args[-1] if len(args) == (2 if operation is aten.unbind else 3) else 0
        if operation is aten.unbind:
            return [first.select(dim, index) for index in range(first.shape[dim])]
        pieces = function(_on_meta(first), *args[1:], **kwargs)
        starts = itertools.accumulate((piece.shape[dim] for piece in pieces), initial=0)
        return [first.narrow(dim, start, piece.shape[dim]) for start, piece in zip(starts, pieces)]
    if operation in (aten.clone, aten._to_copy):
        return _copy(first, kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device)
    if operation in _JOINS and not kwargs:
        return _joined(_JOINS[operation], *args)
    if operation in _NEEDING_NO_VALUES:
        return function(
            torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape), *args[1:], **kwargs
        )
    if operation is aten.equal:
        return _equal(*args)
    # Under `inference_mode`, operations such as `reshape` and `to` arrive before torch has broken them into these.
    return function.decompose(*args, **kwargs)


def _on_meta(tensor: Unread) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _view(function: Any, tensor: Unread, args: Any, kwargs: dict[str, Any]) -> Unread:
    layout = function(_on_meta(tensor), *args, **kwargs)  # so torch checks the arguments, and works out the strides
    lazy, before = tensor.lazy, tensor.replay
    if move := _MOVES.get(function.overloadpacket):
        lazy = move(lazy, *args, **kwargs)
    elif layout.shape != lazy.shape:
        lazy = lazy.reshape(tuple(layout.shape))
    view = Unread(lazy, tensor.dtype, tensor.device, strides=layout.stride())
    view.memory, view.replay = tensor.memory, lambda values: function(before(values), *args, **kwargs)
    return view


def _with_cast(tensor: Unread) -> LazyTensor:
    """The tensor's elements, cast to its dtype."""
    return tensor.lazy if tensor.cast is None else tensor.lazy.astype(tensor.dtype)


def _copy(tensor: Unread, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "meta":
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    return Unread(tensor.lazy if dtype == tensor.dtype else _with_cast(tensor), dtype, device)


def _joined(join: Callable[..., Any], tensors: Sequence[Unread], dim: int = 0) -> Any:
    first = tensors[0]
    if len({(each.dtype, each.device, each.ndim) for each in tensors}) > 1:
        return NotImplemented
    stored_alike = len({record_of(each.lazy).dtype.name for each in tensors}) == 1
    parts = [each.lazy if stored_alike else _with_cast(each) for each in tensors]
    return Unread(join(parts, dim), first.dtype, first.device)


def _equal(first: Unread, second: torch.Tensor) -> Any:
    """transformers ties two weights that are both stored only if they are equal. Neither is kept in memory for that."""
    if not isinstance(second, Unread) or second.is_read or first.shape != second.shape or not first.ndim:
        return NotImplemented
    if first.dtype == second.dtype and view_of(first.lazy).identity() == view_of(second.lazy).identity():
        return True
    rows = max(1, _COMPARED_AT_ONCE * len(first) // max(1, first.lazy.nbytes))
    return all(
        torch.equal(*(_read(each.lazy[start : start + rows], each.dtype, _CPU) for each in (first, second)))
        for start in range(0, len(first), rows)
    )
