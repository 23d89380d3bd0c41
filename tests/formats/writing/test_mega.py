import io

import numpy as np
import pytest
import torch

import lazyckpt
from tests.reference import NUMERIC, assert_all_same, assert_same, random_tensor
from tests.samples.other_formats import mega, samples, with_overlay

HELD = [name for name in (*NUMERIC, "float4_e2m1fn_x2") if "complex" not in name and "fnuz" not in name]
W = torch.arange(12.0).reshape(3, 4)
METADATA = {"text": "é", "int": 2**40, "minus": -3, "lr": 0.1, "on": True, "words": ["a"], "rows": [[1], [2, 3]]}


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@pytest.mark.parametrize("max_shard_size", [None, 200])
def test_megatensors_reads_every_dtype(tmp_path, max_shard_size):
    megatensors = pytest.importorskip("megatensors")
    tensors = {name: random_tensor((3, 5), name) for name in HELD} | {"scalar": torch.tensor(1.0), "tied": W, "too": W}
    paths = lazyckpt.save(tensors, tmp_path / "model.mega", max_shard_size=max_shard_size, metadata=METADATA)
    assert (len(paths) > 2) == bool(max_shard_size)
    loaded = megatensors.load_state_dict(paths[-1])
    assert_all_same({name: loaded[name] for name in tensors}, tensors)
    checkpoint = lazyckpt.open(paths[-1])
    assert_all_same(checkpoint.load("torch"), tensors)
    assert {key: checkpoint.metadata[key] for key in METADATA} == METADATA
    result = lazyckpt.verify(checkpoint)
    assert (result.ok, result.unchecked) == (True, 0)


@pytest.mark.parametrize("checksum", ["crc32", "sha256"])
def test_tensorplay_reads_the_tree_and_checks_the_checksums(tmp_path, checksum):
    tensorplay = pytest.importorskip("tensorplay")
    path = tmp_path / "model.mega"
    plain = {"step": 7, "betas": (0.9, 0.99), "odd": {"__tuple__": [None]}}
    lazyckpt.save({**plain, "m": {"in": W, "out": W}}, path, metadata={"tensorplay.checksum": checksum})
    loaded = tensorplay.load(str(path))
    assert {key: loaded[key] for key in plain} == plain
    assert loaded["m"]["in"] is loaded["m"]["out"]
    assert_same(loaded["m"]["in"].numpy(), W)
    path.write_bytes(path.read_bytes()[:-1] + b"\x11")
    with pytest.raises(Exception, match="(?i)checksum"):
        tensorplay.load(str(path))


def test_trees_come_back(tmp_path):
    path = tmp_path / "model.mega"
    lazyckpt.save([W, {"tied": W, "none": torch.empty(0, 2), "lr": np.float32(0.5)}], path)
    checkpoint = lazyckpt.open(path)
    assert (list(checkpoint), checkpoint.tree[1]["lr"]) == (["0", "1.tied", "1.none"], 0.5)
    assert path.read_bytes().count(W.numpy().tobytes()) == 1
    lazyckpt.save(checkpoint["0"].T, path)
    assert_same(lazyckpt.open(path).tree.torch(), W.T)


def test_a_destination_that_cannot_seek_gets_the_same_bytes(tmp_path):
    tensors, pipe = {"w": torch.randn(3_000_000), "b": W}, Pipe()
    lazyckpt.save(tensors, pipe, format="mega")
    lazyckpt.save(tensors, tmp_path / "model.mega")
    assert pipe.getvalue() == (tmp_path / "model.mega").read_bytes()
    assert lazyckpt.verify(tmp_path / "model.mega").ok


@pytest.mark.parametrize(
    "data",
    [
        *(data for name, data in samples().items() if name.startswith("mega")),
        with_overlay(mega({"w": np.ones(3, ">f4")}, {"tensorplay.byteorder": "big"}), {"mega.hash.payload.crc32": 1}),
    ],
    ids=lambda _: "",
)
def test_metadata_about_the_old_bytes_is_not_copied(tmp_path, data):
    old = lazyckpt.open(data)
    lazyckpt.save(old, tmp_path / "model.mega", metadata=old.metadata, check=False)  # one CRC is made up
    assert_all_same(lazyckpt.open(tmp_path / "model.mega").load(), old.load())
    assert lazyckpt.verify(tmp_path / "model.mega").ok


def laughs():
    node = [1]
    for _ in range(40):
        node = [node, node]
    return node


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: {"w": W.to(torch.complex64)}, TypeError, "'w' is complex64"),
        (lambda: {"w": W, "a": {"blob": b"x"}}, TypeError, "'a.blob' is of type bytes"),
        (lambda: {"state": {0: W}}, TypeError, "'state' has a key of type int"),
        (laughs, lazyckpt.LimitError, "repeats itself"),
    ],
)
def test_what_it_cannot_hold_is_refused_before_any_write(tmp_path, make, error, cause):
    with pytest.raises(error, match=cause):
        lazyckpt.save(make(), tmp_path / "model.mega")
    assert not list(tmp_path.iterdir())


def test_shards_and_a_manifest_on_s3(s3):
    tensors = {"big": torch.randn(3_000_000), "w": W}
    paths = lazyckpt.save(tensors, f"{s3.url}/model.mega", max_shard_size="5MB", manifest=True)
    assert lazyckpt.verify(paths[-2]).checked == 2
    assert_all_same(lazyckpt.open(paths[-1]).load("torch"), tensors)
