import json
import os
import pickle
import shutil
import threading
import tracemalloc
import zipfile

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zarr
import zstandard
from zarr import codecs

import lazyckpt
from lazyckpt._base.sizes import MIB
from lazyckpt._formats.zarr.chunks import ZarrGrid
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.local.location import LocalLocation
from tests.reference import PLAIN, assert_all_same, assert_same
from tests.samples.array_formats import zipped_folder

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore::FutureWarning")

CUBE = np.arange(7 * 9 * 5, dtype=np.float32).reshape(7, 9, 5)
V2_COMPRESSORS = [
    None,
    *(numcodecs.get_codec({"id": name}) for name in ("zstd", "blosc", "lz4", "zlib", "gzip", "bz2", "lzma")),
]
LAYOUTS = [
    *({"zarr_format": 2, "compressors": codec} for codec in V2_COMPRESSORS),
    {"zarr_format": 2, "order": "F", "filters": [numcodecs.Delta("f4"), numcodecs.Shuffle(4)]},
    {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    *({"compressors": codec} for codec in (None, codecs.GzipCodec(), codecs.BloscCodec(), codecs.Crc32cCodec())),
    {"filters": [codecs.TransposeCodec(order=(2, 0, 1))], "serializer": codecs.BytesCodec(endian="big")},
    {"shards": (6, 8, 2)},
    {"shards": {"shape": (6, 8, 4), "index_location": "start"}},
    {"shards": (6, 8, 2), "serializer": codecs.ShardingCodec(chunk_shape=(1, 2, 2)), "compressors": None},
    {"serializer": codecs.ShardingCodec(chunk_shape=(3, 2, 1)), "compressors": codecs.GzipCodec()},
    {"filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "f4", "astype": "f8"}}]},
    {"compressors": [{"name": f"numcodecs.{name}", "configuration": {}} for name in ("shuffle", "zlib", "fletcher32")]},
]


def hierarchy(path, version):
    root = zarr.create_group(path, zarr_format=version, attributes={"loss": float("inf")})
    layer = root.create_group("layer", attributes={"kind": "linear"})
    layer.create_array("weight", data=CUBE, chunks=(3, 4, 2), attributes={"unit": "V"})
    root.create_array("partly", shape=(4,), chunks=(2,), dtype="i2", fill_value=7)[:2] = 1
    root.create_array("step", data=np.array(3))
    root.create_array("empty", shape=(0, 2), dtype="f4")
    root.create_group("nothing")
    (path / "notes.txt").write_text("not a node")
    expected = {name: root[name.replace(".", "/")][...] for name in ("empty", "layer.weight", "partly", "step")}
    return {name: np.asarray(array) for name, array in expected.items()}


def edit(path, **fields):
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


@pytest.mark.parametrize("version", [2, 3])
def test_names_tree_and_metadata(tmp_path, version):
    expected = hierarchy(tmp_path, version)
    document = tmp_path / ("zarr.json" if version == 3 else ".zgroup")
    for source in (tmp_path, document, zipped_folder(tmp_path), zipped_folder(tmp_path, "top/", zipfile.ZIP_DEFLATED)):
        ck = lazyckpt.open(source)
        assert_all_same(ck.load(), expected)
        assert ck.format == "zarr" and ck.tree["nothing"] == {} and list(ck.tree["layer"]) == ["weight"]
        assert ck.metadata == {"loss": float("inf"), "/layer": {"kind": "linear"}, "/layer/weight": {"unit": "V"}}
    weight = pickle.loads(pickle.dumps(lazyckpt.open(tmp_path)["layer.weight"]))
    assert (weight.attributes, weight.stored_nbytes, weight[1].raw()) == ({"unit": "V"}, CUBE.nbytes, CUBE[1].tobytes())
    assert_all_same(lazyckpt.open(tmp_path / "layer/weight").load(), {"": CUBE})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_slices_in_every_layout(tmp_path, layout):
    zarr.create_array(tmp_path, data=CUBE, chunks=(3, 4, 2), **layout)
    tensor = lazyckpt.open(tmp_path)[""]
    for index in (..., np.s_[::-2, 1:8:3], np.s_[:, [8, 0, 8, 1], 1:], np.s_[6, 8, 4], np.s_[None, 2, ::-1]):
        assert_same(tensor[index].numpy(), CUBE[index])
    assert_same(tensor[[5, 1, 0]][..., [3, 0, 1]].T.numpy(), CUBE[[5, 1, 0]][..., [3, 0, 1]].T)


@pytest.mark.parametrize("version", [2, 3])
def test_element_types(tmp_path, version):
    root = zarr.create_group(tmp_path, zarr_format=version)
    arrays = {str(np.dtype(each)): CUBE[0].astype("i4").astype(each) for each in (*PLAIN, ">f8", "S3", "M8[s]")}
    for name, array in arrays.items():
        root.create_array(name, data=array)
    expected = {name: arrays[name].astype(arrays[name].dtype.newbyteorder("=")) for name in sorted(arrays)}
    assert_all_same(lazyckpt.open(tmp_path).load(), expected)


@pytest.mark.parametrize(("endian", "fill"), [("little", 1.5), ("big", "0x3fc0")])
def test_bfloat16_as_the_specification_has_it(tmp_path, endian, fill):
    expected = np.array([-2, 3e20, 1.5, 1.5], ml_dtypes.bfloat16)
    options = {"shape": (4,), "chunks": (2,), "dtype": "u2", "serializer": codecs.BytesCodec(endian=endian)}
    zarr.create_array(tmp_path, **options)[:2] = expected[:2].view("u2")
    edit(tmp_path / "zarr.json", data_type="bfloat16", fill_value=fill)
    assert_same(lazyckpt.open(tmp_path)[""].numpy(), expected)


@pytest.mark.parametrize("shards", [None, (4096, 4096)])
def test_a_row_costs_only_its_chunk(tmp_path, shards):
    array = np.arange(1 << 24, dtype=np.float32).reshape(4096, 4096)
    zarr.create_array(tmp_path, data=array, chunks=(64, 4096), shards=shards, compressors=None)
    ck = lazyckpt.open(tmp_path)
    assert ck.stats.bytes_read < 2000
    assert_same(ck[""][3000].numpy(), array[3000])
    assert 1e6 < ck.stats.bytes_read < 2e6
    assert_same(ck[""].numpy(), array)


def test_a_pickle_codec_never_runs_and_blocks_no_other(tmp_path):
    class Maker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    root = zarr.create_group(tmp_path / "store", zarr_format=2)
    for name in ("bad", "good"):
        root.create_array(name, data=np.arange(3), compressors=None)
    root.create_array("words", shape=(2,), dtype=str)
    edit(tmp_path / "store/bad/.zarray", compressor={"id": "pickle"})
    (tmp_path / "store/bad/0").write_bytes(pickle.dumps(Maker()))
    ck = lazyckpt.open(tmp_path / "store")
    with pytest.raises(lazyckpt.CheckpointError, match="'bad'.*does not run the codec 'pickle'"):
        ck["bad"].numpy()
    assert_same(ck["good"].numpy(), np.arange(3))
    assert isinstance(ck.tree["words"], lazyckpt.Opaque) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("codec", V2_COMPRESSORS[1:], ids=lambda codec: codec.codec_id)
def test_a_chunk_that_is_a_bomb_or_cut_short(tmp_path, codec):
    zarr.create_array(tmp_path, data=CUBE, zarr_format=2, compressors=codec)
    chunk = tmp_path / "0.0.0"
    whole = chunk.read_bytes()
    for data, cause in ((codec.encode(bytes(4 << 20)), "unpacks to more"), (whole[:-9], "chunk"), (b"", "cut short")):
        chunk.write_bytes(data)
        with pytest.raises(lazyckpt.FormatError, match=cause):
            lazyckpt.open(tmp_path)[""].numpy()


def test_zstd_frames_that_do_not_state_their_size(tmp_path):
    zarr.create_array(tmp_path, data=CUBE)
    compress = zstandard.ZstdCompressor(write_content_size=False).compress
    (tmp_path / "c/0/0/0").write_bytes(compress(CUBE.tobytes()))
    assert_same(lazyckpt.open(tmp_path)[""].numpy(), CUBE)
    (tmp_path / "c/0/0/0").write_bytes(compress(bytes(4 << 20)))
    with pytest.raises(lazyckpt.FormatError, match="unpacks to more"):
        lazyckpt.open(tmp_path)[""].numpy()


def test_huge_claims_are_listed_and_refused(tmp_path):
    zarr.create_array(tmp_path / "array", shape=(2**25, 2**25), chunks=(4, 4), dtype="f4")
    tensor = lazyckpt.open(tmp_path / "array")[""]
    assert tensor[-1, :2].numpy().tolist() == [0, 0]
    with pytest.raises(lazyckpt.LimitError, match="memory"):
        tensor.numpy()
    zarr.create_array(tmp_path / "chunk", shape=(2,), chunks=(2**28,), dtype="f4")
    with pytest.raises(lazyckpt.LimitError, match="size of a chunk"):
        lazyckpt.open(tmp_path / "chunk")[""].numpy()


@pytest.mark.parametrize("field", ["max_index_bytes", "max_tensors", "max_depth", "max_tensor_bytes", "max_file_bytes"])
def test_limits(tmp_path, field):
    hierarchy(tmp_path, 3)
    with pytest.raises(lazyckpt.LimitError, match=field):
        lazyckpt.open(tmp_path, limits=lazyckpt.Limits(**{field: 1}))


def test_a_store_that_goes_or_changes_does_not_read_as_fill_values(tmp_path):
    zarr.create_array(path := tmp_path / "store", data=CUBE)
    tensor = lazyckpt.open(path)[""]
    shutil.rmtree(path)
    with pytest.raises(lazyckpt.SourceChangedError):
        tensor.numpy()
    zarr.create_array(path, data=CUBE + 1)
    with pytest.raises(lazyckpt.SourceChangedError):
        tensor.numpy()


@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_metadata_serves_only_where_nothing_can_be_listed(tmp_path, monkeypatch, version):
    expected = hierarchy(tmp_path, version)
    zarr.consolidate_metadata(tmp_path)
    zarr.create_array(tmp_path / "zz", data=CUBE, zarr_format=version)
    assert list(lazyckpt.open(tmp_path)) == [*expected, "zz"]
    monkeypatch.setattr(LocalLocation, "listing", lambda self: None)
    assert_all_same(lazyckpt.open(tmp_path).load(), expected)


@pytest.fixture
def decoded(monkeypatch):
    """The file and offset of each chunk that is decoded."""
    seen, decode = [], ZarrGrid.decode_chunk

    def counted(self, chunk, data):
        seen.append((chunk.blob.source.name, chunk.offset))
        return decode(self, chunk, data)

    monkeypatch.setattr(ZarrGrid, "decode_chunk", counted)
    return seen


def test_a_tiled_array_is_saved_in_portions_and_each_chunk_decoded_once(tmp_path, decoded):
    values = np.random.default_rng(0).random((3000, 4000), np.float32)
    zarr.create_array(tmp_path / "tiled", data=values, chunks=(700, 700), compressors=codecs.Crc32cCodec())
    lazyckpt.save(lazyckpt.open(tmp_path / "tiled"), tmp_path / "out.npy")
    assert_same(np.load(tmp_path / "out.npy"), values)
    assert len(decoded) == len(set(decoded)) == 5 * 6


def test_slices_of_one_load_share_their_chunks_and_touch_no_others(tmp_path, decoded):
    zarr.create_array(tmp_path, data=CUBE, chunks=(3, 4, 5))
    tensor = lazyckpt.open(tmp_path)[""]
    keys = [np.s_[0], np.s_[1:3, ::-1], np.s_[[2, 0], :4]]
    for got, key in zip(lazyckpt.materialize([tensor[key] for key in keys], dtype="float64"), keys):
        assert_same(got, CUBE[key].astype("f8"))
    assert len(decoded) == len(set(decoded)) == 3


def test_neighbours_in_a_shard_share_a_request(tmp_path):
    values = np.random.default_rng(0).random((256, 4096), np.float32)
    zarr.create_array(tmp_path, data=values, chunks=(4, 4096), shards=values.shape)
    ck = lazyckpt.open(tmp_path)
    for key, ranges in ((np.s_[:], 1), (np.s_[8:100], 1), (np.s_[[0, 5, 200]], 2)):
        before = ck.stats.requests
        assert_same(ck[""][key].numpy(), values[key])
        assert ck.stats.requests - before == ranges + 2  # with the shard's index, and a look at the document


@pytest.mark.parametrize("layout", [{"chunks": (100, 500)}, {"chunks": (128, 256), "shards": (256, 512)}])
def test_an_uncompressed_chunk_lands_in_place(tmp_path, decoded, layout):
    values = np.random.default_rng(0).random((350, 500), np.float32)
    zarr.create_array(tmp_path, data=values, compressors=None, **layout)
    ck = lazyckpt.open(tmp_path)
    assert_same(ck[""].numpy(), values)
    assert_same(ck[""].T.numpy(), values.T)
    assert_same(ck.load(dtype="float16")[""], values.astype("f2"))
    assert not decoded


def test_many_arrays_are_fetched_side_by_side_by_one_pool(tmp_path, monkeypatch):
    root = zarr.create_group(tmp_path)
    for number in range(12):
        root.create_array(f"a{number:02}", data=CUBE + number)
    ck, find = lazyckpt.open(tmp_path), ZarrGrid.find
    together, before, alive = threading.Barrier(4, timeout=20), threading.active_count(), []

    def meeting(self, cells):
        together.wait()  # each array is one chunk, so this needs four arrays at once
        alive.append(threading.active_count() - before)
        return find(self, cells)

    monkeypatch.setattr(ZarrGrid, "find", meeting)
    assert_all_same(ck.load(), {f"a{number:02}": CUBE + number for number in range(12)})
    assert max(alive) <= max(os.cpu_count(), LocalFile.costs.workers)


def test_chunks_are_decoded_before_more_are_fetched(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (768, 1 << 15), np.uint8)
    zarr.create_array(tmp_path, data=values, chunks=(4, 1 << 15))
    tensor, out = lazyckpt.open(tmp_path)[""], np.empty_like(values)
    tracemalloc.start()
    try:
        lazyckpt.materialize(tensor, into=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(out, values) and peak < MIB * (1 + max(16, os.cpu_count()) // 2)


@pytest.mark.parametrize("layout", [{"chunks": (3, 4, 2)}, {"chunks": (2, 2, 5), "shards": (4, 6, 5)}])
def test_random_slices_with_absent_chunks(tmp_path, layout):
    array = zarr.create_array(tmp_path, shape=CUBE.shape, dtype="f4", fill_value=-1, **layout)
    array[1:4, :4] = CUBE[1:4, :4]
    whole, rng = lazyckpt.open(tmp_path)[""], np.random.default_rng(0)
    values = array[...]
    for _ in range(40):
        tensor, expected = whole[..., None], values[..., None]
        for axis, size in enumerate(expected.shape):
            stepped = slice(int(rng.integers(size)), None, int(rng.choice([1, 1, 2, 5, -1, -4])))
            key = (*[slice(None)] * axis, rng.integers(0, size, 4) if rng.random() < 0.4 else stepped)
            tensor, expected = tensor[key], expected[key]
        assert_same(tensor.numpy(), expected)


@pytest.mark.parametrize("codec", [numcodecs.Fletcher32(), numcodecs.CRC32()], ids=lambda codec: codec.codec_id)
@pytest.mark.parametrize("size", [1, 2, 300_001])
def test_checksums_of_chunks(tmp_path, codec, size):
    values = np.full(size, 255, np.uint8) if size < 3 else np.random.default_rng(0).integers(0, 256, size, np.uint8)
    zarr.create_array(tmp_path, data=values, chunks=(size,), zarr_format=2, compressors=codec)
    assert_same(lazyckpt.open(tmp_path)[""].numpy(), values)
    damaged = bytearray((tmp_path / "0").read_bytes())
    damaged[size // 2] ^= 1
    (tmp_path / "0").write_bytes(damaged)
    with pytest.raises(lazyckpt.FormatError, match="damaged"):
        lazyckpt.open(tmp_path)[""].numpy()


def test_a_damaged_shard(tmp_path):
    zarr.create_array(tmp_path, data=CUBE, chunks=(1, 9, 5), shards={"shape": CUBE.shape, "index_location": "start"})
    whole = (shard := tmp_path / "c/0/0/0").read_bytes()
    for data, cause in ((whole[:-1], "cut short"), (whole[:9], "cut short"), (b"\1" + whole[1:], "crc32c")):
        shard.write_bytes(data)
        with pytest.raises(lazyckpt.FormatError, match=cause):
            lazyckpt.open(tmp_path)[""].numpy()
