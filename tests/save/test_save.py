import io
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import lazyckpt
from lazyckpt._base.tuning import tuning
from tests.reference import NUMERIC, as_numpy, assert_all_same, assert_same, random_tensor


@pytest.mark.parametrize("kind", ["torch", "numpy", "lazy"])
def test_safetensors_reads_what_was_saved(tmp_path, saved, kind):
    tensors = {dtype: random_tensor((3, 5), dtype).T for dtype in NUMERIC if dtype != "complex128"}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 2), "large": torch.randn(3, 3_000_000)}
    obj = {
        "torch": lambda: tensors,
        "numpy": lambda: {name: as_numpy(tensor) for name, tensor in tensors.items()},
        "lazy": lambda: lazyckpt.open(saved(tensors)),
    }[kind]()
    (path,) = lazyckpt.save(obj, tmp_path / "new" / "model.safetensors", metadata={"by": "test"})
    loaded = load_file(path)
    assert_all_same({name: loaded[name] for name in lazyckpt.open(path)}, tensors)
    assert safe_open(path, "pt").metadata() == {"format": "pt", "by": "test"}


def test_saving_over_the_source(tmp_path):
    path = tmp_path / "model.safetensors"
    lazyckpt.save({"a": [np.arange(6, dtype=">i4")]}, path)
    lazyckpt.save({"b": lazyckpt.open(path)["a.0"][::-1]}, path)
    assert_same(load_file(path)["b"].numpy(), np.arange(6, dtype=np.int32)[::-1])


def test_a_failed_save_leaves_the_old_file(tmp_path, saved):
    path, meta = tmp_path / "out" / "model.safetensors", lazyckpt.open(saved(torch.ones(2, device="meta")))
    lazyckpt.save({"old": np.ones(1)}, path)
    for obj, options, error, cause in [
        ({"epoch": 3}, {}, TypeError, "'epoch'"),
        ({"z": np.ones(1, complex)}, {}, TypeError, "'z'.*complex128"),
        ({}, {"overwrite": False}, FileExistsError, "overwrite"),
        (meta, {}, lazyckpt.CheckpointError, "meta"),
    ]:
        with pytest.raises(error, match=cause):
            lazyckpt.save(obj, path, **options)
    assert (os.listdir(path.parent), list(load_file(path))) == ([path.name], ["old"])


def layers(count=6, value=0.0):
    return {f"layers.{n}": np.full(1000, value + n, np.float32) for n in range(count)}


