import argparse
import hashlib

import numpy as np
import pytest
import torch
import yaml
from safetensors import safe_open

import lazyckpt
from tests.formats.writing.test_mega import laughs
from tests.reference import NUMERIC, assert_all_same, bits, random_tensor
from tests.samples.other_formats import mega


class Schedule:
    def __init__(self):
        self.warmup = 10


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_it_says_what_pt_loader_says(tmp_path, saved):
    pt_loader = pytest.importorskip("pt_loader")
    w = torch.randn(3, 4)
    source = saved(
        {"net": {"w": w, "row": w[1], "ids": torch.arange(3), "half": w.half()}, "name": "yes", "betas": (1, 0.5)}
    )
    pt_loader.PtCheckpoint.load(source).export("theirs.safetensors", dir=tmp_path)
    lazyckpt.save(lazyckpt.open(source), tmp_path / "ours.safetensors", manifest=True, dtype="float32")
    theirs, ours = (lazyckpt.open(tmp_path / f"{name}.yaml").metadata for name in ("theirs", "ours"))
    assert list(ours) == list(theirs)
    for key in ours.keys() - {"safetensors_file", "created_at_unix"}:
        assert ours[key] == theirs[key]
    listed = [yaml.safe_load((tmp_path / f"{name}.yaml").read_bytes())["tensors"] for name in ("theirs", "ours")]
    assert listed[0] == listed[1]


@pytest.mark.parametrize("name", ["model.safetensors", "model.mega"])
@pytest.mark.parametrize("max_shard_size", [None, 100])
def test_it_opens_and_checks_what_was_written(tmp_path, name, max_shard_size):
    types = [each for each in (*NUMERIC, "float4_e2m1fn_x2") if "complex" not in each and "fnuz" not in each]
    tensors = {each: random_tensor((2, 3), each) for each in sorted(types)}
    paths = lazyckpt.save(tensors, tmp_path / name, manifest=True, max_shard_size=max_shard_size)
    listed = yaml.safe_load((tmp_path / "model.yaml").read_bytes())["tensors"]
    assert {each["name"]: each["sha256"] for each in listed} == {key: sha256(bits(t)) for key, t in tensors.items()}
    assert_all_same(lazyckpt.open(paths[-1]).load("torch"), tensors)
    assert lazyckpt.verify(tensors, manifest=paths[-1]).ok
    with open(paths[0], "r+b") as file:
        file.seek(-1, 2)
        last = file.read(1)[0]
        file.seek(-1, 2)
        file.write(bytes([last ^ 1]))
    with pytest.raises(lazyckpt.IntegrityError):
        lazyckpt.open(paths[-1]).load()


def test_the_picture_of_the_structure(tmp_path, saved):
    loop = []
    loop.append(loop)
    texts = ["1e5", "0o17", "0x1f", "no", "null", "1_000", "a\nb\x1b", ""]
    obj = {"w": torch.ones(2), 3: texts, "args": argparse.Namespace(lr=1e-9), "s": Schedule(), "b": b"\1", "loop": loop}
    lazyckpt.save(lazyckpt.open(saved(obj)), tmp_path / "model.safetensors", manifest=True)
    checkpoint, name = lazyckpt.open(tmp_path / "model.yaml"), f"{__name__}.Schedule"
    assert checkpoint.metadata["metadata"] == {
        "w": {
            "$type": "tensor_ref",
            "dtype": "F32",
            "shape": [2],
            "storage_key": "0",
            "offset_elems": 0,
            "stride": [1],
        },
        "3": texts,
        "args": {"lr": 1e-9},
        "s": {"$type": "object", "$class": name, "warmup": 10},
        "b": "0x01",
        "loop": ["..."],
    }
    assert name in checkpoint.metadata["security"]["objects"]


def test_the_source_is_the_file_and_not_what_it_decodes_to(tmp_path):
    files = {str(tmp_path / f"{name}.mega"): mega({name: np.ones(99)}, zstd=True) for name in "ab"}
    for path, data in files.items():
        with open(path, "wb") as file:
            file.write(data)
    lazyckpt.save(lazyckpt.open(path), tmp_path / "one.safetensors", manifest=True)
    assert safe_open(tmp_path / "one.safetensors", "np").metadata()["source_sha256"] == sha256(data)
    lazyckpt.save(lazyckpt.open(list(files)), tmp_path / "both.safetensors", manifest=True)
    sources = lazyckpt.open(tmp_path / "both.yaml").metadata["sources"]
    assert sources == [{"file": path, "sha256": sha256(data)} for path, data in files.items()]


def test_a_structure_that_unfolds_without_end(tmp_path, saved):
    checkpoint = lazyckpt.open(saved({"w": torch.ones(2), "laughs": laughs()}))
    with pytest.raises(lazyckpt.LimitError, match="repeats itself"):
        lazyckpt.save(checkpoint, tmp_path / "model.safetensors", manifest=True)


@pytest.mark.parametrize("compiled", [True, False])
def test_plain_values_read_back_as_they_were(tmp_path, monkeypatch, compiled):
    if not compiled:
        monkeypatch.delattr(yaml, "CSafeDumper", raising=False)
    row = [0, 0.0, -0.0, False, 1, True, 1.0, None, "1", "null", "", "~", "a: b", "é\n\x1b", "<<", float("inf")]
    values = {"row": row, "again": row, "nested": [[], {}, [{"no": row}]]}
    *_, manifest = lazyckpt.save({"w": torch.ones(1), "values": values}, tmp_path / "model.pt", manifest=True)
    with open(manifest, "rb") as file:
        assert repr(yaml.safe_load(file)["metadata"]["values"]) == repr(values)
