import hashlib
import json
import pickle
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import lazyckpt
from lazyckpt._base.tuning import tuning
from tests.reference import assert_all_same, assert_reads_as, assert_same, random_tensor
from tests.samples.other_formats import mega, mega_kv, samples, with_overlay

W = np.arange(12, dtype="f4").reshape(3, 4)
ENCODINGS = [
    {"zstd": zstd, "width": width, "chunk": chunk} for zstd in (False, True) for width in (0, 4) for chunk in (0, 1000)
]


def steps(shape, dtype="f4"):
    """Compressible, and different everywhere."""
    return np.random.default_rng(0).integers(0, 1000, shape).astype(dtype)


def opened(tmp_path, data):
    (tmp_path / "model.mega").write_bytes(data)
    return lazyckpt.open(tmp_path / "model.mega")


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_shards_from_megatensors_after_the_folder_has_moved(tmp_path, compression):
    megatensors = pytest.importorskip("megatensors")
    types = "bool int8 int16 int64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"
    tensors = {name: random_tensor((5, 7), name) for name in types.split()}
    tensors |= {"ones": torch.ones(100, 30), "scalar": torch.tensor(2.0)}
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "config.json").write_text("{}")
    save_file(tensors, tmp_path / "hf" / "model.safetensors")
    megatensors.convert_model(tmp_path / "hf", tmp_path / "old", max_shard_size=600, compression=compression)
    checkpoint = lazyckpt.open((tmp_path / "old").rename(tmp_path / "new"))
    assert set(checkpoint) == set(tensors)
    assert_all_same(checkpoint.load("torch"), {name: tensors[name] for name in checkpoint})
    assert checkpoint.metadata["format"] == "mega-sharded-index-v1"


def test_a_kv_cache_and_overlays_from_megatensors(tmp_path):
    megatensors = pytest.importorskip("megatensors")
    megatensors.write_kv_cache(
        str(tmp_path / "kv"), [{"name": "k", "data": W, "shape": [3, 4], "logical_dtype": "F32"}]
    )
    assert_reads_as(lazyckpt.open(tmp_path / "kv"), {"k": torch.from_numpy(W)})
    path = tmp_path / "model.mega"
    path.write_bytes(mega({"w": W}, {"note": "base", "kept": 1}))
    megatensors.append_footer_overlay(str(path), {"note": "first", "lost": 1})
    megatensors.append_footer_overlay(str(path), {"note": "second", "words": ["a", "b"]}, generation=2)
    assert lazyckpt.open(path).metadata == {
        "mega.tensor_info.format": "self_describing",
        "note": "second",
        "kept": 1,
        "words": ["a", "b"],
    }


