import copy
import errno
import os
import random
import resource
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.cache import index as zones
from lazyckpt._storage.cache import ranges as caching
from lazyckpt._storage.resolve import resolve
from lazyckpt._storage.state import OpenState
from tests.endpoint import Endpoint
from tests.reference import assert_all_same, assert_same

URL = "s3://models/last.pt"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache):
    return sorted(cache.glob("lazyckpt-v1/*/*"), key=lambda path: path.stat().st_size)


def test_a_second_run_fetches_no_tensor_bytes(endpoint, weights, cache):
    assert_all_same(lazyckpt.open(URL, cache=cache).load(), weights)
    endpoint.log.clear()
    checkpoint = lazyckpt.open(URL, cache=cache)
    assert_all_same(checkpoint.load(), weights)
    assert_same(checkpoint["a"][400:, 7].numpy(), weights["a"][400:, 7])
    assert (checkpoint.stats.requests, checkpoint.stats.bytes_read) == endpoint.totals == (1, 1)


def test_any_ranges_are_fetched_once(endpoint, folder, cache, monkeypatch):
    monkeypatch.setattr(tuning, "cache_zone", 30_000)
    monkeypatch.setattr(tuning, "cache_block", 1000)
    monkeypatch.setattr(tuning, "cache_gap", 0)
    rng = random.Random(0)
    (folder / "data.bin").write_bytes(data := rng.randbytes(100_000))
    source = resolve("s3://models/data.bin", OpenState(cache=caching.cache_at(str(cache), 10**9))).open()
    covered = {0}
    for offset in [0] + [rng.randrange(len(data)) for _ in range(150)]:
        length = min(len(data) - offset, rng.choice([1, 999, 1000, 2500, 12_000]) + 1)
        assert source.read(offset, length) == data[offset : offset + length]
        covered |= set(range(offset, offset + length))
        assert len(covered) <= endpoint.totals[1] <= len(covered) + 1


def test_other_versions_servers_and_queries_are_kept_apart(endpoint, folder, cache):
    def tagged(key):
        return lambda exchange: exchange.serve(key or exchange.query["id"], conditions=False, headers={"ETag": '"1"'})

    for n in range(3):
        torch.save({"w": torch.full((9,), n)}, folder / "last.pt")
        os.utime(folder / "last.pt", (n, n))
        assert lazyckpt.open(URL, cache=cache)["w"].numpy()[0] == n
        (folder / "last.pt").rename(folder / f"{n}.pt")
    endpoint.intercept = tagged(None)
    with Endpoint(endpoint.root) as first, Endpoint(endpoint.root) as second:
        for n, server in enumerate((first, second)):
            server.intercept = tagged(f"models/{n}.pt")
            assert lazyckpt.open(URL, cache=cache, storage_options={"endpoint_url": server.url})["w"].numpy()[0] == n
            assert lazyckpt.open(f"{endpoint.url}/get?id=models/{n}.pt&sig=1", cache=cache)["w"].numpy()[0] == n


def test_a_url_that_is_signed_again_finds_its_bytes(endpoint, weights, cache):
    for n in range(2):
        endpoint.log.clear()
        url = f"{endpoint.url}/models/last.pt?X-Amz-Date={n}&X-Amz-Signature={n}"
        assert_all_same(lazyckpt.open(url, cache=cache).load(), weights)
    assert endpoint.totals == (1, 1)


def test_a_file_with_no_version_is_not_kept(endpoint, weights, cache):
    endpoint.intercept = lambda exchange: exchange.serve(headers={"ETag": None, "Last-Modified": None})
    assert_all_same(lazyckpt.open(f"{endpoint.url}/models/last.pt", cache=cache).load(), weights)
    assert not entries(cache)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-5], lambda data: bytes(len(data)), lambda data: data[:700_000] + b"????" + data[700_004:]],
)
def test_a_damaged_entry_is_fetched_again(endpoint, weights, cache, damage):
    lazyckpt.open(URL, cache=cache).load()
    largest = entries(cache)[-1]
    largest.write_bytes(damage(largest.read_bytes()))
    for _ in range(2):
        assert_all_same(lazyckpt.open(URL, cache=cache).load(), weights)


