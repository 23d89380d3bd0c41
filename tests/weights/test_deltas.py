"""`apply_delta`, beside deltas that are written as slime and vLLM write them."""

import io
import json
import pickle

import numpy as np
import pytest
import torch
import zstandard
from safetensors.torch import load, save_file

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._engine import decode
from lazyckpt._storage.streams.decoded import Zstd
from tests.weights.deltas import (
    CHECKSUMS,
    assert_same_bits,
    bytes_of,
    change,
    same_bits,
    stepped,
    write_slime,
    write_sparse,
)

KINDS = {
    "xor": lambda *args: write_slime(*args, "xor"),
    "overwrite": lambda *args: write_slime(*args, "overwrite", "xxh3-128"),
    "sparse": write_sparse,
}


def weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "w": torch.randn(96, 50, generator=generator).bfloat16(),
        "experts": torch.randn(3, 20, 31, generator=generator),
        "codes": torch.randn(700, generator=generator).to(torch.float8_e4m3fn),
        "step": torch.tensor(7),
        "mask": torch.ones(9, dtype=torch.bool),
        "empty": torch.ones(0, 3),
        "frozen": torch.ones(5),
    }


class Run:
    """A base on disk, and the states and deltas of the steps after it."""

    def __init__(self, root, *writers, tensors=None):
        self.states, self.deltas = [tensors or weights()], []
        (root / "base").mkdir()
        save_file(self.states[0], root / "base/model.safetensors")
        for version, write in enumerate(writers, 1):
            self.states.append(stepped(self.states[-1], version, frozen=["frozen"]))
            self.deltas.append(write(root, *self.states[-2:], version))
        self.base, self.last = lazyckpt.open(root / "base"), self.states[-1]

    @property
    def view(self):
        return self.base.apply_delta(*self.deltas)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(decode, "_DECODE_ELEMENTS", 300)
    for name, size in {"patch_step": 256, "save_batch": 1024, "scan_batch": 1024}.items():
        monkeypatch.setattr(tuning, name, size)


@pytest.fixture
def unpacked(monkeypatch):
    """The length of each piece that zstd has given."""
    counts, readinto = [], Zstd.readinto
    monkeypatch.setattr(Zstd, "readinto", lambda *args: counts.append(count := readinto(*args)) or count)
    return counts


def saved_again(obj, **options):
    lazyckpt.save(obj, buffer := io.BytesIO(), format="safetensors", **options)
    return load(buffer.getvalue())


@pytest.mark.parametrize("checksum", CHECKSUMS)
@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_each_encoding_and_checksum(tmp_path, encoding, checksum):
    run = Run(tmp_path, *[lambda *args: write_slime(*args, encoding, checksum)] * 3)
    assert_same_bits(run.view.load("torch"), run.last)
    assert_same_bits(saved_again(run.view), run.last)
    wrong = lazyckpt.Checkpoint(stepped(run.states[0], 99)).apply_delta(*run.deltas)
    with pytest.raises(lazyckpt.IntegrityError, match=f"weight_v000001.*'w'.*{checksum}.*the base is not"):
        wrong["w"].torch()


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_sparse_patches(tmp_path, index_type):
    run = Run(tmp_path, *[lambda *args: write_sparse(*args, index_type)] * 3)
    assert_same_bits(run.view.load("torch"), run.last)
    assert_same_bits(saved_again(run.view), run.last)


def test_kinds_mix_and_apply_one_by_one(tmp_path):
    run = Run(tmp_path, *KINDS.values(), KINDS["xor"])
    view = run.base
    for delta, state in zip(run.deltas, run.states[1:]):
        view = view.apply_delta(lazyckpt.open(delta))
        assert_same_bits(view.load("torch"), state)
    assert_same_bits(pickle.loads(pickle.dumps(view)).load("torch"), run.last)
    assert_same_bits(dict(view.stream("torch")), run.last)
    assert_same_bits(run.base.apply_delta().load("torch"), run.states[0])


