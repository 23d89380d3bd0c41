"""The Hub as its client knows it: signed URLs, rate limits, the cache on disk and offline mode."""

import json
import logging
import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants, save_torch_state_dict
from safetensors.torch import save_file

import lazyckpt
from benchmarks.inputs import dense_shapes, many_shapes
from lazyckpt._storage import retry
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.urls import location_of
from tests.reference import assert_all_same, assert_same

FILE = "hf://org/model/last.pt"


@pytest.fixture(autouse=True)
def snapshot(tmp_path, monkeypatch):
    """Where the Hub's cache, which is empty, would have the files of the main branch."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return tmp_path / "hub" / "models--org--model" / "snapshots" / "models"


def download(path, snapshot, name=None):
    """Lay a file out as `hf_hub_download` does."""
    repository, link = snapshot.parent.parent, snapshot / (name or path.name)
    for each in (repository / "blobs", repository / "refs", link.parent):
        each.mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(snapshot.name)
    link.symlink_to(shutil.copy(path, repository / "blobs"))
    return link


@pytest.fixture
def shards(folder):
    tensors = {f"layers.{n}.weight": torch.randn(20, 50) for n in range(6)}
    save_torch_state_dict(tensors, folder, max_shard_size=8500)
    return tensors


def opened(hub, url=FILE):
    return lazyckpt.open(url, storage_options=hub.options)


def resolves(hub):
    return [seen for seen in hub.log if "/resolve/" in seen.key]


@pytest.mark.parametrize("uses_xet", [False, True])
def test_a_file_is_resolved_once_and_without_a_range(hub, endpoint, weights, monkeypatch, uses_xet):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", not uses_xet, raising=False)

    def bind(exchange):
        hub.repository.signature = exchange.headers.get("Range", "any")
        hub.repository(exchange)

    def check(exchange):
        if exchange.query["Signature"] not in ("any", exchange.headers["Range"]):
            exchange.reply(403, "invalid range")

    hub.intercept, endpoint.intercept = bind, check
    checkpoint = opened(hub)
    assert_all_same(checkpoint.load(), weights)
    assert len(resolves(hub)) == 1 and all(seen.sent for seen in endpoint.log)


def test_threads_that_meet_an_expired_url_resolve_it_once(hub, endpoint, weights):
    checkpoint = opened(hub)
    hub.repository.signature = "second"
    endpoint.intercept = lambda exchange: "first" in exchange.path and exchange.fail(403, "AccessDenied")
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda n: checkpoint["a"][n].torch(), range(8)))
    assert_same(torch.stack(rows), weights["a"][:8])
    assert len(resolves(hub)) == 2


def test_small_files_come_from_the_hub_itself(hub, endpoint, weights):
    def answer(exchange):
        if exchange.key.startswith("api/resolve-cache/"):
            exchange.serve("models/last.pt")
        elif "/resolve/" in exchange.key:
            exchange.reply(307, "", {"Location": "/api/resolve-cache/models/org/model/models/last.pt?etag=1"})
        else:
            hub.repository(exchange)

    hub.intercept = answer
    assert_all_same(opened(hub).load(), weights)
    assert len(resolves(hub)) == 1 and not endpoint.log
    assert all(seen.headers["Authorization"] == "Bearer hf_secrettoken" for seen in hub.log)


@pytest.mark.parametrize("limited", ["/revision/", "/tree/", "/resolve/"])
@pytest.mark.parametrize("anon", [True, False])
def test_a_rate_limit_is_waited_out(hub, weights, monkeypatch, caplog, limited, anon):
    waits = []

    def limit(exchange):
        if limited in exchange.key and sum(waits) < 200:
            return exchange.reply(429, "", {"RateLimit": '"resolvers";r=0;t=200'})
        hub.repository(exchange)

    hub.intercept, hub.options["anon"] = limit, anon
    monkeypatch.setattr(retry, "pause", waits.append)
    assert_all_same(opened(hub, "hf://org/model").load(), weights)
    assert waits == [201]
    (said,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert "rate limit is reached; waiting 201 s" in said and ("HF_TOKEN" in said) == anon


def test_a_rate_limit_that_never_ends(hub, monkeypatch):
    hub.intercept = lambda exchange: exchange.reply(429, "", {"RateLimit": '"api";r=0;t=99999'})
    hub.options["anon"], waits = True, []
    monkeypatch.setattr(retry, "pause", waits.append)
    with pytest.raises(OSError, match="gave up .* rate limit.*HF_TOKEN"):
        opened(hub)
    assert waits == [301] * (retry.ATTEMPTS - 1)


def test_a_rate_limit_uses_up_no_patience(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(retry, "pause", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    backoff = retry.Backoff("file")
    for fault in (retry.RateLimited("limit", 200), retry.TransientError("cut"), retry.TransientError("cut")):
        backoff.wait(fault)
    assert 200 < clock[0] < 202


def test_files_in_the_cache_are_read_there_and_their_neighbours_are_fetched(hub, endpoint, shards, folder, snapshot):
    *others, last = sorted(folder.glob("*-of-*"))
    for path in (*others, folder / "model.safetensors.index.json"):
        download(path, snapshot)
    for url in ("hf://org/model", "hf://org/model/model.safetensors.index.json"):
        checkpoint = opened(hub, url)
        assert_all_same(checkpoint.load(), shards)
    assert {seen.key.rpartition("/")[2] for seen in endpoint.log + resolves(hub)} == {last.name}
    references = pickle.dumps(checkpoint), pickle.dumps(checkpoint["layers.0.weight"])
    shutil.rmtree(snapshot)  # as on another machine
    assert_all_same(pickle.loads(references[0]).load(), shards)
    assert_same(pickle.loads(references[1]).torch(), shards["layers.0.weight"])


def test_a_copy_of_another_commit_or_size_is_not_used(hub, weights, folder, snapshot, saved):
    download(saved({"old": torch.ones(1)}), snapshot.with_name("earlier"), "last.pt")
    assert_all_same(opened(hub).load(), weights)
    os.truncate(download(folder / "last.pt", snapshot), 1000)
    assert_all_same(opened(hub, "hf://org/model").load(), weights)


def test_offline(hub, endpoint, shards, folder, snapshot, monkeypatch):
    fetched = pickle.dumps(opened(hub, "hf://org/model")["layers.0.weight"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    before = len(hub.log + endpoint.log)
    for read in (lambda: opened(hub, "hf://org/model"), pickle.loads(fetched).numpy):
        with pytest.raises(OSError, match="hf://org/model.*not in the Hub's cache, and HF_HUB_OFFLINE is set"):
            read()
    for path in folder.iterdir():
        download(path, snapshot, f"unet/{path.name}")
    for url in ("hf://org/model/unet", "hf://org/model@models/unet/model.safetensors.index.json"):
        assert_all_same(opened(hub, url).load(), shards)
    assert len(hub.log + endpoint.log) == before


def test_offline_a_chunk_that_was_not_downloaded_is_not_taken_for_an_empty_one(hub, folder, snapshot, monkeypatch):
    lazyckpt.save({"w": torch.ones(4)}, folder / "a.zarr")
    for path in folder.rglob("zarr.json"):
        (copy := snapshot / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = opened(hub, "hf://org/model@models/a.zarr")
    with pytest.raises(OSError, match="HF_HUB_OFFLINE"):
        checkpoint.load()


def test_folders_within_folders(hub, folder):
    (inner := folder / "text encoder" / "v1.5").mkdir(parents=True)
    save_file(tensors := {"w": torch.randn(3)}, inner / "model.safetensors")
    (inner / "config.json").write_text("{}")
    for url in ("hf://org/model/text encoder/v1.5", "hf://org/model/text encoder/v1.5/"):
        assert_all_same(opened(hub, url).load(), tensors)
    root = location_of("hf://org/model", OpenState(storage_options=hub.options))
    assert root.scan() == {"text encoder": True}
    files = root.listing()["text encoder"].listing()["v1.5"].listing()
    assert list(files) == ["config.json", "model.safetensors"]
    assert files["model.safetensors"].open().location.parent().child("config.json").read_start(99) == b"{}"
    with pytest.raises(FileNotFoundError, match="absent"):
        root.child("absent").listing()


def test_a_listing_of_several_pages(hub, folder):
    def page(exchange):
        if "/tree/" not in exchange.key:
            return hub.repository(exchange)
        number = int(exchange.query.get("cursor", 0))
        link = f'<{hub.url}/{exchange.key}?cursor={number + 1}>; rel="next"' if number < 2 else None
        exchange.reply(200, json.dumps([{"type": "file", "path": f"f{number}", "size": 1}]), {"Link": link})

    hub.intercept = page
    assert list(location_of("hf://org/model", OpenState(storage_options=hub.options)).listing()) == ["f0", "f1", "f2"]


@pytest.mark.parametrize("how", ["content", "removed", "commit", "digest"])
def test_a_replaced_file_is_an_error(hub, endpoint, weights, folder, how):
    about = {"X-Repo-Commit": "models", "X-Linked-Etag": '"first"'}

    def describe(exchange):
        if "/resolve/" not in exchange.key:
            return hub.repository(exchange)
        exchange.reply(302, "", {"Location": f"{endpoint.url}/models/last.pt?{len(hub.log)}", **about})

    hub.intercept = describe
    checkpoint = opened(hub)
    if how == "content":
        torch.save({name: tensor + 1 for name, tensor in weights.items()}, folder / "last.pt")
    elif how == "removed":
        (folder / "last.pt").unlink()
    else:
        about["X-Repo-Commit" if how == "commit" else "X-Linked-Etag"] = "second"
        endpoint.then(lambda exchange: exchange.fail(403, "AccessDenied"))
    with pytest.raises(lazyckpt.SourceChangedError, match="last.pt"):
        checkpoint["b"].numpy()


@pytest.mark.parametrize(
    ("status", "code"), [(401, "GatedRepo"), (403, "GatedRepo"), (401, None), (401, "RepoNotFound")]
)
def test_refused_access(hub, endpoint, weights, status, code):
    def refuse(exchange):
        if "/resolve/" not in exchange.key:
            return hub.repository(exchange)
        exchange.reply(status, "", {"X-Error-Code": code})

    checkpoint = opened(hub)
    hub.intercept, endpoint.intercept = refuse, lambda exchange: exchange.fail(403, "AccessDenied")
    for read in (checkpoint.load, lambda: opened(hub), lambda: opened(hub, "hf://org/model")):
        with pytest.raises(PermissionError, match="gated.*HF_TOKEN"):
            read()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("model", ["many", "dense"])
def test_requests_are_those_of_s3_give_or_take_two(hub, endpoint, folder, model, name):
    if model == "many":
        tensors = {key: torch.randn(2, 2) for key in list(many_shapes())[:2000]}
    else:
        tensors = {key: torch.randn([size // 32 for size in shape]) for key, shape in dense_shapes().items()}
    (save_file if name.endswith("safetensors") else torch.save)(tensors, folder / name)

    def requests(url, options):
        before = len(hub.log + endpoint.log)
        checkpoint = lazyckpt.open(url, storage_options=options)
        assert len(checkpoint) == len(tensors)
        if model == "dense":
            layers = checkpoint.select("model.layers.{4..7}.*").load()
            assert_all_same(layers, {key: tensors[key] for key in layers})
            assert len(layers) == 36
        assert checkpoint.stats.requests == len(hub.log + endpoint.log) - before
        return checkpoint.stats.requests

    for path in (name, ""):
        assert 0 <= requests(f"hf://org/model/{path}", hub.options) - requests(f"s3://models/{path}", {}) <= 2
