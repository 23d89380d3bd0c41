"""`save` and `convert` check the checksums of what they read whole."""

import hashlib
import io
import itertools
import os
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._cli.main import main
from lazyckpt._index.records import Blob, Checksum, ChecksummedBlob, byte_record
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.state import OpenState
from lazyckpt._tensor.tensor import LazyTensor
from tests.reference import assert_same

FLAT = torch.randn(6000, generator=torch.Generator().manual_seed(0))
MATRIX = FLAT.view(60, 100)
LAYOUTS = {
    "plain": {"w": MATRIX},
    "transposed": {"w": MATRIX.T},
    "tied": {"w": MATRIX, "w2": MATRIX},
    "parts, last first": {"w": FLAT[4000:], "w2": FLAT[1000:4000].view(30, 100).T, "w3": FLAT[:1000]},
    "overlapping parts": {"w": FLAT[2000:], "w2": FLAT[:3000]},
    "padded parts": {"w": FLAT[:2990], "w2": FLAT[3000:5990]},
    "columns": {"w": MATRIX[:, :50], "w2": MATRIX[:, 50:]},
    "expanded": {"w": FLAT.expand(2, 6000)},
}
DAMAGED = r"tensor 'w\d?'.*damaged.*check=False.*--no-check"


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(tuning, "save_batch", 2048)
    monkeypatch.setattr(tuning, "max_transposed_in_memory", 13_000)
    monkeypatch.setattr(tuning, "transpose_slab", 3000)


def flipped(path):
    """Change the lowest bit of FLAT[2500]."""
    data = bytearray(path.read_bytes())
    data[data.index(FLAT[2500:2504].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_flipped_bit_leaves_the_destination_alone(tmp_path, saved, layout, dtype):
    source, dest = saved(LAYOUTS[layout]), tmp_path / "out" / "model.safetensors"
    lazyckpt.convert(source, dest, dtype=dtype)
    sound = dest.read_bytes()
    for name, tensor in LAYOUTS[layout].items():
        assert_same(load_file(dest)[name], tensor.half() if dtype else tensor)
    with pytest.raises(lazyckpt.IntegrityError, match=DAMAGED):
        lazyckpt.convert(flipped(source), dest, dtype=dtype, overwrite=True)
    assert dest.read_bytes() == sound
    assert os.listdir(dest.parent) == [dest.name]


@pytest.mark.parametrize("layout", ["plain", "transposed", "parts, last first"])
def test_nothing_is_read_twice(tmp_path, saved, layout):
    source = lazyckpt.open(saved(LAYOUTS[layout]).read_bytes())
    before = source.stats.bytes_read
    lazyckpt.save(source, tmp_path / "out.safetensors", dtype="float16")
    assert source.stats.bytes_read - before < 1.05 * FLAT.nbytes


def test_each_kind_of_destination(tmp_path, saved):
    source = lazyckpt.open(flipped(saved(LAYOUTS["padded parts"])))
    with ThreadPoolExecutor(1) as executor:
        for dest, options in [
            (tmp_path / "out" / "a.zarr", {}),
            (tmp_path / "out" / "a.pt", {"executor": executor}),
            (tmp_path / "out" / "a.pt", {"max_shard_size": 13_000}),
            (io.BytesIO(), {"format": "pt"}),
        ]:
            with pytest.raises(lazyckpt.IntegrityError, match=DAMAGED):
                lazyckpt.save(source, dest, **options)
    assert not list(tmp_path.glob("out/*"))


def test_the_inputs_of_defer_and_a_member_of_an_npz(tmp_path, saved):
    lazy = lazyckpt.open(flipped(saved({"w": MATRIX})))["w"]
    with pytest.raises(lazyckpt.IntegrityError, match=DAMAGED):
        lazyckpt.save({"sum": lazyckpt.defer(np.add, lazy, lazy)}, tmp_path / "out.pt")
    np.savez(tmp_path / "in.npz", w=FLAT[2500:2504].numpy())
    lazyckpt.convert(tmp_path / "in.npz", tmp_path / "sound.pt")
    with pytest.raises(lazyckpt.CheckpointError, match="damaged"):
        lazyckpt.convert(flipped(tmp_path / "in.npz"), tmp_path / "out.pt")


def test_salvage(tmp_path, saved, capsys):
    source, dest = str(flipped(saved({"w": FLAT}))), str(tmp_path / "out.safetensors")
    assert main(["convert", source, dest]) != 0
    assert "--no-check" in capsys.readouterr().err
    assert main(["convert", source, dest, "--no-check"]) == 0
    assert (load_file(dest)["w"] != FLAT).nonzero().tolist() == [[2500]]
    lazyckpt.save({"w": lazyckpt.open(source)["w"][:2000]}, dest)  # a slice has no checksum
    assert_same(load_file(dest)["w"], FLAT[:2000])


def test_a_file_that_was_saved_without_crcs(tmp_path, saved):
    torch.serialization.set_crc32_options(False)
    try:
        source = saved({"w": FLAT})
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(load_file(*lazyckpt.convert(source, tmp_path / "out.safetensors").written)["w"], FLAT)


@pytest.mark.parametrize("held", [0, 10_000])
@pytest.mark.parametrize("algorithm", ["crc32", "sha256"])
def test_runs_in_any_order(monkeypatch, algorithm, held):
    monkeypatch.setattr(tuning, "max_held_for_hashes", held)
    rng = random.Random(0)
    data = rng.randbytes(9000)
    digest = f"{zlib.crc32(data):08x}" if algorithm == "crc32" else hashlib.sha256(data).hexdigest()

    def save(content, ranges):
        source = BufferSource(b"before" + content, OpenState())
        checksum = Checksum(algorithm, digest, byte_record(Blob(source, 2, 9004), 4, 9000))
        whole = LazyTensor(byte_record(ChecksummedBlob(source, 6, 9000, (checksum,)), 0, 9000), "w")
        lazyckpt.save([whole[start:stop] for start, stop in ranges], io.BytesIO(), format="pt")

    for _ in range(10):
        cuts = [0, *sorted(rng.sample(range(1, 9000), 6)), 9000]
        ranges = [(start, stop + rng.choice([0, 0, 700])) for start, stop in itertools.pairwise(cuts)]
        rng.shuffle(ranges)
        save(data, ranges)
        damaged = bytearray(data)
        damaged[rng.randrange(9000)] ^= 4
        with pytest.raises(lazyckpt.IntegrityError, match=algorithm):
            save(bytes(damaged), ranges)