@pytest.mark.parametrize("kind", KINDS)
def test_random_slices(tmp_path, kind):
    run, random = Run(tmp_path, KINDS[kind], KINDS[kind]), np.random.default_rng(0)
    view = run.view

    def index(length, may_list):
        low, high = sorted(random.integers(0, length + 1, 2).tolist())
        choices = [slice(None), slice(low, high), slice(low, None, 7), slice(None, None, -1), slice(high, low, -2)]
        choices.append(random.integers(0, length, 5).tolist() if may_list else slice(low % length, low % length + 1))
        return choices[random.integers(len(choices))]

    for name, bits in {"w": np.uint16, "experts": np.uint32, "codes": np.uint8}.items():
        expected = bytes_of(run.last[name]).view(bits).reshape(run.last[name].shape)
        for _ in range(60):
            listed = random.integers(expected.ndim)
            key = tuple(index(length, axis == listed) for axis, length in enumerate(expected.shape))
            assert np.array_equal(view[name][key].numpy().view(bits), expected[key]), (name, key)
        assert np.array_equal(view[name].T.numpy().view(bits), expected.T)
        assert np.array_equal(view[name][None, 2].numpy().view(bits), expected[None, 2])


def whole_reads(tensor):
    doubled = lazyckpt.concatenate([tensor[48:], tensor[:48]])
    return {
        "torch": tensor.torch,
        "cast": lambda: tensor.torch(dtype=torch.float32),
        "transposed": tensor.T.torch,
        "reversed": tensor[::-1].torch,
        "halves": doubled.torch,
        "save": lambda: saved_again({"w": tensor}),
        "save cast": lambda: saved_again({"w": tensor}, dtype="float32"),
        "save transposed": lambda: saved_again({"w": tensor.T}),
        "save reshaped": lambda: saved_again({"w": tensor.reshape(50, 96)}),
        "save rows": lambda: saved_again({str(n): tensor[n] for n in range(96)}),
        "rows": lambda: [tensor[n].torch() for n in range(96)],
    }


@pytest.mark.parametrize("way", whole_reads(lazyckpt.Checkpoint(weights())["w"]))
@pytest.mark.filterwarnings("ignore:.*cannot hold")
def test_a_whole_read_is_checked_and_unpacks_once_however_it_is_cut(tmp_path, way, unpacked, monkeypatch):
    monkeypatch.setattr(tuning, "max_transposed_in_memory", 2048)
    monkeypatch.setattr(tuning, "transpose_slab", 1024)
    run = Run(tmp_path, KINDS["xor"], KINDS["xor"])
    whole_reads(run.view["w"])[way]()
    assert sum(unpacked) == 2 * run.last["w"].nbytes
    wrong = run.base.replace({"w": stepped(run.states[0], 99)["w"]}).apply_delta(*run.deltas)
    with pytest.raises(lazyckpt.IntegrityError):
        whole_reads(wrong["w"])[way]()


def test_a_transposed_base_and_a_view_on_top(tmp_path, unpacked):
    run = Run(tmp_path, KINDS["xor"])
    torch.save(run.states[0] | {"w": run.states[0]["w"].T.contiguous().T}, tmp_path / "base.pt")
    view = lazyckpt.open(tmp_path / "base.pt").apply_delta(*run.deltas)
    assert same_bits(saved_again(view.select("w"))["w"], run.last["w"])
    assert sum(unpacked) == run.last["w"].nbytes
    adapter = {"w.lora_A.weight": torch.zeros(2, 50), "w.lora_B.weight": torch.zeros(96, 2)}
    merged = view.rename({"w": "w.weight"}.get).merge_lora(adapter, config={"r": 2, "lora_alpha": 2})
    merged.load()
    assert sum(unpacked) == 2 * run.last["w"].nbytes


def test_only_what_is_read_is_fetched(tmp_path, unpacked):
    run = Run(tmp_path, KINDS["xor"])
    view = run.view
    before = view.stats.bytes_read
    assert same_bits(view["w"][:2].torch(), run.last["w"][:2])
    assert sum(unpacked) == 200
    assert view.stats.bytes_read - before < 300 + lazyckpt.open(run.deltas[0])["w"].stored_nbytes


