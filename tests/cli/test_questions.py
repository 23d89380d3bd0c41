"""What people ask of a checkpoint: its layout, its settings, its statistics, and what has changed."""

import argparse
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._cli.main import main
from tests.reference import Call, zip_with_pickle

CALLBACK = "ModelCheckpoint{'monitor': 'val/loss.mean', 'mode': 'min', 'every_n_train_steps': 0, 'every_n_epochs': 1}"
LAYERS = (3, 10, 2, 0, 1)


def squeezed(text):
    return [" ".join(line.strip("█▏▎▍▌▋▊▉ ").split()) for line in text.splitlines()]


def layers():
    """Neither the layers nor their parts are in any order."""
    return {f"h.{n}.{part}": torch.ones(4, 4) for n in LAYERS for part in ("up", "down")[:: 1 if n % 2 else -1]}


@pytest.fixture
def training(saved):
    betas = (0.9, 0.99)
    settings = argparse.Namespace(lr=0.01, note="x" * 300, groups=[{"betas": betas}, {"betas": betas}])
    callbacks = {CALLBACK: {"score": torch.ones(()), "mode": "min"}}
    return saved({"state_dict": layers(), "epoch": 7, "callbacks": callbacks, "hyper_parameters": settings})


def test_trees_fold_and_sort_whatever_the_saved_order_and_pipes_keep_it(run, saved):
    tensors = layers() | {f"block_{n}.w": torch.ones(n) for n in (10, 9)}
    path = saved(tensors)
    rows = squeezed(run("ls", path, "--tree"))
    assert rows[3] == "h.{0..3,10} 10 tensors 640 B"
    assert [row.split()[0] for row in rows[6:]] == ["block_9.w", "block_10.w"]
    assert [line.split()[0] for line in run("ls", path).splitlines()[:-1]] == list(tensors)
    assert [each["name"] for each in run("ls", path, "--json")["tensors"]] == list(tensors)


@pytest.mark.parametrize("columns", [80, 120])
def test_long_names_neither_wrap_nor_widen(run, saved, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    path = saved({**layers(), CALLBACK: {"score": torch.ones(()), "mode": "min"}, "長" * 90 + "end": torch.ones(1)})
    tree, values = run("ls", path, "--tree").split("\n\n")[1:]
    assert len(tree.splitlines()) == 5
    assert ("ModelCheckpoint{…}.score" in tree, "長end" in tree) == (True, True)
    assert tree.splitlines()[1].index("[4, 4]") <= 38
    assert values == "ModelCheckpoint{…}.mode  'min'\n"
    assert run("ls", path, "h.*", "Model*").index("[4, 4]") < 20


def test_depth(run, training):
    assert "├" not in run("ls", training, "--depth", 1)
    assert "└ up" in run("ls", training, "--depth", 2)
    assert "--depth is for the tree" in run("ls", training, "--depth", 1, "--all", status=2)


def test_plain_values_come_in_full(run, training):
    settings = {"lr": 0.01, "note": "x" * 300, "groups": [{"betas": [0.9, 0.99]}] * 2}
    values = {"epoch": 7, "hyper_parameters": settings, f"callbacks.{CALLBACK}.mode": "min"}
    assert run("ls", training, "--json")["values"] == values
    assert run("show", training, "hyper_parameters", "--json") == {"name": "hyper_parameters", "value": settings}
    assert run("show", training, "hyper_parameters.groups") == "0:\n  betas: [0.9, 0.99]\n1:\n  betas: [0.9, 0.99]\n"
    assert run("show", training, "hyper_parameters.groups.1.betas.0") == "0.9\n"
    assert run("show", training, "hyper_parameters.note") == "x" * 300 + "\n"
    assert run("show", training, f"callbacks.{CALLBACK}") == "score: <tensor [] float32>\nmode: 'min'\n"
    assert "the nearest names are 'epoch'" in run("show", training, "epohc", status=2)


def test_show_finds_objects_and_metadata(run, saved, tmp_path):
    assert run("show", saved({"hook": Call(os.system, "true")}), "hook") == "__class__: 'posix.system'\n0: 'true'\n"
    (path,) = lazyckpt.save({"a.w": np.ones(2)}, tmp_path / "model.safetensors", metadata={"card.text": "one\ntwo"})
    assert run("show", path, "card.text") == "one\ntwo\n"
    assert run("show", path, "a") == "w: <tensor [2] float64>\n"


def test_values_that_never_end_are_summarised(run, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "max_shown_repeats", 1000)
    path = zip_with_pickle(tmp_path / "endless.pt", b"}\x8c\x01k)" + b"2\x86" * 60 + b"s.")
    assert "[…]" in str(run("ls", path, "--json")["values"])
    ring = [1]
    ring.append(ring)
    assert run("show", saved({"ring": ring}), "ring", "--json")["value"] == [1, "[…]"]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e9), (1e200, 0), (1e-200, 0)])
def test_the_deviation_and_the_norm_are_numpys(run, saved, monkeypatch, scale, offset):
    monkeypatch.setattr(tuning, "statistics_block", 64)
    values = np.sort(np.random.default_rng(0).normal(size=1000)) + offset
    shown = run("show", saved({"w": torch.from_numpy(np.append(values * scale, np.nan))}), "w", "--json")
    assert [shown["std"] / scale, shown["norm"] / scale] == pytest.approx([values.std(), np.linalg.norm(values)])


