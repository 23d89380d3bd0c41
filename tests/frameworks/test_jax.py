import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import lazyckpt
from tests.reference import as_numpy, assert_same, random_tensor

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


def sharding(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y")), PartitionSpec(*spec))


def test_load_and_stream(saved):
    tensors = {name: random_tensor((3, 4), name) for name in ("float32", "bfloat16", "int8", "bool", "float8_e5m2")}
    checkpoint = lazyckpt.open(saved(tensors))
    for loaded in (checkpoint.load("jax", device="cpu:2"), dict(checkpoint.stream("jax", device=jax.devices()[2]))):
        for name, tensor in tensors.items():
            assert loaded[name].devices() == {jax.devices()[2]}
            assert_same(np.asarray(loaded[name]), tensor)
    with pytest.raises(ValueError, match="cpu:9"):
        checkpoint.load("jax", device="cpu:9")


@pytest.mark.parametrize("spec", [(), ("x",), (("x", "y"),), (None, "y"), ("y", "x")])
def test_each_part_of_a_sharded_array_is_read_once(saved, spec):
    weight = torch.randn(8, 100_000)
    checkpoint = lazyckpt.open(saved({"w": weight, "step": torch.tensor(3)}))
    loaded = checkpoint.load("jax", device={"w": sharding(*spec), "": sharding()}, dtype="bfloat16")
    assert (loaded["w"].sharding, int(loaded["step"])) == (sharding(*spec), 3)
    for shard in loaded["w"].addressable_shards:
        assert_same(np.asarray(shard.data), as_numpy(weight.bfloat16())[shard.index])
    assert checkpoint.stats.bytes_read < 1.05 * weight.nbytes


def test_a_sharding_that_does_not_fit_names_the_tensor(saved):
    checkpoint = lazyckpt.open(saved({"odd": torch.ones(3), "scalar": torch.tensor(1.0)}))
    for name in checkpoint:
        with pytest.raises(ValueError, match=f"'{name}' of shape"):
            checkpoint.select(name).load("jax", device=lambda name: sharding("x"))


def test_64_bits_are_never_dropped_in_silence(saved):
    tensors = {"small": torch.arange(3), "large": torch.tensor([2**40]), "double": torch.rand(2, dtype=torch.float64)}
    checkpoint = lazyckpt.open(saved(tensors))
    assert checkpoint.select("small").load("jax")["small"].tolist() == [0, 1, 2]
    for name, error in (("large", OverflowError), ("double", TypeError)):
        with pytest.raises(error, match=f"'{name}'.*jax_enable_x64"):
            checkpoint.select(name).load("jax")
    assert checkpoint.select("double").load("jax", dtype="float32")["double"].dtype == np.float32
    with jax.enable_x64(True):
        for name, array in checkpoint.stream("jax", max_memory=40):
            assert_same(np.asarray(array), tensors[name])
