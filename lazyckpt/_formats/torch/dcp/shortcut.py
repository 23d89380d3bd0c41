"""Reads the three small objects that the metadata has for every piece with one pattern, not opcode by opcode.

It makes the same values as the pickle machine, and fills the memo slots that the pickle may fetch. Whatever it does
not recognise, such as the first object of each class or one that a frame cuts in two, is left to the machine.
"""

import math
import re
from bisect import bisect_left
from functools import cache, cached_property
from typing import Any

from lazyckpt._formats.containers.pickle.filling import SALT
from lazyckpt._formats.containers.pickle.shortcut import Execute, fetched_slots
from lazyckpt._tree.values import Opaque, TorchSize

_WORTH_IT = 1 << 16  # a shorter pickle is read in the time that the pattern takes to compile
_PACKAGE = "torch.distributed.checkpoint"
_CLASSES = ("metadata.ChunkStorageMetadata", "metadata.MetadataIndex", "filesystem._StorageInfo")

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a\x05.....|\x8a\x06......)"
_TUPLE = rb"(?:%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,64}t)" % ((_INT,) * 4)
_SIZE = _GET + _TUPLE + rb"\x94\x85\x94R\x94"


@cache
def _pattern() -> re.Pattern[bytes]:
    """An instance, and the two to four fields of its state. Each field is a name from the memo and a value."""
    text = rb"\x8c(?:%b)\x94" % b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(256))
    field = b"(%b(?:%b))" % (_GET, b"|".join((_INT, _SIZE, _GET, b"N", text)))
    return re.compile(rb"(%b)\)\x81\x94\}\x94\(%b%b%b?%b?ub" % (_GET, field, field, field, field), re.DOTALL)


class _Unusual(Exception):
    """The memo holds something other than what torch would have put there."""


class PieceShortcut:
    triggers = frozenset(f"{_PACKAGE}.{name}" for name in _CLASSES)

    def __init__(self, data: bytes) -> None:
        self._data = data
        #: The machine's memo, which the caller must set.
        self.memo: dict[int, Any] = {}
        #: By their opcodes: the names of classes; and each field's name, its value, and what it adds to the memo.
        self._classes: dict[bytes, str] = {}
        self._fields: dict[bytes, tuple[str, Any, tuple[Any, ...]]] = {}

    def forget(self) -> None:
        self._classes.clear()
        self._fields.clear()

    @cached_property
    def _fetched(self) -> list[float]:
        return fetched_slots(self._data)

    def run(self, start: int, stack: list[Any], puts: int, execute: Execute) -> tuple[int, int]:
        """Takes as many objects as follow one another. Gives the position after them, and the new count of slots."""
        data, classes, fields = self._data, self._classes, self._fields
        if len(data) < _WORTH_IT:
            return start, puts
        match, fetched = _pattern().match, -math.inf
        while found := match(data, start):
            callee, first, second, third, fourth = found.groups()
            state: dict[str, Any] = {}
            try:
                made = Opaque(classes.get(callee) or self._class(callee), (), state)
                kept = [made, state]
                for opcodes in (first, second, third, fourth):
                    if opcodes:
                        name, state[name], more = fields.get(opcodes) or self._field(opcodes)
                        kept += more
            except (_Unusual, UnicodeDecodeError):
                break
            if fetched < puts:
                fetched = self._fetched[bisect_left(self._fetched, puts)]
            if fetched < puts + len(kept):
                self.memo.update(enumerate(kept, puts + SALT))
            stack.append(made)
            start, puts = found.end(), puts + len(kept)
        return start, puts

    def _get(self, opcodes: bytes) -> tuple[Any, bytes]:
        """The value that the first opcode fetches from the memo, and the remaining opcodes."""
        end = 2 if opcodes[0] == ord("h") else 5
        return self.memo.get(int.from_bytes(opcodes[1:end], "little") + SALT), opcodes[end:]

    def _class(self, opcodes: bytes) -> str:
        callee, _ = self._get(opcodes)
        if not _is_class(callee) or callee.name not in self.triggers:
            raise _Unusual
        return self._classes.setdefault(opcodes, callee.name)

    def _field(self, opcodes: bytes) -> tuple[str, Any, tuple[Any, ...]]:
        name, rest = self._get(opcodes)
        if type(name) is not str or len(name) > 64:
            raise _Unusual
        return self._fields.setdefault(opcodes, (name, *self._value(rest)))

    def _value(self, opcodes: bytes) -> tuple[Any, tuple[Any, ...]]:
        if opcodes == b"N":
            return None, ()
        if opcodes[0] == 0x8C:  # SHORT_BINUNICODE
            text = opcodes[2:-1].decode()
            return text, (text,)
        if opcodes[0] not in b"hj":
            return _integer(opcodes), ()
        fetched, rest = self._get(opcodes)
        if not rest and type(fetched) in (str, TorchSize):
            return fetched, ()
        if not rest or not _is_class(fetched) or fetched.name != "torch.Size":
            raise _Unusual
        lengths = tuple(map(_integer, re.findall(_INT, rest, re.DOTALL)))
        size = TorchSize(lengths)
        return size, (lengths, (lengths,), size)


def _is_class(value: Any) -> bool:
    return type(value) is Opaque and not value._called


def _integer(opcode: bytes) -> int:
    return int.from_bytes(opcode[2 if opcode[0] == 0x8A else 1 :], "little", signed=opcode[0] not in b"KM")
