"""`lazyckpt.defer`: a tensor that is computed from others when it is read."""

import copy
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lazyckpt._engine.memory import as_bytes
from lazyckpt._frameworks.bits import as_bits, dense, dtype_of, record_in_memory
from lazyckpt._frameworks.registry import get_framework
from lazyckpt._index.dtypes import BYTE, DType, parse_dtype
from lazyckpt._index.encodings.elementwise import Elementwise, broadcast_box
from lazyckpt._index.encodings.tiles import as_record
from lazyckpt._index.encodings.unreadable import Unreadable
from lazyckpt._index.records import Box, Encoding, Fetch, Record, Shape, as_numpy_index
from lazyckpt._tensor.materialize import read, wanted
from lazyckpt._tensor.tensor import LazyTensor
from lazyckpt._tree.copying import Rebuilder, copy_with_leaves
from lazyckpt._tree.nodes import is_tensor, tensor_types
from lazyckpt._tree.walk import find_all


class _NotStored(Unreadable):
    def stored(self) -> tuple[Record, ...]:
        raise ValueError(self.reason)


class Computed(Encoding):
    """The result of a user's function. Reading any part of it computes all of it."""

    divisible = False
    is_same_everywhere = False
    _about_shapes = "pass shape="

    def __init__(
        self, function: Callable[..., Any], inputs: tuple[Any, ...], framework: str, shape: Shape, dtype: DType
    ) -> None:
        self.function = function
        # The function may work in place, so each occurrence of a tensor becomes an input of its own.
        apart = Rebuilder(lambda leaf: copy.copy(leaf) if isinstance(leaf, LazyTensor) else leaf, shares=False)
        self.inputs, self._tensors = copy_with_leaves(apart(inputs), LazyTensor)
        self._framework = framework
        self._shape = shape
        self._dtype = dtype
        self.parts = tuple(tensor._record for tensor in self._tensors)
        label = getattr(function, "__name__", type(function).__name__)
        self.name = f"{label}({', '.join(dict.fromkeys(tensor._name for tensor in self._tensors[:4]))})"

    def check_readable(self) -> None:
        for tensor in self._tensors:
            tensor._view.check_readable()

    def stored(self) -> tuple[Record, ...]:
        reason = f"{self.name} is computed, and has no stored bytes; use numpy()"
        return (Record(BYTE, (0,), encoding=_NotStored(reason, Record(BYTE, (0,)))),)

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        return self.values()[as_numpy_index(box)]

    def of(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> "Computed":
        """A computed tensor of the same shape and type, from another function and inputs."""
        return type(self)(function, inputs, self._framework, self._shape, self._dtype)

    def values(self) -> np.ndarray:
        """The whole result, in the storage dtype of its type."""
        return self._call(self._tensors, lambda value: value, self._shape)

    def _call(self, tensors: Sequence[LazyTensor], narrow: Callable[[Any], Any], shape: Shape) -> np.ndarray:
        """Call the function with `tensors` in place of the lazy inputs, and with `narrow` of each other input."""
        framework = get_framework(self._framework)
        items = wanted(((tensor._name, tensor) for tensor in tensors), framework)
        values = dict(zip(self._tensors, read(items, ties=False)))
        inputs = Rebuilder(
            lambda leaf: values.pop(leaf) if isinstance(leaf, LazyTensor) else narrow(framework.plain(leaf))
        )(self.inputs)
        try:
            result = self.function(*inputs)
        except Exception as error:
            error.add_note(f"while computing {self.name}")
            raise
        del inputs
        result = dense(result)
        if tuple(result.shape) != shape:
            raise ValueError(f"{self.name} gave the shape {tuple(result.shape)}, not {shape}; {self._about_shapes}")
        if (found := dtype_of(result).name) != self._dtype.name:
            raise TypeError(f"{self.name} gave {found}, not {self._dtype.name}; cast the result, or pass dtype=")
        return as_bits(result).astype(self._dtype.storage_dtype, copy=False)


class ComputedElementwise(Computed, Elementwise):
    """The result of a user's function that is given only the slice of each input that is read."""

    _about_shapes = "with elementwise=True, it must give the shape of the slices that it is given"

    def __init__(
        self, function: Callable[..., Any], inputs: tuple[Any, ...], framework: str, shape: Shape, dtype: DType
    ) -> None:
        Computed.__init__(self, function, inputs, framework, shape, dtype)
        Elementwise.__init__(self, [as_record(tensor._view) for tensor in self._tensors])
        kinds: Any = tensor_types()
        for own in (tuple(each.shape) for each in (*self._tensors, *find_all(self.inputs, kinds))):
            if len(own) > len(shape) or any(ours not in (1, theirs) for ours, theirs in zip(own[::-1], shape[::-1])):
                raise ValueError(
                    f"with elementwise=True, each input of {self.name} must broadcast to {shape}, and one is {own}"
                )

    def decode(self, box: Box, fetch: Fetch) -> np.ndarray:
        return Elementwise.decode(self, box, fetch)

    def compute(self, box: Box, arrays: list[np.ndarray]) -> np.ndarray:
        tensors = [
            LazyTensor(Record(part.dtype.native, array.shape, record_in_memory(as_bytes(array)).blob), self.name)
            for part, array in zip(self.parts, arrays)
        ]
        return self._call(tensors, partial(_slice_of, box), tuple(map(len, box)))


def _slice_of(box: Box, value: Any) -> Any:
    """The part of an array in memory that goes with a box of the result. Any other value stays as it is."""
    for axis, index in enumerate(broadcast_box(box, tuple(value.shape)) if is_tensor(value) else ()):
        is_slice = isinstance(index, range) and index.step > 0  # torch has no slices that run backward
        value = value[(slice(None),) * axis + (as_numpy_index([index])[0] if is_slice else np.array(index),)]
    return value


def defer(
    fn: Callable[..., Any],
    *inputs: Any,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    framework: str = "numpy",
    elementwise: bool = False,
) -> LazyTensor:
    """A lazy tensor whose values are `fn(*inputs)`, computed each time that it is read.

    Lazy tensors among the inputs, also within lists and dicts, reach `fn` as arrays of `framework` in memory of
    their own. `shape` and `dtype` default to the first input's, and the result is checked against them. `fn` may
    be called from any thread. The tensor can be pickled if `fn` can.

    `elementwise` promises that each element of the result depends only on those at its own position in the inputs.
    `fn` is then given the same slice of each tensor among them, lazy or not, so that no more is read than is asked for.
    """
    if not callable(fn):
        raise TypeError(f"defer takes a function and then its inputs, not a {type(fn).__name__}")
    get_framework(framework)
    first = inputs[0] if inputs else None
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if (shape is None or dtype is None) and not hasattr(first, "shape"):
        raise TypeError("the first input is not a tensor, so defer needs both shape= and dtype=")
    sizes = tuple(map(operator.index, first.shape if shape is None else shape))  # type: ignore[union-attr]
    if any(length < 0 for length in sizes):
        raise ValueError(f"{sizes} is not a shape")
    if dtype is not None:
        element = parse_dtype(dtype)
    else:
        element = first._record.dtype.native if isinstance(first, LazyTensor) else dtype_of(first)
    kind = ComputedElementwise if elementwise and any(True for _ in find_all(inputs, LazyTensor)) else Computed
    encoding = kind(fn, inputs, framework, sizes, element)
    return LazyTensor(Record(element, sizes, encoding=encoding), encoding.name)
