"""A tensor that has not been read."""

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lazyckpt._api.read_ahead import ReadAhead, ResultKind
from lazyckpt._engine import single
from lazyckpt._errors import blame
from lazyckpt._frameworks.base import Framework, carry_out
from lazyckpt._frameworks.table import get_framework, torch_module
from lazyckpt._index.dtypes import DType, parse_dtype
from lazyckpt._index.records import Record, Shape
from lazyckpt._index.view import View
from lazyckpt._limits import Limits
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.nodes import TensorLeaf
from lazyckpt._tree.values import TorchValue


class LazyTensor(TensorLeaf):
    """A tensor, or a slice of one, in a checkpoint. Only `numpy`, `torch` and `raw` read anything."""

    __slots__ = ("_name", "_read_ahead", "_record", "_slice", "shape")

    shape: Shape

    def __init__(
        self, record: Record, name: str, view: View | None = None, read_ahead: ReadAhead | None = None
    ) -> None:
        self._record = record
        self._name = name
        self._slice = view
        self._read_ahead = read_ahead  # only a whole tensor of a remote checkpoint has one
        self.shape = record.shape if view is None else view.shape

    @property
    def _view(self) -> View:
        return self._slice or View.whole(self._record, self._name)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self._record.dtype.itemsize

    @property
    def dtype(self) -> np.dtype:
        """The type of the array that `numpy()` returns."""
        return self._record.dtype.numpy

    @property
    def torch_dtype(self) -> str | None:
        """torch's name for the type that `torch()` returns, such as "bfloat16"; `None` if it has none."""
        record = self._record
        if record.quantized:
            return TorchValue(record.stored_as)
        return TorchValue(record.dtype.name) if record.dtype.in_torch else None

    @property
    def stored_as(self) -> str:
        """The element type in the file."""
        return self._record.stored_as

    @property
    def stored_nbytes(self) -> int:
        """Its size in the file, before any compression of the container."""
        return single.stored_size(self._view)

    @property
    def saved_device(self) -> str:
        return self._record.device

    @property
    def requires_grad(self) -> bool:
        return self._record.requires_grad

    @property
    def is_meta(self) -> bool:
        """Whether it was saved with a shape and no values."""
        return self._record.is_meta

    @property
    def attributes(self) -> Any:
        """The Python attributes that were saved with the tensor, usually as a dict."""
        name = f"{self._name}.attributes"
        saved = self._record.attributes or {}

        def lazy(leaf: Any) -> Any:
            return LazyTensor(leaf, name) if isinstance(leaf, Record) else leaf

        with blame(self._record.file, self._name):
            return Rebuilder(lazy, keys=True, limits=Limits(max_depth=None))(saved)

    def __getitem__(self, key: Any) -> "LazyTensor":
        return LazyTensor(self._record, self._name, self._view.index(key))

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        """For torch's `DataLoader`, to which a lazy tensor is a dataset of rows: a batch, from one plan."""
        return list(self[rows].torch())

    @property
    def T(self) -> "LazyTensor":
        return LazyTensor(self._record, self._name, self._view.transposed())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __iter__(self) -> Iterator["LazyTensor"]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        if self.numel() != 1:
            raise ValueError("the truth of a tensor that has not exactly one element is ambiguous")
        return bool(self.numpy())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | complex):
            raise TypeError("a LazyTensor has no operators; compare its numpy() or torch()")
        return self is other or NotImplemented

    __hash__ = object.__hash__

    def numpy(self, *, copy: bool = False) -> np.ndarray:
        """The values: a read-only view of the mapped file where the bytes allow, else an array of their own."""
        array = None if copy else single.mapped(self._view)
        if array is None:
            return read_one(self, get_framework("numpy"))
        array = array.view(self.dtype)
        array.flags.writeable = False
        return array

    def torch(self, device: Any = None, dtype: Any = None, *, copy: bool = True) -> Any:
        """The values as a `torch.Tensor`. With `copy=False` it is a private map of the file, if it can be."""
        framework = get_framework("torch", device)
        target = None if dtype is None else parse_dtype(dtype)
        as_saved = target is None or target.name == self._record.dtype.name
        if not copy and as_saved and (device is None or str(device) == "cpu"):
            tensor = torch_module().map_privately(self._view)
            if tensor is not None:
                return tensor
        return read_one(self, framework, None if as_saved and not self._record.encoding else target)

    def raw(self) -> memoryview:
        """The stored bytes of its elements, in C order and in the file's byte order."""
        return single.raw(self._view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = self.numpy(copy=bool(copy))
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack__(self, **options: Any) -> Any:
        element = self._record.dtype
        if element.in_ml_dtypes and importlib.util.find_spec("torch"):  # numpy cannot export these
            return self.torch(dtype=element.name).__dlpack__(**options)
        return self.numpy(copy=True).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = Rebuilder(lambda leaf: leaf.torch() if isinstance(leaf, LazyTensor) else leaf)((args, kwargs))
        return function(*args, **(kwargs or {}))

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTensor, (self._record, self._name, self._slice)

    def __repr__(self) -> str:
        return f"LazyTensor({self._name!r}, shape={self.shape}, dtype={self.stored_as})"


def record_of(tensor: LazyTensor) -> Record:
    """The record that the tensor is all or a part of."""
    return tensor._record


def view_of(tensor: LazyTensor) -> View:
    """Which elements of which record it is, and its name."""
    return tensor._view


def read_one(tensor: LazyTensor, framework: Framework, dtype: DType | None = None) -> Any:
    view = tensor._slice or View.whole(tensor._record, tensor._name)  # `_view`, without the cost of a call
    if tensor._read_ahead is not None:
        result, view = tensor._read_ahead.take(view, ResultKind(framework, dtype))
        if result is not None:
            return result
    if dtype is None and (result := framework.read_quickly(view)) is not None:
        return result
    view.check_readable()
    with blame(view.record.file, view.name):
        order = framework.placing(view.name).order(view, dtype)
    return carry_out([order])[0]