def test_processes_share_it_and_one_may_be_killed(endpoint, weights, cache):
    url, halfway = f"{endpoint.url}/models/last.pt", threading.Event()
    program = [
        sys.executable,
        "-c",
        f"import lazyckpt; print(lazyckpt.open({url!r}, cache={str(cache)!r}).load()['c'])",
    ]

    def stop_halfway(exchange):
        exchange.serve(cut_after=600_000)
        if exchange.close_connection:
            halfway.set()
            exchange.stall()

    endpoint.intercept = stop_halfway
    with subprocess.Popen(program) as child:
        halfway.wait(60)
        child.kill()
    assert entries(cache)[-1].suffix == ".part"
    endpoint.then()
    children = [subprocess.Popen(program, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [child.communicate()[0] for child in children] == ["[0 1 2 3 4]\n"] * 3
    endpoint.log.clear()
    assert_all_same(lazyckpt.open(url, cache=cache).load(), weights)
    assert endpoint.totals == (1, 1)


def test_the_bound_drops_what_was_used_longest_ago(endpoint, folder, cache):
    weight = torch.randn(40, 25_000)
    torch.save({"w": weight}, folder / "last.pt")
    (cache / "notes").mkdir(parents=True)
    tensor = lazyckpt.open(URL, cache=cache, cache_size="1MB")["w"]
    for row in range(1, 40):
        for path in entries(cache):  # the clock may be too coarse to order them
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert_same(tensor[row].numpy(), weight[row])
        assert sum(path.stat().st_size for path in entries(cache)) <= 1_000_000
        endpoint.log.clear()
        assert_same(tensor[1].numpy(), weight[1])
        assert not endpoint.log
    assert_same(tensor.numpy(), weight)
    assert (cache / "notes").exists()


@pytest.fixture
def layers(endpoint, folder):
    """The URLs of two models of 4 MB, in 20 layers."""
    for name in "ab":
        lazyckpt.save({f"{n}.weight": torch.randn(250, 200) for n in range(20)}, folder / f"{name}.safetensors")
    return [f"{endpoint.url}/models/{name}.safetensors" for name in "ab"]


def fetched(endpoint, read):
    endpoint.log.clear()
    read()
    return endpoint.totals[1]


def read_each(checkpoint, numbers=range(20)):
    return [checkpoint[f"{n}.weight"].numpy() for n in numbers]


@pytest.mark.parametrize("size", [1_000_000, 2_000_000, 3_500_000])
@pytest.mark.parametrize("read", [read_each, lazyckpt.Checkpoint.load])
@pytest.mark.parametrize("reopen", [False, True])
def test_a_cache_that_is_too_small_saves_in_proportion(endpoint, folder, layers, cache, size, read, reopen):
    checkpoint = lazyckpt.open(layers[0], cache=cache, cache_size=size)
    read(checkpoint)
    for _ in range(3):
        checkpoint = lazyckpt.open(layers[0], cache=cache, cache_size=size) if reopen else checkpoint
        assert fetched(endpoint, lambda: read(checkpoint)) <= 4_000_000 - 0.75 * size  # noqa: B023
        assert sum(path.stat().st_size for path in entries(cache)) <= size
    assert_all_same(checkpoint.load(), lazyckpt.open(folder / "a.safetensors").load())


def test_an_offloaded_pass_fetches_what_neither_memory_nor_the_cache_holds(endpoint, folder, cache):
    model = torch.nn.Sequential(*(torch.nn.Linear(250, 250, bias=False) for _ in range(20)))
    lazyckpt.save(model.state_dict(), folder / "deep.safetensors")
    row, costs = torch.ones(1, 250), []
    for options in ({}, {"cache": cache, "cache_size": 2_000_000}):
        with lazyckpt.open(f"{endpoint.url}/models/deep.safetensors", **options) as checkpoint, torch.no_grad():
            empty = copy.deepcopy(model).to("meta")
            checkpoint.offload(empty, max_memory=2_000_000)
            costs.append([fetched(endpoint, partial(empty, row)) for _ in range(6)][2:])
            assert_same(empty(row), model(row))
    assert sum(costs[1]) <= sum(costs[0]) - 4 * 1_500_000


def test_what_is_read_once_makes_way_for_what_is_read_again(endpoint, layers, cache):
    checkpoint = lazyckpt.open(layers[0], cache=cache, cache_size=1_500_000, read_ahead=0)
    read_each(checkpoint, range(10))
    costs = [fetched(endpoint, partial(read_each, checkpoint, range(14, 20))) for _ in range(3)]
    assert costs[0] == 1_200_000 and costs[2] == 0


def test_an_old_model_makes_way_for_a_new_one(endpoint, layers, cache):
    for url in layers:
        lazyckpt.open(url, cache=cache, cache_size=4_500_000).load()
    assert fetched(endpoint, lazyckpt.open(layers[1], cache=cache, cache_size=4_500_000).load) == 0


def test_a_full_cache_is_not_walked_for_each_miss(endpoint, layers, cache, monkeypatch):
    checkpoint = lazyckpt.open(layers[0], cache=cache, cache_size=1_000_000, read_ahead=0)
    for _ in range(2):
        read_each(checkpoint)
    walks, walk = [], os.walk
    monkeypatch.setattr(os, "walk", lambda root: walks.append(root) or walk(root))
    read_each(checkpoint)
    assert len(walks) <= 2


def test_a_cache_that_cannot_be_written_does_not_stop_a_read(endpoint, weights, cache):
    checkpoint = lazyckpt.open(URL, cache=cache)
    cache.rename(cache.with_name("moved"))
    cache.touch()
    assert_all_same(checkpoint.load(), weights)


def test_a_folder_that_cannot_be_made_is_a_clear_error(cache):
    cache.touch()
    with pytest.raises(OSError, match="cache's folder cannot be made .*Not a directory.*name another"):
        caching.cache_at(str(cache), 1000).make_folder()


def test_a_read_only_cache_gives_what_is_sound(endpoint, weights, cache, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    def open_to_read(path, mode, **options):
        return open(path, mode, **options) if mode == "rb" else refuse()

    assert_same(lazyckpt.open(URL, cache=cache)["a"].numpy(), weights["a"])
    largest = entries(cache)[-1]
    largest.write_bytes(largest.read_bytes()[:600_000])
    before = entries(cache)
    with monkeypatch.context() as disk:  # permissions would not stop root
        for name in ("mkdir", "remove", "rmdir", "replace", "utime"):
            disk.setattr(os, name, refuse)
        disk.setattr(caching, "open", open_to_read, raising=False)
        checkpoint = lazyckpt.open(URL, cache=cache)
        assert_all_same(checkpoint.load(), weights)
    assert checkpoint.stats.bytes_read < checkpoint.nbytes - 500_000
    assert entries(cache) == before


@pytest.mark.parametrize("fills_up", ["at once", "during a reply"])
def test_a_full_disk_gives_right_values_and_keeps_no_part(endpoint, weights, cache, fills_up):
    checkpoint, limits = lazyckpt.open(URL, cache=cache), resource.getrlimit(resource.RLIMIT_FSIZE)
    before = entries(cache)

    def fill_up(_=None):
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))

    endpoint.then(fill_up)
    try:
        if fills_up == "at once":
            fill_up()
        loaded = checkpoint["a"].numpy()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(loaded, weights["a"])
    assert entries(cache) == before


@pytest.fixture
def table(endpoint, folder, cache):
    """The values of an embedding, a lazy tensor of it, and the 400 rows that are cached."""
    values = np.random.default_rng(0).random((4000, 16))
    lazyckpt.save({"w": values}, folder / "table.safetensors")
    with lazyckpt.open(f"{endpoint.url}/models/table.safetensors", cache=cache) as checkpoint:
        rows = random.Random(0).sample(range(1100, 4000), 400)  # past what came with the header
        for row in rows:
            checkpoint["w"][row].numpy()
        endpoint.log.clear()
        yield values, checkpoint["w"], rows


def test_a_read_does_not_list_the_cache(endpoint, table, monkeypatch):
    values, tensor, rows = table
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(names := listdir(path)) or names)
    for row in rows:
        assert_same(tensor[row].numpy(), values[row])
    assert not listed and not endpoint.log
    for row in sorted(set(range(1100, 4000)) - set(rows))[:100]:
        assert_same(tensor[row].numpy(), values[row])
    assert len(endpoint.log) == 100 and 0 < len(listed) < 100 * 25


