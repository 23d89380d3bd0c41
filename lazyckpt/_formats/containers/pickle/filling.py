"""Adds a pickle's items to dicts, sets and deques, guarding against those that are chosen to be slow or to crash."""

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np

from lazyckpt._base.budget import Budget
from lazyckpt._base.errors import FormatError, LimitError
from lazyckpt._formats.containers.pickle import prices
from lazyckpt._tree.values import Opaque

#: Added to integers from a file that serve as keys here, so that it cannot choose where they land.
SALT = int.from_bytes(os.urandom(3))

_HASHED_CHARS_PER_UNIT = 64  # of a key that is text, whose hash Python keeps
_MAX_KEY_DEPTH = 32
_BATCH = 1000  # keys that are added between two looks at the clock
_SECONDS_PER_KEY = 5e-6  # many times what a key takes that collides with none
_SPARE_SECONDS = 0.25  # for the times when a large table grows
_FREED_BY_RECURSION = frozenset({deque, defaultdict})
_MAX_LINKS = 4000


class ContainerFiller:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._by_hash: dict[int, list[Any]] = {}
        self._seconds = _SPARE_SECONDS
        self._holders: set[int] = set()
        self._held: set[int] = set()
        self._links: set[int] = set()

    def fill(self, target: dict[Any, Any] | set[Any], keys: list[Any], values: list[Any] | None = None) -> Any:
        """Add keys to a dict or set, provided that hashing and comparing them is cheap."""
        kinds, timed = set(map(type, keys)), False
        if kinds <= {str}:
            self._budget.spend(sum(map(len, keys)) // _HASHED_CHARS_PER_UNIT)
        elif kinds == {Opaque}:  # whose hashes are their addresses, which a file cannot choose
            self._budget.spend(prices.ENTRY * len(keys))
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
        # Numbers with distinct hashes can still be chosen to crowd one probe sequence. To count the probes
        # would take a copy of CPython's hash table, so the CPU time is measured instead.
        for first in range(0, len(keys), _BATCH):
            batch = keys[first : first + _BATCH]
            if values is not None:
                batch = list(zip(batch, values[first : first + _BATCH]))
            start = time.thread_time()
            update(batch)
            self._seconds += _SECONDS_PER_KEY * len(batch) - (time.thread_time() - start)
            if self._seconds < 0 and not self._budget.is_lifted:
                raise self._budget.refusal("the pickle's keys are chosen to collide")
        return target

    def set_of(self, items: list[Any], kind: Callable[[set[Any]], Any]) -> Any:
        self._budget.spend(prices.OBJECT + prices.STEP * len(items))
        return kind(self.fill(set(), items) if items else set())

    def nest(self, holder: Any, items: list[Any]) -> None:
        """Refuse a long chain of deques or defaultdicts: Python frees those by recursion, which overflows its stack."""
        if type(holder) in _FREED_BY_RECURSION:
            for item in items:
                if type(item) in _FREED_BY_RECURSION:
                    self._holders.add(id(holder))
                    self._held.add(id(item))
                    self._links.update(n for n in (id(holder), id(item)) if n in self._holders and n in self._held)
            if len(self._links) > _MAX_LINKS and not self._budget.is_lifted:
                raise self._budget.refusal("the pickle nests too many deques or defaultdicts in each other")

    def _admit(self, key: Any) -> None:
        weight = self._weigh(key, 0)
        try:
            rivals = self._by_hash.setdefault(hash(key) + SALT, [])
        except TypeError:
            raise FormatError(f"the pickle uses a {type(key).__name__} as a key") from None
        self._budget.spend(weight * len(rivals))
        if key not in rivals:
            rivals.append(key)

    def _weigh(self, key: Any, depth: int) -> int:
        if depth > _MAX_KEY_DEPTH:
            raise LimitError(f"a key in the pickle is nested more than {_MAX_KEY_DEPTH} deep")
        own = prices.ENTRY
        if isinstance(key, int):
            own += (key.bit_length() // 64) ** 2  # to spell it, or to compare it with a decimal
        elif isinstance(key, str | bytes | PurePath):
            own += len(str(key) if isinstance(key, PurePath) else key) // prices.SCANNED_BYTES_PER_UNIT
        elif isinstance(key, np.dtype | np.void):
            own += len(str(key if isinstance(key, np.dtype) else key.dtype)) * prices.ENTRY
            own += key.itemsize // prices.SCANNED_BYTES_PER_UNIT
        self._budget.spend(own)
        if isinstance(key, tuple | frozenset):
            return own + sum(self._weigh(item, depth + 1) for item in key)
        return own
