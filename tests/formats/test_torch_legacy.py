"""The two formats before the zip: the stream of pickles, and the tar."""

import io
import pickle
import struct

import numpy as np
import pytest
import torch

import lazyckpt
from tests.reference import assert_reads_as, assert_same, random_tensor
from tests.samples.torch_formats import Key, legacy, small_tar, state, tar

TYPED = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split()  # noqa: SIM905


@pytest.fixture
def written(tmp_path):
    def write(data):
        (tmp_path / "model.pt").write_bytes(data)
        return tmp_path / "model.pt"

    return write


@pytest.mark.parametrize("protocol", range(1, 6))
def test_every_dtype_and_view(written, protocol):
    tensors = {dtype: random_tensor((3, 5), dtype) for dtype in TYPED}
    base = tensors["float32"]
    tensors |= {"t": base.T, "tail": base[1:, ::2], "scalar": torch.tensor(2), "empty": torch.ones(0, 3)}
    path = written(legacy(tensors, protocol))
    checkpoint = lazyckpt.open(path)
    assert checkpoint.format == "torch-legacy"
    assert_reads_as(checkpoint, torch.load(path, weights_only=False))


def test_tree_and_metadata(written):
    checkpoint, expected = lazyckpt.open(written(legacy(state()))), state()
    assert list(checkpoint) == ["model.weight", "model.column", "model.half", "sparse", "steps.1", "steps.2"]
    tree = lazyckpt.materialize(checkpoint.tree, "torch")
    assert (tree["args"], tree["steps"][0], tree["steps"][3]) == (expected["args"], 3, 0.5)
    assert_same(tree["sparse"].to_dense(), torch.eye(3))
    assert checkpoint["model.weight"].requires_grad
    sizes = {"short": 2, "int": 4, "long": 4}
    assert checkpoint.metadata == {"protocol_version": 1001, "little_endian": True, "type_sizes": sizes}


def test_a_whole_module(written):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
    assert_reads_as(lazyckpt.open(written(legacy(module))), module.state_dict())


def stream(tree, count, data):
    """A file around a pickle whose one storage has the key '7'."""
    whole = io.BytesIO(legacy(None))
    for _ in range(3):
        pickle.load(whole)
    return whole.getvalue()[: whole.tell()] + tree + pickle.dumps(["7"], 2) + struct.pack("<q", count) + data


def python_2_storage(view):
    return b"(U\x07storagectorch\nFloatStorage\nU\x017U\x06cuda:0K\x06" + view + b"tQ"


def test_python_2_strings_and_storage_views(written):
    view = python_2_storage(b"U\x018K\x02K\x03\x87")
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + view + b"K\x01K\x02\x85K\x01\x85tR"
    tree = b"\x80\x02}(U\x02\xc3\xa9" + tensor + b"U\x04root" + python_2_storage(b"N") + b"u."
    path = written(stream(tree, 6, np.arange(6, dtype="f4").tobytes()))
    checkpoint, expected = lazyckpt.open(path), torch.load(path, "cpu", weights_only=False)
    assert_reads_as(checkpoint, {"é": expected["é"], "root": torch.arange(6.0)})
    assert (expected["é"].tolist(), checkpoint["é"].saved_device) == ([3, 4], "cuda:0")


def test_a_view_cannot_leave_its_storage():
    with pytest.raises(lazyckpt.FormatError, match="view leaves"):
        lazyckpt.open(stream(python_2_storage(b"U\x018K\x04K\x03\x87") + b".", 6, bytes(64)))


@pytest.mark.parametrize("read", [lambda tensor: tensor.numpy(), lambda tensor: tensor[1:].torch()])
def test_a_count_that_disagrees_with_the_pickle_is_noticed(written, read):
    checkpoint = lazyckpt.open(written(stream(python_2_storage(b"N") + b".", 5, bytes(24))))
    with pytest.raises(lazyckpt.FormatError, match="has 5 elements"):
        read(checkpoint[""])


def test_zip_magic_in_the_data(written):
    magic = torch.tensor(list(b"PK\x03\x04PK\x05\x06" + bytes(18)), dtype=torch.uint8)
    assert_reads_as(lazyckpt.open(written(legacy({"w": magic}))), {"w": magic})


