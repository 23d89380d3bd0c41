"""Recording how torch code moves the elements of tensors, to do the same to records, and to undo it. No I/O."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lazyckpt._base.errors import CheckpointError
from lazyckpt._index.encodings.reshape import reshaped
from lazyckpt._index.encodings.tiles import as_record, as_view, concatenated, stacked
from lazyckpt._index.records import Record, Shape
from lazyckpt._index.view import View

aten = torch.ops.aten
#: A tensor, or its slices along the first axis. Experts stay apart like this, so that each depends on no other.
Stack = Record | list[Record]

_RESHAPES = {aten.alias, aten.clone, aten.detach, aten._to_copy, aten.view, aten._unsafe_view}
_RESHAPES |= {aten.squeeze, aten.unsqueeze}


class _Operation(NamedTuple):
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    forward: Callable[..., Sequence[Stack]]
    backward: Callable[..., Sequence[Stack]]


class Rearrangement(TorchDispatchMode):
    """A context that records the operations on meta tensors. One that does more than move elements is an error."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps: list[_Operation] = []
        self._used: set[torch.Tensor] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        inputs, outputs = (list(each) if isinstance(each, list | tuple) else [each] for each in (args[0], result))
        moves = _moves(function.overloadpacket, inputs, outputs, args[1:])
        if moves is None or not self._used.isdisjoint(inputs):
            raise CheckpointError(f"{function} cannot be undone")
        self._used.update(inputs)
        self._steps.append(_Operation(inputs, outputs, *moves))
        return result

    def forward(self, inputs: Mapping[torch.Tensor, Stack]) -> dict[torch.Tensor, Stack]:
        """The value of each meta tensor, from the values of the first ones."""
        values = dict(inputs)
        for step in self._steps:
            values.update(zip(step.outputs, step.forward(*(values[each] for each in step.inputs))))
        return values

    def backward(
        self, values: Mapping[torch.Tensor, Stack], changes: Mapping[torch.Tensor, Stack]
    ) -> dict[torch.Tensor, Stack]:
        """The values that have to change for the last tensors to change so. `values` is the result of `forward`."""
        changed = dict(changes)
        for step in reversed(self._steps):
            if any(each in changed for each in step.outputs):
                outputs = (changed.get(each, values[each]) for each in step.outputs)
                changed.update(zip(step.inputs, step.backward(*outputs)))
        return changed


def joined(value: Stack) -> Record:
    return stacked(value) if isinstance(value, list) else value


def slices(value: Stack) -> list[Record]:
    if isinstance(value, list):
        return value
    return [as_record(as_view(value).index(number)) for number in range(value.shape[0])]


def _moves(operation: Any, inputs: list[Any], outputs: list[Any], options: Any) -> tuple[Any, Any] | None:
    """The functions that do and undo one of torch's operations."""
    if operation in _RESHAPES:
        return partial(_reshape, tuple(outputs[0].shape)), partial(_reshape, tuple(inputs[0].shape))
    if operation in (aten.transpose, aten.t):
        swap = partial(_transpose, *(axis % inputs[0].ndim for axis in options or (0, -1)))
        return swap, swap
    if operation in (aten.cat, aten.stack):
        return _join_and_split(inputs, outputs[0], options[0] if options else 0)
    if operation in (aten.split, aten.split_with_sizes, aten.unbind):
        axes = options if operation is aten.unbind else options[1:]
        return _join_and_split(outputs, inputs[0], axes[0] if axes else 0)[::-1]
    return None


def _join_and_split(parts: list[torch.Tensor], whole: torch.Tensor, axis: int) -> tuple[Any, Any]:
    axis %= whole.ndim
    if parts[0].ndim < whole.ndim:
        return partial(_stack, axis), partial(_unbind, axis)
    return partial(_concatenate, axis), partial(_split, axis, [part.shape[axis] for part in parts])


def _reshape(shape: Shape, value: Stack) -> list[Stack]:
    if isinstance(value, list) and shape[:1] == (len(value),):
        return [[reshaped(each, shape[1:]) for each in value]]
    return [reshaped(joined(value), shape)]


def _transpose(first: int, second: int, value: Stack) -> list[Stack]:
    if isinstance(value, list) and first and second:
        return [[joined(_transpose(first - 1, second - 1, each)[0]) for each in value]]
    record = joined(value)
    axes = list(range(len(record.shape)))
    axes[first], axes[second] = second, first
    return [as_record(View(record, "", record.box, tuple(axes)))]


def _stack(axis: int, *values: Stack) -> list[Stack]:
    records = list(map(joined, values))
    return [stacked(records, axis) if axis else records]


def _unbind(axis: int, value: Stack) -> Sequence[Stack]:
    if not axis:
        return slices(value)
    view = as_view(joined(value))
    return [as_record(view.index((*[slice(None)] * axis, number))) for number in range(view.shape[axis])]


def _concatenate(axis: int, *values: Stack) -> list[Stack]:
    if axis and all(isinstance(value, list) for value in values):
        return [[concatenated(parts, axis - 1) for parts in zip(*map(slices, values))]]
    return [concatenated(list(map(joined, values)), axis)]


def _split(axis: int, sizes: list[int], value: Stack) -> Sequence[Stack]:
    if axis and isinstance(value, list):
        return [list(map(joined, parts)) for parts in zip(*(_split(axis - 1, sizes, each) for each in value))]
    view, before = as_view(joined(value)), [slice(None)] * axis
    return [as_record(view.index((*before, slice(stop - size, stop)))) for size, stop in zip(sizes, accumulate(sizes))]
