"""A single `dtype` changes weights only, wherever it is given."""

import warnings

import pytest
import torch

import lazyckpt
from tests.reference import assert_same


def saved_and_loaded(path, dtype):
    lazyckpt.save(lazyckpt.open(path).tree, out := path.with_name("saved.pt"), dtype=dtype)
    return lazyckpt.open(out).load("torch")


def from_memory(path, dtype):
    lazyckpt.save(torch.load(path), out := path.with_name("saved.pt"), dtype=dtype)
    return lazyckpt.open(out).load("torch")


def converted(path, dtype):
    lazyckpt.convert(path, out := path.with_name("converted.safetensors"), dtype=dtype)
    return lazyckpt.open(out).load("torch")


WAYS = {
    "load": lambda path, dtype: lazyckpt.open(path).load("torch", dtype=dtype),
    "stream": lambda path, dtype: dict(lazyckpt.open(path).stream("torch", dtype=dtype)),
    "materialize": lambda path, dtype: lazyckpt.materialize(dict(lazyckpt.open(path)), "torch", dtype=dtype),
    "save": saved_and_loaded,
    "save from memory": from_memory,
    "convert": converted,
}
each_way = pytest.mark.parametrize("cast", WAYS.values(), ids=WAYS)

#: For each scheme, the names of a layer's codes with their type, and the names of the floats that go with them.
SCHEMES = {
    "nf4": ({"weight.quant_state.bitsandbytes__nf4": torch.uint8}, ["weight", "weight.absmax", "weight.quant_map"]),
    "int8": ({"weight": torch.int8}, ["SCB"]),
    "fp8": ({"weight": torch.float8_e4m3fn}, ["weight_scale_inv", "input_scale", "scale_weight"]),
    "gptq": ({"qweight": torch.int32, "qzeros": torch.int32}, ["scales"]),
    "nvfp4": ({"weight_packed": torch.uint8}, ["weight_global_scale", "weight_scale_2"]),
    "mlx": ({"weight": torch.uint32}, ["scales", "biases"]),
    "quanto": ({"weight._data": torch.int8}, ["weight._scale", "weight._shift"]),
    "experts": ({"up_proj": torch.float8_e4m3fn}, ["up_proj_scale_inv"]),
    "adam8bit": ({"state1": torch.uint8}, ["absmax1", "qmap1"]),
    "attention": ({}, ["k_scale"]),
}


@each_way
def test_codes_and_scales_are_left_alone(cast, saved):
    kept, weights = {}, {name: torch.randn(4) for name in ("norm.scale", "norm.weight", "logit_scale", "s4.step")}
    for scheme, (codes, floats) in SCHEMES.items():
        kept |= {f"{scheme}.{name}": torch.ones(4).to(dtype) for name, dtype in codes.items()}
        kept |= {f"{scheme}.{name}": torch.randn(4) for name in floats}
        weights[f"{scheme}.bias"] = torch.randn(4)
    kept["norm.mask"] = torch.ones(4, dtype=torch.uint8)
    result = cast(saved(kept | weights), "float16")
    for name, expected in (kept | {name: weight.half() for name, weight in weights.items()}).items():
        assert result[name].dtype == expected.dtype, name
        assert_same(result[name], expected)


@each_way
def test_an_optimizer_keeps_its_step(cast, saved):
    state = {"state": {0: {"step": torch.tensor(301.0), "exp_avg": torch.ones(2)}}}
    result = cast(saved({"optimizer": state}), "bfloat16")
    assert_same(result["optimizer.state.0.step"], torch.tensor(301.0))
    assert result["optimizer.state.0.exp_avg"].dtype == torch.bfloat16


def test_adam_counts_on_after_a_cast(saved):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad, optimizer = torch.ones(2), torch.optim.Adam([weight])
    optimizer.step()
    optimizer.state[weight]["step"].fill_(301)
    tree = lazyckpt.open(saved(optimizer.state_dict())).tree
    optimizer.load_state_dict(lazyckpt.materialize(tree, "torch", dtype="bfloat16"))
    optimizer.step()
    assert optimizer.state[weight]["step"].item() == 302


@each_way
def test_an_integer_type_warns_once(cast, saved):
    with pytest.warns(UserWarning, match="int8 as the dtype is a plain cast and not quantization") as caught:
        result = cast(saved({"a": torch.tensor([1.5]), "b": torch.tensor([-2.5])}), "int8")
    assert len(caught) == 1
    assert_same(result["b"], torch.tensor([-2], dtype=torch.int8))


def test_a_function_decides_for_itself(saved):
    checkpoint = lazyckpt.open(saved({"step": torch.tensor(301.0)}))
    with warnings.catch_warnings(action="error"):
        assert_same(checkpoint.load("torch", dtype=lambda name, tensor: "int64")["step"], torch.tensor(301))
