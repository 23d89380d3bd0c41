"""A save finds its destination, its region and its credentials just as a read does."""

import os

import pytest

import lazyckpt
from lazyckpt._storage.remote.s3.session import Session
from tests.reference import assert_all_same
from tests.save.interrupt import weights as numbered
from tests.storage.test_access import said, without_keys, write_profile

TENSORS = numbered(0)


@pytest.mark.parametrize("name", ["é 1.safetensors", ""])
def test_a_file_url_is_unquoted(tmp_path, name):
    (folder := tmp_path / "my dir").mkdir()
    url = (folder / name).as_uri()
    assert lazyckpt.save(TENSORS, url) == [str(folder / (name or "model.safetensors"))]
    assert os.listdir(tmp_path) == ["my dir"]
    assert_all_same(lazyckpt.open(url).load(), TENSORS)


@pytest.mark.parametrize("may_list_anywhere", [False, True])
def test_a_bucket_in_another_region(endpoint, folder, may_list_anywhere):
    def insist(exchange):
        if "ap-east-1" not in said(exchange.seen) and not (may_list_anywhere and exchange.is_listing):
            exchange.fail(301, "PermanentRedirect", {"x-amz-bucket-region": "ap-east-1"})

    endpoint.intercept = insist
    for size in (800, None):  # the second removes the shards of the first
        lazyckpt.save(TENSORS, "s3://models/out/", max_shard_size=size)
        assert_all_same(lazyckpt.open(folder / "out").load(), TENSORS)
    assert os.listdir(folder / "out") == ["model.safetensors"]


def test_keys_that_are_renewed_during_a_save(endpoint, folder, tmp_path, monkeypatch):
    def expire_after_one_shard(exchange):
        if list(folder.iterdir()) and "OLDKEY" in said(exchange.seen):
            write_profile(tmp_path / "credentials", "NEWKEY", monkeypatch)
            exchange.fail(400, "ExpiredToken")

    without_keys(monkeypatch)
    write_profile(tmp_path / "credentials", "OLDKEY", monkeypatch)
    endpoint.intercept = expire_after_one_shard
    lazyckpt.save(TENSORS, "s3://models", max_shard_size=800, storage_options={"profile": "lab"})
    assert "NEWKEY" in said(endpoint.log[-1])
    assert_all_same(lazyckpt.open(folder).load(), TENSORS)


@pytest.mark.parametrize(("rest", "key"), [("/run/a.pt", "run/a.pt"), ("", "model.safetensors")])
def test_an_access_point_is_one_bucket(endpoint, monkeypatch, rest, key):
    calls, arn = [], "arn:aws:s3:us-east-1:123456789012:accesspoint/lab"
    monkeypatch.setattr(Session, "call", lambda _, method, **given: calls.append((method, given)) or {})
    options = {"requester_pays": True}  # so that the bytes too go through s3fs, and nothing is sent
    assert lazyckpt.save(TENSORS, f"s3://{arn}{rest}", storage_options=options) == [f"s3://{arn}/{key}"]
    assert [(given["Bucket"], given["Key"]) for method, given in calls if method == "put_object"] == [(arn, key)]


def test_a_save_is_neither_counted_nor_cached_as_a_read(endpoint, weights, tmp_path):
    checkpoint = lazyckpt.open("s3://models/last.pt", cache=tmp_path / "cache")
    checkpoint.load()
    before = checkpoint.stats, sorted((tmp_path / "cache").rglob("*"))
    for size in ("1MB", None):  # the second reads the index of the first
        lazyckpt.save(checkpoint, "s3://models/out/", max_shard_size=size)
    assert (checkpoint.stats, sorted((tmp_path / "cache").rglob("*"))) == before


def test_destinations_that_cannot_be_written(endpoint):
    with pytest.raises(ValueError, match="http:// address can only be read"):
        lazyckpt.save(TENSORS, f"{endpoint.url}/models/a.pt")
    with pytest.raises(ValueError, match="zarr needs a folder of its own"):
        lazyckpt.save(TENSORS, "s3://models", format="zarr")
    assert not endpoint.log


@pytest.mark.parametrize("url", ["s3a://{}/a.pt", "s3://{}//a.pt"])
def test_a_url_is_taken_as_it_is_spelled(s3, url):
    url = url.format(s3.url.removeprefix("s3://"))
    assert lazyckpt.save(TENSORS, url) == [url]
    assert_all_same(lazyckpt.open(url).load(), TENSORS)
