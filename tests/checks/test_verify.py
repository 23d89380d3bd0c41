import json
import os
import zipfile

import numpy as np
import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

import lazyckpt
from lazyckpt._cli.main import main
from tests.reference import bits, rezip
from tests.samples.other_formats import mega


def damage(path, tensor):
    data = path.read_bytes()
    at = data.index(bits(tensor)[-40:])
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


@pytest.mark.parametrize("size", [20, 5_000_000])
def test_a_crc_names_every_tensor_of_the_damaged_storage(saved, size):
    shared = torch.randn(size)
    path = saved(
        {"a": torch.randn(30), "b": shared, "view": shared[:2], "c": torch.randn(30), "ghost": shared.to("meta")}
    )
    result = lazyckpt.verify(lazyckpt.open(path))
    assert (result.ok, result.damaged, result.checked, result.unchecked) == (True, {}, 4, 1)
    damage(path, shared)
    result = lazyckpt.verify(path)
    assert (bool(result), list(result.damaged), result.problems) == (False, ["b", "view"], [])
    assert "crc32" in result.damaged["b"]
    assert lazyckpt.verify(lazyckpt.open(path).select("a", "c")).ok


def test_damage_to_a_deflated_member(saved, tmp_path):
    path = rezip(
        saved({"a": torch.randn(999), "b": torch.randn(999)}), tmp_path / "again", compression=zipfile.ZIP_DEFLATED
    )
    data = bytearray(path.read_bytes())
    data[zipfile.ZipFile(path).getinfo("model0/data/1").header_offset + 1000] ^= 1
    assert (lazyckpt.verify(path).ok, list(lazyckpt.verify(bytes(data)).damaged)) == (True, ["b"])


def test_damage_to_a_tensor_that_has_no_name(saved):
    module = torch.nn.Linear(2, 2)
    module.cache = torch.randn(50)
    damage(path := saved(module), module.cache)
    result = lazyckpt.verify(path)
    assert (result.damaged, len(result.problems)) == ({}, 1)


def test_sparse_indices_are_part_of_the_structure(saved):
    bad = torch.sparse_coo_tensor([[10**9], [0]], [1.0], (10**8, 10**8), check_invariants=False)
    assert "out of range" in lazyckpt.verify(saved({"s": bad}), finite=True).damaged["s"]


def test_finite(saved):
    odd = torch.tensor([1, float("nan"), float("inf"), -float("inf")])
    tensors = {
        "fine": torch.ones(3),
        "bf16": odd.bfloat16(),
        "repeats": torch.ones(1).expand(10**7, 10**7),
        "n": torch.arange(3),
    }
    assert lazyckpt.verify(saved(tensors)).ok
    assert lazyckpt.verify(saved(tensors), finite=True).damaged == {"bf16": "it has 1 NaN and 2 infinite values"}
    assert list(lazyckpt.verify({"in": [np.ones(2), odd]}, finite=True).damaged) == ["in.1"]


def test_a_missing_or_truncated_shard_names_its_tensors(tmp_path):
    save_torch_state_dict({name: torch.randn(99) for name in "abc"}, tmp_path, max_shard_size=400)
    _, second, third = sorted(tmp_path.glob("*-of-*"))
    second.unlink()
    third.write_bytes(third.read_bytes()[:-5])
    damaged = lazyckpt.verify(tmp_path).damaged
    assert (list(damaged), second.name in damaged["b"], "truncated" in damaged["c"]) == (["b", "c"], True, True)


def test_the_command(saved, tmp_path, capsys):
    weight, path = torch.randn(30), tmp_path / "model.safetensors"
    save_file({"w": weight}, path)
    assert main(["verify", str(path)]) == 0
    assert "no checksum to check" in capsys.readouterr().out
    path.write_bytes(path.read_bytes() + b"junk")
    assert main(["verify", str(path)]) == 1
    assert "4 bytes follow the last tensor" in capsys.readouterr().out
    path.write_bytes(path.read_bytes()[:-9])
    assert main(["verify", str(path)]) == 1
    assert "truncated" in capsys.readouterr().out
    damage(path := saved({"w": weight}), weight)
    assert main(["verify", str(path), "--json"]) == 1
    assert list(json.loads(capsys.readouterr().out)["damaged"]) == ["w"]
    assert main(["verify", str(tmp_path / "absent")]) == 2


def test_a_compressed_tensor_with_no_checksum_is_decoded():
    data = mega({"w": np.arange(5000, dtype="f4")}, zstd=True)
    assert lazyckpt.verify(data).ok
    assert list(lazyckpt.verify(data.replace(b"\x28\xb5\x2f\xfd", b"\0\0\0\0")).damaged) == ["w"]


def test_a_manifest_vouches_for_files_and_for_tensors_in_memory(tmp_path, capsys):
    tensors = {"a": torch.randn(30).bfloat16(), "b": torch.randn(5, 6).T, "c": torch.arange(3)}
    path, manifest = tmp_path / "model.safetensors", tmp_path / "model.yaml"
    lazyckpt.save(tensors, path, manifest=True)
    for obj in (path, tensors, lazyckpt.open(path).load()):
        result = lazyckpt.verify(obj, manifest=manifest)
        assert (result.ok, result.checked, result.unchecked) == (True, 3, 0)
    result = lazyckpt.verify({"a": tensors["a"] + 1, "b": tensors["b"].T, "new": np.ones(1)}, manifest=manifest)
    assert [cause.split()[1] for cause in result.damaged.values()] == ["sha256", "is", "manifest"]
    damage(path, tensors["b"])
    for arguments in ([str(manifest)], [str(path), "--manifest", str(manifest)]):
        assert main(["verify", *arguments, "--json"]) == 1
        assert list(json.loads(capsys.readouterr().out)["damaged"]) == ["b"]


def test_a_remote_manifest_is_read_with_the_checkpoints_options(s3, monkeypatch):
    lazyckpt.save({"w": torch.ones(3)}, f"{s3.url}/model.safetensors", manifest=True)
    options = {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": os.environ["AWS_SECRET_ACCESS_KEY"]}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    checkpoint = lazyckpt.open(f"{s3.url}/model.safetensors", storage_options=options)
    result = lazyckpt.verify(checkpoint, manifest=f"{s3.url}/model.yaml")
    assert (result.ok, result.checked) == (True, 1)
