"""`save(base=)` and `convert(base=, deltas=)`, beside a reader that works as slime's engines do."""

import io
import json
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._cli.main import main
from tests.weights.deltas import INDEX, apply_as_an_engine, assert_same_bits, stepped, write_sparse
from tests.weights.test_deltas import small_pieces, weights  # noqa: F401


@pytest.fixture
def old(tmp_path):
    lazyckpt.save(tensors := weights(), f"{tmp_path}/base/")
    (tmp_path / "base/config.json").write_text('{"model_type": "toy"}')
    return tensors


@pytest.fixture
def new(old):
    return stepped(old, 1, frozen=["frozen"])


def index_of(folder):
    return json.loads((folder / INDEX).read_text())


def versions(folder):
    return tuple(int(index_of(folder)["metadata"][field]) for field in ("base_version", "version"))


@pytest.mark.parametrize("shard_size", [None, 100])
@pytest.mark.parametrize("kind", ["path", "checkpoint", "dict"])
def test_an_engine_takes_it(tmp_path, old, new, kind, shard_size):
    base = {"path": tmp_path / "base", "checkpoint": lazyckpt.open(tmp_path / "base"), "dict": old}[kind]
    folder = tmp_path / "run/weight_v000001"
    assert lazyckpt.save(new, f"{folder}/", base=base, max_shard_size=shard_size) == [str(folder)]
    index = index_of(folder)
    assert index["metadata"] == {
        "version": "000001",
        "base_version": "000000",
        "delta_encoding": "xor",
        "compression_format": "zstd",
        "checksum_format": "adler32",
    }
    assert index["weight_map"].keys() == new.keys() - {"frozen", "empty"}
    assert {path.name for path in folder.iterdir()} == {INDEX, *index["weight_map"].values()}
    assert index["weight_map"]["w"] == f"model-00000-of-0000{4 if shard_size else 1}.safetensors"
    assert_same_bits(apply_as_an_engine(old, folder), new)
    assert_same_bits(lazyckpt.open(tmp_path / "base").apply_delta(folder).load("torch"), new)


@pytest.mark.parametrize("place", [0, 127, 128, 700, 4799])
def test_one_bit_counts_wherever_it_is_and_an_equal_nan_does_not(tmp_path, place):
    old = {"zeros": torch.zeros(4800, dtype=torch.bfloat16), "nan": torch.full((3,), torch.nan)}
    new = {name: tensor.clone() for name, tensor in old.items()}
    new["zeros"][place] = -0.0
    lazyckpt.save(new, tmp_path / "delta", base=old)
    assert list(lazyckpt.open(tmp_path / "delta")) == ["zeros"]
    assert_same_bits(apply_as_an_engine(old, tmp_path / "delta"), new)


def test_a_chain_whose_base_is_a_view_numbers_itself(tmp_path, old):
    view, state = lazyckpt.open(tmp_path / "base"), old
    for name, expected in {"first": (0, 1), "step-100": (1, 2), "weight_v000007": (2, 7)}.items():
        state = stepped(state, expected[1])
        lazyckpt.save(state, tmp_path / name, base=view)
        assert versions(tmp_path / name) == expected
        view = view.apply_delta(tmp_path / name)
    assert_same_bits(view.load("torch"), state)
    lazyckpt.save(view, tmp_path / "same", base=view)
    assert (versions(tmp_path / "same"), index_of(tmp_path / "same")["weight_map"]) == ((7, 8), {})
    with pytest.raises(ValueError, match="does not come after"):
        lazyckpt.save(state, tmp_path / "weight_v000007", base=view)


@pytest.mark.parametrize(
    ("name", "metadata", "expected"),
    [
        ("weight_v000012", None, (11, 12)),
        ("delta-3", None, (2, 3)),
        ("step-200", {"base_version": 100, "version": "200"}, (100, 200)),
        ("delta", {"base_version": 4}, (4, 5)),
    ],
)
def test_versions_where_the_base_has_none(tmp_path, old, new, name, metadata, expected):
    lazyckpt.save(new, tmp_path / name, base=old, metadata=metadata)
    assert versions(tmp_path / name) == expected


