import html.parser
import os
import pty
import subprocess
import sys

import numpy as np
import torch

import lazyckpt
from lazyckpt._cli.main import main
from tests.reference import Call, zip_with_pickle

NASTY = "\x1b]0;x\x07[bold red]<img src=x onerror=alert(1)>"


def tree_of(capsys, monkeypatch, path):
    monkeypatch.setenv("COLUMNS", "140")
    monkeypatch.setenv("LINES", "40")
    assert main(["ls", "--tree", str(path)]) == 0
    return capsys.readouterr().out


def test_layers_fold_and_ties_and_values_show(capsys, monkeypatch, saved):
    state = {f"layers.{n}.experts.{e}.w": torch.ones(4, 8 if n == 5 else 4) for n in range(40) for e in range(3)}
    state["embed"] = state["head"] = torch.ones(1000)
    text = tree_of(capsys, monkeypatch, saved({"model": state, "epoch": 7, "hook": Call(os.system, "true")}))
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert rows[1] == "torch-zip, 122 tensors, 3,968 elements, 11.9 kB"
    assert any("{0..4,6..39}.experts.{0..2}.w [4, 4] float32 7.5 kB" in row for row in rows)
    assert any("5.experts.{0..2}.w [4, 8] float32 384 B" in row for row in rows)
    assert any("head = model.embed [1000] float32 tied" in row for row in rows)
    assert "epoch 7" in rows
    assert rows[-1].endswith("not run: posix.system")


def test_names_that_do_not_fold_still_fit_a_screen(capsys, monkeypatch, tmp_path):
    tensors = {f"group_{n % 7}.part_{n % 50}.name_{n}": np.ones(1) for n in range(3000)}
    (path,) = lazyckpt.save(tensors, tmp_path / "model.safetensors")
    text = tree_of(capsys, monkeypatch, path)
    assert len(text.splitlines()) <= 40
    assert ("3,000 tensors" in text, "group_6" in text, " more" in text) == (True, True, True)


def test_a_terminal_gets_the_tree_and_no_escape_from_the_file(saved):
    path = saved({"layers": [torch.ones(1), torch.ones(1)], NASTY: torch.ones(1), "note": NASTY})
    reader, terminal = pty.openpty()
    env = os.environ | {"COLUMNS": "200"}
    subprocess.run([sys.executable, "-m", "lazyckpt", "ls", path], stdout=terminal, check=True, env=env)
    text = os.read(reader, 1 << 16).decode()
    os.close(reader)
    os.close(terminal)
    assert ("layers.{0..1}" in text, text.count("[bold red]"), "\x07" in text) == (True, 2, False)


def test_the_notebook_view_is_inert_and_reads_nothing(saved):
    checkpoint = lazyckpt.open(saved({NASTY: {"a": torch.ones(1), "b": torch.ones(1)}, "note": NASTY}))
    before, tags, texts = checkpoint.stats, set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.add(tag), texts.append
    parser.feed(checkpoint._repr_html_())
    assert tags == {"style", "div", "b", "span", "details", "summary"}
    assert "".join(texts).count("<img src=x") == 2
    assert checkpoint.stats == before


def test_a_value_that_unfolds_for_ever_is_shown_in_part(capsys, monkeypatch, tmp_path):
    path = zip_with_pickle(tmp_path / "model.pt", b"}\x8c\x01k)" + b"2\x86" * 60 + b"s.")
    assert "k  [[[…], […]], [[…], […]]]" in tree_of(capsys, monkeypatch, path)
