"""`lazyckpt.torch.StorageReader` in one process, beside torch's own reader."""

import argparse
import collections
import copy
import io
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

import lazyckpt
from lazyckpt.torch import StorageReader
from tests.formats.deepspeed.layout import save_stage_3
from tests.reference import NUMERIC, Call, assert_all_same, assert_same, random_tensor

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def load(state, source, planner=None, **options):
    """Raises the reader's own error, which torch wraps."""
    try:
        dcp.load(state, storage_reader=StorageReader(source, **options), planner=planner)
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None
    return state


def assert_equal(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, torch.Tensor | np.ndarray):
        assert_same(got, expected)
    elif isinstance(got, dict):
        assert list(got) == list(expected)
        assert_equal(list(got.values()), list(expected.values()))
    elif isinstance(got, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(got, io.BytesIO):
        assert (got.tell(), got.getvalue()) == (expected.tell(), expected.getvalue())
    else:
        assert got == expected


def blank(node):
    """A state dict to load into: the same entries with other contents."""
    if isinstance(node, torch.Tensor):
        return torch.ones_like(node)
    if isinstance(node, dict):
        return {key: blank(item) for key, item in node.items()}
    return list(map(blank, node)) if isinstance(node, list) else None


def random_node(draw, depth):
    leaves = [
        lambda: random_tensor(draw.choice([(), (0, 2), (3,), (2, 5)]), draw.choice(NUMERIC)),
        lambda: torch.randn(3, 4).T,
        lambda: draw.choice([None, True, 7, 0.5, "text", b"\x80bytes", {1, 2}, torch.bfloat16, torch.Size([2])]),
        lambda: draw.choice([torch.device("cpu"), argparse.Namespace(lr=0.1), collections.deque([1], 3), []]),
        lambda: ("MT19937", np.arange(5, dtype=np.uint32), {"within": torch.randn(2)}),
        lambda: draw.choice([np.arange(3.0), [np.ones(2)], np.float32(2), io.BytesIO(b"abc")]),
    ]
    if (kind := draw.randrange(4 if depth else 1)) < 2:
        leaf = draw.choice(leaves)()
        return (1, 2) if isinstance(leaf, io.BytesIO) and depth < 3 else leaf
    items = [random_node(draw, depth - 1) for _ in range(draw.randint(1, 3))]
    return items if kind == 2 else dict(zip(draw.sample(["a", "b.c", "d/e", "é"], len(items)), items))


def without_strides(metadata):
    """Newer versions of torch also record strides, which a reader may leave out."""
    for entry in metadata.state_dict_metadata.values():
        if isinstance(entry, dcp.TensorStorageMetadata) and hasattr(entry.properties, "strides"):
            entry.properties.strides = None
    return metadata.state_dict_metadata


@pytest.mark.parametrize("seed", range(12))
def test_any_structure_loads_as_with_torchs_reader(tmp_path, saved, seed):
    draw = random.Random(seed)
    state = {f"key{number}": random_node(draw, 3) for number in range(8)} | {"buffer": io.BytesIO(b"abc")}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    theirs, expected = dcp.FileSystemReader(tmp_path / "dcp").read_metadata(), blank(state)
    dcp.load(expected, checkpoint_id=tmp_path / "dcp")
    for source in (tmp_path / "dcp", saved(state)):
        ours = StorageReader(source).read_metadata()
        assert (ours.planner_data, ours.state_dict_metadata) == (theirs.planner_data, without_strides(theirs))
        assert_equal(load(blank(state), source), expected)


def trained(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 7, bias=False))
    model.append(torch.nn.Linear(7, 7)).get_submodule("3").weight = model[2].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed, betas=(0.5, 0.9 - seed / 10))
    for _ in range(seed + 1):
        model(torch.randn(4, 5)).square().sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


