"""The result of `diff` for a terminal: the largest changes, the change by depth, then trees of all that differs."""

from collections.abc import Iterable

from rich.text import Text

from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._checks.depth import depth_rows
from lazyckpt._checks.diff import Change, Difference, largest_changes
from lazyckpt._checks.values import old_and_new
from lazyckpt._display.outline import Leaf, folded, outline
from lazyckpt._display.terminal import Row, Screen, branches, tree_row
from lazyckpt._tree.printing import clipped, format_shape, full_bar

_MAX_LAYERS = 128
_FRAME_ROWS = 8  # headings, blank lines, the summary and the prompt


def print_differences(found: Difference, first: Checkpoint, second: Checkpoint, top: int, depth: int | None) -> None:
    screen = Screen()
    largest = largest_changes(found)[:top]
    longest = full_bar(change.rel_l2 for change in found.changed.values())
    other_rows = _FRAME_ROWS + len(largest)

    def share(size: float | None) -> float:
        return min(1.0, (size or 0) / longest)

    if largest:
        rows = [_heading("Largest changes", "max_abs", "rel_l2")]
        for name in largest:
            change = found.changed[name]
            rows.append(Row(name, [_figure(change.max_abs), _figure(change.rel_l2)], share(change.rel_l2)))
        screen.rows(rows, left=0)
        screen.line()
    if any(found.by_depth.values()):
        _print_depths(screen, list(depth_rows(found.by_depth)))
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
        screen.pairs([(path, old_and_new(found.values[path])) for path in paths])
        if len(paths) < len(found.values):
            screen.line(f"… {len(found.values) - len(paths):,} more; --all lists them", "dim")
        screen.line()


def _print_depths(screen: Screen, layers: list[tuple[str, float | None]]) -> None:
    longest = full_bar(size for _, size in layers)
    rows = [Row(name, [_figure(size)], min(1.0, (size or 0) / longest)) for name, size in layers[:_MAX_LAYERS]]
    screen.rows([_heading("By depth", "rel_l2"), *rows], left=0)
    if len(rows) < len(layers):
        screen.line(f"… {len(layers) - len(rows):,} more; --json lists them", "dim")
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
