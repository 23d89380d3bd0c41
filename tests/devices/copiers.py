"""A device made of CPU memory, whose copies finish late and out of order; and the same tests' CUDA twin."""

import random
import threading

import pytest
import torch

from lazyckpt._engine.devices import cuda, table
from lazyckpt._engine.devices.copier import DeviceCopier
from lazyckpt._engine.devices.pool import Pool

SHIPPED, SMALL, BUFFERS = cuda._pinned.size, 1 << 16, 5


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

    def empty(self, shape, dtype, count=1):
        tensors = super().empty(shape, dtype, count)
        for tensor in tensors:
            tensor.untyped_storage().fill_(0xA5)
        return tensors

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
    """`device` and `other` lead through `pool`. `sent` lists each buffer's device and copy."""

    def __init__(self, device, other, size):
        self.device, self.other = device, other
        self.pool, self.sent = Pool(size, BUFFERS), []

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


@pytest.fixture(params=[SHIPPED, SMALL], ids=["shipped", "small"])
def buffer_size(request):
    """Small buffers cut small tensors in many places."""
    return request.param


@pytest.fixture(params=["late", "plain", pytest.param("cuda", marks=NO_CUDA)])
def rig(request, monkeypatch, buffer_size):
    if request.param == "cuda":
        rig = Rig("cuda:0", f"cuda:{torch.cuda.device_count() - 1}", buffer_size)
        monkeypatch.setattr(cuda, "_pinned", rig.pool)
        monkeypatch.setattr(table, "CudaCopier", _recording(cuda.CudaCopier, rig))
        return rig
    rig = Rig("cpu:0", "cpu:1", buffer_size)

    def copier_for(device):
        copier = LateDeviceCopier(device, rig) if request.param == "late" else _recording(DeviceCopier, rig)(device)
        copier.pool = rig.pool
        return copier

    monkeypatch.setattr(table, "copier_for", copier_for)
    return rig
