import collections
import dataclasses
import gc
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._storage.local.file import LocalFile
from lazyckpt._storage.pages import Scratch
from lazyckpt._storage.source import Costs
from tests.reference import assert_all_same, assert_same, random_tensor


def watch_reads(monkeypatch, note):
    """Call `note(offset, length)` before each read of a local file. The read itself takes its usual path."""
    read_into, read_to_addresses = LocalFile.read_into, LocalFile.read_to_addresses

    def to_buffers(self, offset, buffers):
        note(offset, sum(map(len, buffers)))
        read_into(self, offset, buffers)

    def to_addresses(self, offset, spans):
        note(offset, int(spans[:, 1].sum()))
        read_to_addresses(self, offset, spans)

    monkeypatch.setattr(LocalFile, "read_into", to_buffers)
    monkeypatch.setattr(LocalFile, "read_to_addresses", to_addresses)


def test_small_tensors_share_requests_and_large_ones_are_split_evenly(saved, monkeypatch):
    tensors = {f"small{n}": torch.randn(100) for n in range(3000)} | {"large": torch.randn(9, 1_000_000)}
    checkpoint, lengths = lazyckpt.open(saved(tensors)), {}
    watch_reads(monkeypatch, lengths.__setitem__)
    assert_all_same(checkpoint.load(), tensors)
    assert len(lengths) <= 6
    assert max(lengths.values()) <= 10 << 20
    assert sum(lengths.values()) >= sum(tensor.nbytes for tensor in tensors.values())


def test_a_large_read_starts_with_long_requests_and_takes_no_more_scratch(saved, monkeypatch):
    tensors = {str(n): torch.randn(1000 + n) for n in range(600)}
    tensors |= {"view": tensors["40"][5:], "large": torch.randn(100_000), "turned": torch.randn(300, 300).T}
    checkpoint = lazyckpt.open(saved(tensors))
    lengths, scratches, take = {}, [], Scratch.take
    monkeypatch.setattr(LocalFile, "costs", Costs(gap=9000, piece=20_000, workers=4, peek=512, longest=160_000))
    watch_reads(monkeypatch, lengths.__setitem__)
    monkeypatch.setattr(Scratch, "take", lambda self, size: scratches.append(size) or take(self, size))
    assert_all_same(checkpoint.load(), tensors)
    assert 130_000 < lengths[min(lengths)] <= max(lengths.values()) <= 160_000
    assert lengths[max(lengths)] <= 25_000
    some = list(tensors)[::2]
    assert_all_same(checkpoint.select(*some).load(), {name: tensors[name] for name in some})
    assert max(scratches) <= 25_000


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_ties_are_read_once_and_stay_tied(saved, framework):
    weight = torch.randn(500, 500)
    checkpoint = lazyckpt.open(
        saved({"embed": weight, "head": weight.detach(), "row": weight[1], "twin": weight.clone()})
    )
    loaded = checkpoint.load(framework)
    assert loaded["embed"] is loaded["head"]
    assert checkpoint.stats.bytes_read < 2.01 * weight.nbytes
    loaded["embed"][:] = 0
    assert_same(loaded["row"], weight[1])
    assert_same(loaded["twin"], weight)


def test_results_are_aligned_writable_and_freed_one_by_one(tmp_path):
    arrays = {str(size): np.ones(size, np.uint8) for size in (3, 2**21 + 1, 1001, 2**22)}
    (path,) = lazyckpt.save(arrays, tmp_path / "model.safetensors")
    loaded = lazyckpt.open(path).load()
    assert all(array.ctypes.data % 64 == 0 and array.flags.writeable for array in loaded.values())

    def owner(array):
        return owner(array.base) if isinstance(array.base, np.ndarray) else array

    owners = {name: weakref.ref(owner(array)) for name, array in loaded.items()}
    gc.disable()
    try:
        kept = loaded["1001"]
        del loaded
        assert [name for name, reference in owners.items() if reference() is not None] == [str(len(kept))]
    finally:
        gc.enable()


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["bfloat16", "torch.bfloat16", torch.bfloat16, ml_dtypes.bfloat16])
def test_one_dtype_casts_only_the_wide_floats(saved, framework, dtype):
    tensors = {"f32": torch.randn(700, 900).T, "f16": torch.randn(3).half(), "int": torch.arange(3)}
    tensors["f8"] = random_tensor((3,), "float8_e4m3fn")
    expected = tensors | {name: tensors[name].bfloat16() for name in ("f32", "f16")}
    assert_all_same(lazyckpt.open(saved(tensors)).load(framework, dtype=dtype), expected)


