import fractions
import io
import os
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lazyckpt
from tests.reference import assert_all_same
from tests.servers import KEY, SECRET

STATE = {"model.a": torch.arange(16.0).reshape(4, 4), "model.b": torch.ones(4), "head": torch.full((2,), 1e9)}


@pytest.fixture
def source(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saved({"epoch": 3, "state_dict": STATE, "ratio": fractions.Fraction(1, 2)})


@pytest.mark.parametrize(
    "given",
    [str, lambda path: path, lambda path: [path], lambda path: io.BytesIO(path.read_bytes()), lazyckpt.open],
    ids=["text", "path", "list", "file", "checkpoint"],
)
def test_any_source(source, tmp_path, given):
    result = lazyckpt.convert(given(source), tmp_path / "out.safetensors", under="state_dict")
    assert vars(result) == {
        "format": "safetensors",
        "written": [str(tmp_path / "out.safetensors")],
        "left_out": {},
        "warnings": [],
    }
    assert_all_same(dict(sorted(load_file("out.safetensors").items())), dict(sorted(STATE.items())))


def test_an_open_checkpoint_keeps_its_tree_and_stays_open(source):
    with lazyckpt.open(source) as checkpoint:
        assert lazyckpt.convert(checkpoint, "out.pt").left_out == {"ratio": "fractions.Fraction"}
        assert torch.load("out.pt")["epoch"] == 3
        lazyckpt.convert(lazyckpt.Checkpoint({"x": checkpoint["state_dict.head"]}), "one.pt")
        assert_all_same(torch.load("one.pt"), {"x": STATE["head"]})
        with pytest.raises(ValueError, match="already open"):
            lazyckpt.convert(checkpoint, "other.pt", cache="cache")


@pytest.mark.parametrize(
    "options",
    [
        {"select": "*.a", "rename": {r"^model\.": "net."}},
        {"select": re.compile("a$"), "rename": [("model", "x"), (re.compile("^x"), "net")]},
        {"select": ["model.*"], "exclude": "*.b", "rename": lambda name: name.replace("model", "net")},
    ],
)
def test_choosing_and_renaming(source, options):
    lazyckpt.convert(source, "out.pt", under="state_dict", **options)
    assert_all_same(torch.load("out.pt"), {"net.a": STATE["model.a"]})


def test_warnings_are_issued_and_listed(source):
    with pytest.warns(UserWarning, match="state_dict.head") as issued:
        result = lazyckpt.convert(source, "out.safetensors", dtype="float16")
    assert result.warnings == [str(warning.message) for warning in issued]
    assert issued[0].filename == __file__
    assert result.left_out == {"epoch": "int", "ratio": "fractions.Fraction"}


def test_threads_keep_their_warnings_apart(source):
    def run(number):
        return lazyckpt.convert(source, f"{number}.pt", rename={f"absent{number}": ""}).warnings

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == [[f"--rename absent{number} matches no name"] for number in range(8)]


def test_overwriting_must_be_asked_for(source):
    lazyckpt.convert(source, "out.pt", select="*.head")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        lazyckpt.convert(source, "out.pt")
    assert list(torch.load("out.pt")) == ["state_dict.head"]
    lazyckpt.convert(source, "out.pt", overwrite=True)
    assert list(torch.load("out.pt")) == ["epoch", "state_dict"]


def test_a_folder_to_shards_with_metadata_and_config(source, tmp_path):
    (folder := tmp_path / "model").mkdir()
    save_file(STATE, folder / "model.safetensors", dict.fromkeys("abcdef", "1"))
    (folder / "config.json").write_text("{}")
    with ThreadPoolExecutor(2) as pool:
        result = lazyckpt.convert(folder, "out", max_shard_size=80, metadata={"a": "2"}, executor=pool)
    assert sorted(result.written) == [f"out/{name}" for name in sorted(os.listdir("out"))]
    assert "out/config.json" in result.written
    metadata = safe_open("out/model-00001-of-00002.safetensors", "pt").metadata()
    assert (metadata["a"], metadata["f"]) == ("2", "1")
    assert lazyckpt.convert(folder, "out.npz").left_out == {"the metadata": "a, b, c, d, e, ..."}


def test_storage_options_serve_the_destination_unless_it_has_its_own(source, s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    right = {"key": KEY, "secret": SECRET, "endpoint_url": s3.endpoint}
    lazyckpt.convert(source, f"{s3.url}/a.pt", storage_options=right)
    lazyckpt.convert(f"{s3.url}/a.pt", f"{s3.url}/b.pt", storage_options=right)
    lazyckpt.convert(source, f"{s3.url}/c.pt", storage_options=right | {"secret": "wrong"}, dest_options=right)
    for name in ("b.pt", "c.pt"):
        assert not lazyckpt.diff(source, lazyckpt.open(f"{s3.url}/{name}", storage_options=right))
