import multiprocessing
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import lazyckpt
from tests.reference import assert_all_same, assert_reads_as, assert_same


@pytest.fixture
def model():
    return nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(2, 2) for _ in range(12)), "norm": nn.BatchNorm1d(2)})


@pytest.fixture
def checkpoint(saved, model):
    return lazyckpt.open(saved({"epoch": 4, "state_dict": model.state_dict(), "args": {"lr": 0.1}}))


@pytest.mark.parametrize(
    ("patterns", "exclude", "expected"),
    [
        (["layers.{9..10}.*"], (), "layers.9.weight layers.9.bias layers.10.weight layers.10.bias"),
        (["layers.{0..1}*bias"], (), "layers.0.bias layers.1.bias"),
        (["norm.bias", "*.1?.bias"], (), "layers.10.bias layers.11.bias norm.bias"),
        (["norm.{weight,*var}", "layers.[2-3].w*"], "*3*", "layers.2.weight norm.weight norm.running_var"),
        ([re.compile(r"\.11\.")], [re.compile("bias"), "absent"], "layers.11.weight"),
        ([], ["layers.*", "*n_*", "*_*"], "norm.weight norm.bias"),
    ],
)
def test_select(checkpoint, patterns, exclude, expected):
    assert list(checkpoint.under("state_dict").select(*patterns, exclude=exclude)) == expected.split()


def test_wrong_names_suggest_right_ones(checkpoint):
    with pytest.raises(KeyError, match="model0.pt has no tensor.*nearest names are 'state_dict.norm.weight'"):
        checkpoint["state_dict.norm.wieght"]
    with pytest.raises(KeyError, match=r"matches 'norm.\*'.*'state_dict.norm.weight'"):
        checkpoint.select("*", "norm.*")
    with pytest.raises(KeyError, match="nothing under 'state'"):
        checkpoint.under("state")
    assert checkpoint.get("absent") is None


def test_under_keeps_the_subtree(checkpoint, model):
    assert checkpoint.under("state_dict").tree._metadata == model.state_dict()._metadata
    assert checkpoint.under("args").tree == {"lr": 0.1}
    for view in (checkpoint.under("state_dict.norm"), checkpoint.under("state_dict.").under("norm")):
        assert_reads_as(view, model["norm"].state_dict())
        assert (list(view.tree), view.tree._metadata) == (list(view), model["norm"].state_dict()._metadata)
    assert list(checkpoint.under("state_dict.layers.1")) == ["weight", "bias"]


def test_rename(checkpoint, model):
    view = checkpoint.rename(lambda name: name.rpartition(".")[2] if ".3." in name else None)
    assert_reads_as(view, model["layers"][3].state_dict())
    assert list(view.tree) == ["weight", "bias"]
    with pytest.raises(ValueError, match="layers.0.weight.*layers.0.bias.*'x'"):
        checkpoint.rename(lambda name: "x")


def test_views_do_no_io_and_only_the_root_closes(checkpoint):
    before = checkpoint.stats
    with checkpoint.under("state_dict").select("norm.*").rename(str.upper) as view:
        assert (view.nbytes, view.format) == (40, "torch-zip")
        assert "5 tensors" in repr(view)
        assert "shape=(1,)" in repr(view.tree["NORM.BIAS"][1:])
    assert checkpoint.stats == before
    view.load()
    assert checkpoint.stats == view.stats != before
    checkpoint.close()
    for read in (view.load, view["NORM.BIAS"].numpy):
        with pytest.raises(lazyckpt.CheckpointError, match="model0.pt.*closed"):
            read()


def test_it_compares_by_names_and_values(checkpoint):
    assert checkpoint == checkpoint
    assert checkpoint == checkpoint.select("*") != checkpoint.rename(str.upper)
    assert len({checkpoint, checkpoint.select("*")}) == 2


def test_one_made_from_several_files(saved):
    a, b = torch.randn(4), torch.randn(5)
    first, second = lazyckpt.open(saved(a)), lazyckpt.open(saved(b))
    joined = lazyckpt.Checkpoint({"z": second[""][1:], "a": first[""]})
    assert_reads_as(joined, {"z": b[1:], "a": a})
    assert joined.stats.bytes_read == first.stats.bytes_read + second.stats.bytes_read
    with pytest.raises(TypeError, match="'a' is a list"):
        lazyckpt.Checkpoint({"a": [1.0]})


def test_pickles_are_small_references_pinned_to_a_version(saved):
    tensors = {str(n): torch.randn(1000) for n in range(50)}
    path = saved({"model": tensors, "epoch": 2})
    with lazyckpt.open(path) as checkpoint:
        whole, part = pickle.dumps(checkpoint), pickle.dumps(checkpoint["model.7"][[5, 1]])
    assert len(part) < 2000
    assert pickle.loads(whole).tree["epoch"] == 2
    assert_all_same(pickle.loads(whole).under("model").load(), tensors)
    assert_same(pickle.loads(part).numpy(), tensors["7"][[5, 1]])
    os.replace(saved({"model": tensors, "epoch": 3}), path)
    with pytest.raises(lazyckpt.SourceChangedError):
        pickle.loads(part).numpy()


def test_threads_and_fork(saved):
    tensors = {str(n): torch.randn(1_000_000) for n in range(6)}
    checkpoint = lazyckpt.open(saved(tensors))
    with ThreadPoolExecutor(6) as pool:
        for loaded in pool.map(lambda _: checkpoint.load(), range(6)):
            assert_all_same(loaded, tensors)
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_all_same(checkpoint.load(), loaded))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_torch_and_numpy_read_a_lazy_tensor_when_they_meet_it(checkpoint, model, saved):
    lazy, weight = checkpoint["state_dict.layers.0.weight"], model["layers"][0].weight.detach()
    assert not isinstance(lazy, torch.Tensor)
    assert_same(torch.cat([lazy, weight]), torch.cat([weight, weight]))
    assert_same(np.asarray(lazy, np.float64), weight.double())
    assert_same(np.stack([row.numpy() for row in lazy]), weight)
    assert_same(torch.from_dlpack(lazyckpt.open(saved(weight.bfloat16()))[""]), weight.bfloat16())
    fresh = nn.Linear(2, 2)
    fresh.load_state_dict(checkpoint.under("state_dict.layers.0"))
    assert_same(fresh.weight, weight)
    with pytest.raises(TypeError, match="no operators"):
        _ = lazy == 0


def test_listing_imports_nothing_heavy(saved):
    program = """if True:
        import sys, lazyckpt
        checkpoint = lazyckpt.open(sys.argv[1])
        print([(t.shape, t.stored_as, t.nbytes) for t in checkpoint.values()], checkpoint.tree["type"])
        print(*{"torch", "fsspec", "ml_dtypes", "zarr", "rich"} & set(sys.modules))
    """
    path = saved({"w": torch.ones(2, dtype=torch.bfloat16), "type": torch.float16})
    assert (
        subprocess.check_output([sys.executable, "-c", program, path], text=True).strip()
        == "[((2,), 'bfloat16', 4)] float16"
    )


def test_a_real_model_bit_for_bit(smollm, saved):
    checkpoint, published = lazyckpt.open(smollm), load_file(f"{smollm}/model.safetensors")
    assert set(checkpoint) == set(published)
    assert_reads_as(checkpoint, {name: published[name] for name in checkpoint})
    path = saved(published | {"lm_head.weight": published["model.embed_tokens.weight"]})
    assert_reads_as(lazyckpt.open(path), torch.load(path))
