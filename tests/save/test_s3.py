import io
import itertools
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.remote.s3 import uploads as uploading
from lazyckpt._storage.remote.s3.backend import S3Backend
from tests.reference import assert_all_same
from tests.save.interrupt import state, weights
from tests.servers import aws_environment


def names(s3, folder=""):
    return sorted(os.path.basename(path) for path in s3.fs.find(f"{s3.url}/{folder}"))


def uploads(s3):
    return s3.fs.call_s3("list_multipart_uploads", Bucket=s3.url.removeprefix("s3://")).get("Uploads", [])


def intercept(monkeypatch, around):
    real = S3Backend.call
    monkeypatch.setattr(
        S3Backend, "call", lambda *args, **options: around(args[2], options, lambda: real(*args, **options))
    )


def test_parts_go_up_side_by_side(s3, monkeypatch):
    together = threading.Barrier(3, timeout=60)

    def around(method, options, call):
        if method == "upload_part" and options["PartNumber"] <= 3:
            together.wait()
        return call()

    intercept(monkeypatch, around)
    tensors = {"a": torch.randn(7_000_000), "b": torch.randn(5)}
    assert lazyckpt.save(tensors, f"{s3.url}/a b/é[1].pt") == [f"{s3.url}/a b/é[1].pt"]
    assert_all_same(torch.load(io.BytesIO(s3.fs.cat_file(f"{s3.url}/a b/é[1].pt"))), tensors)


@pytest.mark.parametrize(
    ("expected", "actual"), [(0, 10**11), (14 * 10**10,) * 2, (5 * 2**40,) * 2, (10**12, 4 * 10**12)]
)
def test_any_object_fits_in_ten_thousand_parts(expected, actual):
    sizes = [uploading.part_size(expected, number, tuning.upload_part) for number in range(1, 10_001)]
    assert sum(sizes) >= actual
    assert 5 * 2**20 <= min(sizes) <= max(sizes) <= 5 * 2**30


@pytest.mark.parametrize("failing", ["upload_part", "complete_multipart_upload"])
def test_a_failed_upload_is_aborted(s3, monkeypatch, failing):
    (url,) = lazyckpt.save(weights(0), f"{s3.url}/model.safetensors")

    def around(method, options, call):
        if method == failing and options.get("PartNumber", 2) == 2:
            assert uploads(s3)
            raise ConnectionError
        return call()

    intercept(monkeypatch, around)
    with pytest.raises(ConnectionError):
        lazyckpt.save({"w": np.ones(3_000_000)}, url)
    assert (uploads(s3), state(url)) == ([], "old")


@pytest.mark.parametrize("how", ["cut off", "reply lost"])
def test_replacing_shards_can_stop_at_any_request(s3, monkeypatch, how):
    stop, count, seen = None, itertools.count(), []

    def around(method, options, call):
        number = next(count)
        if stop is None or number < stop or (number > stop and how == "reply lost"):
            return call()
        if how == "reply lost":
            call()
        raise ConnectionError

    intercept(monkeypatch, around)
    for at in itertools.count():
        stop, url = None, f"{s3.url}/{at}/"
        lazyckpt.save(weights(0), url, max_shard_size=1200)
        stop, count = at, itertools.count()
        try:
            paths = lazyckpt.save(weights(100), url, max_shard_size=1200)
            break
        except ConnectionError:
            seen.append(state(url))
    assert [each for each, _ in itertools.groupby(seen)] == ["old", "new"]
    assert (state(url), names(s3, f"{at}/")) == ("new", list(map(os.path.basename, paths)))


def test_large_shards_replace_their_own_source(s3, monkeypatch):
    monkeypatch.setattr(tuning, "copied_part", 1)  # so that the server copies them in parts
    tensors = {name: torch.randn(2_500_000) for name in "ab"}
    lazyckpt.save(tensors, s3.url, max_shard_size="10MB")
    swapped = lazyckpt.open(s3.url).rename({"a": "b", "b": "a"}.get)
    assert len(lazyckpt.save(swapped, s3.url, max_shard_size="10MB")) == len(names(s3)) == 3
    assert_all_same(lazyckpt.open(s3.url).load("torch"), {"b": tensors["a"], "a": tensors["b"]})


def test_errors_name_the_destination(s3):
    lazyckpt.save(weights(0), f"{s3.url}/a.pt")
    with pytest.raises(FileExistsError, match="a.pt"):
        lazyckpt.save(weights(0), f"{s3.url}/a.pt", overwrite=False)
    with pytest.raises(FileNotFoundError, match="bucket"):
        lazyckpt.save(weights(0), f"{s3.url}x/a.pt")
    if shutil.which("minio"):  # moto admits anyone
        with pytest.raises(PermissionError, match="write"):
            lazyckpt.save(weights(0), f"{s3.url}/b.pt", storage_options={"key": "wrong", "secret": "wrong-secret"})


def test_a_dask_cluster_writes_the_shards(s3, saved, tmp_path):
    from distributed import Client, LocalCluster

    tensors = {f"w{n}": torch.randn(500_000) for n in range(6)}
    source = lazyckpt.open(s3.put(saved(tensors)))
    obj = {**source, "sum": lazyckpt.defer(np.add, source["w0"], source["w1"])}
    before = source.stats
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, env=aws_environment(s3.endpoint), **options)
    with cluster, Client(cluster) as client:
        for _ in range(2):  # the second replaces the first
            executor = client.get_executor()
            paths = lazyckpt.save(obj, f"{s3.url}/out/", max_shard_size="2MB", dtype="float16", executor=executor)
    assert source.stats == before
    assert len(paths) == len(names(s3, "out")) == 5
    expected = tensors | {"sum": tensors["w0"] + tensors["w1"]}
    assert_all_same(lazyckpt.open(f"{s3.url}/out").load("torch"), {k: v.half() for k, v in expected.items()})


def test_a_process_pool_writes_the_shards_and_its_warnings_come_back(saved, tmp_path):
    source = lazyckpt.open(saved({"a": torch.ones(9), "b": torch.full((9,), 1e9)}))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool, pytest.warns(UserWarning, match="'b'"):
        paths = lazyckpt.save(source, tmp_path / "out.pt", max_shard_size=10, dtype="float16", executor=pool)
    assert_all_same(torch.load(paths[0]), {"a": torch.ones(9).half()})


def test_a_failed_task_leaves_no_shard(tmp_path):
    tensors = weights(0) | {"w1": lazyckpt.defer(lambda array: 1 // 0, np.ones(100, np.float32))}
    with ThreadPoolExecutor(3) as pool, pytest.raises(ZeroDivisionError):
        lazyckpt.save(tensors, tmp_path, max_shard_size=400, executor=pool)
    assert os.listdir(tmp_path) == []


def test_a_folder_format_is_written_once_and_never_overwritten(s3):
    url = f"{s3.url}/model.zarr"
    with pytest.raises(ZeroDivisionError):
        lazyckpt.save(weights(0) | {"z": lazyckpt.defer(lambda: 1 // 0, shape=(1 << 24,), dtype="uint8")}, url)
    assert names(s3) == []
    lazyckpt.save(weights(0), url)
    with pytest.raises(FileExistsError, match="cannot replace"):
        lazyckpt.save(weights(100), url)
    assert state(url) == "old"