@pytest.mark.parametrize("checksum", ["crc32", "sha256"])
def test_a_tree_from_tensorplay(tmp_path, checksum):
    tensorplay = pytest.importorskip("tensorplay")
    w = tensorplay.tensor(W.tolist())
    saved = {"model": {"in": w, "out": w}, "betas": (0.9, float("inf")), "odd": {"__tensor__": 1}, "l": [None, w * 2]}
    tensorplay.save(saved, str(tmp_path / "model.mega"), checksum=checksum, metadata={"note": "hello"})
    checkpoint = lazyckpt.open(tmp_path / "model.mega")
    arrays = checkpoint.load()
    assert_all_same(arrays, {"model.in": W, "model.out": W, "l.1": W * 2})
    assert arrays["model.in"] is arrays["model.out"]
    tree = checkpoint.tree
    assert (tree["betas"], tree["odd"], tree["l"][0]) == (saved["betas"], saved["odd"], None)
    assert checkpoint.metadata["note"] == "hello"
    result = lazyckpt.verify(checkpoint)
    assert (result.ok, result.checked) == (True, 3)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_encodings_read_and_slice(tmp_path, encoding):
    tensors = {"w": steps((50, 33)), "odd": steps((10, 6), "i2"), "wide": steps(7, "f8"), "none": steps((0, 3))}
    checkpoint = opened(tmp_path, mega(tensors, checksum=1, **encoding))
    assert_reads_as(checkpoint, {name: torch.from_numpy(array) for name, array in tensors.items()})
    for name in ("w", "odd"):
        for index in (np.s_[7:], np.s_[3, 1:4], np.s_[::-3, 1], np.s_[[9, 0, 4]], np.s_[2:5, ::2]):
            assert_same(checkpoint[name][index].numpy(), tensors[name][index])
    assert_same(pickle.loads(pickle.dumps(checkpoint["w"][5:])).numpy(), tensors["w"][5:])
    assert lazyckpt.verify(checkpoint).ok


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
@pytest.mark.parametrize("checksum", [1, 2])
def test_verify_names_the_damaged_tensor(encoding, checksum):
    data = bytearray(mega({"a": steps(600), "b": steps(600)}, checksum=checksum, **encoding))
    data[-20] ^= 1
    checkpoint = lazyckpt.open(data)
    assert list(lazyckpt.verify(checkpoint).damaged) == ["b"]
    if encoding["zstd"]:
        with pytest.raises(lazyckpt.IntegrityError, match="<bytes>: tensor 'b'"):
            checkpoint.load()


