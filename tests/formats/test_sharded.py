import json
import os
import pickle
import threading

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

import lazyckpt
from lazyckpt._formats.containers.zip import Archive
from tests.reference import assert_all_same, assert_reads_as, assert_same


@pytest.fixture
def tensors():
    return {f"layers.{n}.weight": torch.randn(20, 50) for n in range(6)}


@pytest.fixture(params=["safetensors", "bin"])
def index(request, tmp_path, tensors):
    save_torch_state_dict(tensors, tmp_path, max_shard_size=8500, safe_serialization=request.param == "safetensors")
    (path,) = tmp_path.glob("*.index.json")
    return path


def shards(index):
    return sorted(index.parent.glob("*-of-*"))


def test_the_folder_the_index_and_a_list(index, tensors):
    for source in (index.parent, index, shards(index)):
        checkpoint = lazyckpt.open(source)
        assert checkpoint.format == "sharded"
        assert_reads_as(checkpoint, tensors)
    assert lazyckpt.open(index).metadata == json.loads(index.read_text())["metadata"]
    assert list(lazyckpt.open(index).tree) == list(tensors)
    assert_all_same(pickle.loads(pickle.dumps(lazyckpt.open(index))).load(), tensors)


def test_only_the_shards_needed_are_opened(index, tensors):
    first, *others = shards(index)
    for shard in others:
        shard.write_bytes(b"not a checkpoint")
    checkpoint = lazyckpt.open(index.parent)
    assert list(checkpoint.select("layers.*").rename(str)) == list(tensors)
    assert checkpoint.stats.bytes_read == index.stat().st_size
    assert_same(checkpoint.under("layers.1").load()["weight"], tensors["layers.1.weight"])
    assert checkpoint.stats.bytes_read < index.stat().st_size + first.stat().st_size


def test_a_missing_shard_blocks_only_its_own(index, tensors):
    missing = shards(index)[-1]
    missing.unlink()
    checkpoint = lazyckpt.open(index)
    assert_same(checkpoint["layers.0.weight"].numpy(), tensors["layers.0.weight"])
    with pytest.raises(FileNotFoundError, match=missing.name):
        checkpoint.load()


def test_a_shard_replaced_before_its_first_read(index):
    checkpoint = lazyckpt.open(index)
    os.replace(shards(index)[1], shards(index)[0])
    with pytest.raises(lazyckpt.SourceChangedError, match="00001-of"):
        checkpoint["layers.0.weight"].numpy()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_an_index_saved_by_an_editor(index, tensors, encoding):
    index.write_bytes(("\r\n" + index.read_text().replace("\n", "\r\n")).encode(encoding))
    assert_all_same(lazyckpt.open(index.parent).load(), tensors)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-32", "utf-32-be"])
def test_an_index_with_the_infinity_that_python_writes(index, encoding):
    stated = {**json.loads(index.read_text()), "metadata": {"loss": float("inf")}}
    index.write_bytes(json.dumps(stated).encode(encoding))
    assert lazyckpt.open(index).metadata == {"loss": float("inf")}


def test_the_index_decides_where_a_name_is(tmp_path):
    for n in (1, 2):
        save_file({"w": torch.full((1,), n), f"only{n}": torch.ones(1)}, tmp_path / f"{n}.safetensors")
    (tmp_path / "x.index.json").write_text(
        json.dumps({"weight_map": {"w": "2.safetensors", "only2": "./1.safetensors"}})
    )
    checkpoint = lazyckpt.open(tmp_path)
    assert checkpoint["w"].numpy() == 2
    with pytest.raises(lazyckpt.FormatError, match="1.safetensors: tensor 'only2'"):
        checkpoint["only2"]
    assert set(lazyckpt.open(sorted(tmp_path.glob("*.safetensors")))) == {"w", "w#1", "only1", "only2"}


@pytest.mark.parametrize("file", ["../x", "a/../../x", "/etc/passwd", "s3://bucket/x", "C:\\x", "..\\x", ""])
def test_an_index_cannot_leave_its_folder(tmp_path, file):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": file}}))
    with pytest.raises(lazyckpt.FormatError, match="not within its folder"):
        lazyckpt.open(tmp_path)


def test_which_file_a_folder_opens(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "notes").write_text("some notes about this run")
    (tmp_path / "logs").mkdir()
    (tmp_path / "vocabulary.pkl").write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(lazyckpt.FormatError, match="no checkpoint; it holds config.json, logs, notes"):
        lazyckpt.open(tmp_path)
    torch.save({"only": torch.ones(1)}, tmp_path / "last")
    assert list(lazyckpt.open(tmp_path)) == ["only"]
    torch.save({"other": torch.ones(1)}, tmp_path / "best.ckpt")
    with pytest.raises(lazyckpt.FormatError, match="several.*best.ckpt, last"):
        lazyckpt.open(tmp_path)
    torch.save({"bin": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    assert list(lazyckpt.open(tmp_path)) == ["bin"]
    save_file({"safe": torch.ones(1)}, tmp_path / "diffusion_pytorch_model.safetensors")
    assert list(lazyckpt.open(tmp_path)) == ["safe"]


def test_limits_name_the_shard_that_exceeds_them(index, tensors):
    last = shards(index)[-1]
    save_file({"layers.4.weight": torch.zeros(2000), **{f"extra.{n}": torch.zeros(1) for n in range(7)}}, last)
    for limit in ({"max_tensor_bytes": 4000}, {"max_tensors": 7}):
        for source in (index.parent, index, shards(index)):
            with pytest.raises(lazyckpt.LimitError, match=f"{last.name}: .*{next(iter(limit))}"):
                lazyckpt.open(source, limits=lazyckpt.Limits(**limit)).load()


def test_the_directories_of_zip_shards_are_read_concurrently(saved, monkeypatch):
    together, find = threading.Barrier(3, timeout=20), Archive._find_directory
    monkeypatch.setattr(Archive, "_find_directory", lambda *args: (together.wait(), find(*args))[1])
    assert list(lazyckpt.open([saved({name: torch.ones(2)}) for name in "abc"])) == ["a", "b", "c"]
