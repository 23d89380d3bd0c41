import argparse
import collections
import struct
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import lazyckpt
from tests.reference import (
    NUMERIC,
    PACKED,
    Call,
    assert_all_same,
    assert_reads_as,
    assert_same,
    bits,
    random_tensor,
    rezip,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise AssertionError


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Sequential(nn.ReLU(), nn.Linear(4, 2, bias=False)))


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_dtype_in_every_protocol(saved, protocol):
    tensors = {dtype: random_tensor((2, 3), dtype) for dtype in NUMERIC}
    assert_reads_as(lazyckpt.open(saved(tensors, pickle_protocol=protocol)), tensors)


@pytest.mark.parametrize("dtype", PACKED)
def test_types_that_numpy_lacks_keep_their_bits(saved, dtype):
    expected = random_tensor((2, 3), dtype)
    tensor = lazyckpt.open(saved(expected))[""]
    assert_same(tensor.torch(), expected)
    assert (tensor.numpy().shape, tensor.numpy().tobytes(), tensor.stored_as) == ((2, 3), bits(expected), dtype)


def test_views_and_sign_bits(saved):
    base, z = torch.randn(4, 5, 6), torch.randn(3, 4, dtype=torch.complex64)
    tensors = {
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "offset": base[1:, 2, ::2],
        "expanded": base[0, :, :1].expand(3, 5, 7),
        "windows": base.flatten().unfold(0, 5, 2),
        "scalar": base[1, 2, 3],
        "empty": base[:, :0],
        "conj": z.conj().T,
        "neg": z.clone().conj().imag,
        "both": torch._neg_view(z.conj()),
        "neg_bf16": torch._neg_view(base.bfloat16()),
        "neg_scalar": torch._neg_view(torch.tensor(3)),
    }
    checkpoint = lazyckpt.open(saved(tensors))
    assert_reads_as(checkpoint, tensors)
    assert checkpoint["conj"][1:].raw() == bits(z.T[1:])
    assert (checkpoint["expanded"].nbytes, checkpoint["expanded"].stored_nbytes) == (420, 20)


def test_parameters_attributes_and_subclasses(saved):
    plain, parameter, extra = torch.randn(2), nn.Parameter(torch.randn(2), requires_grad=False), torch.randn(3)
    plain.note, parameter.scale = "hello", extra
    tensors = {"plain": plain, "p": parameter, "q": nn.Parameter(torch.ones(1)), "sub": extra.as_subclass(Tagged)}
    checkpoint = lazyckpt.open(saved(tensors))
    assert_reads_as(checkpoint, tensors)
    assert [tensor.requires_grad for tensor in checkpoint.values()] == [False, False, True, False]
    assert checkpoint["plain"].attributes == {"note": "hello"}
    assert_same(checkpoint["p"].attributes["scale"].numpy(), extra)


def test_the_tensors_inside_wrappers_and_nested_tensors_are_named(saved):
    inner, rows = torch.randn(2, 2), [torch.randn(2), torch.randn(3)]
    checkpoint = lazyckpt.open(saved({"w": Wrapper(inner), "n": torch.nested.nested_tensor(rows)}))
    assert checkpoint.tree["w"].name.endswith("Wrapper")
    assert_same(checkpoint["w.inner"].numpy(), inner)
    assert_same(checkpoint["n.0"].numpy(), torch.cat(rows))


def test_rebuild_functions_of_other_versions_and_devices(saved):
    values, utils = torch.randn(2, 3), torch._utils
    calls = {
        "v1": Call(utils._rebuild_tensor, values._typed_storage(), 1, (2,), (3,)),
        "type": Call(
            torch._tensor._rebuild_from_type,
            utils._rebuild_tensor,
            Tagged,
            (values._typed_storage(), 0, (6,), (1,)),
            {},
        ),
        "numpy": Call(utils._rebuild_device_tensor_from_numpy, values.numpy(), torch.bfloat16, "xla:0", False),
        "cpu": Call(utils._rebuild_device_tensor_from_cpu_tensor, values, torch.float32, "mtia:1", True),
    }
    checkpoint = lazyckpt.open(saved(calls))
    assert_reads_as(
        checkpoint, {"v1": values[:, 1], "type": values.flatten(), "numpy": values.bfloat16(), "cpu": values}
    )
    assert [tensor.saved_device for tensor in checkpoint.values()] == ["cpu", "cpu", "xla:0", "mtia:1"]


