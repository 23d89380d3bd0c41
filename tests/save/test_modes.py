"""What replaces a checkpoint is open to nobody whom the old one kept out, even while it is being written."""

import os
import stat
import struct
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import lazyckpt
from tests.save.interrupt import weights


@pytest.fixture(autouse=True)
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def restrict(folder, file_mode=0o600, folder_mode=0o700):
    for path in folder.rglob("*"):
        path.chmod(folder_mode if path.is_dir() else file_mode)


def watched(folder, seen):
    """Weights whose last tensor notes the modes of what is being written in the folder."""

    def look(array):
        seen.extend(mode(path) for path in folder.glob(".lazyckpt-*") if path.suffix != ".lock")
        return array

    return weights(1) | {"w5": lazyckpt.defer(look, weights(1)["w5"])}


@pytest.mark.parametrize("manifests", [(False, False), (True, True), (False, True)])
@pytest.mark.parametrize(("old", "new"), [(None, None), (800, 800), (800, 1200), (800, None), (None, 800)])
@pytest.mark.parametrize("wanted", [0o600, 0o664])
def test_files_shards_indexes_and_manifests_keep_the_mode(tmp_path, old, new, manifests, wanted):
    lazyckpt.save(weights(0), tmp_path, max_shard_size=old, manifest=manifests[0])
    assert set(map(mode, tmp_path.iterdir())) == {0o644}
    restrict(tmp_path, wanted)
    lazyckpt.save(watched(tmp_path, seen := []), tmp_path, max_shard_size=new, manifest=manifests[1])
    assert set(map(mode, tmp_path.iterdir())) == {wanted}
    assert seen and not any(each & ~wanted for each in seen)


def test_one_private_shard_makes_all_private_on_workers_and_without_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    os.chmod(lazyckpt.save(weights(0), tmp_path, max_shard_size=800)[1], 0o600)
    monkeypatch.setattr(os, "link", refuse)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        lazyckpt.save(weights(1), tmp_path, max_shard_size=800, executor=pool)
    assert set(map(mode, tmp_path.glob("*.safetensors"))) == {0o600}


def test_a_zarr_folder_keeps_its_modes(tmp_path):
    lazyckpt.save({"old": np.ones(2)}, tmp_path / "a.zarr")
    restrict(tmp_path, 0o640, 0o750)
    lazyckpt.save(watched(tmp_path, seen := []), tmp_path / "a.zarr")
    assert {(path.is_dir(), mode(path)) for path in tmp_path.rglob("*")} == {(False, 0o640), (True, 0o750)}
    assert set(seen) == {0o700}


def test_a_converted_folder_keeps_its_modes(tmp_path):
    for value in (0, 1):
        lazyckpt.save(weights(value), f"{tmp_path}/in/")
        (tmp_path / "in/notes.txt").write_text(str(value))
        restrict(tmp_path / "out")
        lazyckpt.convert(tmp_path / "in", tmp_path / "out", overwrite=True, max_shard_size=800)
    assert (tmp_path / "out/notes.txt").read_text() == "1"
    assert set(map(mode, (tmp_path / "out").iterdir())) == {0o600}


@pytest.mark.parametrize("is_allowed", [True, False])
def test_the_group_is_kept_or_loses_its_rights(tmp_path, monkeypatch, is_allowed):
    def refuse(*_):
        raise PermissionError

    lazyckpt.save(weights(0), path := tmp_path / "a.pt")
    groups = [12345] if os.geteuid() == 0 else [each for each in os.getgroups() if each != path.stat().st_gid]
    if not groups:
        pytest.skip("needs a second group")
    os.chown(path, -1, groups[0])
    path.chmod(0o640)
    if not is_allowed:
        monkeypatch.setattr(os, "chown", refuse)
    lazyckpt.save(weights(1), path)
    assert (path.stat().st_gid == groups[0], mode(path)) == (is_allowed, 0o640 if is_allowed else 0o600)


def test_an_access_control_list_is_kept(tmp_path):
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # one more user reads; the group cannot
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    lazyckpt.save(weights(0), path := tmp_path / "a.pt")
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (OSError, AttributeError):
        pytest.skip("needs a filesystem with access control lists")
    lazyckpt.save(weights(1), path)
    assert os.getxattr(path, "system.posix_acl_access") == acl