@pytest.mark.parametrize("make", [lambda: legacy(torch.ones(100)), lambda: small_tar().rstrip(b"\0")])
def test_a_cut_file_says_what_is_missing(make):
    with pytest.raises(lazyckpt.FormatError, match="at least 7 more are missing"):
        lazyckpt.open(make()[:-7])


def test_what_follows_a_checkpoint_is_not_read():
    file = io.BytesIO(legacy({"a": torch.ones(2)}) + legacy({"b": torch.ones(2)}))
    assert list(lazyckpt.open(file)) == ["a"]


def test_tar(written):
    path = written(small_tar())
    checkpoint, expected = lazyckpt.open(path), torch.load(path, weights_only=False)
    first, second, text = expected.pop("more")
    assert_reads_as(checkpoint, expected | {"more.0": first, "more.1": second})
    assert (checkpoint.format, checkpoint.tree["more"][2]) == ("torch-tar", text)
    assert checkpoint.tree["more"][1] is checkpoint.tree["w"]
    assert checkpoint.metadata == {"protocol_version": 1000, "little_endian": True, "type_sizes": {"long": 4}}


def test_tar_variables_parameters_and_empty_tensors():
    one, two = b"U\x0210Q", b"U\x0211Q"
    variable, parameter = b"ctorch.autograd.variable\nVariable\n", b"ctorch.nn.parameter\nParameter\n"
    grad = variable + b")\x81(" + two + b"NN\x89\x89tb"
    items = [
        parameter + b")\x81q\x00(" + one + grad + b"N\x88\x89tb",
        b"h\x00",
        variable + two + b"\x85R\x88\x89N\x87b",
        parameter + one + b"\x85R\x89\x89N\x87b",
        b"U\x0212Q",
    ]
    tensors = {10: (1, (2,), (1,), 0), 11: (1, (2,), (1,), 2), 12: (None, (), (), 0)}
    checkpoint = lazyckpt.open(tar(b"\x80\x02(" + b"".join(items) + b"l.", {1: torch.arange(4.0)}, tensors))
    assert [tensor.numpy().tolist() for tensor in checkpoint.values()] == [[0, 1], [0, 1], [2, 3], [0, 1], []]
    assert [tensor.requires_grad for tensor in checkpoint.values()] == [True, True, True, False, False]
    assert checkpoint["0"].attributes["grad"].numpy().tolist() == [2, 3]


@pytest.mark.parametrize(
    ("tensors", "views"),
    [
        ({10: (1, (5,), (1,), 0)}, []),
        ({10: (1, (2,), (-1,), 3)}, []),
        ({10: (2, (1,), (1,), 0)}, [(2, 1, 3, 2)]),
        ({}, []),
    ],
)
def test_a_tar_cannot_point_outside_its_storages(tensors, views):
    with pytest.raises(lazyckpt.FormatError):
        lazyckpt.open(tar([Key(10)], {1: torch.ones(4)}, tensors, views))


def large_legacy(big):
    return legacy({"before": torch.ones(3), "big": big, "after": torch.ones(3)})


def large_tar(big):
    tensors = {10: (1, big.shape, big.stride(), 0), 11: (2, (3,), (1,), 0)}
    return tar({"big": Key(10), "after": Key(11)}, {1: big.reshape(-1), 2: torch.ones(3)}, tensors)


@pytest.mark.parametrize("make", [large_legacy, large_tar])
def test_a_row_of_a_large_tensor_reads_little(written, s3, make):
    big = torch.rand(4096, 4096)
    path = written(make(big))
    for source in (path, s3.put(path)):
        checkpoint = lazyckpt.open(source)
        assert_same(checkpoint["big"][2000].numpy(), big[2000])
        assert checkpoint.stats.bytes_read < 2_000_000


def test_many_small_headers_share_their_requests(written, s3):
    storages = {key: torch.full((500,), float(key)) for key in range(2000)}
    tensors = {key + 5000: (key, (500,), (1,), 0) for key in storages}
    for data in (tar([Key(key) for key in tensors], storages, tensors), legacy(list(storages.values()))):
        checkpoint = lazyckpt.open(s3.put(written(data)))
        assert checkpoint.stats.requests <= 10
        assert_same(checkpoint["1999"].numpy(), storages[1999])