def test_verify_finds_a_wrong_base(tmp_path):
    run = Run(tmp_path, KINDS["xor"])
    assert (result := lazyckpt.verify(run.view)) and (result.checked, result.unchecked) == (5, 2)
    torch.save(run.states[0] | {"w": run.last["w"]}, tmp_path / "wrong.pt")
    assert list(lazyckpt.verify(lazyckpt.open(tmp_path / "wrong.pt").apply_delta(*run.deltas)).damaged) == ["w"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [(0, 2), (0, 0), (1, 0), (0, 2, 1), (0, 1, 1), (1, 2), (2,)])
def test_a_step_that_is_missing_repeated_or_out_of_order(tmp_path, kind, order):
    run = Run(tmp_path, *[KINDS[kind]] * 3)
    with pytest.raises(lazyckpt.CheckpointError, match="missing|earlier patches"):
        run.base.apply_delta(*(run.deltas[n] for n in order))
    with pytest.raises(lazyckpt.CheckpointError, match="missing|earlier patches"):
        view = run.base
        for n in order:
            view = view.apply_delta(run.deltas[n]).select("*")


@pytest.mark.parametrize("kind", KINDS)
def test_a_chain_from_a_later_full_checkpoint(tmp_path, kind):
    run = Run(tmp_path, *[KINDS[kind]] * 3)
    options = {"base_version": 1} if kind == "sparse" else {}
    view = lazyckpt.Checkpoint(run.states[1]).apply_delta(*run.deltas[1:], **options)
    assert_same_bits(view.load("torch"), run.last)
    lazyckpt.save(run.states[1], f"{tmp_path}/full/weight_v000001/")
    with lazyckpt.open(tmp_path / "full/weight_v000001") as full:
        assert_same_bits(full.apply_delta(*run.deltas[1:]).load("torch"), run.last)
        with pytest.raises(lazyckpt.CheckpointError, match="is version 1"):
            full.apply_delta(*run.deltas)


def test_an_empty_delta_is_a_step(tmp_path):
    run = Run(tmp_path)
    first = write_slime(tmp_path, run.last, run.last, 1)
    assert not lazyckpt.open(first)
    assert_same_bits(run.base.apply_delta(first).load("torch"), run.last)
    with pytest.raises(lazyckpt.CheckpointError, match="repeated"):
        run.base.apply_delta(first, first)


def test_what_does_not_fit_is_named(tmp_path):
    run = Run(tmp_path, KINDS["xor"], KINDS["sparse"])
    xor, sparse = run.deltas
    with pytest.raises(lazyckpt.CheckpointError, match="the base lacks: w"):
        run.base.select(exclude="w").apply_delta(xor)
    with pytest.raises(lazyckpt.CheckpointError, match="'w'.*bfloat16.*float16"):
        run.base.replace({"w": run.last["w"].half()}).apply_delta(sparse, base_version=1)
    with pytest.raises(lazyckpt.FormatError, match="'w'.*unpacks to 9,600 bytes, and not to 19,200"):
        run.base.replace({"w": run.last["w"].float()}).apply_delta(xor)["w"][0].torch()
    with pytest.raises(lazyckpt.FormatError, match="not a delta"):
        run.base.apply_delta(tmp_path / "base")
    with pytest.raises(lazyckpt.FormatError, match="whole folder"):
        run.base.apply_delta(next(xor.glob("*.safetensors")))
    with pytest.raises(TypeError, match=r"\*deltas"):
        run.base.apply_delta(run.deltas)


@pytest.mark.parametrize(
    "field", ["delta_encoding", "compression_format", "checksum_format", "checksum_scope", "version", "base_version"]
)
def test_an_unknown_field_value(tmp_path, field):
    run = Run(tmp_path, lambda *args: write_slime(*args, **{field: "other"}))
    with pytest.raises(lazyckpt.FormatError, match=f"its {field} is 'other'"):
        _ = run.view


