"""Telling from the names that were read which ones a loop will want next. No I/O."""

from collections.abc import Collection, Iterator

from lazyckpt._tree.names import DIGITS, natural_key

_READS_TO_SHOW = 4  # in a row; fewer happen by chance among random reads of a small checkpoint
_LONGEST_SKIP = 64  # names that a loop with a filter may pass over between two reads


class NameOrder:
    """One order in which a loop may go through the names, and how well the reads so far agree with it.

    A loop may have a filter of its own. That is learnt by pattern, which is a name without its numbers:
    one that has passed over `layers.0.bias` is expected to pass over `layers.1.bias`.
    """

    def __init__(self, names: list[str]) -> None:
        self.names = names
        #: The position of the name that was read last.
        self.position = -1
        #: How many reads in a row, up to the last, came in this order.
        self.streak = 0
        self._positions = {name: position for position, name in enumerate(names)}
        self._read_patterns: set[str] = set()
        self._skipped_patterns: set[str] = set()

    def follow(self, name: str) -> None:
        position = self._positions[name]
        is_near = self.streak > 0 and 0 < position - self.position <= _LONGEST_SKIP
        if not is_near:
            self.streak = 1
            self._read_patterns.clear()
            self._skipped_patterns.clear()
        else:
            passed = set(map(_pattern, self.names[self.position + 1 : position]))
            self.streak = self.streak + 1 if passed <= self._skipped_patterns else 1
            self._skipped_patterns |= passed - self._read_patterns
        pattern = _pattern(name)
        self._read_patterns.add(pattern)
        self._skipped_patterns.discard(pattern)
        self.position = position

    def after(self, position: int) -> Iterator[tuple[int, str]]:
        """The names that the loop is expected to read after a position, each with its own."""
        for later in range(position + 1, len(self.names)):
            name = self.names[later]
            if not self._skipped_patterns or _pattern(name) not in self._skipped_patterns:
                yield later, name


class LoopDetector:
    """Watches for a loop in saved, sorted or naturally sorted order."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._first: str | None = None
        self._orders: list[NameOrder] = []

    def follow(self, name: str) -> NameOrder | None:
        """Take note of a read. Gives the order that the last few reads show, if they show one."""
        if self._first is None:  # a single read does not pay for sorting
            self._first = name
            return None
        if not self._orders:
            self._orders = self._distinct_orders()
            for order in self._orders:
                order.follow(self._first)
        for order in self._orders:
            order.follow(name)
        best = max(self._orders, key=lambda order: order.streak)
        return best if best.streak >= _READS_TO_SHOW else None

    def _distinct_orders(self) -> list[NameOrder]:
        distinct: list[list[str]] = []
        for names in (list(self._names), sorted(self._names), sorted(self._names, key=natural_key)):
            if names not in distinct:
                distinct.append(names)
        return list(map(NameOrder, distinct))


def _pattern(name: str) -> str:
    return DIGITS.sub("", name)