def test_casts_transposes_and_nesting(tmp_path):
    old = {"a.w": torch.randn(70, 30).bfloat16()}
    master = torch.randn(30, 70).T
    lazyckpt.save({"a": {"w": master}}, tmp_path / "delta", base=old, dtype="bfloat16")
    assert_same_bits(apply_as_an_engine(old, tmp_path / "delta"), {"a.w": master.bfloat16()})


def test_tied_names_follow_the_base(tmp_path):
    before, after = torch.zeros(5), torch.ones(5)
    tied, both = {"head": after, "embed": after}, {"head": before, "embed": before.clone()}
    cases = [({"embed": before}, "copy", ["embed"]), (both, "copy", ["head", "embed"]), (both, "drop", ["head"])]
    for base, option, names in cases:
        lazyckpt.save(tied, tmp_path / "delta", base=base, tied=option)
        assert list(lazyckpt.open(tmp_path / "delta")) == names


def test_refusals_write_nothing(tmp_path, old, new):
    dest, model = tmp_path / "delta", torch.nn.Linear(2, 2)
    cases = {
        "the base lacks extra": (new | {"extra": torch.ones(1)}, dest, {}),
        "only the base has frozen": ({name: new[name] for name in new if name != "frozen"}, dest, {}),
        r"'w' is bfloat16 \(50, 96\), and bfloat16 \(96, 50\)": (new | {"w": new["w"].T}, dest, {}),
        "'w' is float16": (new | {"w": new["w"].view(torch.float16)}, dest, {}),
        "folder of its own": (new, tmp_path / "delta.safetensors", {}),
        "path or a URL": (new, io.BytesIO(), {}),
        "cannot be pt": (new, dest, {"format": "pt"}),
        "manifest": (new, dest, {"manifest": True}),
        "no other": (new, dest, {"metadata": {"delta_encoding": "overwrite"}}),
        "shares all its memory": (model.state_dict(), dest, {"base": model.state_dict()}),
    }
    for message, (obj, where, options) in cases.items():
        for save in (lazyckpt.save, lazyckpt.save_async):
            with pytest.raises(ValueError, match=message):
                save(obj, where, **{"base": old} | options)
    with pytest.raises(FileExistsError, match="not a checkpoint of this format"):
        lazyckpt.save(new, tmp_path / "base", base=tmp_path / "base")
    assert [path.name for path in tmp_path.iterdir()] == ["base"]
    assert_same_bits(lazyckpt.open(tmp_path / "base").load("torch"), old)


def test_replacing_a_delta_leaves_none_of_its_files(tmp_path, old, new):
    lazyckpt.save(stepped(old, 5), tmp_path / "delta", base=old, max_shard_size=100)
    with pytest.raises(FileExistsError):
        lazyckpt.save(new, tmp_path / "delta", base=old, overwrite=False)
    lazyckpt.save(new, tmp_path / "delta", base=old)
    assert_same_bits(apply_as_an_engine(old, tmp_path / "delta"), new)


def test_a_base_that_fails_its_checksums_gives_no_delta(tmp_path, old, new):
    lazyckpt.save(new, tmp_path / "first", base=old)
    wrong = lazyckpt.Checkpoint(stepped(old, 9)).apply_delta(tmp_path / "first")
    with pytest.raises(lazyckpt.IntegrityError):
        lazyckpt.save(stepped(new, 2), tmp_path / "second", base=wrong)
    assert {path.name for path in tmp_path.iterdir()} == {"base", "first"}


@pytest.mark.parametrize("kind", ["path", "checkpoint", "dict"])
def test_save_async_keeps_both_sides_as_they_were(tmp_path, old, new, kind):
    live, previous = ({name: tensor.clone() for name, tensor in each.items()} for each in (new, old))
    with lazyckpt.open(tmp_path / "base") as opened:
        base = {"path": tmp_path / "base", "checkpoint": opened, "dict": previous}[kind]
        future = lazyckpt.save_async(live, tmp_path / "delta", base=base)
    for tensor in (*live.values(), *previous.values()):
        tensor.zero_()
    future.result()
    assert_same_bits(apply_as_an_engine(old, tmp_path / "delta"), new)


