import pickle
import struct
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import lazyckpt
from lazyckpt._formats.gguf import types as gguf_types
from tests.reference import assert_all_same, assert_same
from tests.samples.array_formats import write_gguf

CUBE = np.arange(24).reshape(2, 3, 4)
PLAIN = {name: CUBE.astype(name) for name in ("float16", "float32", "float64", "int8", "int16", "int32", "int64")}
DECODABLE = [kind for kind in gguf.quants._type_traits if kind != Kind.BF16]


def random_blocks(kind, shape):
    size = gguf.quant_shape_to_byte_shape(shape, kind)
    return np.random.default_rng(kind).integers(0, 256, size, np.uint8)


def dequantized(data, kind):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, kind)


def assert_equal(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_plain_types_and_metadata(tmp_path, order):
    def describe(writer):
        writer.add_custom_alignment(256)
        for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
            getattr(writer, f"add_{kind}")(kind, 100)
        writer.add_bool("flag", True)
        writer.add_array("tokens", [f"é{n}" for n in range(20_000)])
        writer.add_array("scores", [0.5, -2.0])

    path = write_gguf(tmp_path / "model", PLAIN, describe, endianess=order)
    ck, fields = lazyckpt.open(path), gguf.GGUFReader(path).fields
    assert (ck.format, list(ck.tree)) == ("gguf", list(PLAIN))
    assert ck.metadata == {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
    assert ck.stats.requests < 10
    assert_all_same(ck.load(), PLAIN)


def test_bfloat16_nested_arrays_and_tokens_that_are_not_text(tmp_path):
    def describe(writer):
        writer.add_array("grid", [[1, 2], [3]])
        writer.add_array("tokens", ["a", b"\xff"])

    stored = gguf.quantize(PLAIN["float32"], Kind.BF16)
    ck = lazyckpt.open(write_gguf(tmp_path / "model", {"w": (stored, Kind.BF16)}, describe))
    assert_same(ck["w"].numpy(), CUBE.astype(ml_dtypes.bfloat16))
    assert (ck.metadata["grid"], ck.metadata["tokens"]) == ([[1, 2], [3]], ["a", b"\xff"])


@pytest.mark.parametrize("kind", DECODABLE, ids=lambda kind: kind.name)
def test_quantized_types(tmp_path, kind):
    data = random_blocks(kind, (2, 3, 768))
    tensor = pickle.loads(pickle.dumps(lazyckpt.open(write_gguf(tmp_path / "model", {"w": (data, kind)}))["w"]))
    assert (tensor.stored_as, tensor.stored_nbytes, tensor.raw()) == (kind.name, data.nbytes, data.tobytes())
    expected = dequantized(data, kind)
    for index in (..., np.s_[1, 1:, 250:530], np.s_[:, ::-2, ::-7], np.s_[..., [700, 3, 3]], np.s_[0, 0, 767]):
        assert_equal(tensor[index].numpy(), np.asarray(expected[index]))
    assert_equal(tensor.T.torch().numpy(), expected.T)


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q8_0, Kind.Q4_K, Kind.Q6_K, Kind.MXFP4, Kind.NVFP4])
def test_quantized_types_made_big_endian(tmp_path, monkeypatch, kind):
    from gguf.scripts import gguf_convert_endian

    data = random_blocks(kind, (2, 512))
    path = write_gguf(tmp_path / "model", {"w": (data, kind)})
    monkeypatch.setattr("builtins.input", lambda _: "YES")
    options = type("Options", (), {"order": "big", "dry_run": False})
    gguf_convert_endian.convert_byteorder(gguf.GGUFReader(path, "r+"), options)
    assert path.read_bytes()[4:8] == b"\0\0\0\3"
    assert_equal(lazyckpt.open(path)["w"].numpy(), dequantized(data, kind))


def test_a_type_that_cannot_be_decoded_blocks_only_itself(tmp_path):
    data = random_blocks(Kind.Q8_K, (8, 256))
    tensors = {"new": np.arange(8, dtype=np.int32), "known": (data, Kind.Q8_K), "w": PLAIN["float32"]}
    file = write_gguf(tmp_path / "model", tensors).read_bytes()
    ck = lazyckpt.open(file.replace(b"new" + struct.pack("<IQI", 1, 8, 26), b"new" + struct.pack("<IQI", 1, 8, 99)))
    assert_same(ck["w"].numpy(), PLAIN["float32"])
    assert (ck["new"].raw(), ck["known"].raw()) == (tensors["new"].tobytes(), data.tobytes())
    for name, kind in (("new", "ggml type 99"), ("known", "Q8_K")):
        with pytest.raises(lazyckpt.CheckpointError, match=f"{name}.*cannot decode {kind}"):
            ck[name].numpy()


