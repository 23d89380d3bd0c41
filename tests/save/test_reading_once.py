"""Saving, verifying and comparing read each byte once, in whatever order it is stored."""

import errno
import itertools
import tempfile
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._checks import statistics
from lazyckpt._index.encodings.cast import Cast
from lazyckpt._index.records import Record
from lazyckpt._tensor.tensor import LazyTensor, record_of
from tests.reference import assert_same

CUBE = torch.randn(3, 70, 90, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(tuning, "save_batch", 4096)
    monkeypatch.setattr(tuning, "max_transposed_in_memory", 10_000)
    monkeypatch.setattr(tuning, "transpose_slab", 7000)
    monkeypatch.setattr(tuning, "scan_batch", 8192)
    monkeypatch.setattr(tuning, "statistics_block", 1000)


def opened(path):
    """From memory, where every byte that is touched is counted."""
    return lazyckpt.open(path.read_bytes())


def passes(checkpoint, work):
    before = checkpoint.stats.bytes_read
    work()
    return round((checkpoint.stats.bytes_read - before) / CUBE.nbytes, 1)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_any_order_of_axes(tmp_path, saved, order, dtype):
    tensor, path = CUBE.permute(order), tmp_path / "out.safetensors"
    source = opened(saved({"w": tensor}))
    assert passes(source, lambda: lazyckpt.save(source, path, dtype=dtype)) == 1
    assert_same(load_file(path)["w"], tensor.bfloat16() if dtype else tensor)


@pytest.mark.parametrize("extension", ["pt", "npz", "npy", "zarr"])
def test_fortran_order_to_each_writer(tmp_path, extension):
    np.save(tmp_path / "in.npy", np.asfortranarray(CUBE.numpy().astype(">f4")))
    source, path = opened(tmp_path / "in.npy"), tmp_path / f"out.{extension}"
    (tensor,) = source.values()
    assert passes(source, lambda: lazyckpt.save({"w": tensor}, path)) == 1
    assert_same(next(iter(lazyckpt.open(path).values())).numpy(), CUBE.numpy())


@pytest.mark.parametrize("key", [np.s_[::-1], np.s_[5:, None, ::2], np.s_[[80, 3, 3, *range(40)]], np.s_[..., 1]])
def test_slices_of_a_transposed_tensor(tmp_path, saved, key):
    lazy = opened(saved({"w": CUBE}))["w"].T[key]
    assert_same(np.load(*lazyckpt.save({"w": lazy}, tmp_path / "out.npy")), CUBE.numpy().T[key])


def test_an_encoding_of_a_transposed_tensor(tmp_path, saved):
    source = opened(saved({"w": CUBE.permute(2, 1, 0)}))
    stored = record_of(source["w"])
    lazy = LazyTensor(Record(stored.dtype, stored.shape, encoding=Cast(stored, stored.dtype)), "w")
    assert passes(source, lambda: lazyckpt.save({"w": lazy}, tmp_path / "out.npy")) == 1
    assert_same(np.load(tmp_path / "out.npy"), CUBE.numpy().T)


def test_parts_of_an_encoded_tensor_are_decoded_side_by_side(tmp_path, saved):
    calls, both = itertools.count(), threading.Barrier(2, timeout=20)

    class Meeting(Cast):
        def decode(self, box, fetch):
            if next(calls) < 2:
                both.wait()
            return super().decode(box, fetch)

    stored = record_of(opened(saved({"w": CUBE}))["w"])
    lazy = LazyTensor(Record(stored.dtype, stored.shape, encoding=Meeting(stored, stored.dtype)), "w")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "save_read_ahead", 20_000)
        assert_same(np.load(*lazyckpt.save({"w": lazy}, tmp_path / "out.npy")), CUBE.numpy())


def test_verify_diff_and_statistics(tmp_path, saved):
    tensor = CUBE.permute(2, 1, 0)
    source = opened(saved({"w": tensor}))
    lazyckpt.save({"w": tensor}, tmp_path / "out.safetensors", manifest=True)
    plain, results = opened(tmp_path / "out.safetensors"), []
    # One pass is for the CRC.
    assert passes(source, lambda: results.append(lazyckpt.verify(source, finite=True).ok)) == 2
    assert passes(source, lambda: results.append(lazyckpt.verify(source, manifest=tmp_path / "out.yaml").ok)) == 2
    for pair, counted in itertools.product([(source, plain), (plain, source)], [source, plain]):
        assert passes(counted, lambda pair=pair: results.append(not lazyckpt.diff(*pair))) == 1
    assert all(results)
    assert passes(source, lambda: results.append(statistics.statistics(source["w"]))) == 2  # one is for the histogram
    assert (results[-1].min, results[-1].max) == (CUBE.min().item(), CUBE.max().item())
    changed = tensor.contiguous()
    changed[50, 3, 1] += 2
    assert lazyckpt.diff(source, {"w": changed}).changed["w"].max_abs == pytest.approx(2)


def test_a_full_temporary_folder_is_named(tmp_path, saved, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    source = opened(saved({"w": CUBE.permute(2, 1, 0)}))
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(OSError, match=r"'w'.*75,600 bytes.*TMPDIR"):
        lazyckpt.save(source, tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()
