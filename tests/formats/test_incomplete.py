"""What is incomplete or damaged is not taken for whole."""

import json
import pickle
import shutil
import zipfile

import h5py
import numpy as np
import pytest
import zarr

import lazyckpt
from lazyckpt import FormatError, IntegrityError
from lazyckpt._cli.main import main

TENSORS = {f"w{n}": np.arange(1000, dtype=np.float32) + n + 1 for n in range(4)}


def assert_whole(checkpoint):
    assert {name: array.tolist() for name, array in checkpoint.load("numpy").items()} == {
        name: array.tolist() for name, array in TENSORS.items()
    }


def shards(folder, pattern="model-{:05}-of-00004.safetensors", first=1):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / pattern.format(first + n) for n in range(4)]
    for path, (name, array) in zip(paths, TENSORS.items()):
        lazyckpt.save({name: array}, path)
    return paths


def zipped(folder):
    path = folder.with_name(folder.name + ".zip")
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, file.relative_to(folder))
    return path


def flip(path, content):
    data = bytearray(path.read_bytes())
    data[data.index(content)] ^= 1
    path.write_bytes(data)


PATTERNS = [
    "model-{:05}-of-00004.safetensors",
    "pytorch_model-{:05}-of-00004.bin",
    "model.fp16-{:05}-of-00004.safetensors",
    "model-{:05}-of-00004.fp16.safetensors",
    "model.safetensors-{:05}-of-00004.safetensors",
    "weights_{}_of_4.npz",
    "part{:02}-of-000004.mega",
]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("packed", [False, True])
def test_shards_without_an_index_open_only_if_all_are_there(tmp_path, pattern, packed):
    paths = shards(folder := tmp_path / "model", pattern)
    checkpoint = lazyckpt.open(zipped(folder) if packed else folder)
    assert checkpoint.format == "sharded"
    assert_whole(checkpoint)
    for path in paths[:0:-1]:
        path.unlink()
        with pytest.raises(FormatError, match=f"lacks {path.name}"):
            lazyckpt.open(zipped(folder) if packed else folder)
    assert list(lazyckpt.open(paths[0])) == ["w0"]
    assert main(["verify", str(folder)]) == 1
    with pytest.raises(FormatError, match=paths[1].name):
        lazyckpt.convert(folder, tmp_path / "out")


def test_shards_that_start_at_zero_must_reach_their_count(tmp_path):
    paths = shards(tmp_path, "model-{:05}-of-00003.safetensors", first=0)
    assert_whole(lazyckpt.open(tmp_path))
    paths[3].unlink()
    with pytest.raises(FormatError, match=f"may lack {paths[3].name}"):
        lazyckpt.open(tmp_path)


def test_shards_that_clash_are_not_joined(tmp_path):
    paths = shards(tmp_path)
    shutil.copy(paths[0], paths[1])
    with pytest.raises(FormatError, match="both hold 'w0'"):
        lazyckpt.open(tmp_path)
    shards(tmp_path)
    lazyckpt.save(TENSORS, tmp_path / "model-00001-of-00001.safetensors")
    with pytest.raises(FormatError, match="different saves"):
        lazyckpt.open(tmp_path)


def test_other_numbered_files_are_no_shards_of_the_model(tmp_path):
    lazyckpt.save(TENSORS, tmp_path / "weights.safetensors")
    lazyckpt.save(TENSORS, tmp_path / "optimizer-00001-of-00002.pt")
    (tmp_path / "train-00001-of-00009.parquet").write_bytes(b"PAR1")
    assert_whole(lazyckpt.open(tmp_path))


@pytest.mark.parametrize("ending", [".aria2", ".lftp-pget-status", ".st"])
@pytest.mark.parametrize("name", ["model.safetensors", "last.pt"])
def test_a_control_file_shows_a_download_to_be_unfinished(tmp_path, ending, name):
    lazyckpt.save(TENSORS, path := tmp_path / "model" / name)
    (link := tmp_path / "link").symlink_to(path)
    (control := path.with_name(name + ending)).write_bytes(b"\0\1")
    for source in (path, path.parent, link, [path], zipped(path.parent)):
        with pytest.raises(FormatError, match="not finished"):
            lazyckpt.open(source)
    with open(path, "rb") as file:
        assert_whole(lazyckpt.open(file))
    control.unlink()
    assert_whole(lazyckpt.open(path.parent))


@pytest.mark.parametrize("ending", [".part", ".crdownload", ".incomplete", ".!qB", "_.gstmp", ".6eF5b5da"])
def test_a_temporary_name_shows_a_download_to_be_unfinished(tmp_path, ending):
    lazyckpt.save(TENSORS, tmp_path / "vae.pt")
    lazyckpt.save(TENSORS, path := tmp_path / f"big.safetensors{ending}", format="safetensors")
    for source in (path, tmp_path):
        with pytest.raises(FormatError, match="not finished"):
            lazyckpt.open(source)
    assert_whole(lazyckpt.open(path.rename(tmp_path / "big.safetensors.20240101")))


