"""Keeps the races' output in docs/results.md, and the table at the top of docs/performance.md in step with it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
RESULTS, PERFORMANCE = DOCS / "results.md", DOCS / "performance.md"

_INTRODUCTION = """# Results

`python -m benchmarks --record` writes this page. [Performance](performance.md) has the summary and the method.
"""
_SUMMARY_HEAD = "| Work | lazyckpt | Best peer | Its time | Ratio |\n|---|--:|---|--:|--:|\n"
_ROW = re.compile(r"^\| (.+?) \| ([\d,]+ ms) \|.*\| ([\d.]+) \|$", re.MULTILINE)
_NO_PEER = re.compile("lazyckpt|bare|^only ")  # ourselves, the machine's limit, or a part of the work


def record(name: str, output: str, order: Sequence[str]) -> None:
    """Replace one race's section, and leave the others as they are."""
    _, *parts = re.split(r"^## (\w+)\n", RESULTS.read_text() if RESULTS.exists() else "", flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2])) | {name: output}
    page = _INTRODUCTION + "".join(f"\n## {each}\n\n{sections[each].strip()}\n" for each in order if each in sections)
    RESULTS.write_text(page)
    before, _, rest = PERFORMANCE.read_text().partition(_SUMMARY_HEAD)
    after = re.sub(r"\A(\|.*\n)*", "", rest)
    PERFORMANCE.write_text(before + _SUMMARY_HEAD + "".join(_summary(page)) + after)


def _summary(page: str) -> Iterator[str]:
    """A row for each table that has a peer."""
    for table in page.split("\n### ")[1:]:
        title, rows = table.partition("\n")[0], _ROW.findall(table)
        peers = [(float(ratio), name, time) for name, time, ratio in rows if not _NO_PEER.search(name)]
        if peers and "lazyckpt" in rows[0][0]:
            ratio, name, time = min(peers)
            shown = f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**"
            yield f"| {title} | {rows[0][1]} | {name} | {time} | {shown} |\n"
