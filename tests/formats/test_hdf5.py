"""HDF5 files as h5py writes and reads them, and as Keras does."""

import ctypes
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

import lazyckpt
from tests.reference import assert_same

VALUES = np.random.default_rng(0).integers(0, 99, (37, 22))
ROOT = Path(__file__).parents[2]


def written(fill, **options):
    with h5py.File(buffer := io.BytesIO(), "w", **options) as file:
        fill(file)
    return buffer.getvalue()


def assert_equal(got, expected):
    expected = np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype.newbyteorder("="), expected.shape)
    assert got.tobytes() == expected.astype(got.dtype).tobytes()


def every_layout(file):
    for dtype in ("?", "i1", ">i2", "u8", "f2", ">f4", "f8", "c8"):
        values = VALUES.astype(dtype)
        file[f"contiguous/{dtype}"] = values
        file.create_dataset(f"chunked/{dtype}", data=values, chunks=(8, 5))
        filters = {"compression": "gzip", "shuffle": True, "fletcher32": True}
        file.create_dataset(f"filtered/{dtype}", data=values, chunks=(8, 5), **filters)
        file.create_dataset(f"unwritten/{dtype}", (3, 4), dtype, fillvalue=values[0, 0])
        file.create_dataset(f"partial/{dtype}", (37, 22), dtype, chunks=(8, 5), fillvalue=values[0, 0])[9:20, 7] = 0
        (compact := h5p.create(h5p.DATASET_CREATE)).set_layout(h5d.COMPACT)
        file.create_dataset(f"compact/{dtype}", data=values, dcpl=compact)
    for most in ((None, 22), (37, None), (50, None), (None, None)):
        file.create_dataset(f"growing/{most}", data=VALUES, chunks=(8, 5), maxshape=most)
        file.create_dataset(f"growing, partial/{most}", (37, 22), "i4", chunks=(8, 5), maxshape=most)[9:20, 7] = 3
    file["scalar"], file["empty"], file["a.b:0"] = 2.5, np.ones((0, 3)), np.array([(1, 2.0)], "i4,f4")
    file.create_dataset("zeros", (3,), "f4")
    file.create_dataset("large chunks", data=np.arange(99_999.0), chunks=(30_000,))
    skipping = file.create_dataset("skipping", (4,), "i2", chunks=(4,), compression="gzip", shuffle=True)
    skipping.id.write_direct_chunk((0,), bytes(range(8)), filter_mask=2)


@pytest.mark.parametrize("user_block", [0, 1024])
@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_every_layout_equals_h5py(tmp_path, version, user_block):
    (path := tmp_path / "model.h5").write_bytes(written(every_layout, libver=version, userblock_size=user_block))
    expected = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: expected.update({name: item[()]}) if hasattr(item, "shape") else None)
    checkpoint = lazyckpt.open(path)
    loaded = pickle.loads(pickle.dumps(checkpoint)).load()
    assert (checkpoint.format, loaded.keys()) == ("hdf5", expected.keys())
    for name, array in expected.items():
        assert_equal(loaded[name], array)
        if array.ndim == 2:
            assert_equal(checkpoint[name][::-3, 1:].numpy(), array[::-3, 1:])


def test_opening_and_slicing_read_little(tmp_path):
    values = np.random.default_rng(0).random((1000, 500))
    with h5py.File(path := tmp_path / "model.h5", "w") as file:
        file["plain"] = values
        file.create_dataset("chunked", data=values, chunks=(10, 500), fletcher32=True)
    checkpoint = lazyckpt.open(path)
    assert_equal(checkpoint["chunked"][15:18].numpy(), values[15:18])
    assert checkpoint.stats.bytes_read < 100_000
    assert_equal(mapped := checkpoint["plain"].numpy(copy=False), values)
    assert np.shares_memory(mapped, checkpoint["plain"].numpy(copy=False))


