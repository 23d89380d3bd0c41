import numpy as np
import pytest

import lazyckpt
from tests.reference import NUMERIC, as_numpy, assert_same, random_tensor

serialization = pytest.importorskip("flax.serialization")


@pytest.mark.parametrize("chunk_size", [2**30, 40])
def test_a_tree_reads_as_flax_reads_it(monkeypatch, chunk_size):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk_size)
    arrays = {name: as_numpy(random_tensor((9, 7), name)) for name in NUMERIC}
    plain = {"größe": "x" * 40, "rate": 0.1, "epoch": -70_000, "none": None, "z": 1j, "on": True, "data": b"\0"}
    tree = {"params": arrays, "list": [np.zeros((0, 2)), np.arange(6).reshape(2, 3).T], "step": np.int32(3), **plain}
    data = serialization.to_bytes(tree)
    expected, checkpoint = serialization.msgpack_restore(data), lazyckpt.open(data)
    assert checkpoint.format == "flax-msgpack"
    assert list(checkpoint) == [*(f"params.{name}" for name in arrays), "list.0", "list.1", "step"]
    assert {name: checkpoint.tree[name] for name in plain} == plain
    for name, array in expected["params"].items():
        assert_same(checkpoint[f"params.{name}"].numpy(), array)
        assert_same(checkpoint[f"params.{name}"][2:7, ::3].numpy(), array[2:7, ::3])
    assert_same(checkpoint["list.1"].numpy(), expected["list"]["1"])
    assert_same(checkpoint["step"].numpy(), expected["step"])


def test_opening_skips_the_data():
    data = serialization.to_bytes([np.ones(250_000, "f4")] * 8)
    assert lazyckpt.open(data).stats.bytes_read < len(data) / 100


def test_a_lone_array():
    assert lazyckpt.open(serialization.to_bytes(np.arange(3)))[""].numpy().tolist() == [0, 1, 2]


def test_an_unknown_type_blocks_only_itself():
    checkpoint = lazyckpt.open(serialization.to_bytes({"words": np.array(["a"]), "w": np.ones(1)}))
    assert checkpoint["w"].numpy() == 1
    with pytest.raises(lazyckpt.CheckpointError, match="words.*str32"):
        checkpoint["words"].numpy()