def test_a_pattern_gives_a_table(run, saved):
    path = saved({"w10": torch.tensor([3.0, 4]), "w2": torch.tensor([1, float("inf")]), "w": torch.ones(1).to("meta")})
    assert squeezed(run("show", path, "w*")) == [
        "name shape min max mean std norm NaN inf",
        "w10 [2] 3 4 3.5 0.5 5 0 0",
        "w2 [2] 1 inf inf nan inf 0 1",
        "w [1] - - - - - - -",
    ]
    assert [each["norm"] for each in run("show", path, "w?*", "--json")["tensors"]] == [5, "inf"]


@pytest.fixture
def pair(tmp_path):
    old = layers() | {"head": torch.ones(2)}
    new = {name: value * (1 + int(name.split(".")[1]) / 100) for name, value in layers().items()}
    new |= {"head": torch.ones(3), **{f"h.{n}.lora": torch.ones(1) for n in LAYERS}}
    torch.save({"model": old, "epoch": 1, "seed": 0}, tmp_path / "a.pt")
    torch.save({"model": new, "epoch": 2, "seed": 0}, tmp_path / "b.pt")
    return tmp_path / "a.pt", tmp_path / "b.pt"


def test_diff_ranks_and_folds_on_a_terminal(run, pair):
    text = run("diff", *pair, "--under", "model", "--tree", "--top", 3, status=1)
    rows = squeezed(text)
    assert rows[1:4] == ["h.10.down 0.1 0.1", "h.10.up 0.1 0.1", "h.3.down 0.03 0.03"]
    assert [line.count("█") for line in text.splitlines()[1:4]] == [10, 10, 3]
    assert {"h.{1..3,10} 8 tensors 0.1", "head [2] -> [3] float32 -", "h.{0..3,10}.lora [1] float32 20 B"} < set(rows)
    assert rows[-1] == "9 changed, 5 added, 0 removed, 2 the same"


def test_diff_selects_tensors_and_values(run, pair):
    found = run("diff", *pair, "--under", "model", "--select", "*.up", "--select", "h.2.lora", "--json", status=1)
    assert list(found) == ["added", "removed", "changed", "values", "by_depth", "prefixes"]
    assert (found["added"], list(found["changed"])) == (["h.2.lora"], ["h.3.up", "h.10.up", "h.2.up", "h.1.up"])
    assert run("diff", *pair, "--select", "*.0.up", "--select", "seed", "--values").endswith("1 the same\n")
    assert "* epoch  1 -> 2" in run("diff", *pair, "--select", "epoch", "--values", status=1)
    assert "no name in either checkpoint matches 'x*'" in run("diff", *pair, "--select", "x*", status=2)


def test_verify_goes_through_all_its_sources(run, pair, tmp_path):
    sound, damaged = pair
    assert run("verify", *pair).endswith("2 sources: 0 damaged.\n")
    damaged.write_bytes(damaged.read_bytes().replace(np.float32(1.1).tobytes(), bytes(4), 1))
    assert f"{damaged}: 1 tensor damaged" in run("verify", damaged, sound, status=1)
    found = run("verify", tmp_path / "absent", damaged, sound, "--json", status=2)
    assert [(each["ok"], "error" in each) for each in found["sources"]] == [
        (False, True),
        (False, False),
        (True, False),
    ]
    assert found["sources"][2] == {"source": str(sound), **run("verify", sound, "--json")}
    assert "a single source" in run("verify", *pair, "--manifest", "model.yaml", status=2)


def test_many_values_left_out_take_one_line(saved, capsys, tmp_path):
    path = saved({"w": torch.ones(1), "epoch": 1, "loops": {str(n): n for n in range(70)}})
    assert main(["convert", str(path), str(tmp_path / "out.safetensors"), "--dry-run"]) == 0
    assert capsys.readouterr().err == "lazyckpt: left out: epoch (int)\nlazyckpt: left out: 70 values under loops\n"


def test_an_empty_config_is_called_empty(run, tmp_path):
    (path,) = lazyckpt.save({"w": np.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("\n")
    assert "not a valid config: it is empty" in run("convert", path, tmp_path / "out.npz", "--dequantize", status=2)


def test_a_name_from_the_hub_suggests_its_url(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert "write hf://org/Model-3.2-1B" in run("ls", "org/Model-3.2-1B", status=2)
    assert ["hf://" in run("ls", path, status=2) for path in ("runs/seven", "rnus/last.ckpt")] == [False, False]


@pytest.mark.parametrize("file", ["model.safetensors", "model.pt", "model.npz", "model.zarr", "model.mega", "folder/"])
def test_saving_a_model_suggests_its_state_dict(tmp_path, file):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    for obj in (model, {"model": model}):
        with pytest.raises(TypeError, match=r"Sequential.*pass its state_dict\(\)"):
            lazyckpt.save(obj, f"{tmp_path}/{file}")


def test_an_optimizer_given_lazy_state_suggests_materialize(saved):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    optimizer.state[weight]["momentum_buffer"] = torch.ones(2)
    with pytest.raises(TypeError, match=r"lazyckpt\.materialize"):
        optimizer.load_state_dict(lazyckpt.open(saved(optimizer.state_dict())).tree)


def test_listing_imports_nothing_heavy(tmp_path):
    (path,) = lazyckpt.save({"w": np.ones(1)}, tmp_path / "model.safetensors")
    code = f"import sys; from lazyckpt._cli.main import main; main(['ls', {str(path)!r}]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "lazyckpt._formats.safetensors" in modules
    assert not {"torch", "rich", "fsspec", "ml_dtypes", "yaml", "logging", "ssl", "zlib_ng"} & set(modules)
