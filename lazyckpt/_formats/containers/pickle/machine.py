"""A pickle machine for protocols 0 to 5 that imports nothing and calls nothing.

The machine knows the opcodes and the plain containers. The vocabulary gives meaning to names, calls and states.
Python's own unpicklers cannot be made safe from outside: they have no hook for memo writes, hashing or BUILD.
"""

import codecs
import struct
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from lazyckpt._base.errors import CheckpointError, FormatError, LimitError
from lazyckpt._formats.containers.pickle import arrays, prices
from lazyckpt._formats.containers.pickle.filling import SALT
from lazyckpt._formats.containers.pickle.shortcut import Execute
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._formats.text import text_or_bytes
from lazyckpt._storage.streams.cursor import Cursor
from lazyckpt._tree.values import Opaque

_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_F64 = struct.Struct(">d").unpack_from

_RUNNING = object()
_MARGIN = 16  # more than any opcode and its fixed argument
_STEPS_PER_CHARGE = 4096  # the budget is charged in arrears, since a call for each opcode would be slow
_CUT_SHORT = "truncated: the pickle is cut short; download or copy the file again"


class _OpenLine(Exception):
    """The bytes at hand ended within a line. The opcode has changed nothing yet."""


def _text(data: bytes) -> str:
    return str(data, "utf-8", "surrogatepass")


def _long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _quoted(line: bytes) -> str | bytes:
    if len(line) < 2 or line[0] != line[-1] or line[0] not in b"'\"":
        raise ValueError("a string is not quoted")
    return text_or_bytes(codecs.escape_decode(line[1:-1])[0])  # type: ignore[attr-defined, unused-ignore]


def _slot(data: bytes, pos: int) -> tuple[int, int]:
    line, pos = _line(data, pos)
    if not line.isdigit() or len(line) > 10:
        raise ValueError("a memo slot is not a number")
    return int(line), pos


#: Opcodes followed by a length of so many bytes, and then the value.
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x8C: (1, _text),
    0x58: (4, _text),
    0x8D: (8, _text),
    0x43: (1, bytes),
    0x42: (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytearray),
    0x55: (1, text_or_bytes),
    0x54: (4, text_or_bytes),
    0x8A: (1, _long),
    0x8B: (4, _long),
}
#: TorchScript writes any C++ string as text, though it may hold any bytes.
_COUNTED_IN_TORCHSCRIPT = _COUNTED | {ord("X"): (4, text_or_bytes)}
#: Opcodes followed by the value as a line of text.
_LINES: dict[int, Callable[[bytes], Any]] = {
    ord("I"): lambda line: line == b"01" if line in (b"00", b"01") else int(line),
    ord("L"): lambda line: int(line.removesuffix(b"L")),
    ord("F"): float,
    ord("S"): _quoted,
    ord("V"): lambda line: str(line, "raw-unicode-escape"),
}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}


#: Reads the raw bytes that follow an object's state, and gives the value that takes the object's place.
Interruption = Callable[[Opaque, Cursor, Vocabulary], Any]


class AnyShortcut(Protocol):
    """Takes over for runs of opcodes that it knows, when one of its `triggers` is fetched from the memo."""

    triggers: frozenset[str]

    def forget(self) -> None: ...

    def run(self, start: int, stack: list[Any], puts: int, execute: Execute) -> tuple[int, int]: ...


