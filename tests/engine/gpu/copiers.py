"""Fixtures that lead to a simulated device, and to a real one where there is CUDA."""

import random
import weakref
from contextlib import contextmanager

import pytest
import torch

from lazyckpt._engine.gpu import cuda, registry
from lazyckpt._engine.gpu.copier import DeviceCopier
from lazyckpt._engine.gpu.pool import Pool
from tests.engine.gpu.simulation import Runtime

SHIPPED, SMALL, BUFFERS = cuda._pinned.size, 1 << 16, 5


class LateDeviceCopier(cuda.CudaCopier):
    """CUDA's copier on the simulated runtime. A CPU tensor forgets its device's number, and is on the current one."""

    def __init__(self, device, rig):
        super().__init__(device, rig.runtime)
        self.pool, self.rig, self.begun = rig.pool, rig, False
        self.copies, self.chance = [], random.Random(0)

    def host_buffer(self, nbytes):
        return DeviceCopier.host_buffer(self, nbytes)

    def empty(self, shape, dtype, count=1):
        tensors = super().empty(shape, dtype, count)
        for tensor in tensors:
            tensor.untyped_storage().fill_(0xA5)
        return tensors

    def record_use(self, tensor):
        self.rig.used.append((weakref.ref(tensor.untyped_storage()), self._home))

    def begin(self):
        super().begin()
        self.begun = True

    def submit(self, work):
        assert self.begun
        copy = super().submit(lambda: self.rig.runtime.current_stream().enqueue(work))
        self.copies.append(copy)
        self.rig.sent.append((self.device, copy))
        if self.chance.random() < 0.3:
            self.chance.choice(self.copies).synchronize()
        return copy

    def drain(self):
        for copy in reversed(self.copies):
            copy.synchronize()
        super().drain()


class Rig:
    """`device` and `other` lead through `pool`. `sent` lists each buffer's device and copy."""

    def __init__(self, device, other, size):
        self.device, self.other = device, other
        self.pool, self.sent, self.runtime = Pool(size, BUFFERS), [], Runtime()
        self.used = []  # each storage that `record_stream` would be called for, with the stream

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
        monkeypatch.setattr(registry, "CudaCopier", _recording(cuda.CudaCopier, rig))
        return rig
    rig = Rig("cpu:0", "cpu:1", buffer_size)

    def copier_for(device):
        copier = LateDeviceCopier(device, rig) if request.param == "late" else _recording(DeviceCopier, rig)(device)
        copier.pool = rig.pool
        return copier

    monkeypatch.setattr(registry, "copier_for", copier_for)
    return rig


@pytest.fixture
def simulated(monkeypatch):
    rig = Rig("cpu:0", "cpu:1", SMALL)
    monkeypatch.setattr(registry, "copier_for", lambda device: LateDeviceCopier(device, rig))
    return rig


class Gpu:
    def __init__(self, device, runtime):
        self.device, self.runtime = device, runtime

    @contextmanager
    def on_side_stream(self):
        self.runtime.current_stream().synchronize()
        with self.runtime.stream(stream := self.runtime.Stream()):
            yield
        stream.synchronize()

    def later(self, kernel):
        """Put it on the current stream, behind something slow."""
        if self.runtime is torch.cuda:
            torch.cuda._sleep(1_000_000_000)
            kernel()
        else:
            self.runtime.current_stream().enqueue(kernel)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=NO_CUDA)])
def gpu(request):
    if request.param == "cuda":
        return Gpu("cuda:0", torch.cuda)
    return Gpu("cpu:0", request.getfixturevalue("simulated").runtime)
