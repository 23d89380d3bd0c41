import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import lazyckpt
from tests.formats import rank_writer
from tests.reference import assert_reads_as, assert_same

WHOLE = torch.arange(35.0).reshape(7, 5)


def save_ranks(folder, state, mesh_shape=(2,), name="model_rank_{}.pt", only=None):
    """Real DTensors, from one process that plays each rank in turn. `state` gets a function that shards a tensor."""
    folder.mkdir(exist_ok=True)
    size = torch.Size(mesh_shape).numel()
    for rank in only or range(size):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
        try:
            mesh = init_device_mesh("cpu", mesh_shape)

            def shard(tensor, *placements, mesh=mesh):
                if any(each.is_partial() for each in placements):
                    return DTensor.from_local(tensor, mesh, placements)
                return distribute_tensor(tensor, mesh, placements or [Shard(0)], src_data_rank=None)

            torch.save(state(shard), folder / name.format(rank))
        finally:
            dist.destroy_process_group()
    return folder


def one_weight(shard):
    return {"w": shard(WHOLE)}


@pytest.fixture(scope="module")
def over_gloo(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, "-Wignore", rank_writer.__file__, root, str(n)] for n in range(rank_writer.RANKS)]
    with ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command, env=env)) for command in commands]
        for process in processes:
            stack.callback(process.kill)
        assert not any(process.wait(600) for process in processes)
    return root


@pytest.mark.slow
@pytest.mark.parametrize("case", rank_writer.JOINED + rank_writer.DISTRIBUTED)
def test_the_ranks_give_the_tensors_that_were_sharded(over_gloo, case):
    wholes = torch.load(over_gloo / f"{case}.pt")
    checkpoint = lazyckpt.open(over_gloo / case)
    assert checkpoint.format == ("torch-ranks" if case in rank_writer.JOINED else "torch-dcp")
    assert sorted(checkpoint) == sorted(wholes)
    assert_reads_as(checkpoint, {name: wholes[name] for name in checkpoint})
    for name, whole in wholes.items():
        assert_same(checkpoint[name][..., 1::2].torch(), whole[..., 1::2])


def test_the_structure_and_the_ties_are_kept(tmp_path):
    def state(shard):
        weight = shard(WHOLE, Shard(1))
        tied = DTensor(weight._local_tensor, weight._spec, requires_grad=False)
        return {"model": {"w": weight, "tied": tied, "empty": shard(WHOLE[:0])}, "n": WHOLE[0], "step": 3}

    checkpoint = lazyckpt.open(save_ranks(tmp_path / "run", state, (3,)))
    assert_reads_as(checkpoint, {"model.w": WHOLE, "model.tied": WHOLE, "model.empty": WHOLE[:0], "n": WHOLE[0]})
    assert checkpoint.tree["step"] == 3
    assert checkpoint.tree["model"]["w"].shape == (7, 5)
    lazyckpt.convert(checkpoint, tmp_path / "out.safetensors", tied="drop")
    assert set(lazyckpt.open(tmp_path / "out.safetensors")) == {"model.w", "model.empty", "n"}


@pytest.mark.parametrize("name", ["optim_rank_{}.pt", "adam{}.pt"])
def test_other_files_are_no_rivals(tmp_path, name):
    save_ranks(tmp_path, one_weight)
    save_ranks(tmp_path, lambda shard: {"state": {0: {"exp_avg": shard(-WHOLE)}}, "param_groups": []}, name=name)
    torch.save({"rng": torch.ones(3)}, tmp_path / "data.pt")
    (tmp_path / "notes.bin").write_bytes(b"something else")
    assert_reads_as(lazyckpt.open(tmp_path), {"w": WHOLE})


def test_a_list_of_the_files_gives_their_shards(tmp_path):
    checkpoint = lazyckpt.open(sorted(save_ranks(tmp_path, one_weight).iterdir()))
    assert_same(checkpoint["w._local_tensor#1"].torch(), WHOLE[4:])


@pytest.mark.parametrize(("kept", "cause"), [([0, 1], "rank 2 is missing"), ([1], "ranks 0, 2 are missing")])
def test_a_missing_rank_is_named(tmp_path, kept, cause):
    with pytest.raises(lazyckpt.FormatError, match=cause):
        lazyckpt.open(save_ranks(tmp_path, one_weight, (3,), only=kept))


def test_a_damaged_rank_is_named(tmp_path):
    os.truncate(save_ranks(tmp_path, one_weight) / "model_rank_0.pt", 900)
    with pytest.raises(lazyckpt.FormatError, match=r"model_rank_0\.pt: truncated"):
        lazyckpt.open(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mesh_shape": (3,)}, r"mesh of shape \(3,\)"),
        ({"name": "older_{}.pt"}, "both are of rank 1"),
        ({"state": lambda shard: {"w": shard(WHOLE.double())}}, "float64"),
        ({"state": lambda shard: {"w": shard(WHOLE, Shard(1))}}, "axis 1"),
        ({"state": lambda shard: {"v": shard(WHOLE)}}, "only a part of it"),
        ({"state": lambda shard: {"w": shard(WHOLE), "step": 2}}, "'step' is 1 in one and 2"),
        ({"state": lambda shard: {"w": shard(WHOLE), "r": shard(-WHOLE, Replicate())}}, "replicas of it differ"),
    ],
)
def test_ranks_of_different_runs_are_refused(tmp_path, options, cause):
    save_ranks(tmp_path, lambda shard: {"w": shard(WHOLE), "r": shard(WHOLE, Replicate()), "step": 1})
    save_ranks(tmp_path, **{"state": one_weight, "only": [1], **options})
    with pytest.raises(lazyckpt.FormatError, match=cause) as caught:
        lazyckpt.open(tmp_path)
    assert "different runs" in str(caught.value)


def test_partial_is_refused(tmp_path):
    with pytest.raises(lazyckpt.FormatError, match="tensor 'g': its placement is Partial"):
        lazyckpt.open(save_ranks(tmp_path, lambda shard: {"g": shard(WHOLE, Partial())}))


def test_plain_tensors_that_differ_give_a_warning(tmp_path):
    save_ranks(tmp_path, lambda shard: {"w": shard(WHOLE), "mean": torch.tensor([dist.get_rank() + 5])})
    with pytest.warns(UserWarning, match="different values of mean"):
        assert lazyckpt.open(tmp_path)["mean"].numpy().tolist() == [5]


def test_converting_one_rank_is_refused(tmp_path):
    save_ranks(tmp_path / "run", one_weight)
    with pytest.raises(ValueError, match="one rank's share"):
        lazyckpt.convert(tmp_path / "run/model_rank_0.pt", tmp_path / "share.safetensors")
    assert not lazyckpt.convert(tmp_path / "run", tmp_path / "whole.safetensors").warnings


@pytest.mark.slow
def test_a_verl_folder_converts_to_what_transformers_loads(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=13, **sizes))
    wholes, actor = model.state_dict(), Path(tmp_path, "actor")
    name = "model_world_size_3_rank_{}.pt"
    save_ranks(actor, lambda shard: {key: shard(value) for key, value in wholes.items()}, (3,), name)
    model.config.save_pretrained(actor / "huggingface")
    lazyckpt.convert(actor, tmp_path / "out", dtype="bfloat16", max_shard_size=600)
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="bfloat16").state_dict()
    for key, whole in wholes.items():
        assert_same(loaded[key], whole.bfloat16())