def test_shards_and_their_index(tmp_path):
    tensors = layers() | {"large": np.ones(5000, np.float32)}
    paths = lazyckpt.save(tensors, tmp_path / "model.safetensors", max_shard_size="8kB", metadata={"run": "7"})
    shards = [f"model-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)]
    assert [os.path.basename(path) for path in paths] == [*shards, "model.safetensors.index.json"]
    assert json.loads(Path(paths[-1]).read_text()) == {
        "metadata": {"run": "7", "total_size": 44_000},
        "weight_map": {name: shards[n // 2] for n, name in enumerate(tensors)},
    }
    assert list(load_file(paths[1])) == ["layers.2", "layers.3"]
    assert_all_same(lazyckpt.open(tmp_path).load(), tensors)
    # The folder stands for its standard name, and one shard is no shard.
    assert lazyckpt.save(lazyckpt.open(tmp_path), tmp_path, max_shard_size="1GB") == [f"{tmp_path}/model.safetensors"]
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_all_same(lazyckpt.open(tmp_path).load(), tensors)


@pytest.mark.parametrize("kind", ["torch", "numpy", "lazy"])
def test_tied_tensors_are_copied_or_dropped(tmp_path, saved, kind):
    weight = torch.randn(4, 4)
    tensors = {"embed": weight, "head": weight.detach(), "other": weight.T, "a": torch.ones(0), "b": torch.ones(0)}
    if kind != "torch":
        tensors = lazyckpt.open(saved(tensors)) if kind == "lazy" else {k: v.numpy() for k, v in tensors.items()}
    path = tmp_path / "model.safetensors"
    assert set(load_file(*lazyckpt.save(tensors, path))) == {"embed", "head", "other", "a", "b"}
    assert set(load_file(*lazyckpt.save(tensors, path, tied="drop"))) == {"embed", "other", "a", "b"}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_large_tensors_go_through_in_pieces(tmp_path, saved, monkeypatch, lazy, dtype):
    for name, size in [("save_batch", 1024), ("max_transposed_in_memory", 3000), ("save_read_ahead", 4096)]:
        monkeypatch.setattr(tuning, name, size)
    cube = torch.randn(7, 45, 33)
    tensors = {"a": cube, "b": cube.permute(2, 0, 1), "c": cube[1::2, :, ::3], "d": cube[0, 0].expand(50, 33)}
    tensors |= {"e": cube.reshape(-1), "f": cube[0, 0, 0]}
    obj = lazyckpt.open(saved(tensors)) if lazy else tensors
    loaded = load_file(*lazyckpt.save(obj, tmp_path / "model.safetensors", dtype=dtype))
    assert_all_same(dict(sorted(loaded.items())), {k: v.bfloat16() if dtype else v for k, v in tensors.items()})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_bounded_and_torch_is_not_imported(tmp_path, saved):
    source = saved({"wide": torch.ones(1, 1024).expand(100_000, 1024)})  # 410 MB once it is written out
    script = """if True:
        import sys, lazyckpt
        lazyckpt.save(lazyckpt.open(sys.argv[1]), "/dev/null", format="pt")
        lazyckpt.save(lazyckpt.open(sys.argv[1]), "/dev/null", format="safetensors", dtype="bfloat16")
        print("torch" in sys.modules, open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    """
    imported, peak = subprocess.check_output([sys.executable, "-c", script, source], text=True).split()
    assert imported == "False"
    assert int(peak) < 200_000
    assert stat.S_ISCHR(os.stat("/dev/null").st_mode)


def test_one_dtype_casts_the_wide_floats_and_a_function_chooses(tmp_path):
    tensors = {"w": torch.randn(3), "n": torch.arange(3), "q": torch.ones(3).to(torch.float8_e5m2)}
    path = tmp_path / "model.safetensors"
    loaded = load_file(*lazyckpt.save(tensors, path, dtype=torch.float16))
    assert [loaded[name].dtype for name in tensors] == [torch.float16, torch.int64, torch.float8_e5m2]
    loaded = load_file(*lazyckpt.save(tensors, path, dtype=lambda name, tensor: "int8" if name == "n" else None))
    assert [loaded[name].dtype for name in tensors] == [torch.float32, torch.int8, torch.float8_e5m2]


@pytest.mark.parametrize(
    ("source", "target", "fits", "spoiled"),
    [
        ("float32", "float16", 65519, 65520),
        ("bfloat16", "float16", -65280, -65536),
        ("float64", "float32", 3e38, 1e39),
        ("float32", "bfloat16", 3.39e38, 3.4e38),
        ("float16", "float8_e4m3fn", 464, -465),
        ("float32", "float8_e4m3fnuz", 240, 1000),
        ("bfloat16", "float8_e5m2", 57344, 65536),
        ("float32", "float8_e8m0fnu", 2, -2),
        ("int64", "int8", -128, 128),
        ("int32", "float16", 1000, 70000),
        ("float32", "uint8", 255.5, -1),
    ],
)
def test_a_cast_that_ruins_a_value_names_the_tensor(tmp_path, source, target, fits, spoiled):
    kind = getattr(torch, source)
    odd = [float("nan"), float("inf")] if kind.is_floating_point else []
    tensors = {"fine": torch.tensor([1, fits, *odd], dtype=kind), "ruined": torch.tensor([1, spoiled], dtype=kind)}
    with pytest.warns(UserWarning, match=f"'ruined'.*{target}") as caught:
        lazyckpt.save(tensors, tmp_path / "model.safetensors", dtype=lambda name, tensor: target)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("ignore:.*(deprecated|beta|invariant)")
@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_and_quantized_tensors_are_expanded_with_a_warning(tmp_path, saved, lazy):
    tensors = {"s": torch.eye(3).to_sparse(), "q": torch.quantize_per_tensor(torch.randn(4), 0.1, 3, torch.qint8)}
    obj = lazyckpt.open(saved(tensors)) if lazy else tensors
    with pytest.warns(UserWarning, match="'s' is sparse"), pytest.warns(UserWarning, match="'q' is quantized"):
        loaded = load_file(*lazyckpt.save(obj, tmp_path / "model.safetensors"))
    assert_same(loaded["s"], torch.eye(3))
    assert_same(loaded["q"], tensors["q"].dequantize())


def test_file_objects(tmp_path):
    class Trickle:
        """Takes a little at a time, as a raw socket does, and keeps what it was given."""

        def __init__(self):
            self.parts = []

        def write(self, data):
            self.parts.append(data[:999])
            return len(self.parts[-1])

    tensors, trickle, buffer = layers(), Trickle(), io.BytesIO()
    (path,) = lazyckpt.save(tensors, tmp_path / "a.pt")
    buffer.write(b"before")
    assert lazyckpt.save(tensors, trickle, format="pt") == lazyckpt.save(tensors, buffer, format="safetensors") == []
    with open(tmp_path / "b.pt", "wb") as file:
        lazyckpt.save(tensors, file)
        assert b"".join(trickle.parts) == Path(path).read_bytes() == (tmp_path / "b.pt").read_bytes()
    buffer.seek(6)
    assert_all_same(lazyckpt.open(buffer).load(), tensors)


def test_mistakes_are_refused_before_anything_is_written(tmp_path):
    shared = []
    for _ in range(100):
        shared = [shared, shared]
    for obj, name, options, error, cause in [
        (layers(), "a.txt", {}, ValueError, "a.txt.*format"),
        (layers(), "a.pt", {"format": "onnx"}, ValueError, "onnx"),
        (layers(), "a.pt", {"tied": "keep"}, ValueError, "keep"),
        (layers(), "a.pt", {"dtype": "float17"}, ValueError, "float17"),
        (layers(), "a.pt", {"max_shard_size": "big"}, ValueError, "big"),
        (layers(), "a.pt", {"metadata": {"a": "b"}}, ValueError, "metadata"),
        (layers(), "a.safetensors", {"metadata": {"step": 1}}, TypeError, "'step'"),
        ({"a": {"b": lazyckpt.Opaque("x.Y")}}, "a.pt", {}, TypeError, "'a.b'.*x.Y"),
        ({"a": [1, Path("p")]}, "a.pt", {}, TypeError, "'a.1'.*Path"),
        ({"a": np.array(["text"])}, "a.pt", {}, TypeError, "'a'"),
        ({"a": np.ma.array([1])}, "a.pt", {}, TypeError, "'a'.*mask"),
        ({"a": shared, "b": 1}, "a.safetensors", {}, TypeError, "'b'"),
        ({"a": 1} | layers(), "a.pt", {"max_shard_size": 10}, TypeError, "'a'.*shard"),
        (layers() | {"z": np.ones(1, complex)}, "a.safetensors", {"max_shard_size": 10}, TypeError, "'z'"),
    ]:
        with pytest.raises(error, match=cause):
            lazyckpt.save(obj, tmp_path / "new" / name, **options)
    with pytest.raises(ValueError, match="need a path"):
        lazyckpt.save(layers(), io.BytesIO(), format="pt", max_shard_size=10)
    with pytest.raises(TypeError, match="'wb'"):
        lazyckpt.save(layers(), io.StringIO(), format="pt")
    assert os.listdir(tmp_path) == []


def test_the_mode_comes_from_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        paths = lazyckpt.save(layers(), tmp_path, max_shard_size="8kB")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(os.stat(path).st_mode) for path in paths} == {0o640}


def test_a_real_model_goes_to_torch_and_back_to_shards(smollm, tmp_path):
    from transformers import AutoModelForCausalLM

    (middle,) = lazyckpt.save(lazyckpt.open(smollm), tmp_path / "middle.pt")
    assert len(lazyckpt.save(lazyckpt.open(middle), f"{tmp_path}/back/", max_shard_size="100MB")) == 4
    shutil.copy(Path(smollm) / "config.json", tmp_path / "back")
    assert not lazyckpt.diff(lazyckpt.open(smollm), lazyckpt.open(tmp_path / "back"))
    model, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(loading.values())
    assert_all_same(model.state_dict(), AutoModelForCausalLM.from_pretrained(smollm).state_dict())
    shutil.rmtree(tmp_path)
