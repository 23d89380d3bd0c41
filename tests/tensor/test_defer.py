import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lazyckpt
from tests.reference import assert_same


@pytest.fixture
def pair(saved):
    tensors = {"a": torch.randn(4, 6), "b": torch.randn(4, 6), "h": torch.randn(4, 6).bfloat16()}
    return lazyckpt.open(saved(tensors)), tensors


def test_nothing_is_read_until_it_is_and_it_slices_like_any_other(pair):
    checkpoint, tensors = pair
    before = checkpoint.stats
    total = lazyckpt.defer(np.add, checkpoint["a"], checkpoint["b"])
    assert (total.shape, total.dtype, total.stored_nbytes, checkpoint.stats) == ((4, 6), np.float32, 0, before)
    expected = (tensors["a"] + tensors["b"]).numpy()
    for key in [..., 1, (2, 3), np.s_[::-1, 4:0:-2], np.s_[None, [3, 0, 3]], np.s_[:0]]:
        assert_same(total[key].numpy(), expected[key])
    assert_same(total.T.torch(dtype="float16"), torch.from_numpy(expected).T.half())
    assert_same(pickle.loads(pickle.dumps(total[1:])).numpy(), expected[1:])
    with pytest.raises(ValueError, match="computed"):
        total.raw()


def test_torch_functions_lists_constants_and_chains(pair):
    checkpoint, tensors = pair
    fused = lazyckpt.defer(torch.cat, [checkpoint["h"], checkpoint["h"][:1]], shape=(5, 6), framework="torch")
    scaled = lazyckpt.defer(lambda values, by: values.astype(np.float32) * by, fused, 2, dtype="float32")
    assert_same(lazyckpt.Checkpoint({"x": scaled}).load()["x"], torch.cat([tensors["h"], tensors["h"][:1]]).float() * 2)
    assert_same(lazyckpt.defer(np.max, checkpoint["a"], shape=()).numpy(), tensors["a"].max())


def test_inputs_may_be_changed_in_place(pair):
    checkpoint, tensors = pair
    tensor = lazyckpt.defer(lambda a, b: a.mul_(2).add_(b), checkpoint["a"], checkpoint["a"], framework="torch")
    for _ in range(2):
        assert_same(tensor.torch(), tensors["a"] * 2 + tensors["a"])


def test_the_result_is_checked(pair):
    checkpoint, _ = pair
    with pytest.raises(ValueError, match=r"transpose\(a\).*\(6, 4\).*\(4, 6\)"):
        lazyckpt.defer(np.transpose, checkpoint["a"]).numpy()
    with pytest.raises(TypeError, match="float32.*bfloat16"):
        lazyckpt.defer(np.add, checkpoint["h"], checkpoint["a"]).numpy()
    with pytest.raises(TypeError, match="shape="):
        lazyckpt.defer(np.zeros, 3)


def test_a_save_computes_a_large_tensor_once(tmp_path):
    calls = []
    tensor = lazyckpt.defer(lambda: calls.append(1) or np.arange(6e6), shape=(6_000_000,), dtype="float64")
    loaded = load_file(*lazyckpt.save({"x": tensor}, tmp_path, dtype="float32"))
    assert_same(loaded["x"], torch.arange(6e6))
    assert calls == [1]
