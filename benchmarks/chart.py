"""Draws docs/performance.svg from the tables in docs/performance.md. Run `python -m benchmarks.chart`."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
_ROW = re.compile(r"^\| (.+?) \| [\d,]+ ms \|.*\| ([\d.]+) \|$", re.MULTILINE)
_NO_PEER = re.compile("lazyckpt|bare|^only ")  # ourselves, the machine's limit, or a part of the work
_LEFT, _DOUBLING, _LINE = 420, 48, 24


def speedups(page: str) -> dict[str, tuple[str, float]]:
    """For each race that has peers, the fastest of them and its time relative to lazyckpt's."""
    found = {}
    for section in page.split("\n### ")[1:]:
        title, rows = section.partition("\n")[0], _ROW.findall(section)
        peers = [(float(ratio), name) for name, ratio in rows if not _NO_PEER.search(name)]
        if peers and "lazyckpt" in rows[0][0]:
            ratio, name = min(peers)
            found[title.replace("`", "")] = name.replace("`", "").partition(",")[0], ratio
    return found


def draw(races: dict[str, tuple[str, float]]) -> str:
    def x(ratio: float) -> float:
        return _LEFT + _DOUBLING * (math.log2(max(ratio, 0.125)) + 3)

    bottom = 44 + _LINE * len(races)
    parts = ['<text x="12" y="22" font-weight="bold">Speed relative to the fastest other reader (log scale)</text>']
    for tick in (0.125, 0.25, 0.5, 1, 2, 4, 8, 16):
        parts.append(f'<path d="M{x(tick):.0f} 36V{bottom}" stroke="{"#555" if tick == 1 else "#e4e4e4"}"/>')
        parts.append(f'<text x="{x(tick):.0f}" y="{bottom + 16}" text-anchor="middle" fill="#666">{tick:g}x</text>')
    for n, (title, (peer, ratio)) in enumerate(races.items()):
        y, (start, end) = 44 + _LINE * n, sorted((x(1), x(ratio)))
        colour = "#3b7dc4" if ratio >= 1 else "#c9652b"
        parts += [
            f'<text x="{_LEFT - 10}" y="{y + 12}" text-anchor="end">{escape(title)}</text>',
            f'<rect x="{start:.0f}" y="{y}" width="{max(1, end - start):.0f}" height="15" fill="{colour}"/>',
            f'<text x="{end + 6:.0f}" y="{y + 12}">{ratio:.1f}x <tspan fill="#666">{escape(peer)}</tspan></text>',
        ]
    frame = f'viewBox="0 0 1000 {bottom + 28}" font-family="sans-serif" font-size="13" fill="#222"'
    body = "\n".join(['<rect width="100%" height="100%" fill="white"/>', *parts])
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>\n{body}\n</svg>\n'


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw(speedups((DOCS / "performance.md").read_text())))
