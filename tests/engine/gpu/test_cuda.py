"""What only a real CUDA device can show. Those of `test_loading.py` and `test_streams.py` run on one too."""

import os
import subprocess
import sys
import textwrap

import pytest
import safetensors.torch
import torch

import lazyckpt
from tests.engine.gpu.copiers import NO_CUDA
from tests.reference import assert_all_same, assert_same, on_host, random_tensor

pytestmark = NO_CUDA


def run(program, *arguments):
    """In a process of its own, since JAX and NCCL are set up once."""
    env = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    subprocess.run([sys.executable, "-c", textwrap.dedent(program), *arguments], env=env, check=True, timeout=120)


@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("target", ["float16", "bfloat16", "float32"])
def test_the_device_rounds_as_the_cpu_does(saved, source, target):
    weight = random_tensor((1000, 1000), source)
    loaded = lazyckpt.open(saved(weight))[""].torch("cuda", target).cpu()
    expected = weight.to(getattr(torch, target))
    assert torch.equal(loaded.isnan(), expected.isnan())
    assert_same(loaded[~loaded.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("location", [None, "cuda", "cpu", {"cuda:0": "cpu"}, lambda storage, _: storage.cuda(0)])
def test_a_file_saved_from_the_device_loads_as_in_torch(saved, location, zipped):
    base = torch.randn(40, 50, device="cuda")
    state = {"base": base, "view": base[3:, ::2], "host": torch.arange(4), "p": torch.nn.Parameter(base.bfloat16())}
    path = saved(state, _use_new_zipfile_serialization=zipped)
    loaded, expected = lazyckpt.torch.load(path, location), torch.load(path, location)
    assert_all_same(on_host(loaded), on_host(expected))
    for name, tensor in expected.items():
        assert (type(loaded[name]), loaded[name].device, loaded[name].stride()) == (
            type(tensor),
            tensor.device,
            tensor.stride(),
        )
    assert loaded["view"].untyped_storage().data_ptr() == loaded["base"].data_ptr()


def test_the_stand_ins_for_safetensors(tmp_path):
    tensors, path = {"w": torch.randn(30, 20)}, tmp_path / "model.safetensors"
    safetensors.torch.save_file(tensors, path)
    with lazyckpt.safe_open(path, "pt", device=0) as file:
        loaded = [lazyckpt.torch.load_file(path, "cuda")["w"], file.get_tensor("w"), file.get_slice("w")[:]]
    for tensor in loaded:
        assert tensor.is_cuda
        assert_same(tensor.cpu(), tensors["w"])


def test_sparse_tensors(saved):
    dense = torch.randn(30, 20).relu()
    loaded = lazyckpt.open(saved({"coo": dense.to_sparse(), "csr": dense.to_sparse_csr()})).load("torch", device=0)
    assert [(tensor.layout, tensor.is_cuda) for tensor in loaded.values()] == [
        (torch.sparse_coo, True),
        (torch.sparse_csr, True),
    ]
    for tensor in loaded.values():
        assert_same(tensor.to_dense().cpu(), dense)


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_tensors_on_the_device_are_saved_and_verified(tmp_path, name):
    tensors = {"a": torch.randn(3000, 3000, device="cuda").T, "b": torch.randn(7, device="cuda").bfloat16()}
    *_, manifest = lazyckpt.save(tensors, tmp_path / name, manifest=True)
    read = torch.load if name.endswith(".pt") else safetensors.torch.load_file
    assert_all_same(on_host(read(tmp_path / name)), on_host(tensors))
    tensors["b"][3] += 1
    assert list(lazyckpt.verify(tensors, manifest=manifest).damaged) == ["b"]


def test_results_are_freed_one_by_one_and_a_full_device_loses_nothing(saved):
    tensors = {str(n): torch.randn(4 << 20) for n in range(8)}
    checkpoint = lazyckpt.open(saved(tensors))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    room = torch.cuda.memory_reserved() + checkpoint.nbytes // 2
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            checkpoint.load("torch", device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    loaded = checkpoint.load("torch", device="cuda")
    assert_all_same(on_host(loaded), tensors)
    for left in reversed(range(8)):
        loaded.popitem()
        assert torch.cuda.memory_allocated() - before == left * tensors["0"].nbytes


def test_fsdp_over_nccl(saved, tmp_path):
    program = """
        import sys, torch, lazyckpt
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("nccl", store=dist.FileStore(sys.argv[2], 1), rank=0, world_size=1)
        model, reference = fully_shard(torch.nn.Linear(70, 90, device="meta")), torch.nn.Linear(70, 90, device="cuda")
        reference.load_state_dict(torch.load(sys.argv[1]))
        lazyckpt.open(sys.argv[1]).load_into(model)
        sample = torch.randn(4, 70, device="cuda")
        assert torch.equal(model(sample), reference(sample))
        dist.destroy_process_group()
    """
    run(program, saved(torch.nn.Linear(70, 90).state_dict()), tmp_path / "store")


def test_jax(saved):
    pytest.importorskip("jax_plugins", reason="JAX has no CUDA plugin")
    program = """
        import sys, jax, numpy, lazyckpt

        loaded = lazyckpt.open(sys.argv[1]).load("jax", device="gpu:0")["w"]
        assert loaded.devices() == {jax.devices("gpu")[0]}
        assert numpy.array_equal(loaded, numpy.arange(1e6))
    """
    run(program, saved({"w": torch.arange(1e6)}))
