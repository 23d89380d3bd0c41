"""Files that are odd through no fault of their own, and on which other loaders fail."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from huggingface_hub import save_torch_state_dict

import lazyckpt
from tests.reference import assert_all_same, assert_same


def test_a_class_from_a_package_that_is_not_installed(tmp_path):
    program = """if True:
        import sys, types, torch
        sys.modules["gone"] = types.ModuleType("gone")
        sys.modules["gone"].Config = Config = type("Config", (), {"__module__": "gone"})
        torch.save({"config": Config(), "w": torch.arange(3)}, sys.argv[1], pickle_protocol=5)
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], check=True)
    checkpoint = lazyckpt.open(tmp_path / "model.pt")
    assert (checkpoint.tree["config"].name, checkpoint["w"].numpy().tolist()) == ("gone.Config", [0, 1, 2])


@pytest.mark.skipif("CI" not in os.environ, reason="writes 4 GB; set CI=true to run it")
def test_over_4_gb_with_a_member_appended(tmp_path):
    path, small = tmp_path / "model.pt", torch.randn(5)
    large = torch.from_numpy(np.zeros(2**32 + 100, np.uint8))  # pages that are only read take no memory
    large[-3:] = torch.tensor([1, 2, 3])
    try:
        torch.save({"large": large, "small": small}, path)
        for _ in ("as written", "appended to"):
            checkpoint = lazyckpt.open(path)
            assert checkpoint["large"][-4:].torch().tolist() == [0, 1, 2, 3]
            assert_same(checkpoint["small"].torch(), small)
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr(f"notes/{len(archive.namelist())}.txt", "signed")
    finally:
        path.unlink(missing_ok=True)


@pytest.mark.parametrize("metadata", [{}, None])
def test_safetensors_with_empty_metadata_and_trailing_bytes(metadata):
    header = json.dumps({"__metadata__": metadata, "w": {"dtype": "I16", "shape": [1], "data_offsets": [0, 2]}})
    checkpoint = lazyckpt.open(len(header).to_bytes(8, "little") + header.encode() + b"\7\0trailing")
    assert (checkpoint.metadata, checkpoint["w"].numpy().tolist()) == ({}, [7])
    assert "8 bytes follow" in lazyckpt.verify(checkpoint).problems[0]


def test_safetensors_with_over_a_million_tensors():
    count, entry = 1_300_000, '"model.layers.experts.w%07d.weight":{"dtype":"U32","shape":[1],"data_offsets":[%d,%d]}'
    header = ("{" + ",".join(entry % (n, 4 * n, 4 * n + 4) for n in range(count)) + "}").encode().ljust(126_000_000)
    checkpoint = lazyckpt.open(len(header).to_bytes(8, "little") + header + np.arange(count, dtype="<u4").tobytes())
    assert (len(checkpoint), checkpoint["model.layers.experts.w1299999.weight"].numpy().tolist()) == (
        count,
        [count - 1],
    )


def test_a_hub_cache_whose_files_are_links(tmp_path):
    tensors = {name: torch.randn(99) for name in "abc"}
    for folder in (snapshot := tmp_path / "snapshots" / "0a1b", blobs := tmp_path / "blobs"):
        folder.mkdir(parents=True)
    save_torch_state_dict(tensors, snapshot, max_shard_size=400)
    for n, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(blobs / str(n))
        file.symlink_to(f"../../blobs/{n}")
    for source in (snapshot, snapshot / "model.safetensors.index.json"):
        assert_all_same(lazyckpt.open(source).load(), tensors)


@pytest.mark.parametrize("name", ["with space.pt", "modèle[1]*.PT", "~backup", "a::b", "100%25#?.pt", "no_extension"])
def test_odd_paths(saved, tmp_path, monkeypatch, name):
    os.replace(saved({"w": torch.ones(1)}), tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (name, f"~/{name}", tmp_path / name, tmp_path):
        assert lazyckpt.open(source)["w"].numpy() == 1
