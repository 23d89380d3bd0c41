"""Filesystems that lack something, made by taking it away from this one."""

import errno
import fcntl
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._storage.local import writing
from lazyckpt._storage.output import OutputFile, StreamOutput
from tests.reference import assert_all_same
from tests.save.interrupt import weights
from tests.save.test_commit import files_below

KINDS = [("model.safetensors", None), ("model.safetensors", 800), ("model.pt", None), ("model.zarr", None)]


def lacking(*_, **__):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def forbid_writing(monkeypatch):
    monkeypatch.setattr(OutputFile, "write", lambda *_: pytest.fail("a byte was written"))


@pytest.fixture
def mountpoint(monkeypatch):
    """As Mountpoint for S3: no renames, no links, and writes only in order."""
    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, lacking)
    monkeypatch.setattr(writing, "exchange", lacking)
    monkeypatch.setattr(StreamOutput, "patch", lacking)


@pytest.mark.parametrize(("name", "size"), [*KINDS, ("model.npz", None)])
def test_without_rename_new_files_are_written_and_old_ones_refused(tmp_path, mountpoint, monkeypatch, name, size):
    path = tmp_path / "new" / name
    paths = lazyckpt.save(weights(0), path, max_shard_size=size)
    assert_all_same(lazyckpt.open(paths[-1]).load(), weights(0))
    assert (os.listdir(tmp_path), sorted(map(str, path.parent.iterdir()))) == (["new"], paths)
    old = files_below(tmp_path)
    forbid_writing(monkeypatch)
    with pytest.raises(FileExistsError, match="cannot replace it in one step"):
        lazyckpt.save(weights(1), path, max_shard_size=size)
    assert files_below(tmp_path) == old


def test_without_rename_torch_reads_a_file_of_large_tensors(tmp_path, mountpoint):
    lazyckpt.save(tensors := {"w": torch.randn(5_000_000)}, tmp_path / "model.pt")
    assert_all_same(torch.load(tmp_path / "model.pt"), tensors)


@pytest.mark.parametrize(("name", "size"), KINDS)
def test_without_rename_a_failed_save_leaves_nothing(tmp_path, mountpoint, name, size):
    broken = weights(0) | {"z": lazyckpt.defer(lambda array: 1 // 0, np.ones(100, np.float32))}
    with pytest.raises(ZeroDivisionError):
        lazyckpt.save(broken, tmp_path / name, max_shard_size=size)
    assert os.listdir(tmp_path) == []


def test_without_rename_a_folder_is_converted(tmp_path, mountpoint):
    lazyckpt.save(weights(0), tmp_path / "in" / "pytorch_model.bin")
    (tmp_path / "in" / "vocab.txt").write_text("a")
    lazyckpt.convert(tmp_path / "in", f"{tmp_path}/out/")
    assert sorted(os.listdir(tmp_path / "out")) == ["model.safetensors", "vocab.txt"]
    assert_all_same(lazyckpt.open(tmp_path / "out").load(), weights(0))


def test_without_locks_shards_are_still_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lacking)
    for value in (0, 100):
        paths = lazyckpt.save(weights(value), tmp_path, max_shard_size=800)
    assert_all_same(lazyckpt.open(tmp_path).load(), weights(100))
    assert sorted(map(str, tmp_path.iterdir())) == paths


@pytest.fixture
def windows(monkeypatch):
    """A file that is open can be neither renamed, replaced nor removed."""
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc to tell which files are open")

    def unless_open(function):
        def call(*paths, **options):
            opened = {os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()}
            if any(path in opened and not path.endswith(".lock") for path in paths):  # Windows has a lock of its own
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            return function(*paths, **options)

        return call

    monkeypatch.setattr(writing, "_OPEN_FILES_STAY", True)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, unless_open(getattr(os, name)))


@pytest.mark.parametrize(("old", "new"), [(None, None), (800, 800), (800, 1200), (800, None), (None, 800)])
def test_on_windows_an_open_file_is_refused_before_the_write(tmp_path, windows, monkeypatch, old, new):
    lazyckpt.save(weights(0), tmp_path, max_shard_size=old)
    files = files_below(tmp_path)
    with lazyckpt.open(tmp_path) as checkpoint, monkeypatch.context() as patch:
        forbid_writing(patch)
        with pytest.raises(PermissionError, match="Windows cannot replace a file that is open"):
            lazyckpt.save(checkpoint, tmp_path, max_shard_size=new)
        loaded = checkpoint.load()
    assert files_below(tmp_path) == files
    paths = lazyckpt.save(loaded, tmp_path, max_shard_size=new)
    assert sorted(map(str, tmp_path.iterdir())) == paths
    assert_all_same(lazyckpt.open(tmp_path).load(), weights(0))