class Trainer:
    def __init__(self, seed):
        self.parts = trained(seed)

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(*self.parts)))

    def load_state_dict(self, state):
        set_state_dict(*self.parts, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def test_a_model_and_its_optimizer_from_a_bucket(s3, saved):
    expected = Trainer(1).state_dict()
    url, trainer = s3.put(saved({"trainer": expected, "step": 2})), Trainer(0)
    assert load({"trainer": trainer, "step": 0}, url, connections=4)["step"] == 2
    assert_equal(trainer.state_dict(), expected)


def test_the_numbers_of_an_optimizers_own_state_are_names_too(saved):
    state, expected = trained(0)[1].state_dict(), trained(1)[1].state_dict()
    assert_equal(load(state, saved(expected))["state"][1], expected["state"][1])


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.npz", "a.zarr", "shards/", "zero", "module", "numpy"])
def test_a_model_from_each_format(tmp_path, name):
    source, model, expected = f"{tmp_path}/{name}", trained(0)[0], trained(1)[0].state_dict()
    if name == "zero":
        save_stage_3(tmp_path / name, expected, 3)
    elif name in ("module", "numpy"):
        torch.save(trained(1)[0] if name == "module" else {key: each.numpy() for key, each in expected.items()}, source)
    else:
        lazyckpt.save(expected, source, max_shard_size=300 if name == "shards/" else None)
    load(model.state_dict(), source)
    assert_all_same(model.state_dict(), expected)


def test_a_view_is_cast_to_the_targets_and_stays_open(saved):
    weight = torch.randn(6, 4)
    with lazyckpt.open(saved({"run": {"w": weight, "epoch": 3}, "other": 1})) as checkpoint:
        state = load({"w": torch.zeros(4, 6, dtype=torch.bfloat16).T, "epoch": 0}, checkpoint.under("run"))
        assert_equal(state, {"w": weight.bfloat16(), "epoch": 3})
        turned = lazyckpt.Checkpoint({"t": checkpoint["run.w"][2:].T})
        assert_same(load({"t": torch.zeros(4, 4)}, turned)["t"], weight[2:].T)
        with pytest.raises(TypeError, match="pass connections to lazyckpt.open"):
            StorageReader(checkpoint, connections=3)


def test_all_tensors_are_read_in_one_plan(s3, tmp_path):
    tensors = {f"w{number}": torch.randn(30, 20) for number in range(300)}
    with lazyckpt.open(*lazyckpt.save(tensors, f"{s3.url}/a.safetensors")) as checkpoint:
        before = checkpoint.stats.requests
        assert_all_same(load(blank(tensors), checkpoint), tensors)
        assert checkpoint.stats.requests - before <= 2


def test_each_load_opens_its_source_anew(tmp_path, saved):
    reader, state = StorageReader(path := tmp_path / "a.pt"), {"w": torch.zeros(2)}
    for value in (1.0, 2.0):
        lazyckpt.save({"w": torch.full((2,), value)}, path)
        dcp.load(state, storage_reader=reader)
        assert state["w"].tolist() == [value] * 2
    dcp.load(state, storage_reader=reader, checkpoint_id=saved({"w": torch.full((2,), 3.0)}))
    assert state["w"].tolist() == [3.0] * 2


def test_ranks_that_opened_two_versions_of_an_object_are_stopped(s3):
    plans = []
    for value in (1.0, 2.0):
        reader = StorageReader(*lazyckpt.save({"w": torch.full((2,), value)}, f"{s3.url}/a.pt"))
        reader.read_metadata()
        plans.append(reader.prepare_local_plan(dcp.LoadPlan([])))
    assert reader.prepare_global_plan(plans[:1] * 2) == plans[:1] * 2
    with pytest.raises(lazyckpt.SourceChangedError, match="a.pt was replaced"):
        reader.prepare_global_plan(plans)


def test_a_planner_that_makes_the_state_dict(saved):
    expected, state = {"model": {"w": torch.randn(3)}, "groups": [{"lr": 0.1}]}, {}
    _load_state_dict(state, StorageReader(saved(expected)), planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    assert_equal(state, expected)


class Doubling(dcp.DefaultLoadPlanner):
    """Has one buffer, so each tensor must be committed before the next is resolved."""

    buffer = torch.empty(100)

    def resolve_tensor(self, item):
        return self.buffer[: item.lengths.numel()].view(item.lengths)

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).copy_(2 * tensor)


def test_a_planner_with_targets_of_its_own(saved):
    tensors = {f"w{number}": torch.randn(number, 5) for number in range(9)}
    assert_all_same(load(blank(tensors), saved(tensors), Doubling()), {name: 2 * w for name, w in tensors.items()})


def test_no_pickle_is_run(tmp_path, saved):
    state = {"w": torch.randn(2), "trap": (Call(os.mkdir, str(tmp_path / "ran")),)}
    dcp.save(copy.copy(state), checkpoint_id=tmp_path / "dcp")
    for source in (tmp_path / "dcp", saved(state)):
        assert_same(load({"w": torch.zeros(2)}, source)["w"], state["w"])
        untouched = {"w": torch.zeros(2), "trap": None}
        with pytest.raises(lazyckpt.CheckpointError, match=r"'trap' holds a \w+\.mkdir"):
            load(untouched, source)
        assert not untouched["w"].any()
    assert not (tmp_path / "ran").exists()


def test_codes_are_not_taken_for_weights(saved):
    state = {"a.weight": torch.randn(4, 4).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.rand(1, 1)}
    with pytest.raises(lazyckpt.CheckpointError, match=r"'a.weight' is quantized.*dequantize\(\)"):
        load({"a.weight": torch.zeros(4, 4)}, saved(state))
    assert_all_same(load(blank(state), saved(state)), state)


def test_what_does_not_fit(tmp_path, saved):
    path = saved({"w": torch.zeros(2)})
    with pytest.raises(RuntimeError, match="Missing key.*: v"):
        load({"v": torch.zeros(2)}, path)
    assert load({"v": 1}, path, dcp.DefaultLoadPlanner(allow_partial_load=True)) == {"v": 1}
    with pytest.raises(ValueError, match="Size mismatch"):
        load({"w": torch.zeros(3)}, path)
    with pytest.raises(Exception, match="No such file.*absent"):
        load({}, tmp_path / "absent.pt")
    with pytest.raises(ValueError, match="two of its entries have the name 'a.b'"):
        StorageReader(saved({"a.b": 1, "a": {"b": 2}})).read_metadata()


def test_a_value_in_a_file_that_is_missing(tmp_path):
    dcp.save({"step": 1}, checkpoint_id=tmp_path)
    (tmp_path / "__0_0.distcp").unlink()
    with pytest.raises(FileNotFoundError, match="__0_0.distcp"):
        load({"step": 0}, tmp_path)


def test_a_structure_with_a_cycle(saved):
    state = {"w": torch.randn(2), "loop": [1]}
    state["loop"].append(state["loop"])
    state["self"] = state
    assert_same(load({"w": torch.zeros(2)}, saved(state))["w"], state["w"])


def test_the_module_imports_torch_only_for_the_reader():
    subprocess.run([sys.executable, "-c", "import sys, lazyckpt.torch; assert 'torch' not in sys.modules"], check=True)
