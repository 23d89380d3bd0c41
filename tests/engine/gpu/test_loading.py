import itertools
import threading
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from msgspec.structs import replace
from safetensors.torch import save_file

import lazyckpt
from lazyckpt._engine.gpu import loading, registry
from lazyckpt._engine.gpu.pool import Buffer, Pool
from lazyckpt._storage.local.file import LocalFile
from tests.engine.gpu.copiers import BUFFERS, LateDeviceCopier, Rig, buffer_size, rig  # noqa: F401
from tests.engine.gpu.simulation import Work
from tests.reference import NUMERIC, PACKED, assert_all_same, assert_same, on_host, random_tensor, rezip

# ruff: noqa: F811


@pytest.fixture
def tensors():
    small = {f"small.{n}": torch.randn(n % 7, 5) for n in range(200)}
    return small | {"rows": torch.randn(700, 301), "long": torch.randn(2, 50_001), "scalar": torch.tensor(3)}


def spanning(buffers, buffer_size):
    """A tensor that fills so many buffers and a part of one more, and whose elements all differ."""
    return torch.arange(buffers * buffer_size // 4 + 1000, dtype=torch.int32)


def test_load_stream_materialize_and_torch_agree_with_the_file(rig, saved, tensors):
    checkpoint = lazyckpt.open(saved(tensors))
    loaded = checkpoint.load("torch", device=rig.device)
    assert rig.is_idle()
    assert_all_same(on_host(loaded), tensors)
    assert {tensor.device.type for tensor in loaded.values()} == {torch.device(rig.device).type}
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in loaded.values())
    assert_all_same(on_host(checkpoint.stream("torch", device=rig.device, max_memory="1MB")), tensors)
    assert_all_same(on_host(lazyckpt.materialize(checkpoint.tree, "torch", device=rig.device)), tensors)
    assert_same(checkpoint["rows"].torch(rig.device).cpu(), tensors["rows"])
    assert 0 < len(rig.pool) <= BUFFERS


def test_the_late_copier_catches_a_buffer_that_is_reused_too_early(saved, monkeypatch, buffer_size):
    late, weight = Rig("cpu", "cpu", buffer_size), spanning(2, buffer_size)
    late.pool.count = 1
    monkeypatch.setattr(registry, "copier_for", lambda device: LateDeviceCopier(device, late))
    lazy = lazyckpt.open(saved(weight))[""]
    assert torch.equal(lazy.torch("cpu:0"), weight)
    monkeypatch.setattr(Buffer, "copy", property(lambda self: None, lambda self, copy: None), raising=False)
    assert not torch.equal(lazy.torch("cpu:0"), weight)


def test_small_tensors_share_a_buffer_and_a_large_one_takes_one_read_for_each(rig, saved, tensors, buffer_size):
    rig.pool.count = 1
    large = spanning(2, buffer_size)
    checkpoint = lazyckpt.open(saved(tensors | {"large": large}))
    checkpoint.select("small.*").load("torch", device=rig.device)
    assert len(rig.sent) == 1
    rig.pool.count, before = 20, checkpoint.stats.requests
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalFile, "costs", replace(LocalFile.costs, workers=3))
        assert torch.equal(checkpoint["large"].torch(rig.device).cpu(), large)
    assert (len(rig.sent) - 1, checkpoint.stats.requests - before) == (3, 3)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_elements_out_of_step_with_the_file(rig, saved, dtype):
    tensors = {f"{n}.{size}": torch.randn(size) for n in range(3) for size in (1, 50, 40_000)}
    tensors |= {f"{n}.odd": torch.ones(2 * n + 1, dtype=torch.uint8) for n in range(9)}
    loaded = lazyckpt.open(saved(tensors, _use_new_zipfile_serialization=False)).load(
        "torch", device=rig.device, dtype=dtype
    )
    cast = {name: each.bfloat16() if dtype and each.is_floating_point() else each for name, each in tensors.items()}
    assert_all_same(on_host(loaded), cast)


def test_views_of_one_storage_at_uneven_steps(rig, saved):
    base = torch.randn(100_000)
    starts = [0, 10, 20, 30, 35, 40, 41, 900, 16_380, 60_000, 60_010, 99_990]
    tensors = {str(start): base[start : start + 10] for start in starts} | {"most": base[5:50_000]}
    assert_all_same(on_host(lazyckpt.open(saved(tensors)).load("torch", device=rig.device)), tensors)


@pytest.mark.parametrize("error", [1, 64])
def test_a_wrong_guess_at_an_offset_is_read_again(rig, saved, tensors, monkeypatch, error):
    checkpoint = lazyckpt.open(saved(tensors))
    member = type(checkpoint["rows"]._record.blob)
    guess, wrong = member.guess, []

    def early(self):
        if found := guess(self):
            wrong.append(self)
            return replace(found, offset=found.offset - error)
        return None

    monkeypatch.setattr(member, "guess", early)
    assert_all_same(on_host(checkpoint.load("torch", device=rig.device)), tensors)
    assert len(wrong) > 100


