"""What commit 124bccd stored keeps opening. `make.py` says how the files were made."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import lazyckpt
from tests.endpoint import Endpoint
from tests.servers import aim_at

HERE = Path(__file__).parent
TENSORS = {"a": np.arange(12, dtype=np.float32).reshape(3, 4), "b": np.arange(5, dtype=np.int64)}


def assert_tensors(checkpoint, expected):
    loaded = checkpoint.load()
    assert list(loaded) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_a_manifest_opens():
    with lazyckpt.open(HERE / "model.yaml") as checkpoint:
        assert checkpoint.format == "pt-loader"
        assert_tensors(checkpoint, TENSORS)


def test_a_manifest_tells_right_values_from_wrong():
    result = lazyckpt.verify(HERE / "model.safetensors", manifest=HERE / "model.yaml")
    assert (result.ok, result.checked, result.unchecked) == (True, 2, 0)
    changed = TENSORS | {"b": TENSORS["b"] + 1}
    assert list(lazyckpt.verify(changed, manifest=HERE / "model.yaml").damaged) == ["b"]


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("{server}/models/last.pt", '{server}/models/last.pt?\n"released"\n{size}'),
        ("s3://models/last.pt", "{server} s3://models/last.pt\nreleased\n{size}"),
    ],
    ids=["http", "s3"],
)
def test_a_cache_supplies_the_bytes(url, key, tmp_path, monkeypatch):
    original = (HERE / "models" / "last.pt").read_bytes()

    def folder_of_entries(server):
        digest = hashlib.sha256(key.format(server=server, size=len(original)).encode()).hexdigest()
        return Path("cache", "lazyckpt-v1", f"{digest[:40]}-0")

    # The server has only zeros after the first byte, under the same size and ETag. True values can only be cached ones.
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "last.pt").write_bytes(original[:1].ljust(len(original), b"\0"))
    with Endpoint(tmp_path) as server:
        server.intercept = lambda exchange: exchange.serve(conditions=False, headers={"ETag": '"released"'})
        aim_at(server.url, monkeypatch)
        # A folder's name is a digest that covers the server's port. That the stored one is found proves `key` right.
        stored = HERE / folder_of_entries((HERE / "server.txt").read_text().strip())
        shutil.copytree(stored, tmp_path / folder_of_entries(server.url))
        with lazyckpt.open(url.format(server=server.url), cache=tmp_path / "cache") as checkpoint:
            assert_tensors(checkpoint.under("state_dict"), TENSORS)
        assert server.totals == (1, 1)  # to learn the version
