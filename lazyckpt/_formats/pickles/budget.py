"""Keeps the work that a pickle can cause in step with its length."""

from typing import Any

from lazyckpt._errors import FormatError, LimitError

_MAX_KEY_DEPTH = 32
_MAX_COLLISIONS = 64  # honest keys share a hash by twos: -1 and -2, or 0 and ""


class Budget:
    def __init__(self, size: int) -> None:
        self._left = 100_000 + 4 * size
        self._by_hash: dict[int, list[Any]] = {}

    def spend(self, units: int) -> None:
        """Charge for copying or visiting so many items, since the memo lets a pickle reuse a value for free."""
        self._left -= units
        if self._left < 0:
            raise LimitError("the pickle asks for far more work than its size can account for")

    def keys(self, keys: list[Any]) -> list[Any]:
        """The keys, once it is certain that hashing and comparing them is cheap."""
        if not set(map(type, keys)) <= {str}:
            for key in keys:
                if type(key) is not str and not (type(key) is int and -(2**60) < key < 2**60):
                    self._admit(key)
        return keys

    def _admit(self, key: Any) -> None:
        weight = self._weigh(key, 0)
        try:
            rivals = self._by_hash.setdefault(hash(key), [])
        except TypeError:
            raise FormatError(f"the pickle uses a {type(key).__name__} as a key") from None
        self.spend(weight * len(rivals))
        if key not in rivals:
            rivals.append(key)
        if len(rivals) > _MAX_COLLISIONS:
            raise LimitError("the pickle's keys are chosen to collide")

    def _weigh(self, key: Any, depth: int) -> int:
        if depth > _MAX_KEY_DEPTH:
            raise LimitError(f"a key in the pickle is nested more than {_MAX_KEY_DEPTH} deep")
        own = 1 + (key.bit_length() // 64 if type(key) is int else len(key) // 64 if type(key) in (str, bytes) else 0)
        self.spend(own)
        if isinstance(key, tuple | frozenset):
            return own + sum(self._weigh(item, depth + 1) for item in key)
        return own