def test_a_damaged_member_header_is_an_error(rig, saved):
    path = saved({"a": torch.randn(50_000), "b": torch.randn(50_000), "c": torch.randn(50_000)})
    with zipfile.ZipFile(path) as archive:
        header = next(info.header_offset for info in archive.infolist() if info.filename.endswith("data/1"))
    with path.open("r+b") as file:
        file.seek(header)
        file.write(b"XX")
    with pytest.raises(lazyckpt.FormatError, match=r"'b'.*disagrees"):
        lazyckpt.open(path).load("torch", device=rig.device)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_passes_through_the_pool(rig, tmp_path, tensors):
    tensors = {name: tensors[name] for name in ("rows", "long", "scalar")}
    dcp.save(tensors, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert_all_same(on_host(lazyckpt.open(tmp_path / "dcp").load("torch", device=rig.device)), tensors)
    assert 0 < len(rig.pool) <= BUFFERS


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_type(rig, saved):
    tensors = {dtype: random_tensor((3, 9001), dtype) for dtype in NUMERIC + PACKED}
    assert_all_same(on_host(lazyckpt.open(saved(tensors)).load("torch", device=rig.device)), tensors)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "float8_e4m3fn"])
def test_casts(rig, saved, dtype):
    tensors = {kind: torch.randn(300, 200).to(getattr(torch, kind)) for kind in ("float16", "float32", "float64")}
    loaded = lazyckpt.open(saved(tensors)).load("torch", device=rig.device, dtype=dtype)
    assert_all_same(on_host(loaded), {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()})


def test_a_permuted_tensor_is_read_once(rig, saved):
    weight = torch.randn(60, 70, 80).permute(2, 0, 1)
    checkpoint = lazyckpt.open(saved(weight))
    loaded = checkpoint[""].torch(rig.device)
    assert loaded.is_contiguous()
    assert_same(loaded.cpu(), weight)
    assert checkpoint.stats.bytes_read < 1.05 * weight.nbytes


def test_slices(rig, saved):
    weight = torch.randn(400, 300)
    lazy = lazyckpt.open(saved(weight))[""]
    for key in np.s_[::-1, 5:], np.s_[:, [7, 3, 3] * 50], np.s_[None, 3], np.s_[3, 4], np.s_[:0], np.s_[:, None, ::2]:
        assert_same(lazy[key].torch(rig.device).cpu().numpy(), weight.numpy()[key])
        assert_same(lazy[key].T.torch(rig.device).cpu().numpy(), weight.numpy()[key].T)


def test_other_layouts_of_the_file(rig, saved, tensors, tmp_path):
    deflated = rezip(saved(tensors), tmp_path / "deflated.pt", compression=zipfile.ZIP_DEFLATED)
    checkpoint = lazyckpt.open(deflated)
    assert_all_same(on_host(checkpoint.load("torch", device=rig.device)), tensors)
    assert checkpoint.stats.bytes_read < 2 * deflated.stat().st_size

    def swap(name, data):
        if name.endswith("byteorder"):
            return name, b"big"
        return name, np.frombuffer(data, "u4").byteswap().tobytes() if "/data/" in name else data

    swapped = rezip(saved(tensors["rows"]), tmp_path / "big.pt", swap)
    assert_same(lazyckpt.open(swapped)[""].torch(rig.device, "bfloat16").cpu(), tensors["rows"].bfloat16())


