"""Data types of the standard library. Each is made here from checked arguments, never by the pickle's call."""

import argparse
import collections
import datetime
import itertools
import os
import pathlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

from lazyckpt._base.budget import Budget
from lazyckpt._formats.containers.pickle import prices
from lazyckpt._formats.containers.pickle.filling import ContainerFiller
from lazyckpt._index.records import Blob
from lazyckpt._storage.source import Source
from lazyckpt._tree.values import Opaque


class CallContext(Protocol):
    """The part of `Vocabulary` that constructors use. A protocol, since the module of that class imports this one."""

    source: Source
    budget: Budget
    filler: ContainerFiller

    def call(self, callee: Any, args: Any, kwargs: Any = None) -> Any: ...

    def hold(self, data: bytes | bytearray) -> Blob: ...


Constructor = Callable[..., Any]


def only(kinds: Any, *values: Any) -> None:
    if not all(map(isinstance, values, itertools.repeat(kinds))):
        raise TypeError


def items_of(context: CallContext, items: Any) -> list[Any]:
    only(list | tuple | set | frozenset, items)
    context.budget.spend(len(items))
    return list(items)


def bytes_of(context: CallContext, data: Any = b"", encoding: Any = None) -> bytes:
    """Bytes as each protocol spells them. Text with no encoding is a Python 2 string that happened to decode."""
    only(str | bytes | bytearray | list, data)
    if encoding not in (None, "latin1", "latin-1"):
        raise ValueError
    if type(data) is not bytes:
        context.budget.spend(len(data) // prices.COPIED_BYTES_PER_UNIT)
    return data.encode(encoding or "utf-8") if isinstance(data, str) else bytes(data)


def _bytearray(context: CallContext, *args: Any) -> bytearray:
    data = bytes_of(context, *args)
    context.budget.spend(len(data) // prices.COPIED_BYTES_PER_UNIT)
    return bytearray(data)


def _mapping(kind: Callable[[], dict[Any, Any]]) -> Constructor:
    def construct(context: CallContext, pairs: Any = ()) -> Any:
        if not (pairs := items_of(context, list(pairs.items()) if isinstance(pairs, dict) else pairs)):
            return kind()
        context.budget.spend(prices.ENTRY * len(pairs))
        only(list | tuple, *pairs)
        return context.filler.fill(kind(), [key for key, _ in pairs], [value for _, value in pairs])

    return construct


def _defaultdict(context: CallContext, factory: Any = None) -> Any:
    only(Opaque | None, factory)
    return collections.defaultdict(factory and _FACTORIES.get(factory.name))


def _deque(context: CallContext, items: Any = (), maxlen: Any = None) -> Any:
    context.budget.spend(prices.CALL)
    made = collections.deque(items := items_of(context, items), maxlen)
    context.filler.nest(made, items)
    return made


def _scalars(kind: Callable[..., Any], allowed: Any) -> Constructor:
    def construct(context: CallContext, *args: Any) -> Any:
        only(allowed, *args)
        if any(sys.getsizeof(value) > 1024 for value in args):
            raise ValueError
        return kind(*args)

    return construct


def _path(kind: Callable[..., Any]) -> Constructor:
    def construct(context: CallContext, *parts: Any) -> Any:
        only(str, *parts)
        context.budget.spend(prices.CALL + prices.ENTRY * len(parts))
        context.budget.spend(sum(map(len, parts)) // prices.SCANNED_BYTES_PER_UNIT)
        context.budget.spend(sum(part.count("/") + part.count("\\") for part in parts))
        return kind(*parts)

    return construct


def _moment(kind: Callable[..., Any]) -> Constructor:
    def construct(context: CallContext, packed: Any, *zone: Any) -> Any:
        only(datetime.timezone, *zone)
        made = kind(bytes_of(context, packed), *zone)
        made.replace()  # the packed form skips the range checks
        return made

    return construct


def _decimal(context: CallContext, text: Any) -> Any:
    import decimal

    only(str, text)
    if len(text) > 100:
        raise ValueError
    return decimal.Decimal(text)


def _reconstructor(context: CallContext, cls: Any, base: Any, value: Any) -> Any:
    """Make an instance as protocols 0 and 1 do."""
    made = context.call(cls, ())
    if type(made) is Opaque and isinstance(value, dict):
        made.dictitems = value
    elif type(made) is Opaque and type(value) is list:
        made.listitems = value
    elif value is not None:
        return context.call(cls, value if type(value) is tuple and type(made) is Opaque else (value,))
    return made


_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int, float, str, tuple, bool)}
_POSIX = os.name == "posix"

CONSTRUCTORS: dict[str, Constructor] = {
    "builtins.bytes": bytes_of,
    "builtins.bytearray": _bytearray,
    "builtins.complex": _scalars(complex, int | float),
    "builtins.range": _scalars(range, int),
    "builtins.xrange": _scalars(range, int),
    "builtins.slice": _scalars(slice, int | None),
    "builtins.list": lambda context, items=(): items_of(context, items),
    "builtins.tuple": lambda context, items=(): tuple(items_of(context, items)),
    "builtins.set": lambda context, items=(): context.filler.set_of(items_of(context, items), set),
    "builtins.frozenset": lambda context, items=(): context.filler.set_of(items_of(context, items), frozenset),
    "builtins.dict": _mapping(dict),
    "collections.OrderedDict": _mapping(collections.OrderedDict),
    "collections.Counter": _mapping(collections.Counter),
    "collections.defaultdict": _defaultdict,
    "collections.deque": _deque,
    "copyreg._reconstructor": _reconstructor,
    "argparse.Namespace": lambda context: argparse.Namespace(),
    "types.SimpleNamespace": lambda context: SimpleNamespace(),
    "datetime.date": _moment(datetime.date),
    "datetime.time": _moment(datetime.time),
    "datetime.datetime": _moment(datetime.datetime),
    "datetime.timedelta": _scalars(datetime.timedelta, int),
    "datetime.timezone": _scalars(datetime.timezone, datetime.timedelta | str),
    "decimal.Decimal": _decimal,
    "pathlib.PurePosixPath": _path(pathlib.PurePosixPath),
    "pathlib.PureWindowsPath": _path(pathlib.PureWindowsPath),
    "pathlib.PosixPath": _path(pathlib.PosixPath if _POSIX else pathlib.PurePosixPath),
    "pathlib.WindowsPath": _path(pathlib.PureWindowsPath if _POSIX else pathlib.WindowsPath),
}
