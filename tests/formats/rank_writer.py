"""One of four processes that save sharded tensors with torch. Each case is a folder, with the wholes in `CASE.pt`."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.placement_types import _StridedShard

RANKS = 4
JOINED = ["fsdp2", "hsdp", "fsdp2-tp", "fsdp1", "placements"]
DISTRIBUTED = ["dcp-safetensors", "dcp-hugging-face"]


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 10), torch.nn.Linear(10, 7), torch.nn.Linear(7, 1))
    model.register_buffer("table", torch.arange(6))
    return model


def placed():
    torch.manual_seed(0)
    meshes = [init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [[3, 1], [0, 2]])]
    kinds = [Replicate(), Shard(0), Shard(1)]
    pairs = [(first, second) for first in kinds for second in kinds]
    cases = [(mesh, pair, shape) for mesh in meshes for pair in pairs for shape in ((7, 5), (1, 3))]
    cases.append((meshes[0], (_StridedShard(0, split_factor=2), Shard(0)), (12, 3)))
    cases.append((init_device_mesh("cpu", (4,)), (_StridedShard(1, split_factor=3),), (2, 29)))
    wholes = {str(number): torch.randn(shape) for number, (_, _, shape) in enumerate(cases)}
    state = {name: distribute_tensor(wholes[name], *case[:2], src_data_rank=None) for name, case in zip(wholes, cases)}
    return state, wholes


def main(root, rank):
    store = dist.FileStore(str(root / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=300))

    def save(case, state, wholes):
        if state is not None:
            (root / case).mkdir(exist_ok=True)
            torch.save(state, root / case / f"part{RANKS - rank}.pt")  # a name that does not tell the rank
        if rank == 0:
            torch.save(wholes, root / f"{case}.pt")

    wholes = build().state_dict()
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    save("fsdp2", sharded := fsdp.fully_shard(build(), mesh=line).state_dict(), wholes)
    save("hsdp", fsdp.fully_shard(build(), mesh=grid).state_dict(), wholes)
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(build(), grid["tp"], plan)
    save("fsdp2-tp", fsdp.fully_shard(model, mesh=grid["dp"]).state_dict(), wholes)
    model = fsdp.FullyShardedDataParallel(build(), device_id=torch.device("cpu"))
    with fsdp.FullyShardedDataParallel.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
        save("fsdp1", model.state_dict(), wholes)
    save("placements", *placed())

    form = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(root / "dcp-safetensors", serialization_format=form)
    dcp.save({**sharded, "step": 7}, storage_writer=writer)
    writer = dcp.HuggingFaceStorageWriter(str(root / "dcp-hugging-face"), save_distributed=True)
    dcp.save(sharded, storage_writer=writer)
    for case in DISTRIBUTED:
        save(case, None, wholes)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
