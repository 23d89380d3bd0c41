"""One rank of test_distributed.py: `python -m tests.distributed.ranks FOLDER RANK SIZE`."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import lazyckpt


def build():
    """No size divides by both 2 and 3, and the last layer has fewer rows than there are ranks."""
    layers = [nn.Linear(700, 1001), nn.Linear(1001, 700), nn.Linear(700, 700), nn.Linear(700, 700), nn.Linear(700, 1)]
    layers[3].weight = layers[2].weight
    return nn.Sequential(*layers)


def fsdp(model, mesh):
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    styles = {"0": ColwiseParallel(use_local_output=False), "1": RowwiseParallel()}
    parallelize_module(model, mesh, styles)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def load_model(path, mesh, shard, device):
    with torch.device(device):
        model = build()
    shard(model, mesh)
    checkpoint, reference, sample = lazyckpt.open(path), build(), torch.linspace(-1, 1, 1400).view(2, 700)
    reference.load_state_dict(torch.load(path))
    assert checkpoint.load_into(model) == ([], [], [])
    assert model[3].weight is model[2].weight
    for name, tensor in model.state_dict().items():
        assert torch.equal(whole(tensor), reference.state_dict()[name]), name
    share = sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in model.parameters())
    output = model(sample)
    torch.testing.assert_close(output, reference(sample))
    output.sum().backward()
    return checkpoint.stats.bytes_read / share


def load_placements(path, mesh):
    """Against torch's own way of dealing out a tensor."""
    lazy, values = lazyckpt.open(path)["0.weight"][:12], torch.load(path)["0.weight"][:12]
    if mesh.ndim == 1:
        choices = [[Shard(0)], [Shard(1)], [Replicate()], [_StridedShard(0, split_factor=2)]]
    else:
        choices = [[Shard(0), Shard(0)], [Shard(1), Shard(0)], [_StridedShard(0, split_factor=2), Shard(0)]]
    for placements in choices:
        expected = distribute_tensor(values, mesh, placements, src_data_rank=None)
        target = lazyckpt.materialize(lazy, into=torch.zeros_like(expected))
        assert torch.equal(target.to_local(), expected.to_local()), placements
    try:
        lazyckpt.materialize(lazy, into=DTensor.from_local(values, mesh, [Partial()] * mesh.ndim))
    except ValueError as error:
        return str(error)


def main(folder, rank, size):
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    mesh, path = init_device_mesh("cpu", (size,)), folder / "model.pt"
    report = {
        f"{shard.__name__} {device}": load_model(path, mesh, shard, device)
        for shard in (fsdp, tensor_parallel)
        for device in ("cpu", "meta")
    }
    report["partial"] = load_placements(path, mesh)
    load_placements(path, init_device_mesh("cpu", (size, 1)))
    load_placements(path, init_device_mesh("cpu", (1, size)))
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
