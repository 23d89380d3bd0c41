import io
import json
import os
import random
import subprocess
import sys
import tempfile
import warnings
import weakref

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import pages
from tests.reference import assert_all_same, assert_reads_as, assert_same


@pytest.fixture
def tensors():
    return {"a": torch.randn(1500, 1001), "odd": torch.arange(3, dtype=torch.int8), "b": torch.randn(400_001)}


def test_bytes_and_file_objects(saved, tensors, tmp_path):
    data = saved(tensors).read_bytes()
    for source in (data, bytearray(data), memoryview(data), np.frombuffer(data, np.uint8)):
        assert_reads_as(lazyckpt.open(source), tensors)
    with io.BytesIO() as buffer, open(tmp_path / "f", "w+b") as real, tempfile.SpooledTemporaryFile() as spooled:
        for file in (buffer, real, spooled):
            file.write(b"prefix" + data)
            file.seek(6)
            with lazyckpt.open(file) as checkpoint:
                assert_reads_as(checkpoint, tensors)
            assert not file.closed


def test_what_cannot_be_a_source(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(lazyckpt.FormatError, match="fifo: a pipe"):
        lazyckpt.open(tmp_path / "fifo")
    with pytest.raises(FileNotFoundError, match="absent"):
        lazyckpt.open(tmp_path / "absent")
    with pytest.raises(TypeError, match="'rb'"):
        lazyckpt.open(io.StringIO("text"))
    with pytest.raises(TypeError, match="not int"):
        lazyckpt.open(3)


def test_results_own_their_memory_and_can_be_saved_over_their_source(saved, tensors):
    path = saved(tensors)
    lazy = lazyckpt.open(path)
    arrays = {"a": lazy["a"].numpy(), "odd": np.asarray(lazy["odd"]), "b": np.ravel(lazy["b"])}
    assert all(array.flags.writeable for array in arrays.values())
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path)
    assert_all_same(torch.load(path), tensors)


def test_without_a_copy_a_tensor_is_a_view_of_the_map(saved, tensors):
    checkpoint = lazyckpt.open(saved(tensors))
    view = checkpoint["a"].numpy(copy=False)
    assert np.shares_memory(view, np.asarray(checkpoint["a"][3:, ::2], copy=False))
    assert not view.flags.writeable
    assert checkpoint.stats.bytes_read > 1.9 * view.nbytes
    checkpoint.close()
    del checkpoint
    assert_same(view, tensors["a"])


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("as_bytes", [False, True])
def test_writing_to_a_result_changes_nothing_else(saved, tensors, as_bytes):
    path = saved(tensors)
    source = path.read_bytes() if as_bytes else path
    before, lazy = path.read_bytes(), lazyckpt.open(source)["a"]
    for result in (lazy.torch(), lazy.torch(copy=False), lazy.numpy(), torch.from_dlpack(lazy)):
        result[:] = 0
        assert_same(lazy.numpy(), tensors["a"])
        assert_same(lazy.torch(copy=False), tensors["a"])
    torch.from_numpy(lazy.numpy(copy=False)).zero_()
    assert_same(lazy.torch(), tensors["a"])
    assert (source if as_bytes else path.read_bytes()) == before


def test_a_file_larger_than_memory(tmp_path):
    rows, path = 2**20, tmp_path / "huge.safetensors"
    header = json.dumps({"w": {"dtype": "U8", "shape": [rows, rows], "data_offsets": [0, rows**2]}}).encode()
    with open(path, "wb") as file:  # 1 TiB, nearly all of it a hole
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(rows**2 - 3, os.SEEK_CUR)
        file.write(b"\1\2\3")
    try:
        checkpoint = lazyckpt.open(path)
        assert checkpoint["w"][-1, -3:].numpy().tolist() == [1, 2, 3]
        assert checkpoint["w"].numpy(copy=False)[-1, -3:].tolist() == [1, 2, 3]
        for read in (checkpoint["w"].numpy, checkpoint["w"].torch, checkpoint["w"].__array__):
            with pytest.raises(lazyckpt.LimitError, match="tensor 'w'.*copy=False"):
                read()
        assert checkpoint["w"][:: rows - 1, -1].torch().tolist() == [0, 3]
        with pytest.raises(lazyckpt.LimitError, match="huge.safetensors: tensor 'w'.*1.1 TB"):
            checkpoint.load()
    finally:
        path.unlink()


