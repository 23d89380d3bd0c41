"""Names as a tree, with repeated layers folded."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from lazyckpt._api.tensor import LazyTensor, view_of
from lazyckpt._tree.printing import clipped, format_shape

_MAX_DEPTH = 24
_COMPONENT = re.compile(r"[^./]*[./]|[^./]+")


@dataclass(eq=False)
class Branch:
    """A row of the tree. `count` and `nbytes` cover all the repeats folded into it and into those above."""

    label: str
    count: int = 0
    nbytes: int = 0
    shape: str = ""
    dtype: str = ""
    tied_to: str | None = None
    children: list["Branch"] = field(default_factory=list)


class _Node(msgspec.Struct, eq=False, gc=False):
    below: dict[str, "_Node"] = {}
    leaf: Any = None  # the shape, type, size, and the name that it is tied to
    form: int = 0  # equal for nodes that look alike all the way down


def outline(tensors: Iterable[tuple[str, LazyTensor]]) -> Branch:
    """Tied tensors count their bytes once."""
    root = _Node()
    owners: dict[Any, str] = {}
    known: dict[Any, tuple[str, str, int]] = {}
    for name, tensor in tensors:
        view = view_of(tensor)
        key = view.record if view.is_untouched else view
        if key not in known:  # a pickle can give one tensor a name for every two bytes
            known[key] = owners.setdefault(view.identity(), name), tensor.stored_as, tensor.stored_nbytes
        owner, dtype, nbytes = known[key]
        node = root
        parts = _COMPONENT.findall(name) or [""]
        if len(parts) > _MAX_DEPTH:
            parts[_MAX_DEPTH:] = ["".join(parts[_MAX_DEPTH:])]
        for part in parts:
            node = node.below.get(part) or node.below.setdefault(part, _Node())
        tied = owner != name
        node.leaf = tensor.shape, dtype, 0 if tied else nbytes, owner if tied else None
    _classify(root, {})
    return _branch("", root, 1)


def _classify(node: _Node, forms: dict[Any, int]) -> None:
    for child in node.below.values():
        _classify(child, forms)
    leaf = node.leaf and (*node.leaf[:3], node.leaf[3] is None)
    below = (*node.below, *[child.form for child in node.below.values()]) if node.below else ()
    node.form = forms.setdefault((leaf, below), len(forms))


def _branch(label: str, node: _Node, repeats: int) -> Branch:
    groups: dict[Any, list[str]] = {}
    for part, child in node.below.items():
        number = part.rstrip("./")
        numbered = number.isascii() and number.isdigit() and len(number) < 10 and number == str(int(number))
        groups.setdefault((child.form, part[len(number) :]) if numbered else part, []).append(part)
    children = [_branch(_fold(parts), node.below[parts[0]], repeats * len(parts)) for parts in groups.values()]
    if node.leaf:
        shape, dtype, nbytes, owner = node.leaf
        tied_to = None if owner is None else clipped(owner, 60) + (", …" if repeats > 1 else "")
        itself = Branch(label or '""', repeats, repeats * nbytes, format_shape(shape), clipped(dtype, 24), tied_to)
        if not children:
            return itself
        itself.label = '""'
        children.insert(0, itself)
    if len(children) == 1 and label:
        children[0].label = label + children[0].label
        return children[0]
    label = label.removesuffix(".")
    return Branch(label, sum(c.count for c in children), sum(c.nbytes for c in children), children=children)


def _fold(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    runs: list[list[int]] = []
    for number in sorted(int(part.rstrip("./")) for part in parts):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    spans = [str(first) if first == last else f"{first}..{last}" for first, last in runs]
    spans = spans if len(spans) <= 4 else [*spans[:2], "…", spans[-1]]
    return f"{{{','.join(spans)}}}{parts[0].lstrip('0123456789')}"


def pruned(root: Branch, rows: int) -> Branch:
    """The tree cut down to about so many rows. Branches are opened level by level, the largest first."""
    top = Branch(root.label, root.count, root.nbytes)
    level = [(root, top)]
    while level:
        following = []
        for n, (full, shown) in enumerate(sorted(level, key=lambda pair: -pair[0].nbytes)):
            room = rows if n == len(level) - 1 or len(full.children) <= rows else rows // 2
            if full is not root and len(full.children) > room < 4:
                continue
            kept = full.children if len(full.children) <= room else full.children[: max(1, room - 1)]
            shown.children = [Branch(c.label, c.count, c.nbytes, c.shape, c.dtype, c.tied_to) for c in kept]
            following += [pair for pair in zip(kept, shown.children) if pair[0].children]
            if rest := full.children[len(kept) :]:
                count, nbytes = sum(c.count for c in rest), sum(c.nbytes for c in rest)
                shown.children.append(Branch(f"… {len(rest):,} more", count, nbytes))
            rows -= len(shown.children)
        level = following
    return top
