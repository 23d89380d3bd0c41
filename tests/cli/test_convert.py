import argparse
import fractions
import json
import os
import pathlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lazyckpt
from lazyckpt._cli.main import main
from tests.reference import assert_all_same

STATE = {"model.a": torch.randn(4, 4), "model.b": torch.randn(4), "head": torch.full((2,), 1e9)}


@pytest.fixture
def convert(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["convert", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def source(saved):
    args = argparse.Namespace(rate=0.1, data=pathlib.Path("/data"))
    return saved({"epoch": 3, "state_dict": STATE, "args": args, "ratio": [fractions.Fraction(1, 2), 5]})


def test_a_flat_format_says_what_it_leaves_out(convert, source):
    printed = convert(source, "out.safetensors", "--dtype", "fp16", "--metadata", "run=a=b")
    assert printed.out == "out.safetensors\n"
    for words in (
        "left out: epoch (int)",
        "left out: ratio.0 (fractions.Fraction)",
        "warning: tensor 'state_dict.head'",
    ):
        assert words in printed.err
    assert len(load_file("out.safetensors")) == 3
    convert("out.safetensors", "again.safetensors")
    assert safe_open("again.safetensors", "pt").metadata() == {"format": "pt", "run": "a=b"}


def test_selecting_and_renaming(convert, source):
    options = ["--under", "state_dict", "--select", "model.*", "--select", "head", "--exclude", "*.b"]
    printed = convert(source, "out.pt", *options, "--rename", r"^model(?=\.)=net", "--rename", r"(h)ead=\1", "--json")
    assert json.loads(printed.out) == {"format": "torch-zip", "written": ["out.pt"], "left_out": {}, "warnings": []}
    assert_all_same(torch.load("out.pt"), {"net.a": STATE["model.a"], "h": STATE["head"]})
    assert "matches no name" in convert(source, "other.pt", "--rename", "nothing=x").err


def test_torch_keeps_the_tree(convert, source, saved):
    result = json.loads(convert(source, "out.pt", "--json").out)
    loaded = torch.load("out.pt")
    assert_all_same(loaded.pop("state_dict"), STATE)
    assert loaded == {"epoch": 3, "args": {"rate": 0.1, "data": "/data"}, "ratio": [None, 5]}
    assert result["left_out"] == {"ratio.0": "fractions.Fraction"}
    assert "args.data" in result["warnings"][0]
    module = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert "Sequential" in convert(saved({"net": module}), "module.pt").err
    assert_all_same(torch.load("module.pt")["net"], module.state_dict())


def test_overwriting_takes_force(convert, source):
    convert(source, "out", "--max-shard-size", "20B")
    assert "--force" in convert(source, "out", status=2).err
    convert("out", "out", "--force")
    assert os.listdir("out") == ["model.safetensors"]


def test_mistakes(convert, source):
    for arguments, words in [
        (["out.xyz"], ".safetensors"),
        (["out.pt", "--select", "nothing"], "nothing"),
        (["out.pt", "--exclude", "*"], "no tensor"),
        (["out.pt", "--rename", ".+=x"], "renamed"),
        (["out.pt", "--dtype", "float17"], "float17"),
    ]:
        assert words in convert(source, *arguments, status=2).err
    with pytest.raises(SystemExit):
        convert(source, "out.pt", "--rename", "(=x")
    assert os.listdir() == [source.name]


def test_a_model_folder_takes_its_config_and_tokenizer_along(convert, tmp_path, s3):
    folder, companions = tmp_path / "model", ["config.json", "merges.txt", "tokenizer.json", "tokenizer.model"]
    folder.mkdir()
    save_file(STATE, folder / "model.safetensors")
    for name in [*companions, "README.md", "optimizer.pt"]:
        (folder / name).write_text(name)
    convert(folder, f"{s3.url}/run-1.5", "--max-shard-size", "70B", "--dest-option", f"endpoint_url={s3.endpoint}")
    convert(f"{s3.url}/run-1.5", "back", "--format", "pt")
    assert sorted(os.listdir("back")) == sorted([*companions, "README.md", "pytorch_model.bin"])
    assert [(tmp_path / "back" / name).read_text() for name in companions] == companions
    assert not lazyckpt.diff(lazyckpt.open("back"), lazyckpt.open(folder))
    (tmp_path / "back" / "config.json").write_text("edited")
    assert "config.json exists" in convert(folder, "back", status=2).err
    assert "model.safetensors" not in os.listdir("back")
