"""A save removes the temporary files of killed saves, and no others."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import lazyckpt
from lazyckpt._base import system
from tests.reference import assert_all_same
from tests.save.interrupt import weights
from tests.save.test_races import STORES, place  # noqa: F401

KINDS = [("model.safetensors", None), ("model.safetensors", 800), ("model.zarr", None)]
KILLED = """
import os, sys, numpy as np, lazyckpt
last = lazyckpt.defer(lambda array: os.kill(os.getpid(), 9), np.ones(100, np.float32))
lazyckpt.save({"a": np.ones(200, np.float32), "z": last}, sys.argv[1], max_shard_size=eval(sys.argv[2]))
"""
TERMINATED = """
import os, signal, sys
from lazyckpt._cli.main import main
os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGTERM)
sys.exit(main(sys.argv[1:]))
"""
OWNER = ".lazyckpt-0123456789abcdef-"


def hidden(folder):
    return sorted(path.name for path in folder.glob(".lazyckpt-*"))


def kill_a_save(dest, size=None):
    assert subprocess.run([sys.executable, "-c", KILLED, dest, str(size)]).returncode == -signal.SIGKILL
    assert len(hidden(dest.parent)) > 1


@pytest.mark.parametrize(("name", "size"), KINDS)
def test_the_next_save_removes_what_a_kill_left(tmp_path, name, size):
    kill_a_save(tmp_path / name, size)
    lazyckpt.save(weights(0), tmp_path / "other.pt")
    assert os.listdir(tmp_path) == ["other.pt"]


def test_on_a_network_disk_a_free_lock_is_not_proof_enough(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "is_network_filesystem", lambda device: True)
    kill_a_save(tmp_path / "a.pt")
    left = hidden(tmp_path)
    lazyckpt.save(weights(0), tmp_path / "other.pt")
    assert hidden(tmp_path) == left
    for name in left:
        os.utime(tmp_path / name, (time.time() - 3600,) * 2)
    lazyckpt.save(weights(0), tmp_path / "other.pt")
    assert not hidden(tmp_path)


@pytest.mark.parametrize(("name", "size"), KINDS)
def test_the_files_of_a_running_save_are_kept(tmp_path, name, size):
    def save_another(array):
        lazyckpt.save(weights(0), tmp_path / "other.pt")
        return array

    tensors = weights(1) | {"w5": lazyckpt.defer(save_another, weights(1)["w5"])}
    with ThreadPoolExecutor(1) as pool:
        paths = lazyckpt.save(tensors, tmp_path / name, max_shard_size=size, executor=pool)
    assert_all_same(dict(sorted(lazyckpt.open(paths[-1]).load().items())), weights(1))
    assert not hidden(tmp_path)


def test_what_an_index_names_is_kept(place):  # noqa: F811
    folder = place.location()
    lazyckpt.save(weights(0), place.url + "ema.safetensors", storage_options=place.options)
    folder.child("ema.safetensors").move_to(folder.child(OWNER + "named.safetensors"))
    folder.put(OWNER + "orphan.safetensors", b"a shard")
    index = {"weight_map": dict.fromkeys(weights(0), OWNER + "named.safetensors")}
    folder.put("ema.safetensors.index.json", json.dumps(index).encode())
    place.save(1, size=None)
    assert sorted(folder.scan()) == [OWNER + "named.safetensors", "ema.safetensors.index.json", "model.safetensors"]


@pytest.mark.parametrize("place", STORES, indirect=True)
@pytest.mark.parametrize(("age", "left"), [(120, 2), (3600, 0)])
def test_in_a_store_files_go_when_their_marker_has_expired(place, age, left):  # noqa: F811
    folder = place.location()
    folder.put(OWNER + "owner.lock", b"%d" % (time.time() - age))
    folder.put(OWNER + "0.safetensors", b"a shard")
    place.save(1, size=None)
    assert len(folder.scan()) == 1 + left


@pytest.mark.parametrize("dest", ["out/a.pt", "out/a.zarr", "out/"])
def test_the_command_cleans_up_on_sigterm(tmp_path, dest):
    lazyckpt.save(weights(0), f"{tmp_path}/in/")
    (tmp_path / "in/notes.txt").write_text("a")
    command = [sys.executable, "-c", TERMINATED, "convert", tmp_path / "in", f"{tmp_path}/{dest}"]
    assert subprocess.run(command).returncode == 128 + signal.SIGTERM
    assert os.listdir(tmp_path / "out") == []
