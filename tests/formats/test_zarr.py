import json
import pickle
import shutil
import zipfile

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zarr
import zstandard
from zarr import codecs

import lazyckpt
from lazyckpt._storage.local.files import LocalLocation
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


def test_a_tiled_array_is_decoded_in_portions_and_each_chunk_once(tmp_path, monkeypatch):
    from lazyckpt._formats.zarr.chunks import Chunks

    values = np.random.default_rng(0).random((3000, 4000), np.float32)
    zarr.create_array(tmp_path / "tiled", data=values, chunks=(700, 700), compressors=None)
    rows, decode = [], Chunks.decode
    monkeypatch.setattr(Chunks, "decode", lambda self, box, fetch: rows.append(box[0]) or decode(self, box, fetch))
    lazyckpt.save(lazyckpt.open(tmp_path / "tiled"), tmp_path / "out.npy")
    assert_same(np.load(tmp_path / "out.npy"), values)
    assert rows == [range(start, min(start + 700, 3000)) for start in range(0, 3000, 700)]
