"""The array formats on S3."""

import numpy as np
import pytest
import zarr

import lazyckpt
from tests.reference import assert_all_same, assert_same
from tests.samples.array_formats import assert_same_object, npz_bytes, tensor_map, write_gguf

ARRAYS = {name: np.random.default_rng(n).random((600, 500), np.float32) for n, name in enumerate("abc")}


def test_a_thousand_npz_headers_take_a_few_requests(s3):
    arrays = {f"w{n}": np.full(300, n) for n in range(1000)}
    s3.fs.pipe(url := f"{s3.url}/w.npz", npz_bytes(arrays))
    ck = lazyckpt.open(url)
    assert ck.stats.requests <= 5
    assert_all_same(ck.load(), arrays)


def test_a_split_gguf(s3, tmp_path):
    write_gguf(tmp_path / "model.gguf", ARRAYS, split_max_tensors=1)
    url = s3.put(tmp_path, "model")
    for source in (url, f"{url}/model-00001-of-00003.gguf"):
        assert_all_same(lazyckpt.open(source).load(), ARRAYS)


def test_a_map_there_and_back(s3):
    lazyckpt.save(tensor_map(), url := f"{s3.url}/map.mts")
    assert_same_object(lazyckpt.metatensor.load(url), tensor_map())


def test_zarr_there_and_back_and_through_the_cache(s3, tmp_path):
    lazyckpt.save({"model": ARRAYS}, url := f"{s3.url}/w.zarr")
    assert_same(zarr.open_array(f"{url}/model/b", mode="r")[...], ARRAYS["b"])
    first, second = (lazyckpt.open(url, cache=tmp_path) for _ in range(2))
    for ck in (first, second):
        assert_all_same(ck.under("model").load(), ARRAYS)
    assert first.stats.bytes_read > 3e6 > 1e4 > second.stats.bytes_read


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("cached", [False, True])
def test_absent_chunks_are_fill_values_until_the_array_is_gone(s3, tmp_path, version, cached):
    zarr.create_array(tmp_path / "w.zarr", shape=(4,), chunks=(2,), dtype="i4", fill_value=7, zarr_format=version)[
        :2
    ] = 1
    url = s3.put(tmp_path / "w.zarr")
    tensor = lazyckpt.open(url, cache=tmp_path / "cache" if cached else None)[""]
    assert tensor.numpy().tolist() == [1, 1, 7, 7]
    s3.fs.rm(url, recursive=True)
    with pytest.raises(lazyckpt.SourceChangedError):
        tensor[2:].numpy()