def test_in_a_tar(tmp_path):
    (tmp_path / "model.h5").write_bytes(written(lambda file: file.update(w=VALUES)))
    with tarfile.open(tmp_path / "model.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(tmp_path / "model.h5", "first/model.h5")
        archive.add(tmp_path / "model.h5", "second/model.h5")
    assert len(lazyckpt.open(tmp_path / "model.tar").load()) == 2


def test_on_s3_and_through_the_cache(s3, tmp_path):
    s3.fs.pipe(url := f"{s3.url}/model.h5", written(every_layout))
    first = lazyckpt.open(url, cache=tmp_path)
    assert 0 < first.stats.requests < 20
    assert_equal(first["filtered/f8"].numpy(), VALUES.astype("f8"))
    second = lazyckpt.open(url, cache=tmp_path)
    assert_equal(second["filtered/f8"].numpy(), VALUES.astype("f8"))
    assert second.stats.bytes_read < first.stats.bytes_read / 4


def test_a_failing_source_is_not_taken_for_damage():
    class Failing(io.BytesIO):
        def readinto(self, buffer):
            if self.tell() > 10_000:
                raise ConnectionResetError
            return super().readinto(buffer)

    with pytest.raises(ConnectionResetError):
        lazyckpt.open(Failing(written(every_layout)))


def test_attributes():
    def fill(file):
        file.attrs.update(text="é", names=["a", "b"], fixed=np.bytes_("f"), sizes=[[1, 2]], rate=np.float32(0.5))
        file["g/w"] = 1
        file["g"].attrs.update(on=True, nothing=h5py.Empty("f4"), reference=file.ref)

    expected = {"text": "é", "names": ["a", "b"], "fixed": "f", "sizes": [[1, 2]], "rate": 0.5}
    assert lazyckpt.open(written(fill)).metadata == expected | {"/g": {"on": True, "nothing": None, "reference": None}}


def test_links_within_the_file():
    def fill(file):
        file["g/w"] = [1, 2]
        file["hard"], file["g/up"] = file["g"], file["/"]
        for name, target in {"soft": "/g", "g/near": "w", "far": "soft/near", "loop": "loop", "lost": "/no"}.items():
            file[name] = h5py.SoftLink(target)

    loaded = lazyckpt.open(written(fill)).load()
    names = {"far", *(f"{group}/{name}" for group in ("g", "hard", "soft") for name in ("w", "near"))}
    assert {name: array.tolist() for name, array in loaded.items()} == {name: [1, 2] for name in names}


def test_what_cannot_be_read_blocks_only_itself(tmp_path):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["w"] = np.arange(4)
    with h5py.File(path := tmp_path / "model.h5", "w") as file:
        file["good"], file["text"], file["link"] = [1, 2], ["a", "b"], h5py.ExternalLink(other, "w")
        file["through"] = h5py.SoftLink("/link")
        file.create_dataset("lzf", data=VALUES, compression="lzf")
        file.create_dataset("outside", (4,), "u1", external=[(other, 0, 4)])
        layout = h5py.VirtualLayout((4,), "i8")
        layout[:] = h5py.VirtualSource(other, "w", (4,))
        file.create_virtual_dataset("virtual", layout)
        (narrow := h5t.STD_I16LE.copy()).set_precision(12)
        h5d.create(file.id, b"narrow", narrow, h5s.create_simple((2,)))
    checkpoint = lazyckpt.open(path)
    causes = {"text": "string", "lzf": "32000 .lzf", "narrow": "custom"}
    causes |= dict.fromkeys(["link", "through", "outside", "virtual"], "never followed")
    assert set(checkpoint) == {"good", *causes} and checkpoint["good"].numpy().tolist() == [1, 2]
    for name, cause in causes.items():
        with pytest.raises(lazyckpt.CheckpointError, match=f"'{name}'.*{cause}"):
            checkpoint[name].numpy()


def test_bfloat16_as_a_type_of_hdf5():
    def fill(file):
        stored = h5t.IEEE_F32LE.copy()
        stored.set_fields(15, 7, 8, 0, 7)
        stored.set_precision(16)
        stored.set_size(2)
        h5py.Dataset(h5d.create(file.id, b"w", stored, h5s.create_simple(VALUES.shape)))[...] = VALUES.astype("f4")

    assert_same(lazyckpt.open(written(fill))["w"].numpy(), VALUES.astype(ml_dtypes.bfloat16))


def test_a_damaged_chunk_fails_its_checksum():
    data = written(lambda file: file.create_dataset("w", data=np.frombuffer(b"abcdefgh", "u1"), fletcher32=True))
    with pytest.raises(lazyckpt.FormatError, match="'w'.*fletcher32"):
        lazyckpt.open(data.replace(b"abcdefgh", b"abcdefgx"))["w"].numpy()


def test_damage_on_which_the_library_would_hang_or_crash(tmp_path):
    data = written(lambda file: file.attrs.update(note="text"))

    def changed(at, value):
        return data[:at] + value + data[at + len(value) :]

    heap = data.index(b"HEAP")
    free, names = (int.from_bytes(data[heap + at : heap + at + 8], "little") for at in (16, 24))
    (tmp_path / "text").write_bytes(changed(data.index(b"GCOL") + 24, b"\xf0"))
    (tmp_path / "names").write_bytes(changed(names + free, bytes([free])))
    (tmp_path / "type").write_bytes(changed(data.index(b"note") + 9, b"\x0e"))
    program = """if True:
        import lazyckpt, sys
        for name in "text", "names", "type":
            try:
                print(lazyckpt.open(f"{sys.argv[1]}/{name}").metadata)
            except lazyckpt.FormatError as error:
                print(error)"""
    ran = subprocess.run(
        [sys.executable, "-c", program, tmp_path], cwd=ROOT, capture_output=True, text=True, timeout=99
    )
    text, names, kind = ran.stdout.splitlines()
    assert "heap of text" in text and "heap of names" in names and kind == "{'note': None}"


def keras_weights(name, values):
    return written(lambda file: file.create_dataset(name, data=values.view("V2")).attrs.update(dtype="bfloat16"))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_keras_zip(tmp_path, compression):
    values = VALUES.astype(ml_dtypes.bfloat16)
    with zipfile.ZipFile(path := tmp_path / "model.keras", "w", compression) as archive:
        archive.writestr("config.json", '{"class_name": "Sequential"}')
        archive.writestr("model.weights.h5", keras_weights("vars/0", values))
    checkpoint = lazyckpt.open(path)
    assert (checkpoint.format, checkpoint.metadata["config.json"]) == ("hdf5", {"class_name": "Sequential"})
    assert_same(checkpoint["vars/0"].numpy(), values)


def test_keras_shards(tmp_path):
    values, files = VALUES.astype(ml_dtypes.bfloat16), [f"m_0000{n}.weights.h5" for n in range(2)]
    for n, file in enumerate(files):
        (tmp_path / file).write_bytes(keras_weights(f"d/vars/{n}", values[n]))
    (index := tmp_path / "m.weights.json").write_text(json.dumps({"weight_map": {"/d/vars": files}}))
    for source in (index, tmp_path):
        loaded = lazyckpt.open(source).load()
        assert list(loaded) == ["d/vars/0", "d/vars/1"]
        assert_same(loaded["d/vars/1"], values[1])
    for weight_map, cause in (({"/e/vars": files[0]}, "does not hold"), ({"/d/vars": "../m.h5"}, "not within")):
        index.write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(lazyckpt.FormatError, match=cause):
            lazyckpt.open(index)


@pytest.mark.slow
def test_what_keras_itself_saves(tmp_path):
    os.environ.setdefault("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    layers = [keras.layers.Dense(30, dtype="bfloat16"), keras.layers.Dense(30), keras.layers.Dense(30)]
    model = keras.Sequential([keras.Input((30,)), *layers])
    (tmp_path / "shards").mkdir()
    model.save(tmp_path / "m.keras")
    model.save(tmp_path / "legacy.h5")
    model.save(tmp_path / "unzipped", zipped=False)
    model.save_weights(tmp_path / "m.weights.h5")
    model.save_weights(tmp_path / "shards" / "m.weights.json", max_shard_size=3650 / 2**30)
    assert len(list((tmp_path / "shards").iterdir())) > 2
    for name in ("m.keras", "legacy.h5", "unzipped", "m.weights.h5", "shards", "shards/m.weights.json"):
        loaded, weights = lazyckpt.open(tmp_path / name).load(), model.get_weights()
        if name == "legacy.h5":  # in which Keras leaves bfloat16 unmarked
            weights = [array.view("V2") if array.itemsize == 2 else array for array in weights]
        expected = sorted((str(array.dtype), array.tobytes()) for array in weights)
        assert sorted((str(array.dtype), array.tobytes()) for array in loaded.values()) == expected, name


def test_beside_another_checkpoint_and_without_h5py(tmp_path, monkeypatch):
    (tmp_path / "tf_model.h5").write_bytes(written(every_layout))
    lazyckpt.save({"w": VALUES}, tmp_path / "last.safetensors")
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert lazyckpt.open(tmp_path).format == "safetensors"
    with pytest.raises(ModuleNotFoundError, match=r"lazyckpt\[hdf5\]"):
        lazyckpt.open(tmp_path, format="hdf5")


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_chunks_at_the_edges_that_were_left_unfiltered(tmp_path, compression):
    values, creation = np.random.default_rng(0).random((10, 7)), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((4, 7))
    assert ctypes.PyDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(creation.id), 2) == 0
    creation.set_shuffle()
    if compression:
        creation.set_deflate(1)
    with h5py.File(tmp_path / "m.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(values.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"w", h5py.h5t.IEEE_F64LE, space, creation))[:] = values
    assert values[8:].tobytes() in (tmp_path / "m.h5").read_bytes()
    assert np.array_equal(lazyckpt.open(tmp_path / "m.h5")["w"].numpy(), values)
