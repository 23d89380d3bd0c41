import os

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import lazyckpt
from tests.reference import NUMERIC, as_numpy, assert_all_same, assert_same, random_tensor


@pytest.mark.parametrize("kind", ["torch", "numpy", "lazy"])
def test_safetensors_reads_what_was_saved(tmp_path, saved, kind):
    tensors = {dtype: random_tensor((3, 5), dtype).T for dtype in NUMERIC if dtype != "complex128"}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 2), "large": torch.randn(3, 3_000_000)}
    obj = {
        "torch": lambda: tensors,
        "numpy": lambda: {name: as_numpy(tensor) for name, tensor in tensors.items()},
        "lazy": lambda: lazyckpt.open(saved(tensors)),
    }[kind]()
    (path,) = lazyckpt.save(obj, tmp_path / "new" / "model.safetensors", metadata={"by": "test"})
    loaded = load_file(path)
    assert_all_same({name: loaded[name] for name in lazyckpt.open(path)}, tensors)
    assert safe_open(path, "pt").metadata() == {"format": "pt", "by": "test"}


def test_saving_over_the_source(tmp_path):
    path = tmp_path / "model.safetensors"
    lazyckpt.save({"a": [np.arange(6, dtype=">i4")]}, path)
    lazyckpt.save({"b": lazyckpt.open(path)["a.0"][::-1]}, path)
    assert_same(load_file(path)["b"].numpy(), np.arange(6, dtype=np.int32)[::-1])


def test_a_failed_save_leaves_the_old_file(tmp_path, saved):
    path, meta = tmp_path / "out" / "model.safetensors", lazyckpt.open(saved(torch.ones(2, device="meta")))
    lazyckpt.save({"old": np.ones(1)}, path)
    for obj, options, error, cause in [
        ({"epoch": 3}, {}, TypeError, "'epoch'"),
        ({"z": np.ones(1, complex)}, {}, TypeError, "'z'.*complex128"),
        ({}, {"overwrite": False}, FileExistsError, "overwrite"),
        (meta, {}, lazyckpt.CheckpointError, "meta"),
    ]:
        with pytest.raises(error, match=cause):
            lazyckpt.save(obj, path, **options)
    assert (os.listdir(path.parent), list(load_file(path))) == ([path.name], ["old"])
