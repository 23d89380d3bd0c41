"""Two kinds of file that look like plain pickles, and are not."""

import pickle
import types

import numpy as np
import pytest
import torch
from torch.package import PackageExporter

import lazyckpt
from tests.reference import assert_same

VALUES = torch.linspace(-3, 3, 600).bfloat16()
BITS = VALUES.view(torch.uint16).numpy()


@pytest.mark.parametrize(
    ("file", "saved", "name"),
    [
        ("weights.pkl", {"w": BITS, "StructuredToParameterName@@": {"w": "linear_0.w_0"}}, "w"),
        ("nested.pdparams", {"model": {"w": ("linear_0.w_0", BITS)}}, "model.w.1"),
    ],
)
def test_paddles_uint16_is_bfloat16(tmp_path, file, saved, name):
    (tmp_path / file).write_bytes(pickle.dumps(saved, 4))
    assert_same(lazyckpt.open(tmp_path / file)[name].torch(), VALUES)
    for dest in ("out.pt", "out.safetensors"):
        lazyckpt.convert(tmp_path / file, tmp_path / dest)
        assert_same(lazyckpt.open(tmp_path / dest)[name].torch(), VALUES)


def test_another_pickles_uint16_stays():
    assert lazyckpt.open(pickle.dumps({"w": BITS}))["w"].dtype == np.uint16


@pytest.mark.parametrize("resource", ["model", "data.pkl"])
def test_a_torch_package_is_named(tmp_path, resource):
    with PackageExporter(str(tmp_path / "model.pt")) as exporter:
        exporter.extern(["torch.**", "types"])
        exporter.save_pickle("models", resource, types.SimpleNamespace(model=torch.nn.Linear(2, 2)))
    for source in (tmp_path / "model.pt", tmp_path):
        with pytest.raises(lazyckpt.FormatError, match=r"it is a torch\.package archive"):
            lazyckpt.open(source)
