"""`copy=False` on `load`, `materialize` and `from_pretrained`."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._base import system
from tests.reference import assert_all_same, assert_same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests read /proc")


def maps_of(path):
    """The first and last address of each map of the file, with its resident and its written bytes."""
    found, is_its = [], False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        key, *values = line.split()
        if not key.endswith(":"):
            if is_its := line.endswith(str(path)):
                found.append({"range": range(*(int(address, 16) for address in key.split("-")))})
        elif is_its and key in ("Rss:", "Anonymous:"):
            found[-1][key] = 1024 * int(values[0])
    return found


def mapped(tensors, path):
    ranges = [each["range"] for each in maps_of(path)]
    addresses = {n: t.ctypes.data if isinstance(t, np.ndarray) else t.data_ptr() for n, t in tensors.items()}
    return {name for name, address in addresses.items() if any(address in each for each in ranges)}


@pytest.fixture
def weights():
    weight = torch.randn(3000, 1000)
    others = {"half": torch.randn(7).bfloat16(), "count": torch.tensor(3), "empty": torch.ones(0, 2)}
    return {"weight": weight, "tied": weight, "same": torch.randn(3000, 1000), "turned": torch.randn(3, 4).T, **others}


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_what_can_be_mapped_is_in_memory_and_shared_and_the_rest_is_copied(saved, weights, framework):
    with lazyckpt.open(path := saved(weights)) as checkpoint:
        loaded = checkpoint.load(framework, copy=False)
    assert sum(each["Rss:"] for each in maps_of(path)) >= 24_000_000
    assert not any(each["Anonymous:"] for each in maps_of(path))  # so they are the page cache's own pages
    assert mapped(loaded, path) == {"weight", "tied", "same", "half", "count"}
    assert loaded["weight"] is loaded["tied"]
    assert_all_same(loaded, weights)
    assert loaded["turned"].is_contiguous() if framework == "torch" else not loaded["weight"].flags.writeable
    del loaded
    assert not maps_of(path)


def test_a_write_shows_nowhere_else(saved, weights):
    checkpoint = lazyckpt.open(path := saved(weights))
    first, second = (checkpoint.load("torch", copy=False) for _ in range(2))
    first["weight"].zero_()
    for other in (second, checkpoint.load("numpy", copy=False), torch.load(path)):
        assert_same(other["weight"], weights["weight"])
    weight = checkpoint["weight"]
    whole, rows = lazyckpt.materialize([weight, weight[5:9]], "torch", copy=False)
    whole.zero_()
    assert_same(rows, weights["weight"][5:9])


def test_casts_slices_and_targets_go_with_it(saved, weights):
    checkpoint = lazyckpt.open(path := saved(weights))
    assert mapped(checkpoint.load("torch", dtype="bfloat16", copy=False), path) == {"half", "count"}
    weight, target = checkpoint["weight"], torch.empty(7)
    lazy = {"rows": weight[2:4], "columns": weight[:, :3], "filled": checkpoint["half"]}
    loaded = lazyckpt.materialize(lazy, "torch", into={"rows": None, "columns": None, "filled": target}, copy=False)
    assert mapped(loaded, path) == {"rows"}
    assert_same(loaded["columns"], weights["weight"][:, :3])
    assert_same(target, weights["half"].float())


def test_what_has_no_maps_is_copied(saved, weights):
    path = saved(weights)
    for checkpoint in (lazyckpt.open(path, mmap=False), lazyckpt.open(path.read_bytes())):
        assert_all_same(checkpoint.load("torch", copy=False), weights)
        assert not maps_of(path)


def test_shards_that_are_mapped_and_not_keep_their_order(tmp_path):
    shards = [{f"{n}.{m}": np.full(4, 2 * n + m, np.float32) for m in range(2)} for n in range(3)]
    paths = [tmp_path / f"{n}.safetensors" for n in range(3)]
    for shard, path in zip(shards, paths):
        lazyckpt.save(shard, path)
    loaded = lazyckpt.open([paths[0], paths[1].read_bytes(), paths[2]]).load(copy=False)
    assert_all_same(loaded, shards[0] | shards[1] | shards[2])
    assert mapped(loaded, paths[2]) == set(shards[2])


def test_a_load_larger_than_memory_is_read_as_it_is_used(tmp_path, monkeypatch):
    np.lib.format.open_memmap(path := tmp_path / "huge.npy", "w+", np.uint8, (2**30,))[-1] = 7
    monkeypatch.setattr(system, "memory", lambda: 2**29)
    monkeypatch.setattr(system, "swap", lambda: 0)
    with pytest.raises(lazyckpt.LimitError):
        lazyckpt.open(path).load()
    (array,) = lazyckpt.open(path).load(copy=False).values()
    assert array[-1] == 7 and sum(each["Rss:"] for each in maps_of(path)) < 2**26


@pytest.mark.slow
def test_a_model_of_transformers_runs_on_its_maps(tmp_path):
    transformers = pytest.importorskip("transformers")
    from lazyckpt.transformers import from_pretrained

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=32, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    model = from_pretrained(transformers.AutoModelForCausalLM, tmp_path, copy=False)
    state = model.state_dict()
    assert mapped(state, tmp_path / "model.safetensors") == {name for name in state if ".experts." not in name}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokens = torch.tensor([[1, 2, 3]])
    assert_same(model(tokens).logits.detach(), type(model).from_pretrained(tmp_path)(tokens).logits.detach())