@pytest.mark.parametrize("states_size", [True, False])
@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
def test_a_delta_that_unpacks_beyond_its_tensor(tmp_path, encoding, states_size, unpacked):
    old = weights()
    new = stepped(old, 1, frozen=["frozen"])
    content = change(bytes_of(old["w"]), bytes_of(new["w"]), encoding)
    frame = zstandard.ZstdCompressor(1, write_content_size=states_size).compress(content + bytes(1 << 24))
    view = lazyckpt.Checkpoint(old).apply_delta(write_slime(tmp_path, old, new, 1, encoding, frames={"w": frame}))
    with pytest.raises(lazyckpt.FormatError, match="'w'.*unpacks to"):
        view["w"].torch()
    assert sum(unpacked) <= (4 if states_size else 2 * len(content))


@pytest.mark.parametrize("places", [[5, 5], [6, 5], [5, 9600], [0] * 9601])
def test_an_overwrite_with_bad_positions(tmp_path, places):
    old = weights()
    content = np.array([len(places), *places], "<u4").tobytes() + bytes(len(places))
    delta = write_slime(tmp_path, old, stepped(old, 1), 1, "overwrite", frames={"w": zstandard.compress(content)})
    with pytest.raises(lazyckpt.FormatError, match="'w': its delta"):
        lazyckpt.Checkpoint(old).apply_delta(delta)["w"].torch()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors, entries: tensors["0.indices"].__setitem__(0, -1), "negative"),
        (lambda tensors, entries: tensors["0.indices"].__setitem__(3, 0), "do not increase"),
        (lambda tensors, entries: tensors["0.indices"].__setitem__(-1, 4800), "position 4,800 of 4,800"),
        (lambda tensors, entries: tensors.update({"0.indices": tensors["0.indices"].float()}), "float32"),
        (lambda tensors, entries: entries[0].update(count=10**6), "past the end"),
        (lambda tensors, entries: entries.pop(), "does not account"),
        (lambda tensors, entries: entries.append(entries[0]), "twice"),
    ],
)
def test_a_damaged_sparse_patch(tmp_path, edit, message):
    run = Run(tmp_path, lambda *args: write_sparse(*args, edit=edit))
    with pytest.raises(lazyckpt.FormatError, match=message):
        run.view.load()


@pytest.mark.parametrize("kind", KINDS)
def test_a_delta_by_itself_lists_its_names_and_gives_no_weights(tmp_path, kind):
    (path,) = Run(tmp_path, KINDS[kind]).deltas
    assert set(lazyckpt.open(path)) == {"w", "experts", "codes", "step", "mask"}
    for source in [path, *path.glob("*.safetensors")]:
        delta = lazyckpt.open(source)
        for tensor in delta.values():
            assert tensor.stored_as == "delta" and len(tensor.raw()) == tensor.stored_nbytes
            with pytest.raises(lazyckpt.CheckpointError, match="it is a delta.*apply_delta"):
                tensor.numpy()
        with pytest.raises(lazyckpt.CheckpointError, match="it is a delta"):
            lazyckpt.convert(source, f"{tmp_path}/out/")


def test_bytes_with_checksums_of_their_own_are_no_delta(tmp_path):
    save_file({"a": torch.ones(9, dtype=torch.uint8)}, tmp_path / "a.safetensors", {"a": "0123abcd"})
    assert lazyckpt.open(tmp_path / "a.safetensors")["a"].numpy().sum() == 9


def test_the_view_keeps_the_config_and_the_other_files(tmp_path):
    run = Run(tmp_path, KINDS["xor"])
    (tmp_path / "base/config.json").write_text(json.dumps({"model_type": "toy"}))
    (tmp_path / "base/tokenizer.json").write_text("{}")
    view = lazyckpt.open(tmp_path / "base").apply_delta(*run.deltas)
    assert view.config == {"model_type": "toy"}
    lazyckpt.convert(view, tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "config.json",
        "tokenizer.json",
        "model.safetensors",
    }
    assert_same_bits(lazyckpt.open(tmp_path / "out").load("torch"), run.last)
