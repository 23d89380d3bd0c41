"""The result of `diff` for a terminal: the largest changes, then trees of all that differs."""

import math
from collections.abc import Iterable

from rich.text import Text

from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._checks.diff import Change, Difference
from lazyckpt._display.outline import Leaf, folded, outline
from lazyckpt._display.terminal import Row, Screen, branches, tree_row
from lazyckpt._tree.names import natural_key
from lazyckpt._tree.printing import clipped, format_shape

_FRAME_ROWS = 8  # headings, blank lines, the summary and the prompt


def print_differences(found: Difference, first: Checkpoint, second: Checkpoint, top: int, depth: int | None) -> None:
    screen = Screen()
    sizes = {name: change.rel_l2 for name, change in found.changed.items() if change.rel_l2}
    largest = sorted(sizes, key=lambda name: (-sizes[name], natural_key(name)))[:top]
    full_bar = max(filter(math.isfinite, sizes.values()), default=1.0)
    other_rows = _FRAME_ROWS + len(largest)

    def share(size: float | None) -> float:
        return min(1.0, (size or 0) / full_bar)

    if largest:
        rows = [_heading("Largest changes", "max_abs", "rel_l2")]
        for name in largest:
            change = found.changed[name]
            rows.append(Row(name, [_figure(change.max_abs), _figure(change.rel_l2)], share(change.rel_l2)))
        screen.rows(rows, left=0)
        screen.line()
    if len(largest) < len(found.changed) or any(len(set(change.dtypes)) > 1 for change in found.changed.values()):
        root = screen.cut(folded((name, _leaf(change)) for name, change in found.changed.items()), depth, other_rows)
        rows = [tree_row(guide, each, _figure(each.change), share(each.change)) for guide, each in branches(root)]
        screen.rows([_heading("Changed", "", "", "max rel_l2"), *rows], left=2)
        screen.line()
    for title, names, checkpoint in (("Removed", found.removed, first), ("Added", found.added, second)):
        if names:
            screen.line(title, "bold underline")
            screen.sizes(screen.cut(outline((name, checkpoint[name]) for name in names), depth, other_rows))
            screen.line()
    if found.values:
        screen.line("Plain values", "bold underline")
        paths = sorted(found.values, key=lambda path: path.count("."))[:top]  # `epoch` before a loop's counters
        changes = ((path, found.values[path]) for path in paths)
        screen.pairs([(path, f"{each.old or '(absent)'} -> {each.new or '(absent)'}") for path, each in changes])
        if len(paths) < len(found.values):
            screen.line(f"… {len(found.values) - len(paths):,} more; --all lists them", "dim")
        screen.line()


def _heading(title: str, *columns: str) -> Row:
    return Row(title, [Text(column, "dim") for column in columns], style="bold underline")


def _figure(value: float | None) -> Text:
    return Text("-" if value is None else f"{value:.3g}")


def _leaf(change: Change) -> Leaf:
    dtypes = (clipped(dtype, 24) for dtype in change.dtypes)
    return Leaf(_from_to(map(format_shape, change.shapes)), _from_to(dtypes), change=change.rel_l2)


def _from_to(pair: Iterable[str]) -> str:
    return " -> ".join(dict.fromkeys(pair))
