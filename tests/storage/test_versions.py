"""Shards where nothing can be listed, the Hub's digests, and who may read the cache."""

import hashlib
import os
from urllib.parse import quote

import numpy as np
import pytest
from huggingface_hub import constants

import lazyckpt

INDEX = "model.safetensors.index.json"


def save(folder, value):
    lazyckpt.save({f"w{n}": np.full(100, value) for n in range(3)}, f"{folder}/", max_shard_size=800)


def values(checkpoint):
    return {int(array[0]) for array in checkpoint.load("numpy").values()}


def forbid_listing(exchange):
    if "list-type" in exchange.query or not (exchange.server.root / exchange.key).is_file():
        exchange.fail(403, "AccessDenied")


@pytest.mark.parametrize("kind", ["web", "s3"])
def test_shards_are_pinned_when_their_index_opens(endpoint, folder, kind):
    save(folder, 1)
    if kind == "s3":
        endpoint.intercept = forbid_listing
    url = f"s3://models/{INDEX}" if kind == "s3" else f"{endpoint.url}/models/{INDEX}"
    checkpoint = lazyckpt.open(url)
    assert checkpoint["w0"].numpy()[0] == 1
    save(folder, 2)
    with pytest.raises(lazyckpt.SourceChangedError):
        checkpoint["w1"].numpy()
    (folder / "model-00003-of-00003.safetensors").unlink()
    checkpoint = lazyckpt.open(url)
    assert checkpoint["w1"].numpy()[0] == 2
    save(folder, 3)
    with pytest.raises(PermissionError if kind == "s3" else FileNotFoundError):
        checkpoint["w2"].numpy()


@pytest.mark.parametrize("moment", range(9))
def test_a_save_during_the_opening_mixes_no_versions(endpoint, folder, moment):
    """The index has the same ETag afterwards, as it has on S3."""
    save(folder, 1)
    save(new := folder.parent / "new", 2)
    numbers = iter(range(1000))

    def serve(exchange):
        is_new = next(numbers) > moment and not exchange.key.endswith(INDEX)
        exchange.serve(exchange.key.replace("models", new.name, 1) if is_new else exchange.key)

    endpoint.intercept = serve
    try:
        assert values(lazyckpt.open(f"{endpoint.url}/models/{INDEX}")) in ({1}, {2})
    except lazyckpt.SourceChangedError:
        assert moment > 0


@pytest.fixture
def published(hub, folder, tmp_path, monkeypatch):
    """A file of the Hub, and its SHA-256."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    lazyckpt.save({"w": np.ones(100)}, path := folder / "model.safetensors")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()

    def answer(exchange):
        if "/resolve/" not in exchange.key:
            return hub.repository(exchange)
        target = f"{hub.repository.files.url}/{quote(exchange.key.partition('/resolve/')[2])}"
        exchange.reply(302, "", {"Location": target, "X-Linked-Etag": f'"{digest}"'})

    hub.intercept = answer
    return path, digest


@pytest.mark.parametrize("place", ["hub", "cache", "copy", "snapshot", "blob"])
def test_verify_checks_the_sha256_of_the_hub(hub, published, tmp_path, place):
    path, digest = published
    repository = tmp_path / "hub" / "models--org--model"
    link, blob = repository / "snapshots" / "models" / path.name, repository / "blobs" / digest
    if place != "hub":
        link.parent.mkdir(parents=True)
        blob.parent.mkdir()
        data, path = path.read_bytes(), link if place == "copy" else blob
        path.write_bytes(data)
        if place != "copy":
            link.symlink_to(f"../../blobs/{digest}")
    source = {"snapshot": link.parent, "blob": blob}.get(place, "hf://org/model")
    result = lazyckpt.verify(lazyckpt.open(source, storage_options=hub.options))
    assert result.ok and (result.checked, result.unchecked) == (1, 0)
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    result = lazyckpt.verify(lazyckpt.open(source, storage_options=hub.options))
    assert not result.ok and f"the Hub says {digest}" in result.problems[0]


def test_only_its_owner_can_read_an_entry_of_the_cache(endpoint, folder, tmp_path):
    save(folder, 1)
    before = os.umask(0o022)
    try:
        assert values(lazyckpt.open("s3://models/", cache=tmp_path / "cache")) == {1}
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "cache").rglob("*") if path.is_file()} == {0o600}
