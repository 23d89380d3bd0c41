"""Every example in the manual runs, unless the line before it says why it cannot."""

import inspect
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import lazyckpt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n\n?)?```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    return [(language, code) for excused, language, code in BLOCK.findall(page.read_text()) if not excused]


def name_of(page):
    return str(page.relative_to(ROOT))


def run_shell(code):
    """Every command must succeed. An example in which `diff` or `verify` finds something handles that with `||`."""
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    subprocess.run(["bash", "-e", "-o", "pipefail", "-c", code], check=True, env=os.environ | {"PATH": path})


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name_of)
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
    namespace = {"__name__": "__example__"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        else:
            run_shell(code)


def test_an_excuse_covers_one_example(tmp_path):
    excused = "<!-- not run: it is slow -->\n```sh\nsleep 60\n```\n"
    (page := tmp_path / "page.md").write_text(f"{excused}```sh\ntrue\n```\n{excused}")
    assert examples(page) == [("sh", "true\n")]


def test_an_example_fails_on_any_status_but_0(saved, monkeypatch):
    monkeypatch.chdir(saved({"w": torch.zeros(2)}).parent)
    saved({"w": torch.ones(2)})
    with pytest.raises(subprocess.CalledProcessError, match="exit status 1"):
        run_shell("lazyckpt diff model0.pt model1.pt | cat\ntrue")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_example_is_overlooked(page):
    """One that is indented, or marked `bash` or `py`, would be neither run nor excused. Output is marked `text`."""
    fences = re.findall(r"^ *```(.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    assert set(fences[::2]) <= {"text"}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", linked.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_page_on_the_api_is_complete():
    page = (ROOT / "docs/api.md").read_text()
    words = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    members = [name for cls in (lazyckpt.Checkpoint, lazyckpt.LazyTensor, lazyckpt.Limits) for name in vars(cls)]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name for name in (*lazyckpt.__all__, *members, *extras) if not name.startswith("_")} - words == set()

    public = {name: getattr(lazyckpt, name) for name in lazyckpt.__all__} | dict(vars(lazyckpt.Checkpoint))
    for name, function in public.items():
        if inspect.isfunction(function) and not name.startswith("_"):
            arguments = re.search(rf"`{name}\((.*?)\)`", page)[1]
            assert set(inspect.signature(function).parameters) - {"self", *re.findall(r"\w+", arguments)} == set(), name


@pytest.mark.slow
def test_the_first_example_runs_on_the_published_gpt2():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    example = (ROOT / "README.md").read_text().split("```python\n")[1].partition("```")[0]
    try:
        published = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    except Exception as error:
        pytest.skip(f"openai-community/gpt2 cannot be fetched: {type(error).__name__}")
    exec(example, found := {})
    assert (found["rows"] == published["wte.weight"][16:32].numpy()).all() and found["rows"].flags.writeable
    assert len(found["tensors"]) == 4 * 13
    assert all(tensor.equal(published[name].bfloat16()) for name, tensor in found["tensors"].items())