@pytest.mark.parametrize("width", [0, 4])
def test_a_bulk_load_decodes_once_in_bounded_memory(tmp_path, width):
    array = steps((3000, 4096))
    data = mega({"w": array}, zstd=True, width=width, checksum=1)
    checkpoint, out = opened(tmp_path, data), np.empty_like(array)
    assert_same(checkpoint["w"][0, :5].numpy(), array[0, :5])
    assert width or checkpoint.stats.bytes_read < 200_000
    checkpoint = opened(tmp_path, data)
    tracemalloc.start()
    lazyckpt.materialize(checkpoint["w"], into=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(out, array)
    assert checkpoint.stats.bytes_read < len(data) + 10_000
    assert peak < array.nbytes * 0.8
    checkpoint = opened(tmp_path, data)
    for start in range(0, 3000, 100):  # as a writer reads it
        assert np.array_equal(checkpoint["w"][start : start + 100].numpy(), array[start : start + 100])
    assert checkpoint.stats.bytes_read < len(data) * (4 if width else 1.01)


def test_slices_leave_few_decoders_behind():
    checkpoint = lazyckpt.open(mega({str(n): W + n for n in range(200)}, zstd=True))
    for n, tensor in enumerate(checkpoint.values()):
        assert_same(tensor[0].numpy(), W[0] + n)
    held = [tensor for tensor in checkpoint.values() if tensor._record.blob.source._state is not None]
    assert len(held) == tuning.max_paused_decoders
    assert_same(checkpoint["0"][1:].numpy(), W[1:])


@pytest.mark.parametrize("encoding", [{}, {"width": 4}, {"chunk": 1 << 22}], ids=str)
def test_a_row_of_a_large_tensor_costs_little(tmp_path, encoding):
    array = np.arange(1 << 24, dtype="f4").reshape(4096, 4096)
    checkpoint = opened(tmp_path, mega({"w": array}, checksum=1, **encoding))
    assert_same(checkpoint["w"][3000].numpy(), array[3000])
    assert checkpoint.stats.bytes_read < 100_000


def test_metadata_of_every_type_and_the_tables_that_move_the_payload():
    numbers = [200, -100, 60000, -30000, 2**31, -(2**31), 2**63, -(2**63), 0.25, 0.1, True]
    pairs = {letter: struct.pack(f"<I{letter}", n, numbers[n]) for n, letter in enumerate("BbHhIiQqfd?")}
    pairs |= {"mega.segment_directory.count": 2, "mega.segment_directory.format": "v1", "general.alignment": 7}
    pairs |= {"mega.moe.expert_table.count": 3, "mega.moe.expert_table.format": "v1"}
    checkpoint = lazyckpt.open(mega({"w": W}, pairs))
    assert [checkpoint.metadata[letter] for letter in "BbHhIiQqfd?"] == numbers
    assert (checkpoint.format, list(checkpoint.tree)) == ("mega", ["w"])
    assert_same(checkpoint["w"].numpy(), W)


def test_ties_devices_and_tensors_outside_the_layout():
    checkpoint = lazyckpt.open(samples()["mega"])
    assert {name: t.saved_device for name, t in checkpoint.items()} == {"a": "cuda:0", "t.0": "cuda:0", "b": "cpu"}
    assert checkpoint.tree["t"][1] == {"k": 1}
    assert (checkpoint.metadata["lists"], checkpoint.metadata["note"]) == ([[-1, 5]], "signed")


@pytest.mark.parametrize(("container", "kind"), [("list", list), ("tuple", tuple), ("tensor", lazyckpt.LazyTensor)])
@pytest.mark.parametrize("zstd", [False, True])
def test_containers_in_big_endian(container, kind, zstd):
    metadata = {"tensorplay.container": container, "tensorplay.byteorder": "big"}
    checkpoint = lazyckpt.open(mega({"0": W.astype(">f4")}, metadata, zstd=zstd))
    assert type(checkpoint.tree) is kind
    assert_same(checkpoint["0"].numpy(), W)


def test_a_kv_entry_says_what_it_is():
    tensor = lazyckpt.open(mega_kv(W))["l3.v"]
    assert_same(tensor.numpy(), W)
    assert tensor.attributes == {"layer": 3, "role": "value", "sequence": 7, "first_token": 10, "token_count": 2}


def test_a_crc_that_tensorplay_wrote_backwards():
    crc = zlib.crc32(W.tobytes())
    data = mega({"w": W}, {"tensorplay.tensor_checksums": json.dumps({"w": f"{crc:08x}"})}, checksum=1)
    result = lazyckpt.verify(lazyckpt.open(data.replace(struct.pack("<I", crc), struct.pack(">I", crc))))
    assert (result.ok, result.checked) == (True, 1)


@pytest.mark.parametrize(
    "pairs",
    [
        {"mega.hash.payload.sha256": hashlib.sha256(W.tobytes()).hexdigest()},
        {"mega.hash.payload.crc32": zlib.crc32(W.tobytes())},
        {"mega.hash.payload.crc32": hex(zlib.crc32(W.tobytes()))},
    ],
)
def test_the_hash_of_the_whole_payload(pairs):
    assert lazyckpt.verify(lazyckpt.open(with_overlay(mega({"w": W}), pairs))).ok
    assert not lazyckpt.verify(lazyckpt.open(with_overlay(mega({"w": W + 1}), pairs))).ok


def test_data_that_looks_like_a_footer():
    inner = np.frombuffer(with_overlay(mega({"w": W}), {"note": "inner"}), np.uint8)
    checkpoint = lazyckpt.open(mega({"file": inner}))
    assert "note" not in checkpoint.metadata
    assert_same(checkpoint["file"].numpy(), inner)


@pytest.mark.parametrize("claims", [{"storage": "q4_blocks"}, {"code": "F4", "shape": (95,)}])
def test_what_makes_no_array_gives_its_bytes(claims):
    tensor = lazyckpt.open(mega({"w": W}, claims=claims))["w"]
    assert tensor.raw() == W.tobytes()
    with pytest.raises(lazyckpt.CheckpointError, match=r"'w'.*raw\(\)"):
        tensor.numpy()


@pytest.mark.parametrize(
    ("shape", "error", "cause"),
    [
        ((2**50,), lazyckpt.LimitError, "memory"),
        ((2**20 + 1,), lazyckpt.FormatError, "hold less"),
        ((3,), lazyckpt.FormatError, "hold more"),
    ],
)
def test_a_stream_of_another_size_than_it_claims_is_listed_and_refused(shape, error, cause):
    tensor = lazyckpt.open(mega({"w": np.zeros(2**20, "f4")}, zstd=True, claims={"shape": shape}))["w"]
    assert tensor.shape == shape
    with pytest.raises(error, match=f"'w'.*{cause}"):
        tensor.numpy()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (mega({"v": W, "w": W}, claims={"offset": 0}), "'w'.*overlaps"),
        (mega({"w": W}, claims={"offset": 2**63}), "truncated"),
        (mega({"w": W}, claims={"shape": (2**62, 2**62)}), "'w'.*overflows"),
        (mega({"w": W}, claims={"shape": (13,)}), "'w'.*without compression"),
        (mega({"w": W}, claims={"shape": (13,)}, chunk=8), "'w'.*chunks hold 48"),
        (mega({"w": W}, claims={"code": "F33"}), "'w'.*'F33'"),
        (mega({"w": W}, width=24), "'w'.*width"),
        (mega({"w": W})[:-5], "truncated.* 5 more"),
        (mega({"w": W}, {"big": struct.pack("<IIQ", 12, 0, 2**60)}), "truncated"),
        (mega({"w": W}, {"tensorplay.layout": '{"__tensor__":"v"}'}), "lacks: 'v'"),
        (mega({"w": W}, {"tensorplay.layout": '{"__dict__":[1]}'}), "not a valid tensorplay.layout"),
        (mega({"w": W}, {"tensorplay.byteorder": "middle"}), "byteorder"),
        (with_overlay(mega({"w": W}), {"general.alignment": 8}), "only the header"),
        (with_overlay(mega({"w": W}), {"note": "a"}).replace(b"note", b"nose"), "footer.*checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_cause(data, cause):
    with pytest.raises(lazyckpt.FormatError, match=f"<bytes>: .*{cause}"):
        lazyckpt.open(data)


@pytest.mark.parametrize("max_depth", [200, None])
@pytest.mark.parametrize(
    "pairs",
    [
        {"tensorplay.layout": "[" * 50_000 + "]" * 50_000},
        {"deep": struct.pack("<I", 12) + struct.pack("<IQ", 12, 1) * 50_000 + struct.pack("<IQ", 0, 0)},
    ],
    ids=["layout", "arrays"],
)
def test_deep_nesting(pairs, max_depth):
    with pytest.raises(lazyckpt.LimitError):
        lazyckpt.open(mega({}, pairs), limits=lazyckpt.Limits(max_depth=max_depth))


@pytest.mark.parametrize("name", samples())
@pytest.mark.parametrize("field", ["max_index_bytes", "max_tensors", "max_tensor_bytes", "max_file_bytes"])
def test_limits_here_and_in_torsh(name, field):
    with pytest.raises(lazyckpt.LimitError, match=rf"<bytes>: .*Limits\({field}="):
        lazyckpt.open(samples()[name], limits=lazyckpt.Limits(**{field: 0}))
    assert lazyckpt.open(samples()[name], limits=lazyckpt.Limits(**{field: 1000})).load()


@pytest.mark.parametrize("encoding", [{"width": 4, "checksum": 1}, {"chunk": 800, "checksum": 2}, {}], ids=str)
def test_a_save_checks_shuffled_and_chunked_tensors_and_else_the_payload(tmp_path, encoding):
    tensors = {"a": steps(600), "b": steps(600)}
    of_payload = {"mega.hash.payload.sha256": hashlib.sha256(b"".join(tensors.values())).hexdigest()}
    data = bytearray(mega(tensors, {} if encoding else of_payload, **encoding))
    lazyckpt.save(lazyckpt.open(bytes(data)), tmp_path / "sound.npz")
    assert_all_same(dict(np.load(tmp_path / "sound.npz")), tensors)
    data[-20] ^= 1
    with pytest.raises(lazyckpt.IntegrityError):
        lazyckpt.save(lazyckpt.open(data), tmp_path / "damaged.npz")
