"""`diff` of what checkpoints hold beside tensors."""

import argparse
import json
import pathlib

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._cli.main import main


def listed(a, b):
    return {path: (change.old, change.new) for path, change in lazyckpt.diff(a, b).values.items()}


def test_they_are_listed_and_count_only_on_request(saved, capsys):
    a, b = (str(saved({"w": torch.ones(1), "epoch": epoch})) for epoch in (3, 99))
    assert not lazyckpt.diff(a, b) and lazyckpt.diff(a, b, values=True) and not lazyckpt.diff(a, a, values=True)
    assert main(["diff", a, b]) == 0
    assert "* epoch  3 -> 99" in capsys.readouterr().out
    assert main(["diff", a, b, "--values", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["values"] == {"epoch": {"old": "3", "new": "99"}}


def test_what_differs(saved):
    def state(n):
        config = OmegaConf.create({"model": {"width": n, "depth": 2}})
        return {"w": torch.ones(n), "args": argparse.Namespace(root=pathlib.Path(str(n))), "config": config, n: None}

    assert listed(saved(state(1)), saved(state(2))) == {
        "args.root": ("1", "2"),
        "config.model.width": ("1", "2"),
        "1": ("None", None),
        "2": (None, "None"),
    }


def test_what_does_not(saved):
    shared = {"rate": float("nan"), "betas": (0.9, 1), "best": np.float32(0.5), "type": torch.float16}
    a = {"w": torch.ones(1), "groups": [shared, shared], "config": OmegaConf.create({"a": {"b": 1}, "c": [1, 2]})}
    b = {**a, "groups": [shared, {**shared, "betas": [0.9, 1], "best": 0.5}], "config": {"a": {"b": 1}, "c": [1, 2]}}
    assert listed(saved(a), saved(b)) == {} == listed(saved(b), b)


def test_a_structure_with_endless_paths(saved, monkeypatch):
    monkeypatch.setattr(tuning, "max_compared_nodes", 1000)
    nested = [1]
    for _ in range(40):
        nested = [nested, nested]
    path = saved({"w": torch.ones(1), "nested": nested})
    with pytest.warns(UserWarning, match="too large"):
        assert not lazyckpt.diff(path, path)
    with pytest.raises(lazyckpt.LimitError):
        lazyckpt.diff(path, path, values=True)