def test_where_mapping_is_refused_it_reads(saved, tensors, monkeypatch):
    mmap = pages._libc().mmap
    monkeypatch.setattr(pages._libc(), "mmap", lambda *args: -1 if args[4] >= 0 else mmap(*args))
    checkpoint = lazyckpt.open(saved(tensors))
    with pytest.warns(UserWarning, match="model0.pt: .* no more maps .* copied"):
        assert_reads_as(checkpoint, tensors)
        assert not np.shares_memory(checkpoint["a"].numpy(copy=False), checkpoint["a"].numpy(copy=False))


def test_results_share_maps_and_still_see_only_their_own_writes(saved, monkeypatch):
    monkeypatch.setattr(pages, "_mappings", weakref.WeakSet())
    monkeypatch.setattr(tuning, "max_mappings", 3)
    weight = torch.randn(500, 8)
    lazy = lazyckpt.open(saved(weight))[""]
    with warnings.catch_warnings(action="error"):
        rounds = [[row.torch(copy=False) for row in lazy] for _ in range(3)]
    for number, rows in enumerate(rounds):
        for row in rows:
            row += number
    with pytest.warns(UserWarning, match="no more maps"):
        assert_same(lazy.torch(copy=False), weight)
    for number, rows in enumerate(rounds):
        assert_same(torch.stack(rows), weight + number)