@pytest.mark.slow
def test_an_executor_writes_it(tmp_path, old, new):
    lazyckpt.save(new, tmp_path / "first", base=old)
    view = lazyckpt.open(tmp_path / "base").apply_delta(tmp_path / "first")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        lazyckpt.save(lazyckpt.open(tmp_path / "base"), tmp_path / "back", base=view, executor=pool)
    assert_same_bits(apply_as_an_engine(new, tmp_path / "back"), old)


def test_convert_writes_and_applies(tmp_path, old, new):
    torch.save({"state_dict": new, "epoch": 3}, tmp_path / "new.ckpt")
    options = {"under": "state_dict", "base": tmp_path / "base"}
    assert lazyckpt.convert(tmp_path / "new.ckpt", tmp_path / "delta", dry_run=True, **options).sizes
    assert not (tmp_path / "delta").exists()
    lazyckpt.convert(tmp_path / "new.ckpt", tmp_path / "delta", **options)
    lazyckpt.convert(tmp_path / "base", tmp_path / "out", deltas=tmp_path / "delta")
    assert_same_bits(lazyckpt.open(tmp_path / "out").load("torch"), new)
    assert lazyckpt.open(tmp_path / "out").config == {"model_type": "toy"}
    torch.save({"model": old}, tmp_path / "old.ckpt")
    lazyckpt.convert(tmp_path / "old.ckpt", tmp_path / "part.pt", under="model", deltas=[tmp_path / "delta"], drop="w")
    assert_same_bits(torch.load(tmp_path / "part.pt"), {name: new[name] for name in new if name != "w"})


def test_the_command(tmp_path, old, new, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    last = stepped(new, 2)
    lazyckpt.save(new, "new/")
    (tmp_path / "new/config.json").write_text("{}")
    patch = write_sparse(tmp_path, new, last, 2).name
    assert main(["convert", "new", "weight_v000001", "--base", "base"]) == 0
    assert not (tmp_path / "weight_v000001/config.json").exists()
    assert main(["convert", "base", "a", "--delta", "weight_v000001", "--delta", patch]) == 0
    assert main(["convert", "new", "b", "--delta", patch]) != 0
    assert main(["convert", "new", "b", "--delta", patch, "--base-version", "1"]) == 0
    for folder in "ab":
        assert_same_bits(lazyckpt.open(folder).load("torch"), last)
    capsys.readouterr()
    assert main(["ls", "weight_v000001"]) == 0
    assert "delta" in capsys.readouterr().out


@pytest.mark.slow
def test_a_large_tensor_takes_little_memory_either_way(tmp_path, monkeypatch):
    """All buffers come from numpy here, so that tracemalloc sees them."""
    for name, size in {"patch_step": 1 << 16, "save_batch": 1 << 18, "save_read_ahead": 1 << 20}.items():
        monkeypatch.setattr(tuning, name, size)
    monkeypatch.setattr("lazyckpt._storage.pages._libc", lambda: None)
    old = {"w": torch.zeros(1 << 23)}
    lazyckpt.save(old, tmp_path / "old.safetensors")
    lazyckpt.save(stepped(old, 1, 0.001), tmp_path / "new.safetensors")
    tracemalloc.start()
    try:
        lazyckpt.convert(tmp_path / "new.safetensors", tmp_path / "delta", base=tmp_path / "old.safetensors")
        lazyckpt.convert(tmp_path / "old.safetensors", tmp_path / "again.safetensors", deltas=[tmp_path / "delta"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < old["w"].nbytes // 4
    assert (tmp_path / "again.safetensors").read_bytes() == (tmp_path / "new.safetensors").read_bytes()
