import itertools
import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lazyckpt
from tests.reference import NUMERIC, assert_all_same, assert_reads_as, assert_same, bits, random_tensor


def build(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype, shape, first, last):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


@pytest.mark.parametrize("dtype", [name for name in NUMERIC if name != "complex128"])
def test_every_dtype(tmp_path, dtype):
    path = tmp_path / "model.safetensors"
    save_file({str(shape): random_tensor(shape, dtype) for shape in [(3, 4), (), (0, 2), (5,)]}, path)
    checkpoint, expected = lazyckpt.open(path), load_file(path)
    assert_reads_as(checkpoint, {name: expected[name] for name in checkpoint})
    assert set(checkpoint) == set(expected)
    assert {(tensor.stored_as, tensor.torch_dtype) for tensor in checkpoint.values()} == {(dtype, dtype)}


def test_float4_keeps_torchs_packed_shape(tmp_path):
    path, packed = tmp_path / "model.safetensors", random_tensor((2, 3), "float4_e2m1fn_x2")
    save_file({"w": packed}, path)
    assert_all_same(lazyckpt.open(path).load("torch"), load_file(path))
    assert lazyckpt.open(path)["w"].numpy().tobytes() == bits(packed)


@pytest.mark.parametrize(("code", "shape"), [("F6_E2M3", [4]), ("F6_E3M2", [2, 2]), ("F4", [2, 3])])
def test_types_with_no_array_form_give_their_bytes_and_block_nothing(code, shape):
    checkpoint = lazyckpt.open(build({"w": entry(code, shape, 0, 3), "b": entry("U8", [1], 3, 4)}, b"abcd"))
    assert (checkpoint["w"].shape, checkpoint["w"].raw(), checkpoint["w"].stored_nbytes) == (tuple(shape), b"abc", 3)
    assert checkpoint["b"].numpy().tobytes() == b"d"
    with pytest.raises(lazyckpt.CheckpointError, match=r"<bytes>: tensor 'w'.*raw\(\)"):
        checkpoint["w"].numpy()


@pytest.mark.parametrize("metadata", [None, {"format": "pt", "é": "ü"}, {"shape": "round", "dtype": "F32"}])
def test_metadata_and_tree(tmp_path, metadata):
    path = tmp_path / "weights"
    save_file({"a.b": torch.ones(2)}, path, metadata)
    checkpoint = lazyckpt.open(path)
    assert checkpoint.metadata == (safe_open(path, "pt").metadata() or {})
    assert (checkpoint.format, checkpoint.globals, list(checkpoint.tree)) == ("safetensors", (), ["a.b"])


def test_entries_may_be_listed_in_any_order():
    spans = {"a": (0, 2), "empty": (2, 2), "b": (2, 5), "c": (5, 6)}
    for names in itertools.permutations(spans):
        header = {name: entry("U8", [spans[name][1] - spans[name][0]], *spans[name]) for name in names}
        loaded = lazyckpt.open(build(header, b"aabbbc")).load()
        assert [loaded[name].tobytes() for name in spans] == [b"aa", b"", b"bbb", b"c"]
        header["b"]["data_offsets"] = [1, 4]
        with pytest.raises(lazyckpt.FormatError, match="overlaps"):
            lazyckpt.open(build(header, b"aabbbc"))


def test_an_unpadded_header_gives_aligned_arrays(tmp_path):
    values = np.arange(4.0)
    for padding in range(8):
        path = tmp_path / str(padding)
        path.write_bytes(build({"w" * (padding + 1): entry("F64", [4], 0, 32)}, values.tobytes()))
        (tensor,) = lazyckpt.open(path).values()
        assert tensor.numpy().flags.aligned
        assert_same(tensor.numpy(), values)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"w": entry("F32", [3], 0, 8)}, "'w'.*does not fill"),
        ({"v": entry("U8", [4], 0, 4), "w": entry("U8", [4], 4, 7)}, "'w'.*does not fill"),
        ({"w": entry("F33", [2], 0, 8)}, "'w'.*'F33' is not"),
        ({"w": entry("F32", [-2], 0, 8)}, "'w'.*not valid"),
        ({"w": entry("F32", [2.0], 0, 8)}, "'w'.*not valid"),
        ({"w": entry("F32", [0, 2**62, 2**62], 0, 0)}, "'w'.*overflows"),
        ({"w": entry("U8", [9], 0, 9)}, "truncated.* 1 more"),
        ({"w": {"dtype": "U8", "data_offsets": [0, 1]}}, "'w'.*shape"),
        ({"w": None}, "'w'.*data_offsets"),
        ({"v": entry("U8", [4], 0, 4), "w": entry("U8", [4], 2, 6)}, "'w'.*overlaps"),
        ({"w": entry("U8", [4], 2, 6)}, "'w'.*gap"),
    ],
)
def test_a_bad_header_names_the_tensor_and_the_cause(header, cause):
    with pytest.raises(lazyckpt.FormatError, match=f"<bytes>: .*{cause}"):
        lazyckpt.open(build(header, bytes(8)))
