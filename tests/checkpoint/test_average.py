"""`lazyckpt.average`, against `numpy.average` in float64."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lazyckpt
from tests.reference import assert_same

KEYS = [..., 1, (2, 3), np.s_[::-1, 4:0:-2], np.s_[None, [3, 0, 3]], np.s_[:0]]


def mean(tensors, weights=None):
    """The exact mean, as near as float64 comes."""
    wide = torch.complex128 if tensors[0].is_complex() else torch.float64
    arrays = [each.to(wide).numpy() for each in tensors]
    return torch.as_tensor(np.average(arrays, axis=0, weights=weights or [1] * len(arrays)))


@pytest.mark.parametrize("weights", [None, [1, 2, 5], [1, 1, -1], [0.3, 0, 0.9], [-1, -2, -4]])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64])
def test_the_mean_is_rounded_once(saved, dtype, weights):
    shapes = {"large": (401, 403), "scalar": (), "empty": (0, 3)}
    states = [{name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()} for _ in range(3)]
    got = lazyckpt.average(map(saved, states), weights=weights).load("torch")
    for name in shapes:
        exact = mean([state[name] for state in states], weights)
        assert (got[name].dtype, got[name].shape) == (dtype, exact.shape)
        # No further from the exact mean than the nearest value is, but for the error of the sum's own type.
        slack = 1e-6 if dtype.itemsize == 2 else 1e-14
        assert ((got[name] - exact).abs() <= (exact.to(dtype) - exact).abs() + slack).all()


def test_it_slices_pickles_and_reads_only_the_slice(saved):
    tensors = [torch.randn(512, 2048) for _ in range(3)]
    paths = [saved({"w": tensor}) for tensor in tensors]
    paths[1] = saved({"w": tensors[1].T.contiguous().T})
    soup, expected = lazyckpt.average(paths), mean(tensors).float()
    for key in KEYS:
        assert_same(soup["w"][key].numpy(), expected.numpy()[key])
    assert_same(pickle.loads(pickle.dumps(soup))["w"].T[5].torch(), expected.T[5])
    inputs = [lazyckpt.open(path, mmap=False) for path in paths[::2]]
    before = [each.stats.bytes_read for each in inputs]
    lazyckpt.average(inputs)["w"][7].numpy()
    assert all(8192 <= each.stats.bytes_read - old < 2 * 8192 for each, old in zip(inputs, before))


def test_extreme_values_survive():
    most = ml_dtypes.finfo(ml_dtypes.bfloat16)
    values = np.array([most.max, most.min, most.smallest_subnormal, -np.inf, np.inf, 1 / 3], ml_dtypes.bfloat16)
    for weights in (None, [1e30, 3e30, 7e30], [1, 1, -1]):
        assert_same(lazyckpt.average([{"mask": values}] * 3, weights=weights)["mask"].numpy(), values)
    broken = {"mask": np.full(6, np.nan, np.float32)}
    assert np.isnan(lazyckpt.average([broken, {"mask": values}])["mask"].numpy()).all()


def test_many_inputs_of_several_types_and_encodings(saved, tmp_path):
    tensors = [torch.randn(300, 1000).to(torch.float16 if n % 2 else torch.float32) for n in range(11)]
    np.savez_compressed(tmp_path / "first.npz", w=tensors[0].numpy())
    inputs = [tmp_path / "first.npz", saved({"w": tensors[1].to_sparse()}), *({"w": each} for each in tensors[2:])]
    inputs[2] = {"w": lazyckpt.defer(torch.clone, tensors[2], framework="torch")}
    assert_same(lazyckpt.average(inputs)["w"].torch(), mean(tensors).float())
    assert_same(lazyckpt.average(inputs[2:], dtype="float64")["w"].torch().float(), mean(tensors[2:]).float())


def test_the_last_gives_the_structure_the_counters_and_the_ties(saved, tmp_path):
    def state(n):
        shared = torch.full((2,), float(n))
        weights = {"embed": shared, "head": shared, "count": torch.tensor(n), "mask": torch.tensor([n > 1])}
        return {"epoch": n, "model": weights, "adam": [{"step": torch.tensor(float(n)), "exp_avg": shared * 2}]}

    lazyckpt.convert(lazyckpt.average([saved(state(1)), saved(state(3))]), tmp_path / "mean.pt")
    got = torch.load(tmp_path / "mean.pt")
    model, (adam,) = got["model"], got["adam"]
    assert (got["epoch"], model["count"].item(), model["mask"].item(), adam["step"].item()) == (3, 3, True, 3)
    assert (model["embed"].tolist(), adam["exp_avg"].tolist()) == ([2, 2], [4, 4])
    assert model["embed"].data_ptr() == model["head"].data_ptr()

    untied = state(1)
    untied["model"]["head"] = torch.full((2,), 5.0)
    lazyckpt.convert(lazyckpt.average([saved(untied), saved(state(3))]).under("model"), tmp_path / "untied.pt")
    got = torch.load(tmp_path / "untied.pt")
    assert (got["embed"].tolist(), got["head"].tolist()) == ([2, 2], [4, 4])


def test_the_last_gives_the_config_and_the_companion_files(tmp_path):
    for n in (1, 2):
        (folder := tmp_path / f"checkpoint-{n}").mkdir()
        save_file({"w": torch.full((2,), 1 + n / 128).bfloat16()}, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps({"n": n, "dtype": "bfloat16"}))
        (folder / "vocab.txt").write_text(str(n))
        torch.save({}, folder / "optimizer.pt")
    soup = lazyckpt.average(tmp_path, last=2, dtype="float32")
    assert soup.config == {"n": 2, "dtype": "float32"}
    assert lazyckpt.convert(soup, tmp_path / "out").left_out == {"optimizer.pt": "training state"}
    assert (tmp_path / "out/vocab.txt").read_text() == "2"
    assert load_file(tmp_path / "out/model.safetensors")["w"].tolist() == [1 + 1.5 / 128] * 2
    assert lazyckpt.open(tmp_path / "out").metadata == {"format": "pt"}


ONE = {"w": torch.ones(2, 2)}


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "no checkpoint"),
        ("run", {}, "last=N"),
        (ONE, {}, "several checkpoints"),
        ([ONE, ONE], {"last": 1}, "folder alone"),
        ([ONE, ONE], {"weights": [1]}, "needs one weight"),
        ([ONE, ONE], {"weights": "12"}, "list of numbers"),
        ([ONE, ONE], {"weights": [1, float("nan")]}, "finite"),
        ([ONE] * 3, {"weights": [0.1, 0.2, -0.3]}, "add up to zero"),
        ([ONE, ONE], {"dtype": "int8"}, "not int8"),
        ([ONE | {"b": torch.ones(1)}, ONE], {}, r"checkpoints\[0\].*also has 'b'"),
        ([ONE, {"model.w": ONE["w"]}], {}, "lacks 'model.w'.*prefixes '' and 'model'"),
        ([{"w": torch.ones(1, 2)}, ONE], {}, r"'w' is float32 \(1, 2\).*\(2, 2\)"),
        ([ONE, {"w": torch.ones(2, 2).long()}], {}, "float32.*int64"),
        ([{"a.qweight": torch.ones(2, 2).int(), "a.scales": torch.ones(2)}] * 2, {}, "dequantize it first"),
        ([{"a.codes": torch.ones(2, 2).short(), "a.codebooks": torch.ones(2)}] * 2, {}, "dequantize it first"),
        ([{"w": torch.ones(2, 2).to(torch.float8_e4m3fn)}, ONE], {}, "dequantize it first"),
    ],
)
def test_refusals(inputs, options, message):
    with pytest.raises((lazyckpt.CheckpointError, ValueError, TypeError), match=message):
        lazyckpt.average(inputs, **options)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_quantized_input_is_taken_once_it_is_dequantized(saved):
    quantized = torch.quantize_per_tensor(torch.randn(2, 2), 0.25, 0, torch.qint8)
    stored = lazyckpt.open(saved({"w": quantized}))
    with pytest.raises(lazyckpt.CheckpointError, match="model0.pt: it is quantized"):
        lazyckpt.average([stored, ONE])
    assert_same(lazyckpt.average([stored.dequantize("float32"), ONE])["w"].torch(), (quantized.dequantize() + 1) / 2)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["checkpoint-9/model.safetensors", "checkpoint-10/model.safetensors", "checkpoint-2/model.safetensors"], 0.5),
        (["model.safetensors", "step_3/unet/model.safetensors", "step_20/unet/model.safetensors"], 1.5),
        (["loss=0.9-epoch=1.pt", "loss=0.5-epoch=2.pt", "last.pt", "loss=0.1-epoch=3.pt"], 2),
        (["v2.5-100.pt", "v2.5-9.pt", "v2.5-20.pt"], 1),
        (["1-9.pt", "2-3.pt"], "do not tell"),
        (["ema-1.pt", "model-1.pt", "model-2.pt"], "do not tell"),
        (["step5-part0.pt", "step5-part1.pt"], "do not tell"),
        (["mp_rank_00/model.pt", "mp_rank_01/model.pt"], "rank"),
        (["best.pt", "model-1.pt"], "has 1 numbered"),
        (["checkpoint-1/model.safetensors", "checkpoint-2/model.safetensors", "checkpoint-3/optimizer.pt"], "nt-3: "),
    ],
)
def test_the_last_two_of_a_run(tmp_path, names, expected):
    for n, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (torch.save if name.endswith(".pt") else save_file)({"w": torch.tensor([float(n)])}, tmp_path / name)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            lazyckpt.average(tmp_path, last=2)
    else:
        assert lazyckpt.average(tmp_path, last=2)["w"].numpy() == [expected]


def test_damage_in_any_input_stops_a_conversion(saved, tmp_path):
    paths = [saved({"w": torch.full((1000,), 1.5 + n)}) for n in range(2)]
    paths[0].write_bytes(paths[0].read_bytes().replace(np.float32(1.5).tobytes(), bytes(4), 1))
    with pytest.raises(lazyckpt.IntegrityError, match="model0.pt"):
        lazyckpt.convert(lazyckpt.average(paths), tmp_path / "out.safetensors")
