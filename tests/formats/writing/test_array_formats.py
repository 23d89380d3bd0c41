import io
import zipfile

import metatensor
import numpy as np
import pytest
import torch
import zarr
from metatensor import Labels

import lazyckpt
from tests.reference import NUMERIC, PLAIN, as_numpy, assert_all_same, assert_same, random_tensor
from tests.samples.array_formats import assert_same_object, metatensor_bytes, tensor_block, tensor_map


def arrays(dtypes):
    made = {dtype: as_numpy(random_tensor((3, 5), dtype)) for dtype in dtypes}
    return made | {"scalar": np.array(1.5), "empty": np.zeros((2, 0)), "dates": np.array([1, 2], "M8[D]")}


def test_npz_opens_with_numpy_and_maps(tmp_path):
    expected = arrays(PLAIN) | {"a/b.c": np.array(["é"]), "权重": np.ones(2, [("权", "i2"), ("xy", "f4", (2,))])}
    lazyckpt.save(expected, tmp_path / "w.npz")
    with np.load(tmp_path / "w.npz") as loaded, zipfile.ZipFile(tmp_path / "w.npz") as archive:
        assert_all_same(dict(loaded), expected)
        assert archive.testzip() is None
    for name, tensor in lazyckpt.open(tmp_path / "w.npz").items():
        array = tensor.numpy(copy=False)
        assert_same(array, expected[name])
        assert not array.size or (not array.flags.writeable and array.ctypes.data % 64 == 0)


def test_npy(tmp_path):
    wide = np.ones(2, [(f"field{n}", "u1") for n in range(4000)])
    for array in [*arrays(PLAIN).values(), np.arange(6, dtype=">i4").reshape(2, 3).T, wide]:
        lazyckpt.save(array, tmp_path / "w.npy")
        expected = array.astype(array.dtype.newbyteorder("="))
        assert_same(np.load(tmp_path / "w.npy", max_header_size=10**6), expected)
        assert_same(lazyckpt.open(tmp_path / "w.npy")[""].numpy(), expected)


@pytest.mark.parametrize(
    ("name", "obj", "cause"),
    [
        ("w.npy", {"a": np.ones(1), "b": np.ones(1)}, "one tensor"),
        ("w.npy", torch.ones(1, dtype=torch.bfloat16), "bfloat16"),
        ("w.npz", {"a": torch.ones(1, dtype=torch.bfloat16)}, "bfloat16"),
        *(
            (name, {key: np.ones(1)}, "rename")
            for name in ("w.npz", "w.zarr")
            for key in ("../a", "/a", "a/../../b", "..\\a")
        ),
        ("w.zarr", {"..": {"a": np.ones(1)}}, "rename"),
        ("w.zarr", {"zarr.json": np.ones(1)}, "rename"),
        ("w.zarr", {"a": np.ones(1), "a/b": np.ones(1)}, "same folder"),
        ("w.zarr", {"": np.ones(1), "a": np.ones(1)}, "same folder"),
        ("w.zarr", {"a": np.ones(1, [("xy", "f4", (2,))])}, "cannot hold"),
        ("w.mts", {"a": np.ones(1)}, "not a TensorMap"),
        ("w.mts", np.ones(1), "Labels"),
        ("w.mts", np.ones(1, [("a b", "i4")]), "identifier"),
        ("w.mts", {"keys": np.ones(1, [("a", "i4")]), "blocks": []}, "missing"),
        ("w.mts", {"keys": np.ones(0, [("a", "i4")]), "blocks": [], "epoch": 1}, "nothing else"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_is_refused_leaves_nothing(tmp_path, name, obj, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        lazyckpt.save(obj, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "load"),
    [
        *((lambda dtype=dtype: tensor_map(dtype=dtype), metatensor.io.load_buffer) for dtype in PLAIN),
        (lambda: tensor_map([]), metatensor.io.load_buffer),
        (tensor_block, metatensor.io.load_block_buffer),
        (lambda: tensor_block(0), metatensor.io.load_block_buffer),
        (lambda: Labels.range("n", 3), metatensor.io.load_labels_buffer),
    ],
)
def test_metatensor_reads_what_is_written(make, load):
    ck = lazyckpt.open(metatensor_bytes(make()))
    for obj in (make(), ck, ck.tree):
        lazyckpt.save(obj, buffer := io.BytesIO(), format="metatensor")
        assert_same_object(load(buffer.getvalue()), make())


def test_a_map_is_cast_and_saved_over_its_source(tmp_path):
    lazyckpt.save(tensor_map(), path := tmp_path / "map.mts")
    lazyckpt.save(lazyckpt.open(path).tree, path, dtype="float32", metadata={"unit": "nm"})
    expected = tensor_map(dtype="float32")
    expected.set_info("unit", "nm")
    assert_same_object(metatensor.load(path), expected)
    tree = lazyckpt.open(path).tree
    tree["blocks"][1]["gradients"].clear()
    with pytest.raises(ValueError, match="block 1 differs"):
        lazyckpt.save(tree, path)


def test_zarr_there_and_back(tmp_path):
    expected = arrays(NUMERIC) | {"negative zero": np.full(4, -0.0), "model.layers.0": np.ones(2)}
    expected |= {"tall": as_numpy(random_tensor((5001, 1000), "bfloat16"))}
    expected |= {"wide": as_numpy(random_tensor((2, 600_001), "float8_e4m3fn"))}
    lazyckpt.save(expected, path := tmp_path / "w.zarr")
    expected, group = dict(sorted(expected.items())), zarr.open_group(path, mode="r")
    assert_all_same({name: np.asarray(group[name][...]) for name in sorted(group)}, expected)
    assert_all_same(lazyckpt.open(path).load(), expected)
    ck = lazyckpt.open(path)
    assert_same(ck["tall"][4000].numpy(), expected["tall"][4000])
    assert ck.stats.bytes_read < 2e6


@pytest.mark.filterwarnings("ignore:Object at README")
def test_zarr_keeps_groups_and_attributes(tmp_path):
    tied = np.arange(3.0)
    metadata = {"step": 3, "/layers/0": {"kind": "linear"}, "/layers/0/w.q": {"unit": "V"}}
    lazyckpt.save(
        {"layers": [{"w.q": tied}], "head": tied}, path := tmp_path / "w.zarr", metadata=metadata, tied="drop"
    )
    (path / "README").write_text("kept")
    ck = lazyckpt.open(path)
    lazyckpt.save(ck, path, metadata=ck.metadata, dtype="float32")
    group = zarr.open_group(path, mode="r")
    assert (list(group), dict(group.attrs), dict(group["layers/0"].attrs)) == (
        ["layers"],
        {"step": 3, "lazyckpt.members": ["layers"]},
        {"kind": "linear", "lazyckpt.members": ["w.q"]},
    )
    assert_same(group["layers/0/w.q"][...], tied.astype("f4"))
    assert lazyckpt.open(path).metadata == metadata and (path / "README").read_text() == "kept"


def test_zarr_of_one_array_and_of_none(tmp_path):
    lazyckpt.save(np.arange(3), tmp_path / "w.zarr", metadata={"a": 1})
    array = zarr.open_array(tmp_path / "w.zarr", mode="r")
    assert (array[...].tolist(), dict(array.attrs)) == ([0, 1, 2], {"a": 1, "lazyckpt.all_chunks_written": True})
    lazyckpt.save({}, tmp_path / "w.zarr")
    assert [path.name for path in (tmp_path / "w.zarr").rglob("*") if path.is_file()] == ["zarr.json"]
    assert len(zarr.open_group(tmp_path / "w.zarr", mode="r")) == 0
