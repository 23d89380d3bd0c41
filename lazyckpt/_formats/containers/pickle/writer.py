"""Pickles of plain data, in the opcodes and globals that `torch.load(weights_only=True)` admits.

`pickle` itself would have to import torch in order to name its functions.
"""

import pickle
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from lazyckpt._tree.nodes import children, keyed_items
from lazyckpt._tree.torch_values import stand_in_for
from lazyckpt._tree.values import Opaque, TorchDevice, TorchSize, TorchValue
from lazyckpt._tree.walk import path_below

_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_NUMBERS_AND_NONE = frozenset({int, float, bool, type(None)})


class Global(NamedTuple):
    dotted: str


class Call(NamedTuple):
    callee: str
    args: tuple[Any, ...]


class Persistent(NamedTuple):
    identity: tuple[Any, ...]


class Pickler:
    """`reduce(value, name)` gives a `Call` for a leaf of the caller's own, or `None`."""

    is_for_safe_loader = True

    def __init__(self, reduce: Callable[[Any, str], Call | None]) -> None:
        self._reduce = reduce
        self._out = bytearray(pickle.PROTO + b"\2")
        self._slots = 0
        self._memo: dict[Any, tuple[int, Any]] = {}  # the value is kept, so that its id is not used again
        self._open: set[int] = set()

    def dumps(self, root: Any) -> bytes:
        try:
            self._save(root, "")
        except RecursionError:
            raise ValueError("the structure is nested too deeply for Python's recursion limit") from None
        return bytes(self._out + pickle.STOP)

    def _put(self, key: Any = None, value: Any = None) -> None:
        slot = self._slots
        self._slots += 1
        self._out += pickle.BINPUT + bytes([slot]) if slot < 256 else pickle.LONG_BINPUT + struct.pack("<I", slot)
        if key is not None:
            self._memo[key] = slot, value

    def _get(self, key: Any) -> bool:
        if key not in self._memo:
            return False
        slot = self._memo[key][0]
        self._out += pickle.BINGET + bytes([slot]) if slot < 256 else pickle.LONG_BINGET + struct.pack("<I", slot)
        return True

    def _save(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind in _NUMBERS_AND_NONE:
            opcodes = pickle.dumps(value, 2)[2:-1]  # without PROTO and STOP
            if opcodes.startswith(pickle.LONG4):
                raise TypeError(f"{name!r} is an integer too large for torch's safe loader; leave it out")
            self._out += opcodes
        elif kind is str:
            if not self._get(value):
                encoded = value.encode("utf-8", "surrogatepass")
                self._out += pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
                self._put(value)
        elif kind is Global:
            if not self._get(value):
                module, _, attribute = value.dotted.rpartition(".")
                self._out += pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
                self._put(value)
        elif kind is Call:
            self._call(value, name)
        elif kind is Persistent:
            self._tuple(value.identity, name)
            self._out += pickle.BINPERSID
        elif not self._get(id(value)):
            self._object(value, name)

    def _call(self, call: Call, name: str, value: Any = None) -> None:
        self._save(Global(call.callee), name)
        self._tuple(call.args, name)
        self._out += pickle.REDUCE
        self._put(None if value is None else id(value), value)

    def _tuple(self, items: tuple[Any, ...], name: str, value: Any = None) -> None:
        if len(items) > 3:
            self._out += pickle.MARK
        for position, item in enumerate(items):
            self._save(item, name if value is None or type(item) is int else _below(name, position, item))
        self._out += pickle.TUPLE if len(items) > 3 else _TUPLES[len(items)]
        if items:
            self._put(None if value is None else id(value), value)

    def _object(self, value: Any, name: str) -> None:
        if type(value) is not list and keyed_items(value) is not None and not isinstance(value, Counter):
            self._mapping(value, name)
            return
        if isinstance(value, list | deque):
            self._out += pickle.EMPTY_LIST
            self._put(id(value), value)
            self._batch(((item, _below(name, n, item)) for n, item in enumerate(value)), pickle.APPENDS)
            return
        if id(value) in self._open:
            raise TypeError(f"{name!r} is a {type(value).__name__} that holds itself, which torch cannot load safely")
        self._open.add(id(value))
        made = self._reduce(value, name) or _plain(value, name)
        if type(made) is Call:
            self._call(made, name, value)
        elif type(made) is tuple:
            self._tuple(made, name, value)
        else:
            self._save(made, name)
        self._open.remove(id(value))

    def _mapping(self, value: Any, name: str) -> None:
        if isinstance(value, OrderedDict):
            self._call(Call("collections.OrderedDict", ()), name, value)
        else:
            self._out += pickle.EMPTY_DICT
            self._put(id(value), value)
        keys = keyed_items(value) or {}
        if self.is_for_safe_loader and any(isinstance(key, frozenset) for key in keys):
            raise TypeError(f"{name!r} has a frozenset for a key, which torch cannot load safely")
        pairs = ((key, item, _below(name, label, item)) for key, (label, item) in zip(keys, children(value) or ()))
        self._batch(((each, below) for key, item, below in pairs for each in (key, item)), pickle.SETITEMS)
        if isinstance(value, OrderedDict) and vars(value):  # a state dict's `_metadata`
            self._save(vars(value), name)
            self._out += pickle.BUILD

    def _batch(self, items: Iterable[tuple[Any, str]], opcode: bytes) -> None:
        self._out += pickle.MARK
        for item, name in items:
            self._save(item, name)
        self._out += opcode


class TrialPickler(Pickler):
    """Finds out which values can be pickled. A part that several share is checked once."""

    def __init__(self) -> None:
        super().__init__(lambda value, name: None)
        self._refused: dict[int, Any] = {}

    def admits(self, value: Any) -> bool:
        try:
            self._save(value, "")
            return True
        except (TypeError, ValueError, RecursionError):
            return False
        finally:
            self._out.clear()
            self._open.clear()

    def _object(self, value: Any, name: str) -> None:
        if id(value) in self._refused:
            raise TypeError
        self._refused[id(value)] = value
        try:
            super()._object(value, name)
        except BaseException:
            self._memo.pop(id(value), None)
            raise
        del self._refused[id(value)]


def _below(name: str, label: object, item: Any) -> str:
    """An item's path, where an error may need it."""
    return name if type(item) in (float, str, bool, type(None)) else path_below(name, str(label))


def _plain(value: Any, name: str) -> Any:
    """A leaf in the terms that the pickler writes."""
    value = stand_in_for(value)
    if isinstance(value, TorchDevice):
        kind, _, number = str.__str__(value).partition(":")
        return Call("torch.device", (kind, int(number)) if number else (kind,))
    if isinstance(value, TorchValue):
        dotted = "torch." + str.__str__(value)
        is_layout = value.startswith(("strided", "sparse_", "jagged", "_mkldnn"))
        return Call("torch.serialization._get_layout", (dotted,)) if is_layout else Global(dotted)
    if isinstance(value, TorchSize):
        return Call("torch.Size", (tuple(value),))
    if isinstance(value, np.generic) and value.dtype.kind not in "mM" and type(value.item()) is not type(value):
        return value.item()
    if isinstance(value, bytes | bytearray):
        encoded = Call("_codecs.encode", (value.decode("latin1"), "latin1"))
        return encoded if isinstance(value, bytes) else Call("__builtin__.bytearray", (encoded,))
    if isinstance(value, complex):
        return Call("__builtin__.complex", (value.real, value.imag))
    if isinstance(value, set | frozenset) and not any(isinstance(member, frozenset) for member in value):
        return Call("__builtin__.set", (list(value),))
    if isinstance(value, Counter):
        return Call("collections.Counter", (dict(value),))
    if isinstance(value, str):
        return str.__str__(value)
    for base in (tuple, int, float):
        if isinstance(value, base):
            return base(value)  # type: ignore[arg-type]
    what = repr(value) if isinstance(value, Opaque) else f"of type {type(value).__name__}"
    raise TypeError(f"{name!r} is {what}, which torch.load(weights_only=True) cannot load; convert it or leave it out")