def test_only_the_arithmetic_needs_the_package(tmp_path, monkeypatch):
    data = random_blocks(Kind.Q4_0, (2, 32))
    path = write_gguf(tmp_path / "model", {"w": (data, Kind.Q4_0)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    gguf_types._arithmetic.cache_clear()
    tensor = lazyckpt.open(path)["w"]
    assert tensor.raw() == data.tobytes()
    with pytest.raises(ModuleNotFoundError, match=r"lazyckpt\[gguf\]"):
        tensor.numpy()


def test_a_row_costs_little(tmp_path):
    plain, data = np.arange(1 << 24, dtype=np.float32).reshape(4096, 4096), random_blocks(Kind.Q8_0, (4096, 4096))
    ck = lazyckpt.open(write_gguf(tmp_path / "model", {"plain": plain, "quantized": (data, Kind.Q8_0)}))
    assert_same(ck["plain"][3000].numpy(), plain[3000])
    assert_equal(ck["quantized"][3000].numpy(), dequantized(data[3000], Kind.Q8_0))
    assert ck.stats.bytes_read < 2e5


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_files(tmp_path, small_first_shard):
    write_gguf(tmp_path / "model.gguf", PLAIN, split_max_tensors=3, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.iterdir())
    for source in (parts[0], parts[-1], tmp_path, parts):
        ck = lazyckpt.open(source)
        assert_all_same(ck.load(), PLAIN)
        assert ck.metadata["general.architecture"] == "llama"
    assert list(lazyckpt.open([parts[-1]])) == ["int64"]
    with pytest.raises(lazyckpt.LimitError):
        lazyckpt.open(parts[0], limits=lazyckpt.Limits(max_tensors=6))
    with pytest.raises(lazyckpt.FormatError, match="pass a list"):
        lazyckpt.open(parts[0].read_bytes())
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(lazyckpt.FormatError, match="not the parts of one model"):
        lazyckpt.open(parts[0])
    parts[1].unlink()
    with pytest.raises(FileNotFoundError, match=parts[1].name):
        lazyckpt.open(parts[0])


def test_hostile_headers():
    def pair(value):
        return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value + bytes(20)

    for data in (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), pair(struct.pack("<IIQ", 9, 8, 2**60))):
        with pytest.raises(lazyckpt.FormatError, match="truncated"):
            lazyckpt.open(data)
    for limits in (lazyckpt.Limits(), lazyckpt.Limits(max_depth=None)):
        with pytest.raises(lazyckpt.LimitError, match="nest"):
            lazyckpt.open(pair(struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000), limits=limits)


def test_many_quantized_tensors_share_a_request(tmp_path):
    stored = {f"w{n}": np.roll(random_blocks(Kind.Q4_0, (8, 64)), n) for n in range(100)}
    ck = lazyckpt.open(write_gguf(tmp_path / "model", {name: (data, Kind.Q4_0) for name, data in stored.items()}))
    before, loaded = ck.stats.requests, ck.load()
    assert ck.stats.requests - before == 1
    for name, data in stored.items():
        assert_equal(loaded[name], dequantized(data, Kind.Q4_0))


def test_the_true_shapes_that_comfyui_notes(tmp_path):
    plain, blocks = np.arange(512, dtype="f4").reshape(2, 256), random_blocks(Kind.Q8_0, (2, 256))

    def written(shape):
        def describe(writer):
            writer.add_tensor("blocks", blocks, raw_dtype=Kind.Q8_0)
            for name in ("plain", "blocks"):
                writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)

        return write_gguf(tmp_path / f"{len(shape)}.gguf", {"plain": plain}, describe)

    ck, expected = lazyckpt.open(written([8, 16, 2, 2])), dequantized(blocks, Kind.Q8_0).reshape(8, 16, 2, 2)
    assert_equal(ck["plain"].numpy(), plain.reshape(8, 16, 2, 2))
    assert_equal(ck["blocks"].numpy(), expected)
    assert_equal(ck["blocks"][3:6, ::5, 1].numpy(), expected[3:6, ::5, 1])
    assert (ck["blocks"].stored_as, ck["blocks"].stored_nbytes) == ("Q8_0", blocks.nbytes)
    assert ck["blocks"].raw() == blocks.tobytes()
    for misfit in ([8, 16], [-2, -256], ["wide"], [2.0, 256.0]):
        path = written(misfit)
        assert_equal(lazyckpt.open(path)["plain"].numpy(), plain)
        assert sum("orig_shape" in problem for problem in lazyckpt.verify(path).problems) == 2
