"""A device made of CPU memory, whose copies finish late and out of order; and the same tests' CUDA twin."""

import random
import threading

import pytest
import torch

from lazyckpt._engine.devices import cuda, table
from lazyckpt._engine.devices.copier import DeviceCopier
from lazyckpt._engine.devices.pool import Pool

BUFFER, BUFFERS = 1 << 16, 5


class LateCopy:
    """Does nothing until it is waited for, or until chance has it."""

    def __init__(self, work):
        self.work, self.lock = work, threading.Lock()

    def query(self):
        return self.work is None

    def synchronize(self):
        with self.lock:
            if self.work:
                self.work()
            self.work = None


class LateDeviceCopier(DeviceCopier):
    is_async = True

    def __init__(self, device, rig):
        super().__init__(device)
        self.pool, self.rig, self.begun = rig.pool, rig, False
        self.copies, self.chance = [], random.Random(0)

    def empty(self, shape, dtype):
        tensor = super().empty(shape, dtype)
        tensor.untyped_storage().fill_(0xA5)
        return tensor

    def begin(self):
        self.begun = True

    def submit(self, work):
        assert self.begun
        copy = LateCopy(work)
        self.copies.append(copy)
        self.rig.sent.append((self.device, copy))
        if self.chance.random() < 0.3:
            self.chance.choice(self.copies).synchronize()
        return copy

    def drain(self):
        for copy in reversed(self.copies):
            copy.synchronize()


class Rig:
    """`device` and `other` lead through `pool`. `sent` lists each batch's device and copy."""

    def __init__(self, device, other):
        self.device, self.other = device, other
        self.pool, self.sent = Pool(BUFFER, BUFFERS), []

    def is_idle(self):
        return all(copy is None or copy.query() for _, copy in self.sent)


def _recording(kind, rig):
    class Recording(kind):
        def submit(self, work):
            copy = super().submit(work)
            rig.sent.append((self.device, copy))
            return copy

    return Recording


NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


@pytest.fixture(params=["late", "plain", pytest.param("cuda", marks=NO_CUDA)])
def rig(request, monkeypatch):
    if request.param == "cuda":
        rig = Rig("cuda:0", f"cuda:{torch.cuda.device_count() - 1}")
        monkeypatch.setattr(cuda, "_pinned", rig.pool)
        monkeypatch.setattr(table, "CudaCopier", _recording(cuda.CudaCopier, rig))
        return rig
    rig = Rig("cpu:0", "cpu:1")

    def copier_for(device):
        link = LateDeviceCopier(device, rig) if request.param == "late" else _recording(DeviceCopier, rig)(device)
        link.pool = rig.pool
        return link

    monkeypatch.setattr(table, "copier_for", copier_for)
    return rig
