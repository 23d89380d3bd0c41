"""Finding the names and subtrees below a prefix, in time that grows with what is found; and guessing a prefix."""

import re
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

from lazyckpt._tree.names import unique
from lazyckpt._tree.nodes import children

_SEPARATOR = re.compile("[./]")
_DEEPEST_GUESS = 5  # components of a prefix
_GUESSES = 16  # prefixes of each side


class SortedNames:
    """Names that are sorted once, and then searched by bisection. A position is that in the order given."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)
        self._order = sorted(range(len(self.names)), key=self.names.__getitem__)
        self._lengths = frozenset(map(len, self.names))

    def starting_with(self, head: str) -> list[int]:
        """The positions of the names that start with `head`, which is not empty."""
        return self._between(head, head[:-1] + chr(ord(head[-1]) + 1))

    def equal_to(self, name: str) -> list[int]:
        return self._between(name, name + "\0")

    def leading_to(self, name: str) -> list[int]:
        """The positions of the names that are `name`, or its start up to a dot."""
        ends = (end for end, letter in enumerate(name + ".") if letter == "." and end in self._lengths)
        return [position for end in ends for position in self.equal_to(name[:end])]

    def _between(self, low: str, high: str) -> list[int]:
        start, stop = (bisect_left(self._order, each, key=self.names.__getitem__) for each in (low, high))
        return sorted(self._order[start:stop])


class _Container:
    """A container's items, and the versions that torch keeps beside a state dict, ready to be searched."""

    def __init__(self, node: Any) -> None:
        self.node = node  # kept alive, so that no other object gets its id
        self.items = list(children(node) or ())
        self.labels = SortedNames(label for label, _ in self.items)
        versions = getattr(node, "_metadata", None)
        self.versions = versions if isinstance(versions, dict) else None
        self.modules = SortedNames(module for module in self.versions or () if isinstance(module, str))

    def items_below(self, prefix: str) -> Any:
        """A dict of the items whose own labels start with the prefix, which is stripped."""
        below: OrderedDict[str, Any] = OrderedDict()
        clashes: dict[str, int] = {}
        for position in self.labels.starting_with(prefix + "."):
            label, item = self.items[position]
            below[unique(label[len(prefix) + 1 :], below, clashes)] = item
        if below and self.versions is not None:
            positions = sorted(self.modules.equal_to(prefix) + self.modules.starting_with(prefix + "."))
            modules = (self.modules.names[position] for position in positions)
            below._metadata = OrderedDict(  # type: ignore[attr-defined]
                (module[len(prefix) + 1 :], self.versions[module]) for module in modules
            )
        return below if isinstance(self.node, OrderedDict) else dict(below)


class Subtrees:
    """Searches one tree, which must not change. Each container is sorted when a search first enters it."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._containers: dict[int, _Container] = {}

    def below(self, prefix: str) -> list[Any]:
        """The containers whose names lie below `prefix`. There can be several, since keys may hold dots."""
        return list({id(tree): tree for tree in self._search(self._root, prefix, set())}.values())

    def _search(self, node: Any, prefix: str, seen: set[tuple[int, int]]) -> list[Any]:
        if (id(node), len(prefix)) in seen:
            return []
        seen.add((id(node), len(prefix)))
        if (container := self._containers.get(id(node))) is None:
            container = self._containers[id(node)] = _Container(node)
        found: list[Any] = []
        for position in sorted(container.labels.leading_to(prefix)):
            label, item = container.items[position]
            if label != prefix:
                found += self._search(item, prefix[len(label) + 1 :], seen)
            elif children(item) is not None:
                found.append(item)
        return [*found, below] if (below := container.items_below(prefix)) else found


def merged(trees: Sequence[Any]) -> Any:
    """One container with the items of all."""
    if len(trees) == 1:
        return trees[0]
    result: OrderedDict[str, Any] = OrderedDict()
    clashes: dict[str, int] = {}
    for tree in trees:
        for label, item in children(tree) or ():
            result[unique(label, result, clashes)] = item
    return result


def matching_prefixes(first: Collection[str], second: Collection[str]) -> tuple[str, str] | None:
    """For two sets with no name in common, a prefix of each below which most names agree. Either may be empty."""
    if not first or not second or not set(first).isdisjoint(second):
        return None
    ours, theirs = _below_common_heads(first), _below_common_heads(second)
    counts = {(a, b): len(ours[a] & theirs[b]) for a in ours for b in theirs}
    a, b = max(counts, key=lambda pair: (counts[pair], -len(pair[0] + pair[1])))
    is_most = 2 * counts[a, b] > min(len(ours[a]), len(theirs[b])) and 4 * counts[a, b] >= min(len(first), len(second))
    return (a[:-1], b[:-1]) if is_most else None


def _below_common_heads(names: Collection[str]) -> dict[str, set[str]]:
    """The starts that the most names have, up to a separator, each with the rest of those names."""
    heads = Counter(name[: end.end()] for name in names for end in islice(_SEPARATOR.finditer(name), _DEEPEST_GUESS))
    common = ["", *(head for head, _ in heads.most_common(_GUESSES))]
    return {head: {name[len(head) :] for name in names if name.startswith(head)} for head in common}
