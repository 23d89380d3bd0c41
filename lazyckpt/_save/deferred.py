"""The results of `defer` in a save, which may depend on arrays and variables that the program goes on changing."""

import copy
import dis
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from msgspec.structs import replace

from lazyckpt._engine.memory import as_bytes, empty
from lazyckpt._frameworks.bits import record_in_memory
from lazyckpt._index.records import Encoding, Record
from lazyckpt._tensor.defer import Computed
from lazyckpt._tensor.tensor import LazyTensor, record_of, view_of
from lazyckpt._tree.copying import Rebuilder
from lazyckpt._tree.nodes import SCALARS, is_tensor, is_torch_tensor, tensor_types
from lazyckpt._tree.walk import find_all

#: Packages whose functions, classes and types hold none of the program's values.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "ml_dtypes", "scipy", "torch", "jax", "jaxlib", "lazyckpt"}
_WITHOUT_VALUES = (
    np.dtype,
    np.ufunc,
    np.number,
    np.bool_,
    range,
    slice,
    logging.Logger,
    threading.Event,
    threading.Semaphore,
    threading.Barrier,
    type(threading.Lock()),
    type(threading.RLock()),
)


def arrays_behind(tensor: LazyTensor) -> Iterator[Any]:
    """The arrays in memory that a lazy tensor is computed from: inputs, and those that its functions refer to."""
    for computed in _computed_in(record_of(tensor)):
        function, held = computed.function, [computed.inputs]
        while isinstance(function, partial):
            held += function.args, function.keywords
            function = function.func
        if isinstance(function, FunctionType):
            held += function.__defaults__, function.__kwdefaults__, _globals_of(function), _closure_of(function)
        kinds: Any = tensor_types()
        yield from (each for each in find_all(held, kinds) if not isinstance(each, LazyTensor))


def _computed_in(record: Record) -> Iterator[Computed]:
    seen, waiting = set(), [record.encoding]
    while waiting:
        if (encoding := waiting.pop()) is not None and id(encoding) not in seen:
            seen.add(id(encoding))
            waiting += (part.encoding for part in encoding.parts)
            if isinstance(encoding, Computed):
                yield encoding


class _MayChange(Exception):
    """A function depends on something that cannot be copied."""


class Freezer:
    """Gives lazy tensors whose values are those that the originals have at present.

    A `defer` stays lazy if all that it depends on can be copied. Any other is computed at once.
    """

    def __init__(self, copy_array: Callable[[Any], Any]) -> None:
        self._copy_array = copy_array
        self._done: dict[Encoding, Record] = {}
        self._entered: set[FunctionType] = set()
        #: The lazy tensors that the results read.
        self.read: list[LazyTensor] = []

    def __call__(self, tensor: LazyTensor) -> LazyTensor:
        old = record_of(tensor)
        if (new := self._record(old)) is not old:
            view = replace(view_of(tensor), record=new)
            tensor = LazyTensor(new, view.name, view)
        self.read.append(tensor)
        return tensor

    def _record(self, record: Record) -> Record:
        if (encoding := record.encoding) is None:
            return record
        if encoding not in self._done:
            is_computed = isinstance(encoding, Computed)
            self._done[encoding] = self._computed(record, encoding) if is_computed else self._outer(record, encoding)
        done = self._done[encoding]
        return record if done.encoding is encoding else replace(record, blob=done.blob, encoding=done.encoding)

    def _outer(self, record: Record, encoding: Encoding) -> Record:
        """Freeze the parts of a record that is made of others, such as a concatenation."""
        parts = {id(part): self._record(part) for part in encoding.parts}
        if all(id(new) == old for old, new in parts.items()):
            return record
        return replace(record, encoding=copy.deepcopy(encoding, parts))

    def _computed(self, record: Record, computed: Any) -> Record:
        with suppress(_MayChange):
            function, inputs = self._value(computed.function), Rebuilder(self._value, keys=True)(computed.inputs)
            return replace(record, encoding=computed.of(function, inputs))
        values = empty(record.shape, record.dtype.stored)
        np.copyto(values, computed.values())  # which may be one of the program's own arrays
        return replace(record, blob=record_in_memory(as_bytes(values)).blob, encoding=None)

    def _value(self, value: Any) -> Any:
        """A copy, or the value itself if it never changes. A list is refused, since the function may add to it."""
        if _is_constant(value):
            return value
        if isinstance(value, LazyTensor):
            return self(value)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return self._copy_array(value)
        if is_torch_tensor(value) and value.is_cpu and type(value).__name__ in ("Tensor", "Parameter"):
            return self._copy_array(value)
        if type(value) is tuple:
            return tuple(map(self._value, value))
        if type(value) is partial:
            return partial(self._value(value.func), *self._value(value.args), **self._values(value.keywords))
        if isinstance(value, FunctionType) and value not in self._entered:
            self._entered.add(value)
            try:
                return self._function(value)
            finally:
                self._entered.remove(value)
        raise _MayChange

    def _values(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._value(value) for name, value in values.items()}

    def _function(self, function: FunctionType) -> FunctionType:
        """The function with variables of its own, or itself if it has none, so that it still pickles."""
        code, outer, cells = function.__code__, _globals_of(function), _closure_of(function)
        assigned = _names_in(code, "STORE_DEREF") & {*code.co_freevars} or _names_in(code, "STORE_GLOBAL")
        if assigned or len(cells) < len(code.co_freevars):
            raise _MayChange
        defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
        has_variables = cells or not all(map(_is_library_code, outer.values()))
        if not has_variables and all(map(_is_constant, (*defaults, *keywords.values()))):
            return function
        closure = tuple(map(CellType, self._values(cells).values()))
        new = FunctionType(code, function.__globals__ | self._values(outer), None, self._value(defaults), closure)
        new.__kwdefaults__ = self._values(keywords)
        return new


def _is_constant(value: Any) -> bool:
    if type(value) in SCALARS or isinstance(value, _WITHOUT_VALUES):
        return True
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype") or _is_library_code(value)


def _is_library_code(value: Any) -> bool:
    """Whether the value is one of the libraries' modules, or a function or class that such a module has by name."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    if is_tensor(value) or not callable(value):
        return False
    module, name = str(getattr(value, "__module__", "")), str(getattr(value, "__name__", ""))
    return module.partition(".")[0] in _LIBRARIES and getattr(sys.modules.get(module), name, None) is value


def _globals_of(function: FunctionType) -> dict[str, Any]:
    names = _names_in(function.__code__, "LOAD_GLOBAL") & function.__globals__.keys()
    return {name: function.__globals__[name] for name in names}


def _closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    return values


def _names_in(code: CodeType, operation: str) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == operation}
    return names.union(*(_names_in(inner, operation) for inner in code.co_consts if isinstance(inner, CodeType)))
