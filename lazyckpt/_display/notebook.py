"""An overview or a difference as a collapsible tree. It needs no script, and takes the notebook's colours."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import islice

from lazyckpt._base.sizes import format_size
from lazyckpt._display.outline import Branch, pruned
from lazyckpt._display.overview import Overview
from lazyckpt._tree.printing import clipped, full_bar, plural, printable

_MAX_ROWS = 1000
_MAX_CHANGES = 200  # rows of each section
_MAX_OPEN = 40  # a longer section starts closed
_STYLE = """<style>
.lazyckpt { font: 13px/1.7 ui-monospace, monospace; max-width: 62em }
.lazyckpt .row { display: grid; grid-template-columns: 1fr 13em 8em 6em 7em; gap: 1em; align-items: center }
.lazyckpt .row.change { grid-template-columns: 1fr 10em 12em; padding-left: 4ch }
.lazyckpt .row:hover { background: #8882 }
.lazyckpt .row > :first-child, .lazyckpt .value { overflow-wrap: anywhere }
.lazyckpt summary { cursor: pointer; list-style: none }
.lazyckpt summary b::before { content: "▸ "; margin-left: -2ch }
.lazyckpt details[open] > summary b::before { content: "▾ " }
.lazyckpt .size { text-align: right }
.lazyckpt .bar { height: .7em; background: #4a90d9 }
.lazyckpt .dim { opacity: .65 }
.lazyckpt .value { padding-left: 4ch }
</style>"""


def render_failure(title: str, error: Exception) -> str:
    return f"<pre>{_text(title)}\n{_text(str(error))}</pre>"


def render_overview(about: Overview) -> str:
    root = pruned(about.root, _MAX_ROWS)
    values = [f'{_text(name)} <span class="dim">{_text(value)}</span>' for name, value in about.values]
    return (
        f'{_STYLE}<div class="lazyckpt"><b>{_text(about.title)}</b><div class="dim">{_text(about.totals)}</div>'
        + "".join(_branch(branch, 0, root.nbytes) for branch in root.children)
        + _section("Other values", values)
        + _section("Named by the pickle, and not run", [_text(clipped(name, 200)) for name in about.foreign[:200]])
        + "</div>"
    )


def render_changes(
    title: str, sizes: Mapping[str, Sequence[tuple[str, float | None]]], others: Mapping[str, Mapping[str, str]]
) -> str:
    """Sections of names with their relative changes, and then sections of names with a remark."""
    sections = []
    for heading, rows in sizes.items():
        longest = full_bar(size for _, size in rows)
        inside = "".join(_change(name, size, longest) for name, size in rows[:_MAX_CHANGES])
        inside += "".join(f'<div class="value">{line}</div>' for line in _rest(len(rows)))
        sections.append(_details(heading, inside, is_open=len(rows) <= _MAX_OPEN))
    for heading, remarks in others.items():
        lines = [
            f'{_text(clipped(name, 200))} <span class="dim">{_text(remark)}</span>'
            for name, remark in islice(remarks.items(), _MAX_CHANGES)
        ]
        sections.append(_section(heading, lines + _rest(len(remarks))))
    return f'{_STYLE}<div class="lazyckpt"><b>{_text(title)}</b>{"".join(sections)}</div>'


def _change(name: str, size: float | None, longest: float) -> str:
    return (
        f'<div class="row change"><span>{_text(clipped(name, 200))}</span>'
        f'<span class="size"><span class="dim">rel_l2</span> {"-" if size is None else f"{size:.3g}"}</span>'
        f'<span class="bar" style="width: {100 * min(1.0, (size or 0) / longest):.1f}%"></span></div>'
    )


def _rest(count: int) -> list[str]:
    return [f"… {count - _MAX_CHANGES:,} more"] if count > _MAX_CHANGES else []


def _text(text: str) -> str:
    # A notebook would typeset what lies between dollar signs.
    return escape(printable(text)).replace("$", "<span>$</span>")


def _branch(branch: Branch, depth: int, total: int) -> str:
    label = _text(clipped(branch.label, 200))
    label = f"<b>{label}</b>" if branch.children else label
    if branch.tied_to:
        label += f' <span class="dim">= {_text(branch.tied_to)}</span>'
    cells = (
        f'<span style="padding-left: {2 * depth + 2}ch">{label}</span>'
        f'<span class="dim">{clipped(branch.shape, 60) or plural(branch.count, "tensor")}</span>'
        f'<span class="dim">{_text(branch.dtype)}</span>'
        f'<span class="size">{"tied" if branch.tied_to else format_size(branch.nbytes)}</span>'
        f'<span class="bar" style="width: {100 * branch.nbytes / max(1, total):.1f}%"></span>'
    )
    if not branch.children:
        return f'<div class="row">{cells}</div>'
    inside = "".join(_branch(child, depth + 1, total) for child in branch.children)
    return f'<details{" open" if depth == 0 else ""}><summary class="row">{cells}</summary>{inside}</details>'


def _section(title: str, lines: list[str]) -> str:
    return _details(title, "".join(f'<div class="value">{line}</div>' for line in lines))


def _details(title: str, inside: str, is_open: bool = False) -> str:
    summary = f'<summary style="padding-left: 2ch"><b>{title}</b></summary>'
    return inside and f"<details{' open' if is_open else ''}>{summary}{inside}</details>"
