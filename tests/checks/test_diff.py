import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import lazyckpt
from lazyckpt._cli.main import main
from tests.reference import NUMERIC, PACKED, random_tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_equal_tensors_of_every_type_nans_included(saved):
    tensors = {dtype: random_tensor((40, 30), dtype) for dtype in NUMERIC + PACKED}
    tensors |= {"empty": torch.ones(0), "scalar": torch.tensor(1.0), "sparse": torch.eye(3).to_sparse()}
    assert not lazyckpt.diff(saved(tensors), tensors)
    other = {name: random_tensor((40, 30), name) for name in NUMERIC + PACKED}
    assert list(lazyckpt.diff(saved(tensors), other).changed) == NUMERIC + PACKED


@pytest.mark.parametrize("shape", [(5, 7), (1500, 2000)])
def test_the_figures_are_numpys(saved, shape):
    a = torch.randn(shape)
    b = (a + torch.randn(shape) / 100).T.contiguous().T
    found = lazyckpt.diff(saved({"old": a, "w": a, "same": a}), saved({"same": a, "w": b, "new": b}))
    assert (found.added, found.removed, list(found.changed)) == (["new"], ["old"], ["w"])
    gap = a.double() - b.double()
    assert found.changed["w"].max_abs == gap.abs().max().item()
    assert found.changed["w"].rel_l2 == pytest.approx((gap.norm() / a.double().norm()).item())


@pytest.mark.parametrize(
    ("a", "b", "options", "max_abs"),
    [
        ([1.0, math.nan, math.inf, 0.0], [1.0, -math.nan, math.inf, -0.0], {}, None),
        ([1.0], [math.nan], {"atol": 1e9}, math.inf),
        ([1.0], [math.inf], {"rtol": 1}, math.inf),
        ([2**62], [2**62 + 1], {}, 1),
        ([-(2**63)], [2**63 - 1], {}, 2.0**64),
        ([1.0, 100.0], [1.5, 101.0], {"atol": 1}, None),
        ([1.0, 100.0], [1.5, 101.0], {"rtol": 0.1}, 1),
        ([1j], [1 + 1j], {}, 1),
        (np.ones(2, "f4"), np.ones(2, "f2"), {}, 0),
        (np.ones(2, "f4"), np.ones(2, "f2"), {"rtol": 1e-3}, None),
        (np.ones(2, ">f4"), np.ones(2, "<f4"), {}, None),
    ],
)
def test_what_counts_as_a_change(a, b, options, max_abs):
    changed = lazyckpt.diff({"w": np.asarray(a)}, {"w": np.asarray(b)}, **options).changed
    assert {name: change.max_abs for name, change in changed.items()} == ({} if max_abs is None else {"w": max_abs})


def test_meta_tensors(saved):
    ghost = torch.empty(2, device="meta")
    assert list(lazyckpt.diff(saved([ghost, ghost]), saved([ghost, torch.ones(2)])).changed) == ["1"]


def test_the_command_across_formats(saved, tmp_path, capsys):
    tensors, path = {"a": torch.ones(2), "b": torch.ones(2, 3)}, str(tmp_path / "model.safetensors")
    save_file(tensors, path)
    assert main(["diff", str(saved({"model": tensors})), path, "--under-a", "model"]) == 0
    assert capsys.readouterr().out == "0 changed, 0 added, 0 removed, 2 the same\n"
    other = str(saved({"a": torch.full((2,), 1.5), "b": torch.ones(3, 2).half()}))
    assert main(["diff", path, other]) == 1
    assert "~ b  [2, 3] -> [3, 2]  float32 -> float16" in capsys.readouterr().out
    assert main(["diff", path, other, "--json"]) == 1
    change = json.loads(capsys.readouterr().out)["changed"]["a"]
    assert change == {"shapes": [[2], [2]], "dtypes": ["float32", "float32"], "max_abs": 0.5, "rel_l2": 0.5}
