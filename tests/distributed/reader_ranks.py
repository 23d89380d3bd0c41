"""One rank of test_storage_reader.py: `python -m tests.distributed.reader_ranks FOLDER RANK SIZE URL`."""

import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import lazyckpt
from lazyckpt.torch import StorageReader
from tests.distributed.group_ranks import large
from tests.distributed.ranks import build, fsdp, tensor_parallel, whole
from tests.formats.deepspeed.layout import save_stage_3
from tests.integrations.test_dcp import Doubling, assert_equal
from tests.reference import assert_all_same

#: For each file, how the ranks split its tensors, and whether they read it with `group=`.
SPLITS = {"rows": (Shard(0), False), "columns": (Shard(1), True), "replicas": (Replicate(), True)}


def write_inputs(folder):
    for name in SPLITS:
        lazyckpt.save(large(), folder / f"{name}.safetensors")
    torch.save(build().state_dict(), folder / "model.pt")
    save_stage_3(folder / "zero", torch.load(folder / "model.pt"), 3)


def local(node):
    if isinstance(node, dict):
        return {key: local(item) for key, item in node.items()}
    return node.to_local() if isinstance(node, DTensor) else node


def training_state(mesh, shard, seed):
    torch.manual_seed(seed)
    shard(model := build(), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1), foreach=False)
    model(torch.randn(2, 700)).sum().backward()
    optimizer.step()
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)), step=seed)


def a_model_and_an_optimizer_are_resharded_as_by_torchs_reader(folder, url, mesh):
    saved = training_state(mesh, fsdp, 1)
    dcp.save(saved, checkpoint_id=folder / "dcp")
    lazyckpt.save(saved, folder / "last.pt", group=dist.group.WORLD)
    for shard in (fsdp, tensor_parallel):
        dcp.load(expected := training_state(mesh, shard, 0), checkpoint_id=folder / "dcp")
        for source, group in ((folder / "dcp", None), (f"{url}/last.pt", None), (f"{url}/dcp/", dist.group.WORLD)):
            dcp.load(state := training_state(mesh, shard, 0), storage_reader=StorageReader(source, group=group))
            assert_equal(local(state), local(expected))


def other_trainers_files_fill_a_sharded_model(folder, url, mesh):
    expected = torch.load(folder / "model.pt")
    fsdp(model := build(), mesh)
    dcp.load(model.state_dict(), storage_reader=StorageReader(folder / "zero"))
    (ranks := folder / "ranks").mkdir(exist_ok=True)
    torch.save(model.state_dict(), ranks / f"model_world_size_{mesh.size()}_rank_{dist.get_rank()}.pt")
    dist.barrier()
    tensor_parallel(model := build(), mesh)
    dcp.load(model.state_dict(), storage_reader=StorageReader(ranks))
    assert_all_same({name: whole(tensor) for name, tensor in model.state_dict().items()}, expected)


def the_sharded_tensors_of_fsdp1(folder, url, mesh):
    model = FullyShardedDataParallel(build(), device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        dcp.load(state := model.state_dict(), storage_reader=StorageReader(folder / "model.pt"))
    expected = torch.load(folder / "model.pt")
    for name, tensor in state.items():
        for shard in tensor.local_shards():
            rows = expected[name].narrow(0, shard.metadata.shard_offsets[0], len(shard.tensor))
            assert torch.equal(shard.tensor, rows), name


def rows_columns_and_replicas(folder, url, mesh):
    for name, (placement, is_shared) in SPLITS.items():
        expected = {
            key: distribute_tensor(each, mesh, [placement], src_data_rank=None) for key, each in large().items()
        }
        reader = StorageReader(f"{url}/{name}.safetensors", group=dist.group.WORLD if is_shared else None)
        dcp.load(state := {key: torch.zeros_like(each) for key, each in expected.items()}, storage_reader=reader)
        assert_all_same(local(state), local(expected))


def stages_that_want_different_names_and_have_different_planners(folder, url, mesh):
    name, planner = [("0.weight", None), ("4.bias", Doubling())][dist.get_rank()]
    expected = torch.load(folder / "model.pt")[name] * (2 if planner else 1)
    reader = StorageReader(folder / "model.pt", group=dist.group.WORLD)
    dcp.load(state := {name: torch.zeros_like(expected)}, storage_reader=reader, planner=planner)
    assert torch.equal(state[name], expected)


def an_error_on_one_rank_is_raised_on_all(folder, url, mesh):
    for group in (None, dist.group.WORLD):
        target = torch.zeros(1).expand(700) if dist.get_rank() else torch.zeros(700)
        with pytest.raises(dcp.CheckpointException, match="broadcast"):
            dcp.load({"1.bias": target}, storage_reader=StorageReader(folder / "model.pt", group=group))


CASES = [
    a_model_and_an_optimizer_are_resharded_as_by_torchs_reader,
    other_trainers_files_fill_a_sharded_model,
    the_sharded_tensors_of_fsdp1,
    rows_columns_and_replicas,
    stages_that_want_different_names_and_have_different_planners,
    an_error_on_one_rank_is_raised_on_all,
]


def main(folder, rank, size, url):
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=90))
    mesh, report = init_device_mesh("cpu", (size,)), {}
    for case in CASES:
        try:
            case(folder, url, mesh)
            report[case.__name__] = ""
        except (Exception, dcp.CheckpointException, pytest.fail.Exception):
            report[case.__name__] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(report))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
