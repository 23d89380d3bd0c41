"""The slices of a model-parallel run are joined or refused, and never pass for a model."""

import argparse
import json

import pytest
import torch

import lazyckpt
from tests.reference import assert_all_same

#: The shape of each weight, and the axis along which Meta's code cuts it.
LAYOUT = {
    "tok_embeddings.weight": ((24, 16), 1),
    "layers.0.attention.wq.weight": ((16, 16), 0),
    "layers.0.attention.wk.weight": ((8, 16), 0),
    "layers.0.attention.wv.weight": ((8, 16), 0),
    "layers.0.attention.wo.weight": ((16, 16), 1),
    "layers.0.feed_forward.w1.weight": ((40, 16), 0),
    "layers.0.feed_forward.w2.weight": ((16, 40), 1),
    "layers.0.feed_forward.w3.weight": ((40, 16), 0),
    "layers.0.attention_norm.weight": ((16,), None),
    "layers.0.ffn_norm.weight": ((16,), None),
    "norm.weight": ((16,), None),
    "output.weight": ((24, 16), 0),
    "rope.freqs": ((1,), None),
}


def release(folder, count=4, changes=(), **params):
    layout = LAYOUT | dict(changes)
    whole = {name: torch.randn(shape) for name, (shape, _) in layout.items()}
    folder.mkdir()
    for rank in range(count):
        parts = {n: whole[n] if axis is None else whole[n].chunk(count, axis)[rank] for n, (_, axis) in layout.items()}
        torch.save({name: part.clone() for name, part in parts.items()}, folder / f"consolidated.0{rank}.pth")
    (folder / "params.json").write_text(json.dumps({"dim": 16, "n_heads": 8, "n_kv_heads": 4, **params}))
    return whole


@pytest.mark.parametrize(("count", "embedding_axis"), [(1, 1), (2, 1), (4, 0)])
def test_metas_folder_is_the_whole_model(tmp_path, count, embedding_axis):
    whole = release(tmp_path / "llama", count, {"tok_embeddings.weight": ((24, 16), embedding_axis)})
    assert_all_same(lazyckpt.open(tmp_path / "llama").load("torch"), whole)
    lazyckpt.convert(tmp_path / "llama", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["model.safetensors", "params.json"]
    assert_all_same(dict(sorted(lazyckpt.open(tmp_path / "out").load("torch").items())), dict(sorted(whole.items())))


@pytest.mark.parametrize(
    ("options", "lost", "cause"),
    [
        ({}, "consolidated.01.pth", "the file of rank 1 is missing"),
        ({}, "consolidated.03.pth", "the last ranks' files may be missing"),
        ({}, "params.json", "model-parallel.*params.json is missing"),
        ({"n_kv_heads": 2}, None, "ranks may repeat its heads"),
        ({"changes": {"vision.proj": ((4, 4), 0)}}, None, "model-parallel.*'vision.proj' was cut is not known"),
    ],
)
def test_what_cannot_be_joined_is_refused(tmp_path, options, lost, cause):
    release(tmp_path / "llama", **options)
    if lost:
        (tmp_path / "llama" / lost).unlink()
    with pytest.raises(lazyckpt.FormatError, match=cause):
        lazyckpt.open(tmp_path / "llama")


def test_a_slice_opens_and_is_not_converted(tmp_path):
    release(folder := tmp_path / "llama", 2)
    files = sorted(folder.glob("*.pth"))
    assert lazyckpt.open(files[1])["output.weight"].shape == (12, 16)

    def refused(source):
        with pytest.raises(lazyckpt.FormatError, match="one rank's share of a model-parallel run"):
            lazyckpt.convert(source, tmp_path / "out.safetensors")

    for source in (*files, files):
        refused(source)
    files[1].unlink()
    refused(folder)


def run_of(folder, paths, **sizes):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"model": {"weight": torch.ones(2)}, "args": argparse.Namespace(**sizes)}, folder / path)


@pytest.mark.parametrize(
    "path",
    [
        "iter_0000100/mp_rank_0{}/model_optim_rng.pt",
        "mp_rank_00_00{}/model_optim_rng.pt",
        "tp_rank_0{}_pp_rank_000/model_weights.ckpt",
        "mp_rank_0{}/pytorch_model.bin",
        "mp_rank_0{}_model_states.pt",
        "layer_02-model_0{}-model_states.pt",
    ],
)
def test_megatrons_ranks_are_refused(tmp_path, path):
    run_of(run := tmp_path / "run", [path.format(0), path.format(1)])
    with pytest.raises(lazyckpt.FormatError, match="model-parallel"):
        lazyckpt.open(run)
    for source in (run, run / path.format(0), run / path.format(1), (run / path.format(0)).parent):
        for dest in ("out.safetensors", "out/"):
            with pytest.raises(lazyckpt.FormatError, match="model-parallel"):
                lazyckpt.convert(source, f"{tmp_path}/{dest}")
    assert list(lazyckpt.open(run / path.format(1))) == ["model.weight"]


def test_a_lone_rank_is_judged_by_the_sizes_that_it_states(tmp_path):
    run_of(tmp_path, ["mp_rank_00/model_optim_rng.pt"], tensor_model_parallel_size=2)
    with pytest.raises(lazyckpt.FormatError, match="model-parallel"):
        lazyckpt.convert(tmp_path / "mp_rank_00", tmp_path / "out.safetensors")
    run_of(tmp_path, ["mp_rank_00/model_optim_rng.pt"], tensor_model_parallel_size=1)
    lazyckpt.convert(tmp_path / "mp_rank_00", tmp_path / "out.safetensors")
    assert list(lazyckpt.open(tmp_path / "out.safetensors")) == ["model.weight"]
