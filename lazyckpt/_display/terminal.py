"""Trees and tables that fit a screen. All text goes to rich as `Text`, so none is taken for markup."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from lazyckpt._base.messages import listed
from lazyckpt._base.sizes import format_size
from lazyckpt._display.outline import Branch, pruned, to_depth
from lazyckpt._display.overview import Overview
from lazyckpt._tree.printing import bar, clipped, plural, printable

_BAR = 10
_GAP = 2  # between columns
_MIN_NAME = 16
_USUAL_NAME = 48  # a name of this length always widens its column. A longer one does so if most are about as long
_SHORTENED_NAME = 36  # the room that any other asks for
_VALUE_ROWS = 8
_FRAME_ROWS = 7  # the title, the totals, blank lines and the prompt
_MIN_ROWS = 32  # on a short terminal, scrolling a little is better than hiding the shapes of a layer
_SETTINGS = re.compile(r"\{'[^{}]*\}")  # as in the names of Lightning's callbacks


class Row(NamedTuple):
    name: str
    cells: Sequence[Text]
    share: float | None = None  # the length of its bar, from 0 to 1
    guide: str = ""  # the lines of a tree, before the name
    style: str = ""
    remark: str = ""  # after the name, as far as there is room


class Screen:
    def __init__(self) -> None:
        self.console = Console(highlight=False)

    def line(self, text: Text | str = "", style: str = "") -> None:
        """One line, which is cut off where the screen ends."""
        text = Text(printable(text), style) if isinstance(text, str) else text
        text.rstrip()
        self.console.print(text, no_wrap=True, overflow="ellipsis")

    def rows(self, rows: Sequence[Row], left: int) -> None:
        """Aligned columns, of which the first `left` are text. Where it is narrow the bars shrink, then the names."""
        if not rows:
            return
        widths = [max(cell.cell_len for cell in column) for column in zip(*(row.cells for row in rows))]
        has_bars = any(row.share is not None for row in rows)
        spare = self.console.width - sum(width + _GAP for width in widths if width) - _GAP * has_bars
        wanted = _name_width(rows)
        bars = min(_BAR, max(_BAR // 2, spare - wanted)) * has_bars
        names = min(wanted, max(_MIN_NAME, spare - bars))
        for row in rows:
            line = Text.assemble((row.guide, "dim"), (shortened(row.name, names - len(row.guide)), row.style))
            if row.remark and (room := names - line.cell_len) >= _MIN_NAME // 2:
                line.append(shortened(row.remark, room), "yellow")
            line.truncate(names, pad=True)
            for at, (cell, width) in enumerate(zip(row.cells, widths)):
                padding = " " * (width - cell.cell_len)
                if width:
                    line += Text.assemble(" " * _GAP, *((cell, padding) if at < left else (padding, cell)))
            if row.share:
                line.append(" " * _GAP + bar(row.share, bars), "blue")
            self.line(line)

    def table(self, rows: Sequence[Sequence[str]], expendable: int) -> None:
        """A heading and rows that start with a name. One column is left out if the names need its room."""
        widths = [max(map(cell_len, column)) + _GAP for column in zip(*rows)]
        if min(widths[0], _SHORTENED_NAME) + sum(widths[1:]) - _GAP > self.console.width:
            rows, left = [[*row[:expendable], *row[expendable + 1 :]] for row in rows], expendable - 1
        else:
            left = expendable
        styles = ["dim", *[""] * len(rows)]
        self.rows([Row(row[0], [Text(cell, s) for cell in row[1:]], style=s) for row, s in zip(rows, styles)], left)

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Names, each with a short text."""
        width = min(_name_width([Row(name, ()) for name, _ in pairs]), self.console.width // 2)
        for name, value in pairs:
            label = Text(shortened(name, width))
            label.truncate(width, pad=True)
            self.line(Text.assemble(label, " " * _GAP, (printable(value), "cyan")))

    def cut(self, root: Branch, depth: int | None, other_rows: int) -> Branch:
        """The tree to the given depth, or else as much of it as fits beside the other rows."""
        return to_depth(root, depth) if depth else pruned(root, max(_MIN_ROWS, self.console.height - other_rows))

    def sizes(self, root: Branch) -> None:
        """A tree of shapes, types and sizes."""
        rows = []
        for guide, branch in branches(root):
            size = Text("tied" if branch.tied_to else format_size(branch.nbytes))
            rows.append(tree_row(guide, branch, size, branch.nbytes / max(1, root.nbytes)))
        self.rows(rows, left=2)


def shortened(name: str, width: int) -> str:
    """A name in so many columns. The middle goes, since the layer's number and part are near the end."""
    name = _plain(name)
    if cell_len(name) <= width:
        return name
    kept = max(0, width - 1)
    while cell_len(short := name[: kept // 3] + "…" + name[len(name) - (kept - kept // 3) :]) > width and kept:
        kept -= 1  # some characters take two columns
    return short


def _plain(name: str) -> str:
    return printable(_SETTINGS.sub("{…}", name))


def _name_width(rows: Sequence[Row]) -> int:
    """A width that fits all the names, except those that are far longer than most."""
    lengths = sorted(len(row.guide) + cell_len(_plain(row.name)) for row in rows)
    most = max(_USUAL_NAME, 2 * lengths[len(lengths) // 2])
    lengths += (len(row.guide) + cell_len(_plain(row.name + row.remark)) for row in rows if row.remark)
    return max(length if length <= most else _SHORTENED_NAME for length in lengths)


def branches(parent: Branch, indent: str | None = None) -> Iterator[tuple[str, Branch]]:
    """Each branch, with the guides before its name."""
    for branch in parent.children:
        last = branch is parent.children[-1]
        yield "" if indent is None else indent + ("└ " if last else "├ "), branch
        yield from branches(branch, "" if indent is None else indent + ("  " if last else "│ "))


def tree_row(guide: str, branch: Branch, figure: Text, share: float) -> Row:
    shape = Text(clipped(branch.shape, 30), "cyan") if branch.shape else Text(plural(branch.count, "tensor"), "dim")
    remark = f" = {branch.tied_to}" if branch.tied_to else ""
    cells = shape, Text(branch.dtype, "green"), figure
    return Row(branch.label, cells, share, guide, "" if branch.shape else "bold", remark)


def print_overview(overview: Overview, depth: int | None = None) -> None:
    screen = Screen()
    values = overview.values[:_VALUE_ROWS]
    screen.line(shortened(overview.title, screen.console.width), "bold")
    screen.console.print(Text(overview.totals + "\n", "dim"))
    screen.sizes(screen.cut(overview.root, depth, _FRAME_ROWS + len(values) + (2 if overview.foreign else 0)))
    if values:
        screen.line()
        screen.pairs(values)
        if len(overview.values) > len(values):
            screen.line("… and more values: --json has them all, and `show` prints one in full", "dim")
    if overview.foreign:
        shown = listed([clipped(name, 80) for name in overview.foreign], 12)
        screen.console.print(Text.assemble("\n", ("Named by the pickle, and not run: ", "yellow"), shown))