def test_a_shard_that_is_opened_again_keeps_its_map(tmp_path):
    for shard in range(60):
        save_file({f"{shard}.{n}": np.full(3, shard * n) for n in range(5)}, tmp_path / f"{shard}.safetensors")
    weight_map = {f"{shard}.{n}": f"{shard}.safetensors" for n in range(5) for shard in range(60)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    checkpoint, before = lazyckpt.open(tmp_path), len(pages._mappings)
    arrays = {name: checkpoint[name].numpy(copy=False) for name in weight_map}
    assert len(pages._mappings) - before <= 60
    assert all(arrays[f"{shard}.{n}"][0] == shard * n for shard in range(60) for n in range(5))


def test_mmap_false_never_maps(saved, tensors, monkeypatch):
    monkeypatch.setattr(pages, "map_file", lambda *args: pytest.fail("mapped"))
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    assert_reads_as(checkpoint := lazyckpt.open(saved(tensors), mmap=False), tensors)
    assert_same(checkpoint["a"].numpy(copy=False), tensors["a"])


TRUNCATED_MEANWHILE = """
import os, sys, threading, numpy as np, lazyckpt
path, key = sys.argv[1], eval(sys.argv[2])
for turn in range(20):
    lazyckpt.save({"w": np.ones((4096, 1024), np.float32)}, path)
    lazy = lazyckpt.open(path)["w"]
    threading.Timer(0.003 + turn / 2000, os.truncate, (path, 0)).start()
    try:
        while True:
            assert lazy[key].numpy().all()
    except lazyckpt.SourceChangedError:
        pass
"""


@pytest.mark.parametrize("key", ["np.arange(4095, 0, -2)", "np.s_[:, :128]"], ids=["rows", "columns"])
def test_a_file_that_is_truncated_during_a_read_raises_and_sends_no_signal(tmp_path, key):
    subprocess.run([sys.executable, "-c", TRUNCATED_MEANWHILE, tmp_path / "w.safetensors", key], check=True)


def test_a_read_under_fake_tensor_mode_spoils_no_other(saved):
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    tensors = {"small": torch.randn(7, 13), "twin": torch.randn(7, 13), "large": torch.randn(600, 600)}
    path = saved(tensors)
    readers = [
        lambda: {name: tensor.torch() for name, tensor in lazyckpt.open(path).items()},
        lambda: {name: lazyckpt.safe_open(path, "pt").get_tensor(name) for name in tensors},
        lambda: lazyckpt.open(path).load("torch"),
        lambda: lazyckpt.torch.load_file(path),
    ]
    for read in readers:
        with FakeTensorMode():
            assert {name: (type(fake), fake.shape) for name, fake in read().items()} == {
                name: (FakeTensor, tensor.shape) for name, tensor in tensors.items()
            }
        real = read()
        assert_all_same({name: real[name] for name in tensors}, tensors)


@pytest.mark.parametrize("missing", [["preadv"], ["preadv", "pread"], ["O_DIRECT"], ["RWF_NOWAIT"]])
def test_without_the_calls_that_only_some_systems_have(saved, tensors, monkeypatch, missing):
    for name in missing:
        monkeypatch.delattr(os, name, raising=False)
    assert_reads_as(lazyckpt.open(saved(tensors)), tensors)


@pytest.mark.parametrize("missing", ["madvise", "libc"])
def test_without_huge_pages_or_a_c_library(saved, tensors, monkeypatch, missing):
    if missing == "madvise":
        monkeypatch.delattr(pages.mmap, "MADV_HUGEPAGE", raising=False)
    else:
        monkeypatch.setattr(pages, "_libc", lambda: None)
    tensors["large"] = torch.randn(2_000_000)
    assert_reads_as(lazyckpt.open(path := saved(tensors)), tensors)
    assert_all_same(lazyckpt.torch.load(path), tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_buffers_are_apart_and_each_is_given_back_alone():
    def is_mapped(address):
        with open("/proc/self/maps") as maps:
            spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps]
        return any(start <= address < end for start, end in spans)

    rng, held = random.Random(0), {}
    for n in range(120):
        held[n] = pages.allocate(rng.choice([2**20, 3_000_001, 9_000_000]), 64 * rng.randrange(99))[1:]
        held[n][:] = n
        if n % 2:
            address = pages.address(held.pop(rng.choice(list(held))))
            assert not is_mapped(address + 2**19)
    assert all((buffer == n).all() for n, buffer in held.items())


def test_a_replaced_file_keeps_its_old_bytes(saved, tensors, monkeypatch):
    monkeypatch.setattr(pages, "is_cached", lambda *args: False)
    path = saved(tensors)
    checkpoint = lazyckpt.open(path, direct_io=True)
    os.replace(saved({name: tensor * 0 for name, tensor in tensors.items()}), path)
    assert_reads_as(checkpoint, tensors)


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 5000), lambda path: path.write_bytes(bytes(9**7))])
def test_a_file_changed_in_place_is_an_error(saved, tensors, change):
    path = saved(tensors)
    checkpoint = lazyckpt.open(path)
    change(path)
    for read in (checkpoint.load, checkpoint["b"].numpy):
        with pytest.raises(lazyckpt.SourceChangedError, match="model0.pt"):
            read()


def test_more_shards_than_descriptors(tmp_path):
    for n in range(2000):
        save_file({str(n): np.full(3, n)}, tmp_path / f"{n}.safetensors")
    weight_map = {str(n): f"{n}.safetensors" for n in range(2000)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    program = """if True:
        import glob, resource, sys, lazyckpt
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for source in (sys.argv[1], glob.glob(sys.argv[1] + "/*.safetensors")):
            checkpoint = lazyckpt.open(source)
            views = {name: tensor.numpy() for name, tensor in checkpoint.items()}
            print(sum(views[name][0] == array[2] == int(name) for name, array in checkpoint.load().items()))
    """
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split() == ["2000", "2000"]