def test_a_function_chooses_each_dtype(saved):
    checkpoint = lazyckpt.open(saved({"model": {"a": torch.arange(3), "b": torch.ones(2, 2)}}))

    def choose(name, tensor):
        return np.float16 if name.endswith("a") and tensor.ndim == 1 else None

    assert [str(array.dtype) for array in checkpoint.load(dtype=choose).values()] == ["float16", "float32"]
    assert lazyckpt.materialize(checkpoint.tree, dtype=choose)["model"]["a"].dtype == np.float16


def test_bad_arguments(saved):
    checkpoint = lazyckpt.open(saved({"w": torch.ones(1)}))
    for options in ({"framework": "keras"}, {"dtype": "float17"}, {"device": "cuda"}, {"max_memory": "lots"}):
        with pytest.raises(ValueError, match=next(iter(options.values()))):
            checkpoint.stream(**options)


def test_stream_keeps_order_and_bounds_its_read_ahead(saved):
    tensors = {str(n): torch.randn(2_000_000 if n == 7 else 50_000) for n in range(30)}
    checkpoint = lazyckpt.open(saved(tensors))
    streamed, handed_out = {}, 0
    for name, array in checkpoint.stream(max_memory="1MB"):
        streamed[name] = array
        handed_out += array.nbytes
        for thread in threading.enumerate():
            if thread.name == "lazyckpt":
                thread.join()
        assert checkpoint.stats.bytes_read - handed_out <= (20_000 if name == "7" else 1_000_000)
    assert_all_same(streamed, tensors)


def test_an_error_in_a_reader_reaches_the_caller(saved, monkeypatch):
    checkpoint = lazyckpt.open(saved([torch.zeros(3_000_000) for _ in range(4)]))

    def failing(offset, length):
        if offset > 30_000_000:
            raise OSError("the disk is on fire")

    watch_reads(monkeypatch, failing)
    for read in (checkpoint.load, lambda: list(checkpoint.stream(max_memory="30MB"))):
        with pytest.raises(OSError, match="on fire"):
            read()


@dataclasses.dataclass(frozen=True)
class Holder:
    item: object


def test_materialize_keeps_the_structure(saved):
    weight, leaf = torch.randn(4, 3), object()
    checkpoint, point = lazyckpt.open(saved({"w": weight})), collections.namedtuple("Point", "x y")
    lazy = checkpoint["w"]
    got = lazyckpt.materialize({1: [point(lazy[0], leaf)], "all": checkpoint, "d": Holder((lazy.T, "text"))}, "torch")
    assert (type(got[1][0]), got[1][0].y, got["d"].item[1]) == (point, leaf, "text")
    assert_all_same({1: got[1][0].x, 2: got["all"]["w"], 3: got["d"].item[0]}, {1: weight[0], 2: weight, 3: weight.T})
    assert_same(lazyckpt.materialize(lazy), weight)


def test_materialize_into(saved):
    weight = torch.randn(4, 3)
    lazy = lazyckpt.open(saved(weight))[""]
    fused, parameter = np.zeros((4, 6), np.float32), torch.nn.Parameter(torch.zeros(3, 4, dtype=torch.bfloat16))
    swapped = np.zeros((4, 3), ">f8")
    into = {"halves": [fused[:, :3], fused[::-1, 3:]], "p": parameter.T, "swapped": swapped, "new": None}
    got = lazyckpt.materialize(
        {"halves": [lazy, lazy[:]], "p": lazy[:], "swapped": lazy[:], "new": lazy[0], "n": 1}, into=into
    )
    assert_same(fused, torch.cat([weight, weight.flip(0)], 1))
    assert_same(parameter, weight.T.bfloat16())
    assert (swapped == weight.numpy()).all()
    assert got["halves"][1] is into["halves"][1]
    assert (got["p"] is into["p"], got["n"], parameter._version) == (True, 1, 1)
    assert_same(got["new"], weight[0])


def test_materialize_checks_every_target_before_it_writes(saved):
    lazy, good = lazyckpt.open(saved(torch.ones(3)))[""], np.zeros(3, np.float32)
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    for bad, cause in [
        ([np.zeros(4)], "shape"),
        ([frozen], "read-only"),
        ([], "nothing for '1'"),
        ([torch.zeros(1).expand(3)], "broadcast"),
        ([good, good], "no tensor to fill"),
    ]:
        with pytest.raises(ValueError, match=cause):
            lazyckpt.materialize([lazy, lazy[:]], into=[good, *bad])
    assert not good.any()


def test_progress_goes_to_stderr(saved, capsys):
    lazyckpt.open(saved({"w": torch.ones(500_000)})).load(progress=True)
    printed = capsys.readouterr()
    assert (printed.out, "2.0/2.0 MB" in printed.err) == ("", True)
