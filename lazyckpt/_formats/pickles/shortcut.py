"""Reads a whole tensor's opcodes in one step.

torch writes the same thirty or so opcodes for each tensor. Two runs that differ only in their storage key
and in the memo slots that they fill give the same record over another blob. So the first run of each kind
goes through the general loop, and the rest copy its result. A run is left to the loop if anything in the
pickle might fetch one of its memo slots, since the shortcut fills none.
"""

import re
from collections.abc import Callable
from functools import cached_property
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from lazyckpt._formats.pickles.machine import Machine
from lazyckpt._index.records import Blob, Record
from lazyckpt._index.values import TorchValue

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a\x05.....|\x8a\x06......)"
_SIZES = rb"(?:\)|INT(?:\x85|INT(?:\x86|INT\x87))|\(INT++t)".replace(b"INT", _INT)


def _run_pattern(put: bytes, length: bytes) -> bytes:
    """Named groups must agree between two runs of a kind. The others are the key and the memo writes."""
    parts = {b"GET": _GET, b"INT": _INT, b"SIZES": _SIZES, b"PUT": put, b"LENGTH": length}
    template = rb"""
        (?P<callees> GET (?P<inner> GET )?+ \(\( GET GET )      # the rebuild function, 'storage', its class
        (?: LENGTH (\d++) PUT | (?P<known_key> GET ) )
        (?P<storage> GET INT ) t PUT Q                          # the device, the element count
        (?P<shape> INT SIZES ) PUT?+                            # the offset comes first
        (?P<strides> SIZES ) PUT?+
        (?P<flags> [\x88\x89] GET ) \)R PUT                     # requires_grad, and no hooks
        (?P<dtype> GET )?+ t PUT R PUT
        (?(inner) (?P<parameter> [\x88\x89] GET ) \)R PUT \x87 PUT R PUT )
    """
    return re.sub(rb"GET|INT|SIZES|PUT|LENGTH", lambda word: parts[word[0]], template)


class Shortcut:
    triggers = frozenset(f"torch._utils._rebuild_{name}" for name in ("tensor_v2", "tensor_v3", "parameter"))

    def __init__(self, data: bytes, blob_of: Callable[[bytes], Blob]) -> None:
        self._data = data
        self._blob_of = blob_of
        self._numbered = data[:2] not in (b"\x80\x04", b"\x80\x05")  # later protocols imply the slot
        #: For each kind of run, its record, its blob's size, and how many memo slots it fills.
        self._kinds: dict[Any, tuple[Record, int, int]] = {}
        self.taken = 0

    def forget(self) -> None:
        self._kinds.clear()

    @cached_property
    def _syntax(self) -> tuple[Callable[..., Any], Callable[[Any], Any], set[Any]]:
        """The matcher, what picks a run's kind from its groups, and the slots that may be fetched."""
        # Any bytes that look like a fetch count as one, wherever they are. The first 256 slots always do.
        slots = {int.from_bytes(slot, "little") for slot in set(re.findall(rb"(?s)j(?=(....))", self._data))}
        slots.update(range(256), map(int, re.findall(rb"g(\d{1,10})\n", self._data)))
        if self._numbered:
            pattern = _run_pattern(rb"(r....)", rb"X(.)\0\0\0")
            wanted: set[Any] = {b"r" + slot.to_bytes(4, "little") for slot in slots if slot < 2**32}
        else:
            pattern, wanted = _run_pattern(rb"(\x94)", rb"\x8c(.)"), slots
        run = re.compile(pattern, re.DOTALL | re.VERBOSE)
        return run.match, itemgetter(*(number - 1 for number in run.groupindex.values())), wanted

    def run(self, machine: Machine, start: int, stack: list[Any]) -> int:
        if machine.puts < 256:
            return start
        match, kind_of, wanted = self._syntax
        found = match(self._data, start)
        if found is None:
            return start
        groups, end = found.groups(), found.end()
        length, key = groups[2:4]
        if key is not None and len(key) != length[0]:
            return start
        kind = self._kinds.get(kind_of(groups))
        if kind is None:
            return self._learn(machine, found, kind_of(groups), stack)
        model, size, puts = kind
        if not wanted.isdisjoint(groups if self._numbered else range(machine.puts, machine.puts + puts)):
            return start
        blob = model.blob if key is None else self._blob_of(key)
        if blob is None or blob.size != size:
            return start
        stack.append(
            Record(
                model.dtype,
                model.shape,
                blob,
                model.offset,
                model.strides,
                model.device,
                model.requires_grad,
                model.kind,
            )
        )
        machine.puts += puts
        self.taken += 1
        return end

    def _learn(self, machine: Machine, found: re.Match[bytes], kind: Any, stack: list[Any]) -> int:
        puts, slots = machine.puts, len(machine.memo)
        value, _ = machine.execute(found[0] + b".", 0)
        stack.append(value)
        puts = machine.puts - puts
        # It will come out the same next time unless it overwrote a slot, or fetched something mutable.
        if type(value) is Record and value.blob and len(machine.memo) == slots + puts:
            dtype = found["dtype"] and machine.execute(found["dtype"] + b".", 0)[0]
            if dtype is None or type(dtype) is TorchValue:
                self._kinds[kind] = replace(value), value.blob.size, puts
        return found.end()
