"""Memory that is lent to an upload, and shards that go up concurrently."""

import gzip
import io
import re
import threading
import time
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._cli.main import main
from tests.reference import assert_all_same
from tests.save.interrupt import state, weights

DENIAL = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


def shard_of(data):
    match = re.match(rb"PUT \S*model-(\d+)-of", data)
    return int(match[1]) if match else None


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_a_tensor_in_memory_is_not_copied(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tuning, "save_batch", 900_000)  # buffers of this size come from numpy, which reports them
    tensors = {"numpy": np.ones(2_000_000, np.float32), "torch": torch.ones(2_000_000, dtype=torch.bfloat16)}
    lazyckpt.save(tensors, io.BytesIO(), format=name[2:])  # for the imports
    with open(tmp_path / name, "wb") as file:
        tracemalloc.start()
        try:
            lazyckpt.save(tensors, file)
            assert tracemalloc.get_traced_memory()[1] < 900_000
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_memory_that_differs_from_the_values_is_not_written_as_it_is(tmp_path, name):
    values = torch.complex(torch.arange(6.0), torch.ones(6)).reshape(2, 3)
    tensors = {"conj": values.conj(), "neg": values[:1, :1].conj().imag, "T": values.T, "tail": values[1:]}
    tensors["repeated"] = torch.arange(3).expand(2, 3)
    lazyckpt.save(tensors | {"big": np.arange(5, dtype=">i4")}, tmp_path / name)
    found = lazyckpt.open(tmp_path / name).load("torch")
    assert found.pop("big").tolist() == [0, 1, 2, 3, 4]
    assert {key: each.tolist() for key, each in found.items()} == {key: each.tolist() for key, each in tensors.items()}


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_a_buffer_is_not_reused_before_it_has_been_sent(s3, saved, monkeypatch, name):
    monkeypatch.setattr(tuning, "save_batch", 100_000)
    monkeypatch.setattr(tuning, "save_read_ahead", 300_000)
    tensors = {f"w{n}": torch.randn(700_001) for n in range(4)}
    (url,) = lazyckpt.save(lazyckpt.open(saved(tensors)), f"{s3.url}/{name}")
    assert_all_same(lazyckpt.open(url).load("torch"), tensors)


def test_a_part_goes_up_before_the_last_tensor_is_read(s3, relay):
    is_going_up = threading.Event()
    relay.intercept = lambda data: is_going_up.set() if b"partNumber=1" in data[:4096] else None
    last = lazyckpt.defer(lambda: np.array([is_going_up.wait(60)], np.float32), shape=(1,), dtype="float32")
    paths = lazyckpt.save({"a": np.ones(9_000_000, np.float32), "z": last}, f"{s3.url}/a.pt", dtype="float16")
    assert lazyckpt.open(*paths)["z"].item() == 1


def test_shards_go_up_concurrently(s3, relay):
    together = threading.Barrier(3, timeout=60)
    relay.intercept = lambda data: (shard_of(data) and together.wait(), None)[1]
    lazyckpt.save(weights(0), s3.url, max_shard_size=800)
    assert not together.broken and state(s3.url) == "old"


@pytest.mark.parametrize("how", ["save", "save_async", "convert", "command"])
def test_all_shards_share_the_connections(s3, relay, tmp_path, how):
    waiting, counts = set(), []

    def hold(data):
        if shard := shard_of(data):
            waiting.add(shard)
            time.sleep(0.1)
            counts.append(len(waiting))
            waiting.remove(shard)

    relay.intercept = hold
    (path,), options = lazyckpt.save(weights(0), tmp_path / "a.safetensors"), {"max_shard_size": 400, "connections": 2}
    ways = {
        "save": lambda: lazyckpt.save(weights(0), s3.url, **options),
        "save_async": lambda: lazyckpt.save_async(weights(0), s3.url, **options).result(),
        "convert": lambda: lazyckpt.convert(path, f"{s3.url}/", **options),
        "command": lambda: main(["convert", path, f"{s3.url}/", "--max-shard-size", "400", "--connections", "2"]),
    }
    ways[how]()
    assert len(counts) == 6 and max(counts) <= 2
    if how != "command":
        options["connections"] = 0
        with pytest.raises(ValueError, match="connections"):
            ways[how]()


def test_a_shard_that_fails_takes_the_slower_ones_with_it(s3, relay):
    lazyckpt.save(weights(0), s3.url, max_shard_size=1200)
    before = s3.fs.find(s3.url)
    relay.intercept = lambda data: DENIAL if shard_of(data) == 2 else time.sleep(0.3 if shard_of(data) else 0)
    with pytest.raises(PermissionError):
        lazyckpt.save(weights(100), s3.url, max_shard_size=400)
    time.sleep(0.4)
    assert (s3.fs.find(s3.url), state(s3.url)) == (before, "old")


def test_damage_under_a_checksum_that_spans_shards_is_found(s3, tmp_path):
    storage = torch.arange(4000, dtype=torch.int32)
    torch.save({f"w{n}": storage[n * 1000 : n * 1000 + 990] for n in range(4)}, file := io.BytesIO())
    file.getbuffer()[file.getvalue().index(storage[1500:1504].numpy().tobytes())] ^= 1
    (tmp_path / "in.pt").write_bytes(file.getvalue())
    with pytest.raises(lazyckpt.IntegrityError):
        lazyckpt.save(lazyckpt.open(tmp_path / "in.pt"), s3.url, max_shard_size=4000)
    assert s3.fs.find(s3.url) == []


def test_a_compressed_source_is_read_once_for_all_shards(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "max_decompressed_in_memory", 0)
    tensors = {f"w{n}": np.random.default_rng(n).random(100_000) for n in range(8)}
    (path := tmp_path / "in.safetensors.gz").write_bytes(gzip.compress(safetensors.numpy.save(tensors), 1))
    with lazyckpt.open(path) as source:
        before = source.stats.bytes_read
        lazyckpt.save(source, s3.url, max_shard_size=800_000)
        assert source.stats.bytes_read - before < 1.5 * path.stat().st_size
    assert all(np.array_equal(array, tensors[name]) for name, array in lazyckpt.open(s3.url).load().items())
