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


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_an_elementwise_function_gets_slices_of_all_tensors_which_broadcast(pair, framework):
    checkpoint, tensors = pair
    column, shapes = torch.randn(4, 1), []

    def function(a, others, by):
        shapes.append(tuple(a.shape))
        a *= by
        return a + others["row"] * others["column"]

    others = {"row": checkpoint["b"][2], "column": column if framework == "torch" else column.numpy()}
    tensor = lazyckpt.defer(function, checkpoint["a"], others, 3, framework=framework, elementwise=True)
    expected = (tensors["a"] * 3 + tensors["b"][2] * column).numpy()
    for key in [..., np.s_[::-1, 4:0:-2], np.s_[None, [3, 0, 3]], np.s_[:0], (2, 3), 1]:
        assert_same(tensor[key].numpy(), expected[key])
    assert shapes[-2:] == [(1, 1), (1, 6)]


def test_an_elementwise_function_reads_only_the_slice_and_is_saved_in_pieces(saved, tmp_path):
    values = torch.randn(1500, 1000).bfloat16()
    checkpoint, sizes = lazyckpt.open(saved({"w": values}), mmap=False), []
    tensor = lazyckpt.defer(lambda w: sizes.append(w.size) or -w, checkpoint["w"], elementwise=True)
    before = checkpoint.stats.bytes_read
    assert_same(tensor[9].torch(), -values[9])
    assert checkpoint.stats.bytes_read - before < 4000
    assert_same(load_file(*lazyckpt.save({"w": tensor}, tmp_path / "out.safetensors"))["w"], -values)
    assert sum(sizes) == values.numel() + 1000 and max(sizes) < values.numel()


def test_an_elementwise_function_is_frozen_pickled_and_checked(pair, tmp_path):
    checkpoint, tensors = pair
    shift = np.ones(6, np.float32)
    tensor = lazyckpt.defer(np.add, checkpoint["a"], shift, elementwise=True)
    assert_same(pickle.loads(pickle.dumps(tensor))[1].torch(), tensors["a"][1] + 1)
    saving = lazyckpt.save_async(lazyckpt.average([{"w": tensor}, {"w": tensor}]), tmp_path / "out.safetensors")
    shift += 1
    assert_same(load_file(*saving.result())["w"], tensors["a"] + 1)
    with pytest.raises(ValueError, match=r"broadcast to \(4, 6\), and one is \(4,\)"):
        lazyckpt.defer(np.add, checkpoint["a"], np.ones(4), elementwise=True)
    with pytest.raises(ValueError, match="shape of the slices"):
        lazyckpt.defer(np.sum, checkpoint["a"], elementwise=True).numpy()
