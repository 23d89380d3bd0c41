import argparse
import collections
import io
import zipfile

import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._formats.containers.zip import writer as zip_writer
from tests.reference import Call, assert_all_same, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta|invariant)")


@pytest.fixture(params=["memory", "lazy"])
def through(request, tmp_path, saved):
    """What torch loads after a save, of the object itself or of the tree of torch's own file of it."""

    def run(obj, **options):
        obj = lazyckpt.open(saved(obj)).tree if request.param == "lazy" else obj
        (path,) = lazyckpt.save(obj, tmp_path / "out.pt", **options)
        assert zipfile.ZipFile(path).testzip() is None
        return torch.load(path, weights_only=True, mmap=True)

    return run


def test_plain_values_keep_their_types(through):
    values = [None, True, 0, 255, 256, 70_000, -1, 2**31, -(2**70), 1.5, "é\ud800", b"\xff\0", b"", bytearray(b"x"), 1j]
    values += [(), (1,), (1, 2, 3, 4), {1, 2}, {}, [], {(1, "a"): 2, 3: 4}, collections.Counter("aab")]
    values += [torch.bfloat16, torch.device("cuda:1"), torch.device("cpu"), torch.Size([2, 3]), torch.sparse_coo]
    values += [torch.per_tensor_affine, [str(n) for n in range(300)] * 2]
    loaded = through(values)
    assert loaded == values
    assert list(map(type, loaded)) == list(map(type, values))


def test_what_the_safe_loader_lacks_becomes_its_nearest(through):
    obj = {
        "args": argparse.Namespace(rate=np.float32(0.5), steps=np.int64(3), sizes=collections.deque([1, 2])),
        "counts": collections.defaultdict(list, a=[frozenset({1})]),
        "array": np.arange(6, dtype=">i2").reshape(2, 3).T,
    }
    loaded = through(obj)
    assert_same(loaded.pop("array"), torch.arange(6, dtype=torch.int16).reshape(2, 3).T)
    assert loaded == {"args": {"rate": 0.5, "steps": 3, "sizes": [1, 2]}, "counts": {"a": [{1}]}}


