import argparse
import io
import pickle
import warnings

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import lazyckpt
from tests.reference import NUMERIC, assert_all_same, assert_same, random_tensor, rezip


def assert_restored(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert getattr(got, "_metadata", None) == getattr(expected, "_metadata", None)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_restored(*pair)
    elif isinstance(expected, torch.Tensor):
        assert (got.layout, got.device, got.requires_grad) == (expected.layout, expected.device, expected.requires_grad)
        assert_restored(vars(got), vars(expected))
        if expected.is_quantized or expected.is_sparse:
            got, expected = (each.to_dense() if each.is_sparse else each.dequantize() for each in (got, expected))
        else:
            assert (got.stride(), got.storage_offset()) == (expected.stride(), expected.storage_offset())
            assert got.untyped_storage().nbytes() == expected.untyped_storage().nbytes()
        if not expected.is_meta:
            assert_same(got, expected)
    elif isinstance(expected, np.ndarray):
        assert_same(got, expected)
    elif isinstance(expected, torch.TypedStorage):
        assert (got.dtype, got.tolist()) == (expected.dtype, expected.tolist())
    else:
        assert got == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_load_gives_what_torch_gives(saved):
    base, tagged = torch.randn(6, 8), torch.nn.Parameter(torch.ones(2), requires_grad=False)
    tagged.scale = torch.arange(2)
    path = saved(
        {
            "state": torch.nn.BatchNorm1d(2).state_dict(),
            "views": (base, base[2:, ::2].T, base[1].expand(3, 8), torch.empty(0, 3)),
            "types": [random_tensor((2, 3), dtype) for dtype in NUMERIC],
            "parameters": [torch.nn.Parameter(base), tagged, torch.ones(1, requires_grad=True)],
            "special": [base.relu().to_sparse(), torch.quantize_per_tensor(base, 0.1, 3, torch.qint8)],
            "others": [torch.ones(2, device="meta"), torch.randn(3, dtype=torch.cfloat).conj(), base.storage()],
            "plain": [np.arange(4.0), torch.Size([2]), torch.float16, torch.device("cpu"), argparse.Namespace(a=1)],
        }
    )
    assert_restored(lazyckpt.torch.load(path), torch.load(path, weights_only=False))
    assert_restored(lazyckpt.torch.load(io.BytesIO(path.read_bytes())), torch.load(path, weights_only=False))


@pytest.mark.parametrize(("mmap", "zipped"), [(None, True), (True, True), (None, False)])
def test_views_share_their_storage(saved, mmap, zipped):
    base = torch.zeros(10)
    path = saved([base[:5], base[5:], base, base], _use_new_zipfile_serialization=zipped)
    left, right, whole, again = lazyckpt.torch.load(path, mmap=mmap)
    left += 1
    right += 2
    assert (whole.tolist(), again is whole) == ([1] * 5 + [2] * 5, True)
    assert whole.untyped_storage().resizable() == (not mmap)
    assert not torch.load(path, weights_only=False)[2].any()


def test_a_flat_format_gives_each_tensor_its_own_storage(tmp_path):
    tensors = {"a": torch.randn(3), "b": torch.arange(5, dtype=torch.uint8)}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert_restored(lazyckpt.torch.load(tmp_path / "model.safetensors"), tensors)


def test_numpys_own_files_give_tensors_where_torch_has_the_type(tmp_path):
    np.save(tmp_path / "one.npy", np.arange(3))
    np.savez(tmp_path / "two.npz", numbers=np.arange(3), text=np.array([b"ab"]))
    assert_restored(lazyckpt.torch.load(tmp_path / "one.npy"), torch.arange(3))
    assert_restored(lazyckpt.torch.load(tmp_path / "two.npz"), {"numbers": torch.arange(3), "text": np.array([b"ab"])})


@pytest.fixture
def from_a_gpu(saved, tmp_path):
    """A file that says it was saved on cuda:77."""

    def relocate(name, data):
        return name, data.replace(b"X\x03\0\0\0cpu", b"X\x07\0\0\0cuda:77") if name.endswith(".pkl") else data

    return rezip(saved({"w": torch.arange(6.0)[2:]}), tmp_path / "gpu.pt", relocate)


@pytest.mark.parametrize(
    "location",
    ["cpu", torch.device("cpu"), "meta", {"cuda:77": "cpu"}, lambda storage, _: storage, lambda s, _: s.clone()],
)
def test_map_location_as_in_torch(from_a_gpu, location):
    assert_restored(lazyckpt.torch.load(from_a_gpu, location), torch.load(from_a_gpu, location))


def test_a_function_may_give_a_device_or_a_tensor(from_a_gpu):
    seen, arena = [], torch.zeros(10)
    loaded = lazyckpt.torch.load(from_a_gpu, lambda storage, saved: seen.append((storage.nbytes(), saved)) or "cpu")
    assert (seen, loaded["w"].tolist()) == ([(24, "cuda:77")], [2, 3, 4, 5])
    loaded = lazyckpt.torch.load(from_a_gpu, lambda *_: arena[4:])
    assert (arena[4:].tolist(), loaded["w"].data_ptr()) == ([0, 1, 2, 3, 4, 5], arena[6:].data_ptr())
    for wrong in (arena, torch.zeros(6, dtype=torch.int32), torch.zeros(12)[::2]):
        with pytest.raises(ValueError, match="24 contiguous bytes of float32 for 'w'"):
            lazyckpt.torch.load(from_a_gpu, lambda *_, wrong=wrong: wrong)


@pytest.mark.parametrize("location", [None, {"cuda:0": "cpu"}, lambda *_: None])
def test_a_saved_device_that_is_not_here(from_a_gpu, location):
    with pytest.raises(RuntimeError, match='gpu.pt.*cuda:77.*map_location="cpu"'):
        lazyckpt.torch.load(from_a_gpu, location)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the pickle ran",)


def test_nothing_runs_and_opaque_draws_one_warning(saved):
    with pytest.warns(UserWarning, match="Opaque") as caught:
        loaded = lazyckpt.torch.load(saved([Trap(), {Trap(): 1}, torch.ones(1)]), None, pickle, weights_only=False)
    assert (len(caught), type(loaded[0]), loaded[2].tolist()) == (1, lazyckpt.Opaque, [1])
    with warnings.catch_warnings(action="error"):
        lazyckpt.torch.load(saved(torch.nn.Linear(1, 1).state_dict()))


@pytest.fixture
def flat(tmp_path):
    tensors = {"z": torch.randn(5, 6), "a": torch.arange(4), "m": torch.randn(3).half(), "s": torch.tensor(True)}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


def test_load_file(flat, saved):
    expected = safetensors.torch.load_file(flat)
    for path in (flat, saved(expected)):
        assert_all_same(lazyckpt.torch.load_file(path), expected)


@pytest.mark.parametrize("framework", ["pt", "numpy"])
def test_safe_open(flat, framework):
    with lazyckpt.safe_open(flat, framework) as ours, safetensors.safe_open(flat, framework) as theirs:
        for method in ("keys", "offset_keys", "metadata"):
            assert getattr(ours, method)() == getattr(theirs, method)()
        for name in theirs.offset_keys():
            assert_same(ours.get_tensor(name), theirs.get_tensor(name))
            got, expected = ours.get_slice(name), theirs.get_slice(name)
            assert (got.get_shape(), got.get_dtype()) == (expected.get_shape(), expected.get_dtype())
        for key in np.s_[1:3], np.s_[:, 2:], np.s_[2], np.s_[..., :2]:
            assert_same(ours.get_slice("z")[key], theirs.get_slice("z")[key])
        with pytest.raises(KeyError):
            ours.get_tensor("nothing")
    with pytest.raises(lazyckpt.CheckpointError, match="closed"):
        ours.get_tensor("z")


def test_results_can_be_resized(flat):
    file = lazyckpt.safe_open(flat, "pt")
    for tensor in (file.get_tensor("z"), file.get_slice("z")[1:], lazyckpt.torch.load_file(flat)["z"]):
        assert tensor.untyped_storage().resize_(0).nbytes() == 0
