import errno
import os
import random
import resource
import types

import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._base import system
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import pages
from lazyckpt._storage.local import direct, file
from lazyckpt._storage.local.handle import Handle
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.state import OpenState
from tests.reference import assert_all_same


@pytest.fixture
def tensors():
    return {"a": torch.randn(1500, 1001), "odd": torch.arange(3, dtype=torch.int8), "b": torch.randn(400_001)}


def evict(path):
    with open(path) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if pages.is_cached(file.fileno(), 5_000_000, True):
            pytest.skip("this filesystem keeps its files in memory")


@pytest.fixture
def direct_reads(monkeypatch, tmp_path):
    """The lengths of the direct reads that succeed."""
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_DIRECT))
    except (AttributeError, OSError):
        pytest.skip("this filesystem has no direct I/O")
    lengths, read = [], direct.read_blocks
    monkeypatch.setattr(direct, "read_blocks", lambda *args: read(*args) and not lengths.append(args[2]))
    return lengths


@pytest.mark.parametrize("has_nowait", [True, False])
def test_on_demand_a_cold_file_is_read_directly_and_a_warm_one_is_not(
    saved, tensors, direct_reads, monkeypatch, has_nowait
):
    if not has_nowait:
        monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    tensors["c"] = torch.randn(10_000_000)
    path = saved(tensors)
    checkpoint = lazyckpt.open(path, direct_io=True)
    assert_all_same(checkpoint.load(), tensors)
    assert not direct_reads
    evict(path)
    assert_all_same(checkpoint.load(), tensors)
    assert sum(direct_reads) > 0


def test_direct_reads_of_any_range_into_any_buffers(tmp_path, direct_reads, monkeypatch):
    monkeypatch.setattr(pages, "is_cached", lambda *args: False)
    rng, path = random.Random(0), tmp_path / "data"
    path.write_bytes(data := rng.randbytes(9_000_001))
    source = LocalLocation(str(path), OpenState(direct_io=True)).open()
    for _ in range(40):
        sizes = rng.sample([1, 64, 4096, 70_016, 2**20, 2**20 + 64, 2**21 + 7], 4) + [2**20]  # noqa: RUF005
        offset = rng.choice([0, 64 * rng.randrange(9999), rng.randrange(9999), len(data) - sum(sizes)])
        starts = np.cumsum([offset, *sizes]).tolist()
        buffers = [pages.allocate(size, rng.choice([start, start, 0])) for size, start in zip(sizes, starts)]
        source.read_into(offset, [buffer.data for buffer in buffers])
        assert b"".join(buffers) == data[offset : starts[-1]]
    assert len(direct_reads) == 40


def test_where_direct_io_is_refused_it_reads(saved, tensors, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(pages, "is_cached", lambda *args: False)
    monkeypatch.setattr(direct, "read_blocks", refuse)
    assert_all_same(lazyckpt.open(saved(tensors), direct_io=True).load(), tensors)


def test_four_loads_of_a_cold_file_read_the_disk_once(saved, tensors):
    evict(path := saved(tensors))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    for _ in range(4):
        assert_all_same(lazyckpt.open(path).load(), tensors)
    from_disk = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
    if not from_disk:
        pytest.skip("this system does not count a process's reads")
    assert from_disk < 1.5 * path.stat().st_size


@pytest.mark.parametrize(
    ("ranks", "filesystem", "direct_io", "goes_direct"),
    [
        ("1", "ext4", None, True),
        ("8", "ext4", None, False),
        ("1", "nfs4", None, False),
        ("1", "fuse.gcsfuse", None, False),
        ("1", "ext4", False, False),
        ("8", "lustre", True, True),
    ],
)
def test_a_file_too_large_to_cache(
    saved, tensors, direct_reads, monkeypatch, ranks, filesystem, direct_io, goes_direct
):
    monkeypatch.setattr(pages, "is_cached", lambda *args: False)
    monkeypatch.setattr(system, "memory", lambda: 10_000_000)
    monkeypatch.setattr(system, "_filesystem", lambda device: filesystem)
    monkeypatch.setattr(system, "is_network_filesystem", system.is_network_filesystem.__wrapped__)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert_all_same(lazyckpt.open(saved(tensors), direct_io=direct_io).load(), tensors)
    assert bool(direct_reads) == goes_direct


@pytest.mark.parametrize(("direct_seconds", "expected"), [(1, 6), (8, 2)])
def test_direct_io_goes_on_only_where_it_proves_far_faster(saved, direct_reads, monkeypatch, direct_seconds, expected):
    """The clock counts 10 seconds for an ordinary read."""
    ordinary_reads, read = [], Handle.read
    monkeypatch.setattr(Handle, "read", lambda *args: ordinary_reads.append(read(*args)))
    clock = types.SimpleNamespace(perf_counter=lambda: 10 * len(ordinary_reads) + direct_seconds * len(direct_reads))
    monkeypatch.setattr(file, "time", clock)
    monkeypatch.setattr(direct, "time", clock)
    monkeypatch.setattr(direct, "_bytes_from_disk", lambda: len(ordinary_reads) << 20)
    monkeypatch.setattr(pages, "is_cached", lambda *args: False)
    monkeypatch.setattr(tuning, "buffered_trial", 4 << 20)
    monkeypatch.setattr(tuning, "direct_trial", 2 << 20)
    weight = torch.randn(10, 2**18)
    assert np.array_equal([row.numpy(copy=True) for row in lazyckpt.open(saved(weight))[""]], weight)
    assert len(direct_reads) == expected
