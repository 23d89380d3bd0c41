"""Reads a whole tensor's opcodes in one step.

torch writes the same thirty or so opcodes for each tensor. Two runs that differ only in their storage key
and in the memo slots that they fill give the same record over another blob. So the first run of each kind
goes through the general loop, and the rest copy its result. The shortcut fills no memo slot, so it stops
short of any that the pickle might fetch.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from lazyckpt._base.tuning import tuning
from lazyckpt._index.records import Blob, Record
from lazyckpt._tree.values import TorchValue

_FIRST_SLOT = 256  # one byte fetches the slots below, and any byte may be mistaken for that

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a\x05.....|\x8a\x06......)"
_SIZES = rb"(?:INT(?:\x85|INT(?:\x86|INT\x87))|\(INT++t)".replace(b"INT", _INT)
_RUN = rb"""
    (?P<named> PUT )?                                       # that of the name before it
    (?P<callees> GET (?P<inner> GET )? \(\( GET GET )       # the rebuild function, 'storage', its class
    (?: LENGTH (?P<key> \d++ ) PUT | (?P<known_key> GET ) )
    (?P<storage> GET INT ) t PUT Q                          # the device, the element count
    (?P<offset> INT ) (?: (?P<shape> SIZES ) PUT (?P<strides> SIZES ) PUT | \)\) )
    (?P<flags> [\x88\x89] GET ) \)R PUT                     # requires_grad, and no hooks
    (?P<dtype> GET )? t PUT R PUT
    (?(inner) (?P<parameter> [\x88\x89] GET ) \)R PUT \x87 PUT R PUT )
    (?= LENGTH | )                                          # that of the next name
"""

#: Runs opcodes in the general loop. Gives their value, how many memo slots they filled, and whether all were new.
Execute = Callable[[bytes], tuple[Any, int, bool]]


def fetched_slots(data: bytes) -> list[float]:
    """The memo slots that a pickle of protocol 4 or 5 may fetch, in order, and then infinity."""
    return [*np.flatnonzero(_is_fetched(data, len(data))).tolist(), math.inf]


def _is_fetched(data: bytes, limit: int) -> np.ndarray:
    """For the slots below `limit`, up to one that is not. Any bytes that look like a fetch count, wherever they are."""
    as_text = np.array([int(slot) for slot in re.findall(rb"g(\d{1,10})\n", data)], np.int64)
    slots = np.concatenate([_long_arguments(data, "j")[1], np.arange(_FIRST_SLOT), as_text])
    slots = slots[slots < limit]
    fetched = np.zeros(slots.max() + 2, bool)
    fetched[slots] = True
    return fetched


def _long_arguments(data: bytes, opcode: str) -> tuple[np.ndarray, np.ndarray]:
    """Where an opcode's byte occurs, and the four bytes after each as a number."""
    places = np.flatnonzero(np.frombuffer(data, np.uint8, len(data) - 4) == ord(opcode))
    return places, np.ndarray(len(data) - 4, "<u4", data, 1, (1,))[places]


class Shortcut:
    #: The shortcut takes over from the general loop when one of these is fetched from the memo.
    triggers = frozenset(f"torch._utils._rebuild_{name}" for name in ("tensor_v2", "tensor_v3", "parameter"))

    def __init__(self, data: bytes, blob_of: Callable[[bytes], Blob]) -> None:
        self._data = data
        self._blob_of = blob_of
        self._numbered = data[:2] not in (b"\x80\x04", b"\x80\x05")  # later protocols imply the slot
        #: For each kind of run: its record's fields, its blob's size, and how many memo slots it fills.
        self._kinds: dict[Any, tuple[Any, ...]] = {}

    def forget(self) -> None:
        """Drop the known runs: a memo slot was overwritten, so the same opcodes may mean something else."""
        self._kinds.clear()

    @cached_property
    def _match(self) -> Callable[..., Any]:
        put, length = (rb"(?:r...\0)", rb"X(.)\0\0\0") if self._numbered else (rb"\x94", rb"\x8c(.)")
        parts = {b"GET": _GET, b"INT": _INT, b"SIZES": _SIZES, b"PUT": put, b"LENGTH": length}
        return re.compile(re.sub(b"|".join(parts), lambda word: parts[word[0]], _RUN), re.DOTALL | re.VERBOSE).match

    @cached_property
    def _stops(self) -> list[float]:
        """The writes that must not be skipped: their positions if they are numbered, else their slots."""
        data = self._data
        if not self._numbered:
            return fetched_slots(data)
        fetched, (writes, slots) = _is_fetched(data, 1 << 24), _long_arguments(data, "r")
        return [*writes[fetched.take(slots, mode="clip")].tolist(), math.inf]

    def run(self, start: int, stack: list[Any], puts: int, execute: Execute) -> tuple[int, int]:
        """Takes a tensor, and then as many pairs of a name and a tensor as follow it.

        `puts` counts the memo slots filled so far. Gives the position after what it took, and the new count.
        """
        data, numbered = self._data, self._numbered
        if puts < _FIRST_SLOT or len(data) < tuning.min_pickle_for_shortcut:
            return start, puts
        match, kinds, blob_of, push = self._match, self._kinds, self._blob_of, stack.append
        stop = self._stops[bisect_left(self._stops, start if numbered else puts)]
        done = at = start
        prefix = 5 if numbered else 2  # the bytes before a name's text
        while found := match(data, at):
            groups = found.groups()
            named, callees, _, length, key = groups[:5]
            next_length = groups[-1]
            if (named is None) != (at == start) or (key is not None and len(key) != length[0]):
                break
            kind = callees, groups[5:-1]  # the groups from `known_key` to `parameter`
            if (known := kinds.get(kind)) is None:
                if at == start:
                    return found.end(), puts + self._learn(found, kind, stack, execute)
                break
            dtype, shape, blob, offset, strides, device, requires_grad, role, size, filled = known
            end, filled = found.end(), puts + filled + (named is not None)
            if (end if numbered else filled) > stop:
                break
            if key is not None and (blob := blob_of(key)).size != size:
                break
            if named is not None:
                try:
                    push(data[done + prefix : at].decode())
                except UnicodeDecodeError:
                    break
            push(Record(dtype, shape, blob, offset, strides, device, requires_grad, role))
            done, puts = end, filled
            if next_length is None:
                break
            at = end + prefix + next_length[0]
        return done, puts

    def _learn(self, found: re.Match[bytes], kind: Any, stack: list[Any], execute: Execute) -> int:
        """Push the first tensor of its kind, and note the result. Gives how many memo slots it filled."""
        made, filled, all_new = execute(found[0])
        stack.append(made)
        # The tensor will come out the same next time unless it overwrote a slot, or fetched something mutable.
        is_plain = type(made) is Record and made.blob and made.attributes is None
        if is_plain and all_new and (found["dtype"] is None or type(execute(found["dtype"])[0]) is TorchValue):
            where = made.dtype, made.shape, made.blob, made.offset, made.strides
            self._kinds[kind] = *where, made.device, made.requires_grad, made.kind, made.blob.size, filled
        return filled