def test_a_training_run_resumes(through):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    loaded = through({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    assert_all_same(loaded["model"], model.state_dict())
    assert loaded["model"]._metadata == model.state_dict()._metadata
    assert loaded["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]
    assert_all_same(loaded["optimizer"]["state"][1], optimizer.state_dict()["state"][1])


def test_ties_parameters_attributes_and_cycles(through):
    weight, frozen, noted = (
        torch.nn.Parameter(torch.randn(3, 3)),
        torch.nn.Parameter(torch.ones(1), False),
        torch.ones(1),
    )
    weight.role, noted.unit = "embedding", ["m", 2]
    obj = {"a": weight, "b": weight, "c": weight.detach(), "frozen": frozen, "noted": noted, "keyed": {weight: 1}}
    obj |= {"leaf": torch.ones(1, requires_grad=True), "meta": torch.ones(2, 3, device="meta"), "self": [obj]}
    loaded = through(obj, dtype="float16")
    assert loaded["a"] is loaded["b"] is next(iter(loaded["keyed"]))
    assert loaded["a"].data_ptr() == loaded["c"].data_ptr()
    assert_same(loaded["c"], weight.half())
    kinds = [(type(loaded[name]).__name__, loaded[name].requires_grad) for name in ("a", "c", "frozen", "leaf")]
    assert kinds == [("Parameter", True), ("Tensor", False), ("Parameter", False), ("Tensor", True)]
    assert (loaded["a"].role, loaded["noted"].unit) == ("embedding", ["m", 2])
    assert (loaded["meta"].is_meta, loaded["meta"].shape) == (True, (2, 3))
    assert loaded["self"][0] is loaded


def test_sparse_tensors_stay_sparse(through):
    dense = torch.randn(4, 6).relu()
    tensors = [dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csr(), dense.to_sparse_csc()]
    tensors += [dense.to_sparse_bsr((2, 3)), dense.to_sparse_bsc((2, 3)), torch.zeros(2, 2).to_sparse()]
    tensors.append(torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,)))
    for dtype in (torch.float32, torch.float64):
        for got, expected in zip(through(tensors, dtype=dtype), tensors, strict=True):
            assert got.layout == expected.layout
            assert not got.is_sparse or got.is_coalesced() == expected.is_coalesced()
            assert_same(got.to_dense(), expected.to_dense().to(dtype))


def test_quantized_tensors_stay_quantized(through):
    values, scales = torch.randn(3, 5), torch.tensor([0.1, 0.2, 0.3])
    kinds = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
    tensors = [torch.quantize_per_tensor(values, 0.3, 2, kind) for kind in kinds]
    tensors.append(tensors[0].t())
    tensors.append(torch.quantize_per_channel(values, scales.double(), torch.tensor([0, 1, 2]), 0, torch.qint8))
    tensors.append(torch.quantize_per_channel(values.T, scales, torch.tensor([0.5, 1, 2]), 1, torch.quint8))
    for got, expected in zip(through(tensors, dtype="float16"), tensors, strict=True):
        assert (got.dtype, got.qscheme(), got.shape) == (expected.dtype, expected.qscheme(), expected.shape)
        assert_same(got.int_repr(), expected.int_repr())
        assert_same(got.dequantize(), expected.dequantize())


def test_a_slice_of_a_quantized_tensor_takes_its_scales_along(tmp_path, saved):
    scales, zeros = torch.tensor([0.1, 0.2, 0.3]).double(), torch.tensor([0, 1, 2])
    whole = torch.quantize_per_channel(torch.randn(3, 5), scales, zeros, 0, torch.qint8)
    loaded = torch.load(*lazyckpt.save(lazyckpt.open(saved(whole))[""][[2, 0], 1:].T, tmp_path / "out.pt"))
    assert loaded.is_quantized
    assert_same(loaded.dequantize(), whole.dequantize()[[2, 0], 1:].T)


def test_sparse_indices_out_of_range_are_not_passed_on(tmp_path, saved):
    data = torch.tensor([[9]]), torch.ones(1), torch.Size([3]), False
    checkpoint = lazyckpt.open(saved({"s": Call(torch._utils._rebuild_sparse_tensor, torch.sparse_coo, data)}))
    with pytest.raises(lazyckpt.FormatError, match="'s'.*out of range"):
        lazyckpt.save(checkpoint, tmp_path / "out.pt")


@pytest.mark.parametrize("zip64_from", [0xFFFFFFFF, 1000])
def test_members_are_aligned_with_and_without_zip64(tmp_path, monkeypatch, zip64_from):
    monkeypatch.setattr(zip_writer, "_ZIP64_FROM", zip64_from)
    tensors = {f"w{n}": torch.randn(n * 101) for n in range(5)}
    (path,) = lazyckpt.save(tensors, tmp_path / "out.pt")
    assert (b"PK\6\6" in (tmp_path / "out.pt").read_bytes()) == (zip64_from == 1000)
    assert zipfile.ZipFile(path).testzip() is None
    loaded = torch.load(path, mmap=True)
    assert_all_same(loaded, tensors)
    assert_all_same(lazyckpt.open(path).load("torch"), tensors)
    assert {tensor.data_ptr() % 64 for tensor in loaded.values()} == {0}


def test_more_members_than_a_plain_zip_counts():
    from lazyckpt._storage.output import StreamOutput

    buffer = io.BytesIO()
    archive = zip_writer.ZipWriter(StreamOutput(buffer))
    for n in range(66_000):
        archive.add(str(n), b"x")
    archive.close()
    assert b"PK\6\6" in buffer.getvalue()[-100:]
    assert zipfile.ZipFile(buffer).read("65999") == b"x"
