import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import lazyckpt
from tests.reference import assert_all_same
from tests.save.interrupt import weights


@pytest.mark.parametrize("how", ["kill", "error"])
@pytest.mark.parametrize(
    ("name", "old", "new", "files"),
    [
        ("pytorch_model.bin", 0, 0, 1),
        ("model.safetensors", 800, 800, 4),
        ("model.safetensors", 800, 1200, 3),
        ("model.safetensors", 0, 800, 4),
        ("model.safetensors", 800, 0, 1),
        ("model.zarr", 0, 0, 1),
    ],
)
def test_a_save_that_is_stopped_at_any_step_leaves_the_old_or_the_new(tmp_path, name, old, new, files, how):
    command = [sys.executable, "-m", "tests.save.interrupt", tmp_path / "out", name, str(old), str(new), how]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    steps = list(map(json.loads, printed.splitlines()))
    assert len(steps) > 10
    assert {state for _, state, _ in steps} == {"old", "new"}
    assert {state for returned, state, _ in steps if returned} == {"new"}
    assert len(steps[-1][2]) == files
    if how == "error" and name != "model.zarr":  # where the error may be in removing an empty trial folder
        assert not [file for _, state, left in steps for file in left if state == "old" and file.startswith(".")]


def test_a_full_disk(tmp_path):
    path = tmp_path / "model.safetensors"
    lazyckpt.save(weights(0), path)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, before[1]))
    try:
        with pytest.raises(OSError, match="model.safetensors"):
            lazyckpt.save({"w": np.ones(1 << 22)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert os.listdir(tmp_path) == [path.name]
    assert_all_same(lazyckpt.open(path).load(), weights(0))


@pytest.mark.parametrize("hard_links", [True, False])
def test_shards_replace_their_own_source(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise PermissionError

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    paths = lazyckpt.save(weights(0), tmp_path, max_shard_size=800)
    backwards = dict(reversed(list(lazyckpt.open(tmp_path).items())))
    assert lazyckpt.save(backwards, paths[-1], max_shard_size=800) == paths
    assert_all_same(lazyckpt.open(tmp_path).load(), dict(reversed(weights(0).items())))
    assert sorted(map(str, tmp_path.iterdir())) == paths


def test_only_the_files_of_the_old_checkpoint_are_removed(tmp_path):
    folder = tmp_path / "model"
    *shards, index = map(Path, lazyckpt.save(weights(0), f"{folder}/", max_shard_size=800))
    others = {"config.json": "{}", "model.yaml": "rate: 1", "model-00009-of-00009.safetensors": "", "../outside": ""}
    others["ema.safetensors.index.json"] = json.dumps({"weight_map": {"w0": shards[0].name}})
    for name, text in others.items():
        (folder / name).write_text(text)
    content = json.loads(index.read_text())
    content["weight_map"] |= {"a": "../outside", "b": str(tmp_path / "outside"), "c": "config.json"}
    index.write_text(json.dumps(content))
    with pytest.raises(FileExistsError, match="index.json"):
        lazyckpt.save(weights(1), folder, overwrite=False)
    with pytest.raises(FileExistsError, match="model.yaml"):
        lazyckpt.save(weights(1), folder, manifest=True)
    lazyckpt.save(weights(1), folder)
    assert {*os.listdir(folder), "../outside"} == {*others, shards[0].name, "model.safetensors"}
    assert (tmp_path / "outside").exists()


def test_a_link_is_replaced_and_what_it_points_to_is_left(tmp_path):
    (blob,) = lazyckpt.save(weights(0), tmp_path / "blob", format="safetensors")
    (tmp_path / "model.safetensors").symlink_to(blob)
    lazyckpt.save(weights(1), tmp_path)
    assert_all_same(lazyckpt.open(blob).load(), weights(0))
    assert_all_same(lazyckpt.open(tmp_path).load(), weights(1))


def test_other_filesystems(tmp_path):
    class Unknown(MemoryFileSystem):
        protocol = "unknownfs"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("unknownfs://"))

    def fail(array):
        raise ZeroDivisionError

    fsspec.register_implementation("unknownfs", Unknown, clobber=True)
    url, broken = f"memory://{tmp_path.name}/", weights(2) | {"z": lazyckpt.defer(fail, np.ones(1, np.uint8))}
    for size in (None, 800, 800, None):
        lazyckpt.save(weights(size or 1), url, max_shard_size=size)
        with pytest.raises(ZeroDivisionError):
            lazyckpt.save(broken, url, max_shard_size=size)
        assert_all_same(lazyckpt.open(url).load(), weights(size or 1))
    url = f"unknownfs://{tmp_path.name}/other.pt"
    with pytest.raises(ZeroDivisionError):
        lazyckpt.save(broken, url)
    assert lazyckpt.save(weights(0), url) == [url]
    with pytest.raises(FileExistsError, match="cannot replace"):
        lazyckpt.save(weights(1), url)
    assert_all_same(lazyckpt.open(url).load(), weights(0))
    assert len(Unknown().ls(tmp_path.name)) == 2
    Unknown().rm(tmp_path.name, recursive=True)


def test_a_tensor_that_no_disk_holds_is_refused_at_once(tmp_path, saved):
    checkpoint = lazyckpt.open(saved({"w": torch.ones(1).expand(1 << 58)}))
    with pytest.raises(OSError, match="whole disk.*model.safetensors"):
        lazyckpt.save(checkpoint, f"{tmp_path}/out/")
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.parametrize("size", [None, 800])
def test_a_manifest_is_replaced_or_removed_with_its_checkpoint(tmp_path, size):
    for value in (0, 100):
        paths = lazyckpt.save(weights(value), tmp_path, manifest=True, max_shard_size=size)
        assert_all_same(lazyckpt.open(paths[-1]).load(), weights(value))
    assert sorted(paths) == sorted(map(str, tmp_path.iterdir()))
    lazyckpt.save(weights(0), tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_folder_format_keeps_strangers_and_replaces_only_its_own_kind(tmp_path):
    path, notes = tmp_path / "model.zarr", tmp_path / "model.zarr" / "notes" / "README"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        lazyckpt.save(weights(0), path)
    notes.parent.rename(tmp_path / "notes")
    lazyckpt.save(weights(0), path)
    (tmp_path / "notes").rename(notes.parent)
    lazyckpt.save(lazyckpt.open(path).select("w0"), path)
    assert_all_same(lazyckpt.open(path).load(), {"w0": weights(0)["w0"]})
    assert (notes.read_text(), os.listdir(tmp_path)) == ("mine", ["model.zarr"])


def files_below(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_zarr_save_refuses_a_folder_that_only_holds_a_zarr(tmp_path):
    lazyckpt.save(weights(0), tmp_path / "run1.zarr")
    (tmp_path / "seeds").mkdir()
    (tmp_path / "seeds" / "42").write_text("mine")
    before = files_below(tmp_path)
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        lazyckpt.save(weights(1), f"{tmp_path}/", format="zarr")
    assert files_below(tmp_path) == before


@pytest.mark.parametrize(("version", "separator"), [(2, "."), (2, "/"), (3, "."), (3, "/")])
def test_a_zarr_save_removes_the_old_hierarchy_and_nothing_that_resembles_it(tmp_path, version, separator):
    import zarr

    path = tmp_path / "model.zarr"
    group = zarr.open_group(path, mode="w", zarr_format=version, attributes={"step": 1})
    keys = {"name": "default" if version == 3 else "v2", "separator": separator}
    group.create_group("old").create_array("w", data=np.ones((4, 4)), chunks=(2, 2), chunk_key_encoding=keys)
    group.create_array("scalar", data=np.array(2.0), chunk_key_encoding=keys)
    others = {"seeds/42": b"mine", "7": b"mine", "old/w/0.0.0": b"mine", "notes/zarr.json": b"{}"}
    for name, content in others.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_bytes(content)
    lazyckpt.save(weights(0), path / "runs" / "run1.zarr")
    others |= {name: content for name, content in files_below(path).items() if name.startswith("runs/")}
    lazyckpt.save({}, path)
    assert {name: content for name, content in files_below(path).items() if name != "zarr.json"} == others


@pytest.mark.parametrize(
    "text",
    [
        "format_version: 1\nsafetensors_file: model.safetensors\nlearning_rate: 0.1\n",
        "format_version: 1\nsafetensors_file: old-model.safetensors\ntensors: []\ntensor_count: 0\n"
        "total_tensor_bytes: 0\n",
    ],
)
def test_yaml_that_only_resembles_the_manifest_is_kept(tmp_path, text):
    (tmp_path / "model.yaml").write_text(text)
    lazyckpt.save(weights(0), tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError, match="not this checkpoint's manifest"):
        lazyckpt.save(weights(0), tmp_path / "model.safetensors", manifest=True)
    assert (tmp_path / "model.yaml").read_text() == text
