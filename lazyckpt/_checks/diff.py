"""`lazyckpt.diff`."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from lazyckpt._base.errors import LimitError
from lazyckpt._checkpoint.patterns import Pattern, UnknownName, matching
from lazyckpt._checks.depth import change_by_depth, depth_rows
from lazyckpt._checks.inputs import as_checkpoint
from lazyckpt._checks.values import ValueChange, changed_values, old_and_new, values_by_path
from lazyckpt._engine.comparison import Comparison
from lazyckpt._engine.scan import scan
from lazyckpt._index.records import Shape
from lazyckpt._tensor.tensor import view_of
from lazyckpt._tree.names import natural_key
from lazyckpt._tree.prefixes import matching_prefixes


@dataclass(frozen=True)
class Change:
    """How a tensor differs. The figures are `None` where its values cannot be subtracted."""

    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    #: The largest absolute difference. It is infinite where only one side is NaN or infinite.
    max_abs: float | None
    #: The norm of the difference over the norm of the first tensor.
    rel_l2: float | None


@dataclass(frozen=True, repr=False)
class Difference:
    """True if the two differ."""

    added: list[str]
    removed: list[str]
    changed: dict[str, Change]
    #: What differs beside tensors, by path.
    values: dict[str, ValueChange] = field(default_factory=dict)
    #: Whether `values` count toward its truth.
    counts_values: bool = False
    #: How many tensors agree.
    same: int = field(default=0, compare=False)
    #: For each numbered layer, such as `model.layers.3`, the `rel_l2` of all its tensors together.
    by_depth: dict[str, float | None] = field(default_factory=dict, compare=False)
    #: Where no name matches, a prefix for each side under which most would. One of them may be empty.
    prefixes: tuple[str, str] | None = field(default=None, compare=False)

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed or (self.counts_values and self.values))

    def __repr__(self) -> str:
        return f"<Difference: {_with_advice(self)}>"

    def _repr_html_(self) -> str:
        from lazyckpt._display.notebook import render_changes

        sizes = {"Largest changes": [(name, self.changed[name].rel_l2) for name in largest_changes(self)]}
        sizes["By depth"] = list(depth_rows(self.by_depth))
        others = {
            "Changed in shape or type": {
                name: f"{each.dtypes[0]} {each.shapes[0]} -> {each.dtypes[1]} {each.shapes[1]}"
                for name, each in self.changed.items()
                if not each.rel_l2 or len(set(each.dtypes)) > 1
            },
            "Removed": dict.fromkeys(self.removed, ""),
            "Added": dict.fromkeys(self.added, ""),
            "Plain values": {path: old_and_new(each) for path, each in self.values.items()},
        }
        return render_changes(_with_advice(self), sizes, others)


def summary_of(found: Difference) -> str:
    counts = (
        f"{len(found.changed)} changed, {len(found.added)} added, {len(found.removed)} removed, {found.same} the same"
    )
    return counts + (f"; plain values that differ: {len(found.values):,}" if found.values else "")


def _with_advice(found: Difference) -> str:
    if found.prefixes is None:
        return summary_of(found)
    a, b = (f"{side}.under({prefix!r})" if prefix else side for side, prefix in zip("ab", found.prefixes))
    return f"{summary_of(found)}; no name matches, so try diff({a}, {b})"


def largest_changes(found: Difference) -> list[str]:
    """The names of the tensors whose values have changed, by falling `rel_l2`."""
    sizes = {name: change.rel_l2 for name, change in found.changed.items() if change.rel_l2}
    return sorted(sizes, key=lambda name: (-sizes[name], natural_key(name)))


def diff(
    a: Any,
    b: Any,
    *,
    rtol: float = 0,
    atol: float = 0,
    values: bool = False,
    select: Pattern | Iterable[Pattern] = (),
    progress: bool = False,
) -> Difference:
    """Compare two checkpoints, paths or structures of tensors by name, in bounded memory.

    Values agree when `|a - b| <= atol + rtol * |b|`, or both are NaN. Another dtype is a change in itself,
    unless a tolerance is given and the values are within it.

    The plain values that differ, such as an epoch, are listed too. They make the result true only with `values`.
    `select` keeps the comparison to the tensors and values that match a pattern, as in `Checkpoint.select`.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError("rtol and atol cannot be negative")
    checkpoints = as_checkpoint(a), as_checkpoint(b)
    try:
        # A structure in memory keeps its plain values, which its checkpoint lacks.
        old, new = (values_by_path(made if made.format else given) for made, given in zip(checkpoints, (a, b)))
    except LimitError as error:
        if values:
            raise
        old, new = {}, {}
        warnings.warn(str(error), stacklevel=2)
    first, second = (dict(checkpoint.items()) for checkpoint in checkpoints)
    if patterns := [select] if isinstance(select, str | re.Pattern) else list(select):
        sides = first, second, old, new
        chosen = _chosen(patterns, {name for side in sides for name in side})
        first, second, old, new = ({name: side[name] for name in side if name in chosen} for side in sides)
    pairs = {
        name: Comparison(view_of(tensor), view_of(second[name]), rtol, atol, any_type=bool(rtol or atol))
        for name, tensor in first.items()
        if name in second
    }
    scan([job for pair in pairs.values() if (job := pair.job())], "Comparing", progress)
    changed = {name: _change(pair) for name, pair in pairs.items() if pair.differs}
    return Difference(
        [name for name in second if name not in first],
        [name for name in first if name not in second],
        changed,
        changed_values(old, new),
        values,
        len(pairs) - len(changed),
        change_by_depth(pairs),
        matching_prefixes(*checkpoints),
    )


def _chosen(patterns: Iterable[Pattern], names: set[str]) -> set[str]:
    """The names that match. A pattern may well match on one side only, but one that matches nothing is a mistake."""
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := matching(pattern, names)):
            text = getattr(pattern, "pattern", pattern)
            raise UnknownName(text, f"no name in either checkpoint matches {text!r}", sorted(names))
        chosen |= found
    return chosen


def _change(comparison: Comparison) -> Change:
    a, b = comparison.views
    return Change((a.shape, b.shape), (a.record.stored_as, b.record.stored_as), *comparison.distances())
