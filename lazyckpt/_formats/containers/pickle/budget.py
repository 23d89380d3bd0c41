"""Keeps the work that a pickle can cause in step with its length.

Work is counted in the units of `prices`. A small file gets a flat allowance, which covers a megabyte of the densest
pickle that Python writes. Each byte beyond earns more than any such pickle needs.
"""

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

from lazyckpt._base.errors import FormatError, LimitError
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._base.sizes import MIB
from lazyckpt._formats.containers.pickle import prices
from lazyckpt._tree.allowance import Allowance
from lazyckpt._tree.values import Opaque

#: Added to integers from a file that serve as keys here, so that it cannot choose where they land.
SALT = int.from_bytes(os.urandom(3))

_FLAT, _PER_BYTE = 5_600_000, 16
_MAX_KEY_DEPTH = 32
_BATCH = 1000  # keys that are added between two looks at the clock
_SECONDS_PER_KEY = 5e-6  # many times what a key takes that collides with none
_SPARE_SECONDS = 0.25  # for the times when a large table grows
_FREED_BY_RECURSION = frozenset({deque, defaultdict})
_MAX_LINKS = 4000


class Budget(Allowance):
    def __init__(self, limits: Limits, file_size: int, flat: int = _FLAT) -> None:
        super().__init__(limits, flat, "the pickle asks for far more work than its size can account for")
        #: Bytes beyond this many earn nothing: they were inflated, or have been read before.
        self.file_size = file_size
        self.parsed = 0
        self._by_hash: dict[int, list[Any]] = {}
        self._seconds = _SPARE_SECONDS
        self._holders: set[int] = set()
        self._held: set[int] = set()
        self._links: set[int] = set()

    @property
    def size(self) -> int:
        """The bytes of the file that the pickles took."""
        return min(self.parsed, self.file_size)

    def parse(self, length: int) -> None:
        """So many more bytes are about to be held or parsed."""
        enforce(self.limits, "max_index_bytes", self.parsed + length, "the size of the index")
        before = max(MIB, self.size)
        self.parsed += length
        self.earn(_PER_BYTE * max(0, self.size - before))
        self.spend(length // prices.PARSED_BYTES_PER_UNIT)

    def fill(self, target: dict[Any, Any] | set[Any], keys: list[Any], values: list[Any] | None = None) -> Any:
        """Add keys to a dict or set, provided that hashing and comparing them is cheap."""
        kinds, timed = set(map(type, keys)), False
        if kinds <= {str}:
            self.spend(sum(map(len, keys)) // prices.HASHED_CHARS_PER_UNIT)
        elif kinds == {Opaque}:  # whose hashes are their addresses, which a file cannot choose
            self.spend(prices.KEY * len(keys))
        else:
            for key in keys:
                if type(key) is not int or not -(2**60) < key < 2**60:
                    self._admit(key)
            timed = len(target) + len(keys) > _BATCH
        # A Counter's update would count the pairs.
        update: Callable[[Any], None] = partial(dict.update, target) if isinstance(target, Counter) else target.update
        if values is not None:
            self.nest(target, values)
        if not timed:
            update(keys if values is None else zip(keys, values))
            return target
        # Numbers with distinct hashes can still be chosen to crowd one probe sequence, and only the clock shows it.
        for first in range(0, len(keys), _BATCH):
            batch = keys[first : first + _BATCH]
            if values is not None:
                batch = list(zip(batch, values[first : first + _BATCH]))
            start = time.thread_time()
            update(batch)
            self._seconds += _SECONDS_PER_KEY * len(batch) - (time.thread_time() - start)
            if self._seconds < 0 and not self.is_lifted:
                raise self.refusal("the pickle's keys are chosen to collide")
        return target

    def set_of(self, items: list[Any], kind: Callable[[set[Any]], Any]) -> Any:
        self.spend(prices.SET + prices.ITEM * len(items))
        return kind(self.fill(set(), items) if items else set())

    def nest(self, holder: Any, items: list[Any]) -> None:
        """Python frees a chain of deques or defaultdicts by recursion, and a long one overflows the C stack."""
        if type(holder) in _FREED_BY_RECURSION:
            for item in items:
                if type(item) in _FREED_BY_RECURSION:
                    self._holders.add(id(holder))
                    self._held.add(id(item))
                    self._links.update(n for n in (id(holder), id(item)) if n in self._holders and n in self._held)
            if len(self._links) > _MAX_LINKS and not self.is_lifted:
                raise self.refusal("the pickle nests too many deques or defaultdicts in each other")

    def _admit(self, key: Any) -> None:
        weight = self._weigh(key, 0)
        try:
            rivals = self._by_hash.setdefault(hash(key) + SALT, [])
        except TypeError:
            raise FormatError(f"the pickle uses a {type(key).__name__} as a key") from None
        self.spend(weight * len(rivals))
        if key not in rivals:
            rivals.append(key)

    def _weigh(self, key: Any, depth: int) -> int:
        if depth > _MAX_KEY_DEPTH:
            raise LimitError(f"a key in the pickle is nested more than {_MAX_KEY_DEPTH} deep")
        own = prices.KEY
        if isinstance(key, int):
            own += (key.bit_length() // 64) ** 2  # to spell it, or to compare it with a decimal
        elif isinstance(key, str | bytes | PurePath):
            own += len(str(key) if isinstance(key, PurePath) else key) // prices.SCANNED_BYTES_PER_UNIT
        elif isinstance(key, np.dtype | np.void):
            own += len(str(key if isinstance(key, np.dtype) else key.dtype)) * prices.DTYPE_CHAR
            own += key.itemsize // prices.SCANNED_BYTES_PER_UNIT
        self.spend(own)
        if isinstance(key, tuple | frozenset):
            return own + sum(self._weigh(item, depth + 1) for item in key)
        return own
