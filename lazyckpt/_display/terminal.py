"""An overview that fits a screen. All text goes to rich as `Text`, so none is taken for markup."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lazyckpt._display.outline import Branch, pruned
from lazyckpt._display.overview import Overview
from lazyckpt._display.text import bar, clipped, plural, printable
from lazyckpt._sizes import format_size

_BAR = 10
_VALUE_ROWS = 8
_MIN_ROWS = 24  # on a short terminal, scrolling a little is better than showing nothing


def print_overview(overview: Overview) -> None:
    console = Console(highlight=False)
    values = overview.values[:_VALUE_ROWS]
    room = max(_MIN_ROWS, console.height - 7 - len(values) - 2 * bool(overview.foreign))
    root = pruned(overview.root, room)
    console.print(Text(printable(overview.title), "bold"), soft_wrap=True)
    console.print(Text(overview.totals + "\n", "dim"))

    table = Table.grid(padding=(0, 2))
    table.add_column(overflow="fold")
    for justify in ("left", "left", "right", "left"):
        table.add_column(no_wrap=True, justify=justify)
    for guide, branch in _rows(root, None):
        name = Text.assemble((guide, "dim"), (clipped(branch.label, 100), "" if branch.shape else "bold"))
        if branch.tied_to:
            name.append(f" = {branch.tied_to}", "yellow")
        shape = Text(clipped(branch.shape, 30), "cyan") if branch.shape else Text(plural(branch.count, "tensor"), "dim")
        size = "tied" if branch.tied_to else format_size(branch.nbytes)
        share = Text(bar(branch.nbytes / max(1, root.nbytes), _BAR), "blue")
        table.add_row(name, shape, Text(branch.dtype, "green"), size, share)
    console.print(table)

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


def _rows(parent: Branch, indent: str | None) -> Iterator[tuple[str, Branch]]:
    for branch in parent.children:
        last = branch is parent.children[-1]
        yield "" if indent is None else indent + ("└ " if last else "├ "), branch
        yield from _rows(branch, "" if indent is None else indent + ("  " if last else "│ "))
