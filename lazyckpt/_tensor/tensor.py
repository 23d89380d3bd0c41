"""A tensor that has not been read."""

import builtins
import importlib.util
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from lazyckpt._base.errors import blame
from lazyckpt._base.limits import Limits
from lazyckpt._engine import fast_paths, stored
from lazyckpt._frameworks.base import Framework, execute
from lazyckpt._frameworks.registry import get_framework, torch_module
from lazyckpt._index import axes
from lazyckpt._index.dtypes import DType, parse_dtype
from lazyckpt._index.records import Record, Shape
from lazyckpt._index.view import View
from lazyckpt._tensor.read_ahead import ReadAhead, ResultKind
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.nodes import TensorLeaf
from lazyckpt._tree.values import TorchValue

if TYPE_CHECKING:
    from torch import Tensor

#: numpy's functions that ask an array for its shape or type alone.
_NUMPY_QUESTIONS = (np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj)


class _OnClassOnly:
    """A method that instances seem to lack.

    numpy looks for `__array_function__` on the class. Dask looks on the instance, and would take it for an array.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if instance is not None:
            raise AttributeError(self._function.__name__)
        return self._function


class LazyTensor(TensorLeaf):
    """A tensor, or a slice of one, in a checkpoint.

    A method that gives a `LazyTensor` reads nothing. Those that share a name with torch's work as torch's do.
    """

    __slots__ = ("_name", "_read_ahead", "_record", "_slice", "shape")

    shape: Shape

    def __init__(
        self, record: Record, name: str | None = None, view: View | None = None, read_ahead: ReadAhead | None = None
    ) -> None:
        if name is None:  # torch's optimizers take it for a list, and call its class with its items
            raise TypeError(
                "a LazyTensor cannot be made from items, as an optimizer's load_state_dict tries to; "
                'read the state first, with lazyckpt.materialize(state, "torch")'
            )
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

    def dim(self) -> int:
        return len(self.shape)

    @overload
    def size(self, dim: None = None) -> Shape: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Shape | int:
        return self.shape if dim is None else self.shape[axes.axis_of(self._view, dim)]

    def element_size(self) -> int:
        return self._record.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self._record.dtype.is_float or self._record.dtype.name == "float4_e2m1fn_x2"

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
        """The size in the file, before any compression of the container."""
        return stored.stored_size(self._view)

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
        if key is ...:  # loaders write this for all of a tensor, which may then be read ahead
            return LazyTensor(self._record, self._name, self._slice, self._read_ahead)
        return LazyTensor(self._record, self._name, self._view.index(key))

    def __getitems__(self, rows: Sequence[int]) -> "list[Tensor]":
        """For torch's `DataLoader`, to which a lazy tensor is a dataset of rows: a batch, from one plan."""
        return list(self[rows].torch())

    @property
    def T(self) -> "LazyTensor":
        return LazyTensor(self._record, self._name, self._view.transposed())

    def t(self) -> "LazyTensor":
        if self.ndim > 2:
            raise ValueError(f"t() is for up to 2 axes, and {self._name!r} has {self.ndim}; use transpose or permute")
        return self.T

    def permute(self, *order: int | Sequence[int], dims: Sequence[int] = ()) -> "LazyTensor":
        return _lazy(axes.permute(self._view, axes.integers(order or [dims])))

    def transpose(self, dim0: int, dim1: int) -> "LazyTensor":
        """Swaps two axes, as in torch. `permute` does what numpy's `transpose` does."""
        return _lazy(axes.transpose(self._view, dim0, dim1))

    def narrow(self, dim: int, start: int, length: int) -> "LazyTensor":
        return _lazy(axes.narrow(self._view, dim, start, length))

    def select(self, dim: int, index: int) -> "LazyTensor":
        return _lazy(axes.along(self._view, axes.axis_of(self._view, dim), operator.index(index)))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["LazyTensor", ...]:
        return tuple(map(_lazy, axes.chunk(self._view, chunks, dim)))

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple["LazyTensor", ...]:
        return tuple(map(_lazy, axes.split(self._view, split_size, dim)))

    def unbind(self, dim: int = 0) -> tuple["LazyTensor", ...]:
        return tuple(self.select(dim, index) for index in range(self.size(dim)))

    def squeeze(self, dim: int | Sequence[int] | None = None, *more: int) -> "LazyTensor":
        return _lazy(axes.squeeze(self._view, None if dim is None else axes.integers([dim, *more])))

    def unsqueeze(self, dim: int) -> "LazyTensor":
        return _lazy(axes.unsqueeze(self._view, dim))

    def reshape(self, *sizes: int | Sequence[int], shape: Sequence[int] = ()) -> "LazyTensor":
        return _lazy(axes.reshape(self._view, axes.integers(sizes or [shape])))

    def view(self, *sizes: int | Sequence[int]) -> "LazyTensor":
        """The same as `reshape`: results have memory of their own, so any layout will do."""
        try:
            shape = axes.integers(sizes)
        except TypeError:
            raise TypeError("view takes a shape; to see the bits as another type, call .torch() first") from None
        return self.reshape(shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "LazyTensor":
        return _lazy(axes.flatten(self._view, start_dim, end_dim))

    def astype(self, dtype: Any) -> "LazyTensor":
        """The tensor in another type. It is cast as it is read, to the values that torch would give."""
        return _lazy(axes.astype(self._view, parse_dtype(dtype)))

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
        """Whether two lazy tensors have the same shape and values. NaN equals NaN. It reads in bounded memory."""
        if isinstance(other, int | builtins.float | complex):
            raise TypeError("a LazyTensor has no operators; compare its numpy() or torch()")
        if not isinstance(other, LazyTensor):
            return NotImplemented
        from lazyckpt._engine.comparison import are_equal

        return are_equal([(self._view, other._view)])

    # As in torch, each object is a key of its own. So a dict or a set never calls `__eq__`.
    __hash__ = object.__hash__

    def numpy(self, *, copy: bool = True) -> np.ndarray:
        """The values as a numpy array. With `copy=False` it is a read-only map of the file, if it can be."""
        array = None if copy else fast_paths.mapped(self._view)
        if array is None:
            return read_one(self, get_framework("numpy"))
        array = array.view(self.dtype)
        array.flags.writeable = False
        return array

    def torch(self, device: Any = None, dtype: Any = None, *, copy: bool = True) -> "Tensor":
        """The values as a `torch.Tensor`. With `copy=False` it is a private map of the file, if it can be."""
        framework = get_framework("torch", device)
        if dtype is None and copy:
            return read_one(self, framework)
        target = None if dtype is None else parse_dtype(dtype)
        as_saved = target is None or target.name == self._record.dtype.name
        if not copy and as_saved and (device is None or str(device) == "cpu"):
            tensor = torch_module().map_privately(self._view)
            if tensor is not None:
                return tensor
        return read_one(self, framework, None if as_saved and not self._record.encoding else target)

    def to(self, *args: Any, **kwargs: Any) -> "Tensor":
        """Reads now, straight to the device and the type. The arguments are those of `torch.Tensor.to`."""
        probe = _blank(self, ())
        if probe is self:
            return self.torch().to(*args, **kwargs)
        layout = kwargs.pop("memory_format", None)
        probe = probe.to(*args, **kwargs)  # so torch itself says what the arguments mean
        tensor = self.torch(None if probe.is_cpu else probe.device, probe.dtype)
        return tensor if layout is None else tensor.to(memory_format=layout)

    def cpu(self, **options: Any) -> "Tensor":
        return self.to("cpu", **options)

    def cuda(self, device: Any = None, non_blocking: bool = False, **options: Any) -> "Tensor":
        return self.to(torch_module().parse_device("cuda" if device is None else device), **options)

    def float(self) -> "Tensor":
        return self.torch(dtype="float32")

    def half(self) -> "Tensor":
        return self.torch(dtype="float16")

    def bfloat16(self) -> "Tensor":
        return self.torch(dtype="bfloat16")

    def item(self) -> builtins.float | int | bool | complex:
        if self.numel() != 1:
            raise ValueError(f"item() is for a tensor of one element, and {self._name!r} has the shape {self.shape}")
        return self.reshape(()).tolist()

    def tolist(self) -> Any:
        """The values as nested lists of Python's numbers, or as one number if it has no axes."""
        element = self._record.dtype
        if element.is_packed:  # numpy holds their bits, not their numbers
            return self.torch().tolist()
        values = self.numpy()
        return (values.astype(np.float32) if element.in_ml_dtypes else values).tolist()

    def raw(self) -> memoryview:
        """The stored bytes of its elements, in C order and in the file's byte order."""
        return stored.raw(self._view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = self.numpy(copy=copy is not False)
        return array if dtype is None else array.astype(dtype, copy=False)

    @_OnClassOnly
    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        """numpy's functions get arrays. They would else call the methods here, and mean numpy's by them."""

        def array(leaf: Any) -> Any:
            if not isinstance(leaf, LazyTensor):
                return leaf
            return (
                np.broadcast_to(np.empty((), leaf.dtype), leaf.shape) if function in _NUMPY_QUESTIONS else leaf.numpy()
            )

        args, kwargs = Rebuilder(array)((args, kwargs))
        # Without `__wrapped__`, a lazy tensor in a container that is not rebuilt would lead back here for ever.
        return getattr(function, "__wrapped__", function)(*args, **kwargs)

    def __dlpack__(self, **options: Any) -> Any:
        element = self._record.dtype
        if element.in_ml_dtypes and importlib.util.find_spec("torch"):  # numpy cannot export these
            return self.torch(dtype=element.name).__dlpack__(**options)
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from lazyckpt._frameworks.torch.calls import with_blanks

        args, kwargs = with_blanks(function, args, kwargs, _blank)
        args, kwargs = Rebuilder(lambda leaf: leaf.torch() if isinstance(leaf, LazyTensor) else leaf)((args, kwargs))
        return function(*args, **kwargs)

    if not TYPE_CHECKING:  # a type checker would take any name for a valid one

        def __getattr__(self, name):
            message = f"a LazyTensor has no attribute {name!r}"
            if hasattr(LazyTensor, name):  # a property has failed, and Python has dropped its error
                return object.__getattribute__(self, name)
            torch = sys.modules.get("torch")
            if not name.startswith("_") and (torch is None or hasattr(torch.Tensor, name) or hasattr(np.ndarray, name)):
                message += "; call .torch() or .numpy() first, to read it"
            raise AttributeError(message, name=name, obj=self)

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTensor, (self._record, self._name, self._slice)

    def __repr__(self) -> str:
        return f"LazyTensor({self._name!r}, shape={self.shape}, dtype={self.stored_as})"


def _lazy(view: View) -> LazyTensor:
    return LazyTensor(view.record, view.name, view)


def _blank(value: Any, shape: Shape | None = None) -> Any:
    """For a lazy tensor that torch would hold as a dense one, a tensor of its type and shape. Else the value."""
    if not isinstance(value, LazyTensor):
        return value
    torch_module()
    from lazyckpt._frameworks.torch.calls import blank_like

    blank = blank_like(value._record, value.shape if shape is None else shape)
    return value if blank is None else blank


def record_of(tensor: LazyTensor) -> Record:
    """The record that the tensor is all or a part of."""
    return tensor._record


def view_of(tensor: LazyTensor) -> View:
    """The tensor's view: its record, the selected elements and its name."""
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
        task = framework.placing(view.name).read_task([view], dtype)
    return execute([task])[0][0]