def test_bare_storages(saved):
    first, second = torch.randn(5), torch.arange(3)
    checkpoint = lazyckpt.open(saved([first._typed_storage(), second.untyped_storage(), first[1:]]))
    assert_reads_as(checkpoint, {"0": first, "1": second.view(torch.uint8), "2": first[1:]})


def test_a_meta_tensor_has_a_shape_and_no_values(saved):
    checkpoint = lazyckpt.open(saved({"ghost": torch.empty(2**20, 2**20, device="meta"), "real": torch.ones(1)}))
    ghost = checkpoint["ghost"]
    assert (ghost[:2].shape, ghost.saved_device, ghost.stored_nbytes, ghost.is_meta) == ((2, 2**20), "meta", 0, True)
    for read in (ghost.numpy, ghost.torch, ghost.raw, ghost[:0].numpy, checkpoint.load):
        with pytest.raises(lazyckpt.CheckpointError, match="model0.pt: tensor 'ghost'.*meta device"):
            read()


def sparse_tensors():
    def dense(*shape):
        return torch.randn(shape) * (torch.rand(shape) < 0.4)

    batch = torch.randn(2, 4, 6) * (torch.rand(4, 6) < 0.4)
    return {
        "coo": dense(4, 5, 3).to_sparse(),
        "hybrid": dense(4, 5, 3).to_sparse(2),
        "duplicates": torch.sparse_coo_tensor([[0, 2, 0], [1, 1, 1]], [1.0, 2.0, 4.0], (3, 2)),
        "nothing": torch.zeros(3, 3).to_sparse(),
        "bfloat16": dense(4, 6).bfloat16().to_sparse(),
        "csr": dense(4, 6).to_sparse_csr(),
        "csc": dense(4, 6).to_sparse_csc(),
        "bsr": dense(4, 6).to_sparse_bsr((2, 3)),
        "bsc": dense(4, 6).to_sparse_bsc((2, 3)),
        "batched": batch.to_sparse_csr(),
        "batched_blocks": batch.to_sparse_bsc((2, 2)),
        "hybrid_blocks": dense(4, 6, 2).to_sparse_bsr((2, 3), dense_dim=1),
    }


def test_sparse_layouts(saved):
    tensors = sparse_tensors()
    checkpoint = lazyckpt.open(saved(tensors))
    for name, loaded in checkpoint.load("torch").items():
        dense = tensors[name].to_dense() + 0  # without negative zeros
        assert loaded.layout == tensors[name].layout
        assert_same(loaded.to_dense() + 0, dense)
        assert_same(checkpoint[name].numpy(), dense)
        assert_same(checkpoint[name][[2 % len(dense), 0, 0], 1:].numpy(), dense[[2 % len(dense), 0, 0], 1:])
        assert checkpoint[name][1:].torch().is_sparse
        assert_same(checkpoint[name][1:].torch().to_dense(), dense[1:])


def test_a_huge_sparse_tensor_slices_and_stays_sparse(saved):
    tensor = lazyckpt.open(saved(torch.sparse_coo_tensor([[5], [7]], [2.0], (10**7, 10**7))))[""]
    assert tensor[5, 6:9].numpy().tolist() == [0, 2, 0]
    assert tensor.torch()._nnz() == 1
    with pytest.raises(lazyckpt.LimitError, match="400.0 TB"):
        tensor.numpy()


@pytest.mark.parametrize("index", [3, -1])
def test_a_sparse_index_out_of_range(saved, index):
    tensor = lazyckpt.open(saved({"s": torch.sparse_coo_tensor([[index]], [1.0], (3,), check_invariants=False)}))["s"]
    for read in (tensor.numpy, tensor.torch):
        with pytest.raises(lazyckpt.FormatError, match="'s'.*out of range"):
            read()


