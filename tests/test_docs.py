"""Every example in the manual runs, unless the line before it says why it cannot."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n\n?)?```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    return [(language, code) for excused, language, code in BLOCK.findall(page.read_text()) if not excused]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: str(page.relative_to(ROOT)))
def test_examples(page, s3, tmp_path, monkeypatch):
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(8))})
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    state = {"epoch": 3, "state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}
    torch.save(state, tmp_path / "last.ckpt")
    s3.fs.makedirs("models", exist_ok=True)
    s3.fs.put(str(tmp_path / "last.ckpt"), "models/last.ckpt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    namespace = {"__name__": "__example__"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        else:
            # Status 1 only says that `diff` or `verify` found something.
            script = 'set -o pipefail; lazyckpt() { command lazyckpt "$@" || [ $? = 1 ]; }\n' + code
            subprocess.run(["bash", "-ec", script], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
