"""An overview that fits a screen. All text goes to rich as `Text`, so none is taken for markup."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from lazyckpt._display.outline import Branch, pruned
from lazyckpt._display.overview import Overview
from lazyckpt._sizes import format_size
from lazyckpt._tree.printing import bar, clipped, plural, printable

_BAR = 10
_MIN_NAME = 16
_VALUE_ROWS = 8
_FRAME_ROWS = 7  # the title, the totals, blank lines and the prompt
_MIN_ROWS = 24  # on a short terminal, scrolling a little is better than showing nothing


def print_overview(overview: Overview) -> None:
    console = Console(highlight=False)
    values = overview.values[:_VALUE_ROWS]
    other_rows = _FRAME_ROWS + len(values) + (2 if overview.foreign else 0)
    room = max(_MIN_ROWS, console.height - other_rows)
    root = pruned(overview.root, room)
    console.print(Text(printable(overview.title), "bold"), soft_wrap=True)
    console.print(Text(overview.totals + "\n", "dim"))

    for line in _lines(root, console.width):
        line.rstrip()
        console.print(line, soft_wrap=True)

    if values:
        console.print()
        width = max(len(name) for name, _ in values)
        for label, value in values:
            console.print(Text.assemble(f"{label:{width}}  ", (value, "cyan")), no_wrap=True, overflow="ellipsis")
        if len(overview.values) > len(values):
            console.print(Text("… and more values", "dim"))
    if overview.foreign:
        shown = ", ".join(clipped(name, 80) for name in overview.foreign[:12])
        more = f" and {len(overview.foreign) - 12:,} more" if len(overview.foreign) > 12 else ""
        console.print(Text.assemble("\n", ("Named by the pickle, and not run: ", "yellow"), shown + more))


def _lines(root: Branch, width: int) -> Iterator[Text]:
    """Where it is too narrow, the bars shrink, and then the names that do not fit get a line to themselves."""
    rows = [(guide, below, _cells(branch), branch) for guide, below, branch in _rows(root, None)]
    if not rows:
        return
    names = max(len(guide) + cells[0].cell_len for guide, _, cells, _ in rows)
    shapes, dtypes, sizes = (max(cells[n].cell_len for _, _, cells, _ in rows) for n in (1, 2, 3))
    spare = width - shapes - dtypes - sizes - 8
    bars = min(_BAR, max(_BAR // 2, spare - names))
    names = max(_MIN_NAME, min(names, spare - bars)) if names > _MIN_NAME else names
    for guide, below, (name, shape, dtype, size), branch in rows:
        name = Text.assemble((guide, "dim"), name)
        if name.cell_len > names:
            yield name
            name = Text(f"{below}│" if branch.children else below, "dim")
        for cell, length in ((name, names), (shape, shapes), (dtype, dtypes)):
            cell.pad_right(length - cell.cell_len)
        size.pad_left(sizes - size.cell_len)
        yield Text("  ").join([name, shape, dtype, size, Text(bar(branch.nbytes / max(1, root.nbytes), bars), "blue")])


def _cells(branch: Branch) -> tuple[Text, Text, Text, Text]:
    name = Text.assemble((clipped(branch.label, 100), "" if branch.shape else "bold"))
    if branch.tied_to:
        name.append(f" = {branch.tied_to}", "yellow")
    shape = Text(clipped(branch.shape, 30), "cyan") if branch.shape else Text(plural(branch.count, "tensor"), "dim")
    return name, shape, Text(branch.dtype, "green"), Text("tied" if branch.tied_to else format_size(branch.nbytes))


def _rows(parent: Branch, indent: str | None) -> Iterator[tuple[str, str, Branch]]:
    """Each branch, with the guides before its name and those that go on below it."""
    for branch in parent.children:
        last = branch is parent.children[-1]
        below = "" if indent is None else indent + ("  " if last else "│ ")
        yield "" if indent is None else indent + ("└ " if last else "├ "), below, branch
        yield from _rows(branch, below)