def quantized_tensors():
    values, scales = torch.randn(6, 40) * 9, torch.rand(40).double() / 7 + 0.01
    per_tensor = {str(t): torch.quantize_per_tensor(values, 0.137, 3, t) for t in (torch.qint8, torch.quint8)}
    return per_tensor | {
        "qint32": torch.quantize_per_tensor(values, 1.37e-7, 3, torch.qint32),
        "transposed": per_tensor["torch.qint8"].t(),
        "channels": torch.quantize_per_channel(values, scales, torch.randint(0, 9, (40,)), 1, torch.qint8),
        "wide_channels": torch.quantize_per_channel(values, scales / 1e7, torch.randint(0, 9, (40,)), 1, torch.qint32),
        "floats": torch.quantize_per_channel(values, scales[:6].float(), torch.rand(6), 0, torch.quint8),
        "4x2": torch.quantize_per_tensor(values[:3, :5].contiguous(), 1.37, 3, torch.quint4x2),
        "2x4": torch.quantize_per_tensor(values[:3, :5].contiguous(), 4.37, 1, torch.quint2x4),
    }


@pytest.mark.parametrize(
    "name", ["torch.qint8", "torch.quint8", "qint32", "transposed", "channels", "wide_channels", "floats", "4x2", "2x4"]
)
def test_quantized(saved, name):
    expected = quantized_tensors()[name]
    tensor, dense = lazyckpt.open(saved(expected))[""], expected.dequantize()
    assert_same(tensor.numpy(), dense)
    assert_same(tensor.torch(dtype="float32"), dense)
    assert (tensor.torch().dtype, tensor.torch().qscheme()) == (expected.dtype, expected.qscheme())
    assert tensor.torch_dtype == expected.dtype
    assert tensor.raw() == bits(expected.int_repr())
    assert_same(tensor.torch().dequantize(), dense)
    for index in (np.s_[1:, [3, 0]], np.s_[2], np.s_[:, 1], np.s_[None, :2]):
        assert_same(tensor[index].numpy(), dense[index])
        torch.testing.assert_close(tensor[index].torch().dequantize(), dense[index])


def test_big_endian(saved, monkeypatch):
    tensors = {dtype: random_tensor((2, 3), dtype) for dtype in ("int64", "bfloat16", "complex64", "uint16", "int8")}

    def swapped(tensor):
        copy = tensor.clone()
        copy.untyped_storage().byteswap(tensor.dtype)
        return copy

    with monkeypatch.context() as patch:
        stored = {name: swapped(tensor) for name, tensor in tensors.items()}
        patch.setattr(sys, "byteorder", "big")
        path = saved(stored)
    assert_reads_as(lazyckpt.open(path), tensors)
    assert lazyckpt.open(path)["int64"].raw() == bits(stored["int64"])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize("folder", ["model0/", "new top/model0/", "", "windows\\"])
def test_zipped_again(saved, tmp_path, monkeypatch, compression, zip64, folder):
    tensors = {"big": torch.randn(700, 1000), "small": torch.arange(5), "empty": torch.ones(0)}
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    path = rezip(saved(tensors), tmp_path / "again", lambda n, d: (n.replace("model0/", folder), d), compression, zip64)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/model0/._data.pkl", b"junk")
        archive.comment = b"a comment " * 500
    checkpoint = lazyckpt.open(path)
    assert_reads_as(checkpoint, tensors)
    assert_same(checkpoint["big"][[600, 3], ::-7].numpy(), tensors["big"].numpy()[[600, 3], ::-7])


def test_a_deflated_member_is_decoded_once_for_all_its_views(saved, tmp_path):
    base = torch.randn(6, 1_000_000)
    path = rezip(saved(list(base)[::-1]), tmp_path / "again", compression=zipfile.ZIP_DEFLATED)
    checkpoint = lazyckpt.open(path)
    assert_same(torch.stack(list(checkpoint.load("torch").values())), base.flip(0))
    assert checkpoint.stats.bytes_read < path.stat().st_size * 1.01


def test_a_data_offset_that_was_guessed_wrong_is_corrected(saved, tmp_path):
    tensors, path = {"a": torch.randn(50), "b": torch.randn(60)}, tmp_path / "gaps.pt"
    with zipfile.ZipFile(saved(tensors)) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
            new.fp.write(b"dead space")
            new.start_dir = new.fp.tell()
    assert_all_same(lazyckpt.open(path).load(), tensors)
    assert_same(lazyckpt.open(path)["b"].numpy(), tensors["b"])


