"""A large file is synced while it is written, and no error of the disk's is lost on the way."""

import errno
import os
import threading

import numpy as np
import pytest

import lazyckpt
from lazyckpt._base import system
from lazyckpt._base.tuning import tuning
from tests.reference import assert_all_same

TENSORS = {f"w{n}": np.full(1 << 18, n, np.float32) for n in range(6)}


@pytest.fixture
def early_syncs(monkeypatch):
    """Has an item for each. The first fails if `fails` is set, and the others succeed, as they would on Linux."""

    class Syncs(list):
        fails = False

    def fsync(fd):
        if threading.current_thread() is not threading.main_thread():
            syncs.append(fd)
            if syncs.fails and len(syncs) == 1:
                raise OSError(errno.EIO, "the disk has failed")

    syncs = Syncs()
    monkeypatch.setattr(tuning, "sync_every", 1 << 20)
    monkeypatch.setattr(os, "fsync", fsync)
    return syncs


@pytest.mark.parametrize("is_network", [False, True])
def test_only_a_local_disk_is_synced_early(tmp_path, early_syncs, monkeypatch, is_network):
    monkeypatch.setattr(system, "is_network_filesystem", lambda device: is_network)
    lazyckpt.save(TENSORS, tmp_path / "a.safetensors")
    assert bool(early_syncs) != is_network
    assert_all_same(lazyckpt.open(tmp_path / "a.safetensors").load(), TENSORS)


def test_the_error_of_an_early_sync_fails_the_save(tmp_path, early_syncs):
    early_syncs.fails = True
    with pytest.raises(OSError, match="the disk has failed"):
        lazyckpt.save(TENSORS, tmp_path / "a.safetensors")
    assert os.listdir(tmp_path) == []