def test_an_unfinished_shard_is_an_error(tmp_path):
    lazyckpt.save(TENSORS, f"{tmp_path}/model/", max_shard_size=4000)
    (tmp_path / "model" / "model-00003-of-00004.safetensors.aria2").touch()
    for source in (tmp_path / "model", tmp_path / "model" / "model.safetensors.index.json"):
        with pytest.raises(FormatError, match=r"00003-of-00004\.safetensors has not finished"):
            lazyckpt.open(source)


def test_what_a_zarr_store_of_ours_has_lost_is_an_error(tmp_path):
    lazyckpt.save({"a": {"zeros": np.zeros(9), "b": np.ones(3)}}, store := tmp_path / "model.zarr", metadata={"run": 1})
    assert lazyckpt.open(store).metadata == {"run": 1} and lazyckpt.verify(store).ok
    (store / "a/zeros/c/0").unlink()
    for tensor in (lazyckpt.open(store)["a.zeros"], lazyckpt.open(store / "a/zeros")[""]):
        with pytest.raises(FormatError, match="c/0 was written and is missing"):
            pickle.loads(pickle.dumps(tensor)).numpy()
    assert list(lazyckpt.verify(store).damaged) == list(lazyckpt.verify(zipped(store)).damaged) == ["a.zeros"]
    shutil.rmtree(store / "a/zeros")
    with pytest.raises(FormatError, match="'a/zeros' was written and is missing"):
        lazyckpt.open(store)


@pytest.mark.parametrize("layout", [{}, {"shards": (4,)}, {"zarr_format": 2}])
def test_verify_counts_the_absent_chunks_of_other_stores(tmp_path, capsys, layout):
    zarr.create_array(tmp_path, shape=(12,), chunks=(2,), dtype="i4", **layout)[:6] = 1
    result = lazyckpt.verify(tmp_path)
    assert result.ok and result.absent_chunks == 3
    assert main(["verify", str(tmp_path)]) == 0 and "3 chunks absent" in capsys.readouterr().out
    assert main(["verify", str(tmp_path), "--json"]) == 0 and json.loads(capsys.readouterr().out)["absent_chunks"] == 3


def write_zarr(folder):
    group = zarr.create_group(folder)
    for key, array in TENSORS.items():
        group.create_array(key, data=array, chunks=(300,), compressors=None)


def write_hdf5(folder):
    with h5py.File(folder / "weights.h5", "w") as file:
        for key, array in TENSORS.items():
            file.create_dataset(key, data=array, chunks=(300,))


def write_keras(folder):
    write_hdf5(folder)
    (folder / "weights.h5").rename(folder / "model.weights.h5")
    for name in ("config.json", "metadata.json"):
        (folder / name).write_text("{}")


def write_nested(folder):
    lazyckpt.save(TENSORS, f"{folder}/inner/")
    zipped(folder / "inner")
    shutil.rmtree(folder / "inner")


WRITERS = {
    "safetensors": lambda folder: lazyckpt.save(TENSORS, f"{folder}/"),
    "shards": lambda folder: lazyckpt.save(TENSORS, f"{folder}/", max_shard_size=4000),
    "pickle": lambda folder: (folder / "w.pkl").write_bytes(pickle.dumps(TENSORS)),
    "zarr": write_zarr,
    "hdf5": write_hdf5,
    "keras": write_keras,
    "nested": write_nested,
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"select": "w0"}])
def test_damage_within_a_stored_zip_gets_no_fresh_checksum(tmp_path, kind, options):
    (folder := tmp_path / "model").mkdir()
    WRITERS[kind](folder)
    lazyckpt.convert(archive := zipped(folder), tmp_path / "sound.npz")
    assert_whole(lazyckpt.open(tmp_path / "sound.npz"))
    result = lazyckpt.verify(archive)
    assert result.ok and result.checked == 4
    flip(archive, TENSORS["w0"][:8].tobytes())
    assert not lazyckpt.verify(archive).ok
    with pytest.raises(IntegrityError):
        lazyckpt.convert(archive, tmp_path / "out.npz", **options)
    assert not (tmp_path / "out.npz").exists()
    lazyckpt.convert(archive, tmp_path / "out.npz", check=False, **options)


def test_a_sound_member_with_gaps_between_its_tensors_converts(tmp_path):
    lazyckpt.save({f"w{n:02}": np.full(100, n) for n in range(40)}, f"{tmp_path}/model/")
    lazyckpt.convert(zipped(tmp_path / "model"), tmp_path / "out.npz", select="w?{1,4,7}")
    assert {name: int(array[0]) for name, array in np.load(tmp_path / "out.npz").items()} == {
        f"w{n:02}": n for n in range(40) if n % 10 in (1, 4, 7)
    }


def test_a_shard_of_keras_needs_its_index(tmp_path):
    write_hdf5(tmp_path)
    assert_whole(lazyckpt.open((tmp_path / "weights.h5").rename(tmp_path / "model_00000.weights.h5")))
    with pytest.raises(FormatError, match=r"lacks model\.weights\.json"):
        lazyckpt.open(tmp_path)
