"""After a save or a conversion into a folder, it opens as all that was written, or is as it was."""

import errno
import fcntl
import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lazyckpt
from lazyckpt._storage.output import OutputFile
from tests.reference import assert_all_same
from tests.save.interrupt import weights
from tests.save.test_commit import files_below
from tests.save.test_races import assert_converted, before, models, place  # noqa: F401


def contents(folder):
    return {
        name: contents(folder.child(name)) if is_folder else folder.child(name).read_start(1 << 20)
        for name, is_folder in folder.scan().items()
        if not is_folder or folder.child(name).scan()
    }


@pytest.mark.parametrize("has_old", [True, False])
@pytest.mark.parametrize("size", [None, 800])
def test_a_conversion_that_fails_at_its_last_file_changes_nothing(place, models, monkeypatch, has_old, size):  # noqa: F811
    def convert(value):
        options = {"max_shard_size": size, "manifest": True, "storage_options": place.options}
        lazyckpt.convert(models / str(value), place.url, overwrite=True, **options)

    def fail():
        raise OSError(errno.ENOSPC, "the disk is full")

    if has_old:
        convert(100)
    old = contents(place.location())
    before(monkeypatch, OutputFile, "write", fail, lambda _, data: bytes(data) == b'{"value": 200}')
    with pytest.raises(OSError, match="the disk is full"):
        convert(200)
    assert contents(place.location()) == old
    convert(200)
    assert_converted(place.url, 200, place.options)
    assert ".lazyckpt-" not in repr(contents(place.location()))


def test_ctrl_c_waits_for_the_renames(models, monkeypatch):  # noqa: F811
    lazyckpt.convert(models / "100", models / "out")
    is_first = lambda _, target: target.endswith("unet/model.safetensors")  # noqa: E731
    before(monkeypatch, os, "replace", lambda: os.kill(os.getpid(), signal.SIGINT), is_first)
    with pytest.raises(KeyboardInterrupt):
        lazyckpt.convert(models / "200", models / "out", overwrite=True)
    assert_converted(f"{models}/out/", 200, {})


@pytest.mark.parametrize("size", [None, 800])
def test_a_manifest_never_describes_other_weights(tmp_path, monkeypatch, size):
    def replace(source, target):
        real(source, target)
        if (tmp_path / "model.yaml").exists():
            lazyckpt.open(tmp_path / "model.yaml").load()  # which checks the digests

    real = os.replace
    lazyckpt.save(weights(0), tmp_path, manifest=True, max_shard_size=size)
    monkeypatch.setattr(os, "replace", replace)
    lazyckpt.save(weights(1), tmp_path, manifest=True, max_shard_size=size)
    assert_all_same(lazyckpt.open(tmp_path / "model.yaml").load(), weights(1))


@pytest.mark.parametrize("size", [None, 800])
@pytest.mark.parametrize(
    "name",
    [
        "adapter_model.safetensors",
        "adapter_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
        "diffusion_pytorch_model.fp16.safetensors",
    ],
)
def test_a_save_into_a_folder_replaces_its_weights(tmp_path, name, size):
    folder = tmp_path / "out"
    lazyckpt.save(weights(0), folder / name)
    lazyckpt.save(weights(1), folder, max_shard_size=size)
    assert_all_same(lazyckpt.open(folder).load(), weights(1))
    (source,) = lazyckpt.save(weights(2), tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError):
        lazyckpt.convert(source, folder)
    lazyckpt.convert(source, folder, overwrite=True)
    assert os.listdir(folder) == [name]
    assert_all_same(lazyckpt.open(folder / name).load(), weights(2))


@pytest.mark.parametrize("other", ["diffusion_pytorch_model.safetensors", "model_index.json"])
def test_what_diffusers_would_open_instead_is_named(tmp_path, other):
    lazyckpt.save(weights(0), tmp_path / "model.safetensors")
    (tmp_path / other).write_text("{}")
    old = files_below(tmp_path)
    with pytest.raises(FileExistsError, match=other):
        lazyckpt.save(weights(1), tmp_path)
    assert files_below(tmp_path) == old


def test_a_folder_that_is_itself_a_checkpoint_would_hide_a_file_of_a_lesser_name(tmp_path):
    lazyckpt.save(weights(0), tmp_path / "run", format="zarr")
    with pytest.raises(FileExistsError, match="run is itself a checkpoint"):
        lazyckpt.save(weights(1), tmp_path / "run", format="npz")


def test_a_conversion_is_not_hidden_by_its_own_files(tmp_path):
    for name in ("diffusion_pytorch_model", "model", "adapter_model"):
        lazyckpt.save(weights(0), tmp_path / "in" / f"{name}.safetensors")
    first, second = (lazyckpt.convert(tmp_path / "in", tmp_path / "out", overwrite=True).written for _ in range(2))
    assert len(first) == 3 and first == second


@pytest.mark.parametrize("name", ["model.gguf", "model.onnx", "model.H5", "model.tar.gz", "model.pkl", "model.pt2"])
def test_the_name_of_a_format_that_cannot_be_written_is_refused(tmp_path, name):
    lazyckpt.save(weights(0), f"{tmp_path}/in/")
    with pytest.raises(ValueError, match=f"{name}: .*not one that can be written"):
        lazyckpt.convert(tmp_path / "in", tmp_path / name)
    assert os.listdir(tmp_path) == ["in"]


def test_pth_tar_is_a_torch_file_and_other_dots_make_a_folder(tmp_path):
    lazyckpt.save(weights(0), f"{tmp_path}/in/")
    lazyckpt.convert(tmp_path / "in", tmp_path / "best.pth.tar")
    assert_all_same({name: each.numpy() for name, each in torch.load(tmp_path / "best.pth.tar").items()}, weights(0))
    for name in ("Qwen2.5-0.5B", "v1.5", "model.gguf/"):
        lazyckpt.convert(tmp_path / "in", f"{tmp_path}/{name}")
        assert os.listdir(tmp_path / name) == ["model.safetensors"]


def test_conversions_overlap_and_leave_other_warnings_alone(tmp_path):
    (source,) = lazyckpt.save(weights(0, 1), tmp_path / "in.safetensors")
    both = threading.Barrier(2)

    def rename(name):
        both.wait(60)
        assert warnings.filters == filters
        warnings.warn("the caller's own", stacklevel=1)
        return name

    def convert(dtype):
        return lazyckpt.convert(source, tmp_path / f"{dtype}.pt", rename=rename, dtype=dtype).warnings

    with warnings.catch_warnings(record=True, action="always") as caught, ThreadPoolExecutor(2) as pool:
        filters = list(warnings.filters)
        listed = list(pool.map(convert, ["int8", "int16"]))
    assert [[text.split()[0] for text in each] for each in listed] == [["int8"], ["int16"]]
    assert [str(each.message) for each in caught].count("the caller's own") == 2


@pytest.mark.parametrize("is_supported", [True, False])
def test_on_macos_the_drive_is_flushed_before_and_after_the_rename(tmp_path, monkeypatch, is_supported):
    def full_sync(fd, command):
        if not is_supported:
            raise OSError(errno.ENOTSUP, "not on this filesystem")
        steps.append(command)

    steps = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda fd: steps.append("fsync"))
    before(monkeypatch, os, "replace", lambda: steps.append("rename"), lambda _, target: target.endswith("a.pt"))
    lazyckpt.save(weights(0), tmp_path / "a.pt")
    sync = 51 if is_supported else "fsync"
    assert steps == [sync, "rename", sync]