def test_damage_to_the_container(saved, tmp_path):
    path = saved({"w": torch.ones(8)})
    for change, cause in [
        (lambda name, data: None if name.endswith("data/0") else (name, data), "storage 'model0/data/0' is not in"),
        (lambda name, data: (name, data[:-4] if name.endswith("data/0") else data), "too few"),
        (lambda name, data: (name, data[:-9] if name.endswith("pkl") else data), "cut short"),
        (lambda name, data: (name, data.replace(b"K\x08\x85", b"K\x09\x85")), "needs 36 bytes"),
        (lambda name, data: (name, b"middle" if name.endswith("byteorder") else data), "byte order"),
    ]:
        with pytest.raises(lazyckpt.FormatError, match=f"bad.pt: .*{cause}"):
            lazyckpt.open(rezip(path, tmp_path / "bad.pt", change))
    with pytest.raises(lazyckpt.FormatError, match="CRC"):
        lazyckpt.open(path.read_bytes().replace(b"K\x08\x85", b"K\x07\x85"))
    data = bytearray(path.read_bytes())
    struct.pack_into("<H", data, zipfile.ZipFile(path).getinfo("model0/data/0").header_offset + 28, 999)
    with pytest.raises(lazyckpt.FormatError, match="tensor 'w'.*disagrees"):
        lazyckpt.open(data).load()


def test_a_pickled_module_has_the_names_of_its_state_dict(saved):
    module = network()
    module.register_buffer("cache", torch.randn(2), persistent=False)
    module.twin, module.plain = module[0], torch.randn(3)
    checkpoint = lazyckpt.open(saved(module))
    assert_reads_as(checkpoint, module.state_dict())
    assert checkpoint.tree.name == "torch.nn.modules.container.Sequential"
    assert_same(checkpoint.tree.state["_buffers"]["cache"].numpy(), module.cache)
    assert_same(checkpoint.tree.state["plain"].numpy(), module.plain)


def trained():
    module = network()
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    return module, optimizer


def test_a_pickled_optimizer_keeps_its_state_by_parameter(saved):
    module, optimizer = trained()
    checkpoint = lazyckpt.open(saved(optimizer))
    state = checkpoint.tree.state
    for n, (lazy, parameter) in enumerate(zip(state["param_groups"][0]["params"], module.parameters(), strict=True)):
        assert_same(lazy.torch(), parameter)
        assert_same(state["state"][lazy]["exp_avg"].torch(), optimizer.state[parameter]["exp_avg"])
        assert_same(checkpoint[f"state.{n}.exp_avg"].torch(), optimizer.state[parameter]["exp_avg"])


def test_a_training_checkpoint_gives_torchs_tree(saved):
    module, optimizer = trained()
    plain = {
        "epoch": 3,
        "hyper_parameters": argparse.Namespace(lr=0.1),
        "kinds": [torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3]), torch.sparse_csr],
        "loops": collections.defaultdict(list, a=[1]),
    }
    tensors = {"state_dict": module.state_dict(), "optimizer_states": [optimizer.state_dict()["state"]]}
    path = saved(plain | tensors)
    checkpoint, expected = lazyckpt.open(path), torch.load(path, weights_only=False)
    got = lazyckpt.materialize(checkpoint.tree, "torch")
    for key in plain:
        assert checkpoint.tree[key] == got[key] == expected[key]
    assert list(map(type, got["kinds"])) == list(map(type, expected["kinds"]))
    torch.testing.assert_close([got[key] for key in tensors], [expected[key] for key in tensors], rtol=0, atol=0)
    assert got["state_dict"]._metadata == expected["state_dict"]._metadata
    assert "optimizer_states.0.0.exp_avg" in checkpoint
    assert {"argparse.Namespace", "torch._utils._rebuild_tensor_v2"} <= set(checkpoint.globals)
    assert (checkpoint.format, checkpoint.metadata) == ("torch-zip", {})


def test_names_that_collide_lose_nothing(saved):
    one, two, three = torch.randn(3, 2)
    loop = {"a.b": one, "a": {"b": two, "b#1": three}, 0: one, "0": two, (1, "x"): three}
    loop["self"] = loop
    checkpoint = lazyckpt.open(saved(loop))
    assert_reads_as(checkpoint, {"a.b": one, "a.b#1": two, "a.b#1#1": three, "0": one, "0#1": two, "(1, 'x')": three})
    assert checkpoint.tree["self"] is checkpoint.tree