@pytest.mark.parametrize("kind", ["pt", "safetensors"])
def test_tensors_on_either_side_of_a_buffers_end(rig, saved, tmp_path, kind):
    tensors = {
        "a": torch.randn(5),
        "b": torch.randn(rig.pool.size // 6000 + 9, 1501),
        "c": torch.randn(300_001),
        "d": torch.randn(7),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    path = saved(tensors) if kind == "pt" else tmp_path / "model.safetensors"
    assert_all_same(on_host(lazyckpt.open(path).load("torch", device=rig.device)), tensors)


def test_what_cannot_be_cut_is_computed_once_and_may_use_the_device(rig, saved):
    rig.pool.count, weight, calls = 1, torch.randn(300, 300), []
    stored = lazyckpt.open(saved(weight))[""]

    def doubled(values):
        calls.append(values.shape)
        return values + stored.torch(rig.device).cpu()

    assert_same(lazyckpt.defer(doubled, stored, framework="torch").torch(rig.device).cpu(), weight * 2)
    assert calls == [weight.shape]


@pytest.mark.parametrize("buffer_size", [1 << 16])
def test_a_buffer_outside_the_pool_goes_once_it_is_copied(rig, saved, monkeypatch):
    weight, buffers, alive = torch.randn(100_000), [], []
    stored, make = lazyckpt.open(saved(weight))[""], loading.empty

    def noting(*arguments):
        alive.append(sum(each() is not None for each in buffers))
        buffers.append(weakref.ref(memory := make(*arguments)))
        return memory

    monkeypatch.setattr(loading, "empty", noting)
    monkeypatch.setattr(LocalFile, "costs", replace(LocalFile.costs, workers=1))
    lazy = [lazyckpt.defer(lambda values, n=n: values + n, stored, framework="torch") for n in range(6)]
    for n, tensor in enumerate(lazyckpt.materialize(lazy, "torch", device=rig.device)):
        assert_same(tensor.cpu(), weight + n)
    assert alive == [0] * 6


def test_from_s3(rig, saved, tensors, s3):
    assert_all_same(on_host(lazyckpt.open(s3.put(saved(tensors))).load("torch", device=rig.device)), tensors)


def test_devices_by_name_are_fed_in_turn(rig, saved, monkeypatch):
    monkeypatch.setattr(LocalFile, "costs", type(LocalFile.costs)(gap=1 << 15, piece=1 << 23, workers=1, peek=512))
    tied = torch.randn(10)
    tensors = {
        "a.w": spanning(1, rig.pool.size),
        "b.w": -spanning(1, rig.pool.size),
        "a.t": tied,
        "b.t": tied,
        "b.u": tied,
    }
    loaded = lazyckpt.open(saved(tensors)).load("torch", device={"a": rig.device, "": rig.other})
    assert_all_same(on_host(loaded), tensors)
    assert [str(device) for device, _ in rig.sent[:4]] == [rig.device, rig.other] * 2
    assert loaded["b.t"] is loaded["b.u"]
    assert (loaded["a.t"] is loaded["b.t"]) == (rig.device == rig.other)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_error_drains_the_copies_and_frees_the_pool(rig, saved, tensors, monkeypatch, error):
    rig.pool.count, tensors = 1, tensors | {"large": spanning(2, rig.pool.size)}
    checkpoint, count, read = lazyckpt.open(saved(tensors)), itertools.count(), LocalFile.read_into

    def failing(*arguments):
        if rig.sent and not next(count):
            raise error
        read(*arguments)

    monkeypatch.setattr(LocalFile, "read_into", failing)
    with pytest.raises(error):
        checkpoint.load("torch", device=rig.device)
    assert (len(rig.sent) > 0, rig.is_idle(), len(rig.pool)) == (True, True, 0)
    assert_all_same(on_host(checkpoint.load("torch", device=rig.device)), tensors)


def test_loads_in_several_threads_share_one_pool(rig, saved, tensors):
    checkpoint = lazyckpt.open(saved(tensors))
    with ThreadPoolExecutor(4) as threads:
        for loaded in threads.map(lambda _: checkpoint.load("torch", device=rig.device), range(4)):
            assert_all_same(on_host(loaded), tensors)
    assert len(rig.pool) <= BUFFERS


def test_a_full_pool_waits_for_the_oldest_copy():
    pool, done = Pool(64, 2), []
    for n in range(3):
        copy = Work(lambda n=n: done.append((n, threading.current_thread())))
        pool.lend(lambda size: torch.empty(size, dtype=torch.uint8), lambda _, copy=copy: copy)
    assert (done, len(pool)) == ([(0, threading.current_thread())], 2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_models_and_other_targets(rig, saved, mode):
    def build():
        return torch.nn.Sequential(torch.nn.Conv2d(40, 90, 5), torch.nn.BatchNorm2d(90))

    expected = build().state_dict()
    checkpoint = lazyckpt.open(saved(expected))
    with mode():
        real = build().to(rig.device, memory_format=torch.channels_last)
        with torch.device("meta"):
            empty = build()
        for model in (real, empty):
            checkpoint.load_into(model, device=rig.device)
            assert_all_same(on_host(model.state_dict()), expected)
        fused = torch.zeros(90, 2, device=rig.device)
        lazyckpt.materialize(checkpoint["0.bias"], into=fused[:, 1])
    assert_same(fused.cpu(), torch.stack([torch.zeros(90), expected["0.bias"]], 1))
    assert len(rig.sent) > 2 * expected["0.weight"].nbytes // rig.pool.size + 2
    assert_all_same(on_host(lazyckpt.torch.load(saved(expected), rig.device)), expected)


def test_device_maps_and_functions(saved):
    checkpoint = lazyckpt.open(saved({"layers": {"1": {"w": torch.ones(2)}, "10": {"w": torch.ones(9000)}}}))
    before = checkpoint.stats.bytes_read
    for device in ({"layers": "meta", "layers.1": "cpu"}, lambda name: "meta" if "10" in name else None):
        assert [tensor.is_meta for tensor in checkpoint.load("torch", device=device).values()] == [False, True]
        layers = lazyckpt.materialize(checkpoint.tree, "torch", device=device)["layers"]
        assert (layers["1"]["w"].tolist(), layers["10"]["w"].is_meta) == ([1, 1], True)
    assert checkpoint.stats.bytes_read - before < 9000
    for device, cause in [({"layers.1": "cpu"}, "no prefix of 'layers.10.w'"), ({"": "disk"}, "meta"), ("x", "'x'")]:
        with pytest.raises(ValueError, match=cause):
            checkpoint.load("torch", device=device)
    with pytest.raises(RuntimeError, match="no device 'cuda:99'"):
        checkpoint.load("torch", device={"": 99})
