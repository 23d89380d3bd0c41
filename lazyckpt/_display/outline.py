"""Names as a tree, with repeated layers folded."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from lazyckpt._base.gc import collector_paused
from lazyckpt._tensor.tensor import LazyTensor, view_of
from lazyckpt._tree.names import DIGITS, natural_key
from lazyckpt._tree.printing import clipped, format_shape

_MAX_DEPTH = 24
_COMPONENT = re.compile(r"[^./]*[./]|[^./]+")
#: Lightning names a callback after its settings, in braces, and a dot or a slash there divides nothing.
_COMPONENT_WITH_BRACES = re.compile(r"(?=.)(?:\{[^{}]*\}|[^./])*+[./]?", re.DOTALL)
_NUMBERED = re.compile(r"([^0-9]*+)(0|[1-9][0-9]{0,8})([./]?)")  # such as "3." or "block_3/"


class Leaf(NamedTuple):
    """One tensor as a tree shows it. Tensors are alike if their shapes, types and sizes are."""

    shape: str
    dtype: str
    nbytes: int = 0
    tied_to: str | None = None
    #: How far it is from another version of itself, in a tree of differences.
    change: float | None = None


@dataclass(eq=False)
class Branch:
    """A row of the tree. `count`, `nbytes` and `change`, the largest, cover all the repeats that are folded into it."""

    label: str
    count: int = 0
    nbytes: int = 0
    change: float | None = None
    shape: str = ""
    dtype: str = ""
    tied_to: str | None = None
    children: list["Branch"] = field(default_factory=list)


class _Node(msgspec.Struct, eq=False, gc=False):
    below: dict[str, "_Node"] = {}
    leaf: Leaf | None = None
    form: int = 0  # equal for nodes that look alike all the way down


def outline(tensors: Iterable[tuple[str, LazyTensor]]) -> Branch:
    """The tree of the names. Tied tensors count their bytes once."""
    with collector_paused():
        return folded(_leaves(tensors))


def _leaves(tensors: Iterable[tuple[str, LazyTensor]]) -> Iterator[tuple[str, Leaf]]:
    again: dict[Any, Leaf] = {}  # a pickle can give one tensor a name for every two bytes
    owners: dict[Any, str] = {}
    for name, tensor in tensors:
        view = view_of(tensor)
        key = view.record if view.is_untouched else view
        if (leaf := again.get(key)) is None:
            owner = owners.setdefault(view.identity(), name)
            shape, dtype = format_shape(tensor.shape), clipped(tensor.stored_as, 24)
            again[key] = Leaf(shape, dtype, 0, owner)
            leaf = Leaf(shape, dtype, tensor.stored_nbytes) if owner == name else again[key]
        yield name, leaf


def folded(leaves: Iterable[tuple[str, Leaf]]) -> Branch:
    root = _Node()
    for name, leaf in leaves:
        node = root
        parts = (_COMPONENT_WITH_BRACES if "{" in name else _COMPONENT).findall(name) or [""]
        if len(parts) > _MAX_DEPTH:
            parts[_MAX_DEPTH:] = ["".join(parts[_MAX_DEPTH:])]
        for part in parts:
            node = node.below.get(part) or node.below.setdefault(part, _Node())
        node.leaf = leaf
    _classify(root, {})
    return _branch("", [root])


def _classify(node: _Node, forms: dict[Any, int]) -> None:
    for child in node.below.values():
        _classify(child, forms)
    leaf = node.leaf and (*node.leaf[:3], node.leaf.tied_to is None)
    below = frozenset((part, child.form) for part, child in node.below.items()) if node.below else None
    node.form = forms.setdefault((leaf, below), len(forms))


def _in_order(parts: Iterable[str]) -> list[str]:
    """Sort parts that differ only in their numbers among themselves. The rest keep the saved order."""
    stems = {part: DIGITS.sub("0", part).rstrip("./") for part in parts}
    families: dict[str, list[str]] = {}
    for part, stem in stems.items():
        families.setdefault(stem, []).append(part)
    rising = {stem: iter(sorted(family, key=natural_key)) for stem, family in families.items()}
    return [next(rising[stem]) for stem in stems.values()]


def _repeats(below: dict[str, _Node]) -> dict[str, list[tuple[int, str]]]:
    """The numbers and parts of the nodes that are alike but for their numbers, in order, by the first one's part."""
    groups: dict[Any, list[tuple[int, str]]] = defaultdict(list)
    for part, node in below.items():
        if numbered := _NUMBERED.fullmatch(part):
            groups[node.form, numbered[1], numbered[3]].append((int(numbered[2]), part))
        else:
            groups[part].append((0, part))
    return {group[0][1]: group for group in map(sorted, groups.values())}


def _branch(label: str, alike: list[_Node]) -> Branch:
    below = alike[0].below
    repeats = _repeats(below)
    children = []
    for first in _in_order(repeats) if len(repeats) > 1 else repeats:
        numbers, parts = zip(*repeats[first])
        children.append(_branch(_fold(first, numbers), [node.below[part] for node in alike for part in parts]))
    if leaf := alike[0].leaf:
        tied_to = None if leaf.tied_to is None else clipped(leaf.tied_to, 400) + (", …" if len(alike) > 1 else "")
        change = _largest(node.leaf.change for node in alike if node.leaf)
        itself = Branch(label or '""', len(alike), len(alike) * leaf.nbytes, change, leaf.shape, leaf.dtype, tied_to)
        if not children:
            return itself
        itself.label = '""'
        children.insert(0, itself)
    if len(children) == 1 and label:
        children[0].label = label + children[0].label
        return children[0]
    return replace(_total(label.removesuffix("."), children), children=children)


def _total(label: str, branches: list[Branch]) -> Branch:
    count, nbytes = sum(each.count for each in branches), sum(each.nbytes for each in branches)
    return Branch(label, count, nbytes, _largest(each.change for each in branches))


def _largest(changes: Iterable[float | None]) -> float | None:
    return max((change for change in changes if change is not None), default=None)


def _fold(first: str, numbers: Sequence[int]) -> str:
    """One label for parts that have these numbers, which rise, in place of the first one's."""
    if len(numbers) == 1:
        return first
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    spans = [str(low) if low == high else f"{low}..{high}" for low, high in runs]
    spans = spans if len(spans) <= 4 else [*spans[:2], "…", spans[-1]]
    return first.replace(str(numbers[0]), f"{{{','.join(spans)}}}")


def to_depth(branch: Branch, depth: int) -> Branch:
    """The tree with so many levels of rows."""
    return replace(branch, children=[to_depth(child, depth - 1) for child in branch.children] if depth else [])


def pruned(root: Branch, rows: int) -> Branch:
    """The tree cut down to about so many rows. Branches are opened level by level, the largest first."""
    top = replace(root, children=[])
    level = [(root, top)]
    while level:
        following = []
        for n, (full, shown) in enumerate(sorted(level, key=lambda pair: -pair[0].nbytes)):
            room = rows if n == len(level) - 1 or len(full.children) <= rows else rows // 2
            if full is not root and len(full.children) > room < 4:
                continue
            kept = full.children if len(full.children) <= room else full.children[: max(1, room - 1)]
            shown.children = [replace(child, children=[]) for child in kept]
            following += [pair for pair in zip(kept, shown.children) if pair[0].children]
            if rest := full.children[len(kept) :]:
                shown.children.append(_total(f"… {len(rest):,} more", rest))
            rows -= len(shown.children)
        level = following
    return top
