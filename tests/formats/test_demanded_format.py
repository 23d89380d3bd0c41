"""`open(format=...)` holds for every file that tensors come from."""

import io
import pickle

import pytest
import torch

import lazyckpt
from lazyckpt._formats.containers.pickle.machine import Machine
from lazyckpt._formats.registry import OUTPUT_FORMATS
from tests.reference import assert_all_same

ZEROS = {name: torch.zeros(100) for name in "abc"}
ONES = {name: torch.ones(100) for name in "abc"}
REFUSAL = "it is torch-zip, not safetensors"


@pytest.fixture
def no_pickle_is_read(monkeypatch):
    monkeypatch.setattr(Machine, "run", lambda self: pytest.fail("a pickle was read"))


@pytest.mark.parametrize("name", ["pytorch_model.bin", "weights.bin"])
@pytest.mark.parametrize("max_shard_size", [None, 400])
def test_pickles_are_refused_by_any_road(tmp_path, no_pickle_is_read, name, max_shard_size):
    lazyckpt.save(ZEROS, tmp_path / name, max_shard_size=max_shard_size, manifest=True)
    files = list(tmp_path.iterdir())
    assert any(file.suffix == ".yaml" for file in files)
    for source in (tmp_path, *files, sorted(tmp_path.glob("*.bin"))):
        with pytest.raises(lazyckpt.FormatError, match=REFUSAL):
            lazyckpt.open(source, format="safetensors")


@pytest.mark.parametrize("max_shard_size", [None, 400])
def test_the_right_format_opens_by_any_road(tmp_path, max_shard_size):
    lazyckpt.save(ONES, tmp_path / "model.safetensors", max_shard_size=max_shard_size, manifest=True)
    (manifest,) = tmp_path.glob("*.yaml")
    shards = sorted(tmp_path.glob("*.safetensors"))
    for source in (tmp_path, manifest, shards):
        assert_all_same(lazyckpt.open(source, format="safetensors").load(), ONES)
    assert_all_same(lazyckpt.open(manifest, format="pt-loader").load(), ONES)
    assert_all_same(lazyckpt.open(shards, format="sharded").load(), ONES)


def test_a_later_shard_is_refused_when_it_is_needed(tmp_path, no_pickle_is_read):
    lazyckpt.save(ONES, tmp_path / "model.safetensors", max_shard_size=400)
    torch.save({"c": ONES["c"]}, max(tmp_path.glob("*.safetensors")))
    checkpoint = lazyckpt.open(tmp_path, format="safetensors")
    for each in (checkpoint, pickle.loads(pickle.dumps(checkpoint))):
        assert each["b"].numpy().all()
        with pytest.raises(lazyckpt.FormatError, match=REFUSAL):
            each["c"]


@pytest.mark.parametrize("safe_name", ["model.safetensors", "other.safetensors"])
@pytest.mark.parametrize("torch_name", ["pytorch_model.bin", "weights.pt"])
@pytest.mark.parametrize("max_shard_size", [None, 400])
def test_a_folder_with_both_kinds_gives_the_one_asked_for(tmp_path, safe_name, torch_name, max_shard_size):
    lazyckpt.save(ZEROS, tmp_path / torch_name, max_shard_size=max_shard_size)
    lazyckpt.save(ONES, tmp_path / safe_name, max_shard_size=max_shard_size)
    assert_all_same(lazyckpt.open(tmp_path, format="safetensors").load(), ONES)
    assert_all_same(lazyckpt.open(tmp_path, format="torch-zip").load(), ZEROS)


def test_no_other_file_stands_in_for_a_damaged_one(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    lazyckpt.save(ONES, tmp_path / "adapter.safetensors")
    with pytest.raises(lazyckpt.FormatError, match="Git LFS"):
        lazyckpt.open(tmp_path, format="safetensors")


@pytest.mark.parametrize("name", ["pt", "torch", *(each.name for each in OUTPUT_FORMATS if each.format == "torsh")])
def test_the_names_that_save_takes(name):
    lazyckpt.save(ONES, buffer := io.BytesIO(), format=name)
    assert_all_same(lazyckpt.open(buffer.getvalue(), format=name).load(), ONES)
