import io
import re
import zipfile

import metatensor
import numpy as np
import pytest
from metatensor import Labels, TensorMap

import lazyckpt
from tests.reference import assert_all_same, assert_same
from tests.samples.array_formats import (
    assert_same_object,
    metatensor_bytes,
    npy_bytes,
    npz_bytes,
    tensor_block,
    tensor_map,
    zip_bytes,
)


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("dtype", ["float64", "float16", "uint8", "bool", "complex64"])
def test_names_values_tree_and_metadata(dtype):
    expected = tensor_map(dtype=dtype)
    data = metatensor_bytes(expected)
    ck = lazyckpt.open(data)
    assert (ck.format, ck.metadata, ck.tree["info"]) == ("metatensor", {"unit": "Å"}, {"unit": "Å"})
    assert_all_same(ck.load(), {name: array for name, array in np.load(io.BytesIO(data)).items() if "." not in name})
    block, reference = ck.tree["blocks"][2], expected.block(2)
    assert ck.tree["keys"].numpy()["z"].tolist() == expected.keys["z"].tolist()
    assert block["components"][0].dtype.names == ("xyz",)
    nested = block["gradients"]["cell size"]["gradients"]["values"]
    assert_same(nested["values"].numpy(), reference.gradient("cell size").gradient("values").values)
    assert nested["properties"] is block["properties"]


@pytest.mark.parametrize(
    "make",
    [tensor_map, tensor_block, lambda: tensor_map([]), lambda: tensor_block(0), lambda: Labels.range("n", 3)],
)
def test_load_gives_the_real_thing(tmp_path, make):
    metatensor.save(tmp_path / "native.mts", make())
    assert_same_object(lazyckpt.metatensor.load(tmp_path / "native.mts"), make())
    assert_same_object(lazyckpt.metatensor.load(metatensor_bytes(make())), make())


def test_keys_select_blocks():
    whole = tensor_map()
    data = metatensor_bytes(whole)
    for keys, rows in [
        ({"l": 0}, [0, 1]),
        ({"z": [8, 1, 5]}, [0, 2, 3]),
        ({"l": range(2), "z": {1}}, [0, 2]),
        ({"l": 9}, []),
    ]:
        expected = TensorMap(Labels(["l", "z"], whole.keys.values[rows]), [whole.block(row).copy() for row in rows])
        expected.set_info("unit", "Å")
        assert_same_object(lazyckpt.metatensor.load(data, keys=keys), expected)
    with pytest.raises(ValueError, match="no dimension 'm'; they have 'l', 'z'"):
        lazyckpt.metatensor.load(data, keys={"m": 0})
    with pytest.raises(ValueError, match="not a TensorMap"):
        lazyckpt.metatensor.load(metatensor_bytes(tensor_block()), keys={"l": 0})


def test_other_blocks_and_rows_are_not_read():
    blocks = [tensor_block(rows, "float32", gradients=False, columns=1366) for rows in (4096, 1)]
    row = blocks[0].values[3000].copy()
    data = metatensor_bytes(TensorMap(Labels.range("l", 2), blocks))

    class Counting(io.BytesIO):
        count = 0

        def readinto(self, buffer):
            self.count += len(buffer)
            return super().readinto(buffer)

    file = Counting(data)
    assert lazyckpt.metatensor.load(file, keys={"l": 1}).block().values.shape == (1, 3, 1366)
    assert len(data) > 64e6 and 0 < file.count < 2e5
    ck = lazyckpt.open(data)
    assert_same(ck.tree["blocks"][0]["values"][3000].numpy(), row)
    assert ck.stats.bytes_read < 2e6


def test_the_old_layout():
    current = {name: data for name, data in members(metatensor_bytes(tensor_map())).items() if name.count("gradi") < 2}
    old = {}
    for name, data in current.items():
        name = re.sub(r"^(blocks/\d/)(?!gradients)", r"\1values/", name.replace("values.npy", "data.npy"))
        old[name] = data
    assert "blocks/0/values/data" in lazyckpt.open(zip_bytes(old))
    expected = metatensor.io.load_buffer(zip_bytes(current))
    assert_same_object(lazyckpt.metatensor.load(zip_bytes(old)), expected)
    lazyckpt.save(lazyckpt.open(zip_bytes(old)), converted := io.BytesIO(), format="metatensor")
    assert_same_object(metatensor.io.load_buffer(converted.getvalue()), expected)


@pytest.mark.parametrize("names", [["keys"], ["keys", "values"], ["values", "samples", "properties"]])
def test_an_ordinary_npz_with_such_names(names):
    assert lazyckpt.open(npz_bytes(dict.fromkeys(names, np.arange(3)))).format == "npz"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("blocks/1/samples.npy", None, "'blocks/1/samples' is missing"),
        ("blocks/1/samples.npy", npy_bytes(np.zeros(9, [("a", "i4")])), "9 rows for an axis of 2"),
        ("blocks/1/samples.npy", npy_bytes(np.zeros(2)), "does not hold labels"),
        ("blocks/7/values.npy", npy_bytes(np.zeros(2)), "belongs to no block"),
    ],
    ids=["missing", "long", "plain", "surplus"],
)
def test_members_that_do_not_fit(name, data, cause):
    changed = {**members(metatensor_bytes(tensor_map())), name: data}
    file = zip_bytes({name: data for name, data in changed.items() if data})
    with pytest.raises(lazyckpt.FormatError, match=f"{cause}.*format='npz'"):
        lazyckpt.open(file)
    assert "keys" in lazyckpt.open(file, format="npz")


def test_labels_that_metatensor_refuses():
    with pytest.raises(lazyckpt.FormatError, match="<bytes>: metatensor refuses"):
        lazyckpt.metatensor.load(npy_bytes(np.zeros(2, [("a", "i4")])))
