"""Writing unknown objects back as the calls that made them, for `keep_objects`. Nothing is imported or run here."""

import argparse
import collections
import datetime
import decimal
import pathlib
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from lazyckpt._base.warnings import warn
from lazyckpt._formats.containers.pickle.writer import Call, Global, Pickler
from lazyckpt._tree.values import Opaque, PickledCall
from lazyckpt._tree.walk import path_below

#: What the machine makes real values of, and torch's safe loader refuses or would get as another type.
_STANDARD = frozenset(
    {
        *(argparse.Namespace, SimpleNamespace, collections.defaultdict, collections.deque, frozenset, range, slice),
        *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone, decimal.Decimal),
    }
)
_PATHS = (pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath)


class ObjectPickler(Pickler):
    """`as_array(value)` gives the numpy array that a leaf of the caller's own is to be written as, or `None`."""

    is_for_safe_loader = False

    def __init__(self, reduce: Callable[[Any, str], Call | None], as_array: Callable[[Any], np.ndarray | None]) -> None:
        super().__init__(reduce)
        self._as_array = as_array

    def _object(self, value: Any, name: str) -> None:
        if type(value) is Opaque:
            self._opaque(value, name)
        elif type(value) in _PATHS:  # newer Pythons would name a private module, which older ones lack
            self._call(Call(f"pathlib.{type(value).__name__}", (str(value),)), name, value)
        elif type(value) in _STANDARD or isinstance(value, np.generic | np.dtype):
            if type(value) is collections.defaultdict and value.default_factory is None:
                warn(f"{name!r} is written as a defaultdict with no factory, since only a built-in type is kept as one")
            self._reduced(value, value.__reduce_ex__(4), name)  # an earlier protocol leaves out the fold of a time
        elif type(value) is set:  # its members may be frozen sets
            self._call(Call("builtins.set", (list(value),)), name, value)
        elif isinstance(value, type):
            self._global(value.__module__, value.__qualname__, name)
        elif (array := self._as_array(value)) is not None:
            self._reduced(value, array.__reduce__(), name)
        else:
            super()._object(value, name)

    def _opaque(self, value: Opaque, name: str) -> None:
        origin = value._origin
        if origin is None:
            raise TypeError(f"{name!r} is {value!r}, which cannot be written back as it was; leave it out")
        if not isinstance(origin, PickledCall):
            self._global(*origin, name)
            self._put(id(value), value)
            return
        self._make(value, origin.callee, value.args if origin.args is None else origin.args, name, origin.is_new)
        state = None if value.state is origin.state else value.state
        # Protocols 0 and 1 pass the items of a dict or list to the call.
        passed = set(map(id, origin.args or ()))
        listitems, dictitems = (
            None if id(items) in passed else items for items in (value._listitems, value._dictitems)
        )
        self._fill(state, listitems, dictitems and dictitems.items(), name)  # type: ignore[union-attr]

    def _reduced(self, value: Any, reduced: Any, name: str) -> None:
        """A value of the standard library or numpy, as its own `__reduce__` describes it."""
        callee, args = reduced[:2]
        state, listitems, dictitems = (*reduced[2:], None, None, None)[:3]
        is_new = callee.__name__ == "__newobj__"
        if is_new:
            callee, args = args[0], args[1:]
        self._make(value, Global(f"{callee.__module__}.{callee.__name__}"), args, name, is_new)
        self._fill(state, list(listitems or ()), list(dictitems or ()), name)

    def _make(self, value: Any, callee: Any, args: tuple[Any, ...], name: str, is_new: bool) -> None:
        if id(value) in self._open:
            raise TypeError(f"{name!r} is among the arguments that make it, so it cannot be written back")
        self._open.add(id(value))
        self._save(callee, name)
        self._tuple(args, name)
        if type(value) is Opaque and value._kwargs:
            self._save(value._kwargs, name)
            self._out += pickle.NEWOBJ_EX
        else:
            self._out += pickle.NEWOBJ if is_new else pickle.REDUCE
        self._put(id(value), value)
        self._open.remove(id(value))

    def _fill(self, state: Any, listitems: Any, dictitems: Any, name: str) -> None:
        if listitems:
            self._batch(((item, path_below(name, str(n))) for n, item in enumerate(listitems)), pickle.APPENDS)
        if dictitems:
            self._batch(((each, name) for pair in dictitems for each in pair), pickle.SETITEMS)
        if state is not None:
            self._save(state, name)
            self._out += pickle.BUILD

    def _global(self, module: str, qualified: str, name: str) -> None:
        """Protocol 2 names only what is at the top of a module, so a nested class is looked up with `getattr`."""
        if "\n" in module + qualified:
            raise TypeError(f"{name!r} names {module + '.' + qualified!r}, which is no class or function")
        first, *nested = qualified.split(".")
        made: Global | Call = Global(f"{module}.{first}")
        for attribute in nested:
            made = Call("builtins.getattr", (made, attribute))
        self._save(made, name)