class Machine:
    """Reads one pickle, from bytes or from the position of a cursor."""

    def __init__(
        self,
        data: bytes | Cursor,
        vocabulary: Vocabulary,
        load_persistent: Callable[[Any], Any] | None = None,
        shortcut: AnyShortcut | None = None,
        interruptions: Mapping[str, Interruption] | None = None,
    ) -> None:
        self._data = data
        self.vocabulary = vocabulary
        self.memo: dict[int, Any] = {}  # not a list, which one large slot number would blow up
        self.puts = 0
        self._load_persistent = load_persistent
        self._shortcut = shortcut
        self._interruptions = interruptions or {}  # by the name of the object's class

    def run(self) -> Any:
        """The pickle's value. A cursor is left at the position after it."""
        return self._execute(self._data, self._shortcut.triggers if self._shortcut else frozenset())

    def _execute_part(self, opcodes: bytes) -> tuple[Any, int, bool]:
        """Run the opcodes. Returns their value, how many memo slots they filled, and whether all of those were new."""
        puts, slots = self.puts, len(self.memo)
        value = self._execute(opcodes + b".")
        filled = self.puts - puts
        return value, filled, len(self.memo) == slots + filled

    def _execute(self, pickle: bytes | Cursor, triggers: frozenset[str] = frozenset()) -> Any:
        memo, vocabulary, shortcut = self.memo, self.vocabulary, self._shortcut
        counted = _COUNTED_IN_TORCHSCRIPT if vocabulary.is_torchscript else _COUNTED
        cursor, data = (pickle, b"") if isinstance(pickle, Cursor) else (None, pickle)
        stack: list[Any] = []
        outer: list[list[Any]] = []  # the stacks below each mark
        base = cursor.position if cursor else 0  # where `data` starts in the cursor's source
        pos = at = 0
        edge = sys.maxsize  # beyond this position in `data`, more must be fetched before the next opcode
        size, wanted, result = len(data), _MARGIN, _RUNNING
        while result is _RUNNING:
            if cursor:
                position = base + pos
                data, base = cursor.cover(position, wanted)
                size, pos, wanted = len(data), position - base, _MARGIN
                edge = size - _MARGIN if base + size < cursor.end else sys.maxsize
            steps = made = kept = 0
            try:
                for steps in range(1, _STEPS_PER_CHARGE):  # noqa: B007
                    if pos > edge:
                        break
                    at = pos
                    op = data[pos]
                    pos += 1
                    if op in (0x72, 0x71, 0x94, 0x70):  # LONG_BINPUT, BINPUT, MEMOIZE, PUT
                        if op == 0x72:
                            (slot,) = _U32(data, pos)
                            pos += 4
                        elif op == 0x71:
                            slot = data[pos]
                            pos += 1
                        elif op == 0x94:
                            slot = self.puts
                        else:
                            slot, pos = _slot(data, pos)
                        if shortcut and slot + SALT in memo:
                            shortcut.forget()
                        memo[slot + SALT] = stack[-1]
                        self.puts += 1
                        kept += 1
                    elif op in (0x68, 0x6A, 0x67):  # BINGET, LONG_BINGET, GET
                        if op == 0x68:
                            slot = data[pos]
                            pos += 1
                        elif op == 0x6A:
                            (slot,) = _U32(data, pos)
                            pos += 4
                        else:
                            slot, pos = _slot(data, pos)
                        value = memo[slot + SALT]
                        if type(value) is Opaque:
                            if shortcut and value.name in triggers:
                                end, self.puts = shortcut.run(at, stack, self.puts, self._execute_part)
                                if end > at:
                                    pos = end
                                    continue
                            value = vocabulary.built.get(value, value)
                        stack.append(value)
                    elif op == 0x4B:  # BININT1
                        stack.append(data[pos])
                        pos += 1
                    elif op in counted:
                        width, decode = counted[op]
                        start = pos + width
                        pos = start + int.from_bytes(data[pos:start], "little")
                        if cursor and (pos > size >= start or pos - start >= arrays.LAZY_FROM):
                            lazy = arrays.skip(cursor, base + start, pos - start, op, stack, outer)
                            stack.append(lazy or decode(cursor.read(base + start, pos - start)))
                        elif pos > size:
                            raise FormatError(_CUT_SHORT)
                        else:
                            stack.append(decode(data[start:pos]))
                    elif op == 0x28:  # MARK
                        outer.append(stack)
                        stack = []
                        made += 1
                    elif op == 0x74:  # TUPLE
                        items, stack = stack, outer.pop()
                        stack.append(tuple(items))
                    elif op == 0x52 or op == 0x81:  # REDUCE, NEWOBJ
                        args = stack.pop()
                        stack[-1] = vocabulary.call(stack[-1], args, None, op == 0x81)
                        made += 1
                    elif op in _CONSTANTS:
                        stack.append(_CONSTANTS[op])
                    elif 0x85 <= op <= 0x87:  # TUPLE1, TUPLE2, TUPLE3
                        count = op - 0x84
                        if len(stack) < count:
                            raise IndexError
                        stack[-count:] = [tuple(stack[-count:])]
                        made += 1
                    elif op == 0x7D or op == 0x5D:  # EMPTY_DICT, EMPTY_LIST
                        stack.append({} if op == 0x7D else [])
                        made += 1
                    elif op == 0x4D:  # BININT2
                        stack.append(data[pos] | data[pos + 1] << 8)
                        pos += 2
                    elif op == 0x4A:  # BININT
                        stack.append(_I32(data, pos)[0])
                        pos += 4
                    elif op == 0x47:  # BINFLOAT
                        stack.append(_F64(data, pos)[0])
                        pos += 8
                    elif op == 0x51:  # BINPERSID
                        stack[-1] = self._persistent(stack[-1])
                    elif op == 0x2E:  # STOP
                        result = stack[-1]
                        break
                    elif op in b"eu\x90\x91ldoi1" or (op == 0x30 and not stack):
                        pos = self._close_mark(op, stack, outer[-1], data, pos)
                        stack = outer.pop()
                    else:
                        pos = self._other(op, stack, data, pos)
                        if op == 0x62 and cursor and self._interrupt(stack, cursor, base + pos):  # BUILD
                            pos = cursor.position - base
                            break
            except _OpenLine:
                if not cursor or base + size >= cursor.end:
                    raise FormatError(_CUT_SHORT) from None
                cursor.reach(base + size)
                pos, wanted = at, 2 * (size - at) + _MARGIN
            except CheckpointError:
                raise
            except RecursionError:
                raise LimitError("the pickle's calls are nested too deeply") from None
            except (LookupError, struct.error, ValueError, TypeError, OverflowError, Warning) as error:
                ended = at >= size or isinstance(error, struct.error) or (pos >= size - 1 and data[-1:] != b".")
                if ended and edge == sys.maxsize:
                    raise FormatError(_CUT_SHORT) from None
                cause = "a value is missing" if isinstance(error, LookupError) else str(error)[:200]
                raise FormatError(f"the pickle is damaged at its byte {base + at:,}: {cause}") from None
            if cursor:
                cursor.reach(min(base + pos, cursor.end))
            # A writer puts each object that it makes in the memo, so the two are paid for as one.
            not_kept = max(0, made - kept)
            vocabulary.budget.spend(prices.STEP * steps + prices.ENTRY * kept + prices.OBJECT * not_kept)
        if cursor:
            cursor.position = base + pos
        return result

    def _interrupt(self, stack: list[Any], cursor: Cursor, position: int) -> bool:
        """Whether the object that just got its state has data after it. The cursor is then left after that."""
        made = stack[-1]
        if type(made) is not Opaque or made.name not in self._interruptions:
            return False
        cursor.position = position
        stack[-1] = self.vocabulary.built[made] = self._interruptions[made.name](made, cursor, self.vocabulary)
        return True

    def _close_mark(self, op: int, items: list[Any], stack: list[Any], data: bytes, pos: int) -> int:
        """Run an opcode that takes all the items above the last mark."""
        vocabulary = self.vocabulary
        vocabulary.budget.spend(prices.ENTRY)
        if op == ord("e"):  # APPENDS
            self._extend(stack[-1], items)
        elif op == ord("u"):  # SETITEMS
            self._set_items(stack[-1], items)
        elif op == 0x90:  # ADDITEMS
            if type(stack[-1]) is not set:
                raise TypeError("items are added to something that is not a set")
            vocabulary.filler.fill(stack[-1], items)
        elif op == 0x91:  # FROZENSET
            stack.append(vocabulary.filler.set_of(items, frozenset))
        elif op == ord("l"):  # LIST
            stack.append(items)
        elif op == ord("d"):  # DICT
            stack.append({})
            self._set_items(stack[-1], items)
        elif op == ord("o"):  # OBJ
            stack.append(vocabulary.call(items[0], tuple(items[1:]), None, len(items) == 1))
        elif op == ord("i"):  # INST
            callee, pos = self._global(data, pos)
            stack.append(vocabulary.call(callee, tuple(items), None, not items))
        return pos

    def _other(self, op: int, stack: list[Any], data: bytes, pos: int) -> int:
        vocabulary = self.vocabulary
        vocabulary.budget.spend(prices.STEP)
        if op == ord("s"):  # SETITEM
            value, key = stack.pop(), stack.pop()
            self._set_items(stack[-1], [key, value])
        elif op == ord("a"):  # APPEND
            value = stack.pop()
            self._extend(stack[-1], [value])
        elif op == ord("b"):  # BUILD
            state = stack.pop()
            stack[-1] = vocabulary.build(stack[-1], state)
        elif op == ord("c"):  # GLOBAL
            value, pos = self._global(data, pos)
            stack.append(value)
        elif op == 0x93:  # STACK_GLOBAL
            name = stack.pop()
            stack[-1] = vocabulary.resolve(stack[-1], name)
        elif op == 0x92:  # NEWOBJ_EX
            kwargs, args = stack.pop(), stack.pop()
            stack[-1] = vocabulary.call(stack[-1], args, kwargs, True)
        elif op in _LINES:
            line, pos = _line(data, pos)
            stack.append(_LINES[op](line))
        elif op == ord("P"):  # PERSID
            line, pos = _line(data, pos)
            stack.append(self._persistent(line.decode("ascii")))
        elif op == 0x8F:  # EMPTY_SET
            stack.append(vocabulary.filler.set_of([], set))
        elif op == ord("0"):  # POP
            vocabulary.discard(stack.pop())
        elif op == ord("2"):  # DUP
            stack.append(stack[-1])
        elif op == 0x80:  # PROTO
            if data[pos] > 5:
                raise ValueError(f"protocol {data[pos]} is not known")
            pos += 1
        elif op == 0x95:  # FRAME, a hint for buffering
            pos += 8
        elif 0x82 <= op <= 0x84:  # EXT1, EXT2, EXT4: a name that only the writer's registry knows
            start, pos = pos, pos + (1 << op - 0x82)
            stack.append(vocabulary.resolve("copyreg", f"extension_{int.from_bytes(data[start:pos], 'little')}"))
            stack[-1]._origin = None
        elif op == 0x97:  # NEXT_BUFFER
            raise FormatError("the pickle's data was saved out of band, and is not in this file")
        elif op != 0x98:  # READONLY_BUFFER
            raise ValueError(f"{op:#04x} is not an opcode")
        return pos

    def _global(self, data: bytes, pos: int) -> tuple[Any, int]:
        module, pos = _line(data, pos)
        name, pos = _line(data, pos)
        return self.vocabulary.resolve(module.decode(), name.decode()), pos

    def _persistent(self, identity: Any) -> Any:
        self.vocabulary.budget.spend(prices.CALL)
        if self._load_persistent is None:
            return Opaque("persistent_id", (identity,))
        return self._load_persistent(identity)

    def _set_items(self, target: Any, items: list[Any]) -> None:
        if type(target) is Opaque:
            target = target.dictitems
        if not isinstance(target, dict) or len(items) % 2:
            raise TypeError("items are set on something that is not a dict")
        self.vocabulary.filler.fill(target, items[::2], items[1::2])

    def _extend(self, target: Any, items: list[Any]) -> None:
        if type(target) is Opaque:
            target = target.listitems
        if type(target) is deque:
            self.vocabulary.filler.nest(target, items)
        elif type(target) is not list:
            raise TypeError("items are appended to something that is not a list")
        target.extend(items)


def _line(data: bytes, pos: int) -> tuple[bytes, int]:
    end = data.find(b"\n", pos)
    if end < 0:
        raise _OpenLine
    return data[pos:end], end + 1