def test_small_holes_are_fetched_together(endpoint, table, cache):
    values, tensor, rows = table
    for _ in range(2):
        assert_same(tensor.numpy(), values)
        assert_same(tensor[rows[0]].numpy(), values[rows[0]])
        assert len(endpoint.log) == 1
    assert len(entries(cache)) < 10  # the rows have made way for the whole


def test_what_another_process_adds_and_removes_is_noticed(endpoint, table, cache, monkeypatch):
    values, tensor, rows = table

    def read_elsewhere(index):
        with monkeypatch.context() as other:
            other.setattr(caching, "zone_at", zones.Zone)
            tensor[index].numpy()
        endpoint.log.clear()

    new = min(set(range(2000, 4000)) - set(rows))
    for theirs, ours in ((new, new), (slice(None), rows[0])):
        read_elsewhere(theirs)
        assert_same(tensor[ours].numpy(), values[ours])
        assert not endpoint.log
    for path in entries(cache):
        path.unlink()
    assert_same(tensor.numpy(), values)


@pytest.mark.parametrize("gap", [0, 300, 10**6])
def test_processes_that_know_different_entries_give_right_bytes(tmp_path, monkeypatch, gap):
    monkeypatch.setattr(tuning, "cache_gap", gap)
    rng, known = random.Random(gap), {}
    data, shared = rng.randbytes(20_000), caching.cache_at(str(tmp_path), 15_000)
    monkeypatch.setattr(caching, "zone_at", lambda at: known.setdefault((rng.randrange(3), at), zones.Zone(at)))
    for _ in range(500):
        start = rng.randrange(len(data))
        stop = min(len(data), start + rng.choice([1, 50, 200, 3000]))
        scatter = caching.ScatterBuffer(start, [memoryview(got := bytearray(stop - start))])
        shared.fill("key", scatter, stop, lambda into, end: into.write(data[into.position : end]))
        assert got == data[start:stop]
