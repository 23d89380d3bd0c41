"""Files and configs as they are published: each tensor, mark and setting is used, dropped on purpose, or named."""

import json
import random

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import lazyckpt
from tests.reference import assert_all_same, assert_same
from tests.samples.array_formats import write_gguf
from tests.weights.checks import SAMPLES, assert_slices_agree, model_folder, sample

FP8 = {"quant_method": "fp8"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def opened(tensors, metadata=None):
    checkpoint = lazyckpt.Checkpoint({}).replace(tensors)
    checkpoint.metadata = metadata or {}
    return checkpoint


def values(checkpoint, config=None):
    return checkpoint.dequantize("float32", config=config).load("torch")


def mark(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def fp8(layer, shape=(8, 64)):
    """A layer's stored tensors, and the weight that they mean."""
    codes, scale = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(())
    return {f"{layer}.weight": codes, f"{layer}.weight_scale": scale}, codes.float() * scale


def nvfp4(layer, shape=(8, 64)):
    codes, scales = torch.randint(16, shape), torch.rand(shape[0], shape[1] // 16).to(torch.float8_e4m3fn)
    pairs, overall = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), torch.rand(())
    tensors = {f"{layer}.weight": pairs, f"{layer}.weight_scale": scales, f"{layer}.weight_scale_2": overall}
    return tensors, E2M1[codes] * (scales.float() * overall).repeat_interleave(16, 1)


def mxfp8(layer, ending):
    codes, powers = torch.randn(8, 64).to(torch.float8_e4m3fn), torch.randint(120, 130, (8, 2))
    tensors = {f"{layer}.weight": codes, f"{layer}.{ending}": powers.byte()}
    return tensors, codes.float() * (2.0 ** (powers - 127)).repeat_interleave(32, 1)


def mlx(layer, shape, size=32):
    """A layer of 8 bits."""
    codes, (scales, biases) = torch.randint(256, shape).byte(), torch.rand(2, *shape[:-1], shape[-1] // size) / 256
    tensors = {f"{layer}.weight": codes.view(torch.uint32), f"{layer}.scales": scales, f"{layer}.biases": biases}
    return tensors, codes * scales.repeat_interleave(size, -1) + biases.repeat_interleave(size, -1)


def gguf_nvfp4(shape):
    kind = gguf.GGMLQuantizationType.NVFP4
    blocks = np.random.default_rng(0).integers(0, 120, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    return (blocks, kind), gguf.dequantize(blocks, kind)


@pytest.mark.parametrize(("shape", "scale"), [((4, 128), [0.25]), ((3, 4, 64), [0.5, 0.1, 3]), ((3, 4, 64), [0.1])])
def test_nvfp4_in_gguf_has_its_second_scale(tmp_path, shape, scale):
    (stored, unscaled), scale = gguf_nvfp4(shape), np.float32(scale)
    own = {"router.weight": np.ones((2, 2), np.float32), "router.scale": np.ones(2, np.float32)}
    path = write_gguf(tmp_path / "a.gguf", {"a.weight": stored, "a.scale": scale, "a.input_scale": scale, **own})
    checkpoint, expected = lazyckpt.open(path), unscaled * scale.reshape(-1, *[1] * (len(shape) - 1))
    assert_same(checkpoint["a.weight"].numpy(), expected)
    assert (checkpoint["a.weight"].stored_as, bytes(checkpoint["a.weight"].raw())) == ("NVFP4", stored[0].tobytes())
    assert_slices_agree(checkpoint["a.weight"])
    assert_all_same(checkpoint.dequantize("float32").load(), {"a.weight": expected, **own})
    assert_same(checkpoint.select("*.weight").dequantize("float32")["a.weight"].numpy(), expected)


def test_a_second_scale_that_does_not_fit_is_named(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"a.weight": gguf_nvfp4((4, 64))[0], "a.scale": np.ones(4, np.float32)})
    for read in (lambda ck: ck["a.weight"].numpy(), lambda ck: ck.dequantize()):
        with pytest.raises(lazyckpt.CheckpointError, match="'a.scale'"):
            read(lazyckpt.open(path))


def words(codes, bits):
    """Each row as one long number, cut into words."""
    rows = [sum(code << bits * place for place, code in enumerate(row)) for row in codes.tolist()]
    data = b"".join(row.to_bytes(codes.shape[1] * bits // 8, "little") for row in rows)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).reshape(len(codes), -1)


def gptq(layer, bits, by_word, lowest=0):
    codes, scales = torch.randint(2**bits, (32, 64)), torch.rand(2, 32)
    zeros = torch.randint(lowest, 4, (2, 32))
    if not by_word:
        stored = words((zeros - 1) % 2**bits, bits)
    elif bits == 3:
        stored = (words(zeros, 3) - torch.tensor([0o4444444444, 0o22222222222, 0o11111111111])).int()
    else:
        stored = words(zeros, bits) - words(torch.ones_like(zeros), bits)
    tensors = {f"{layer}.qweight": words(codes, bits).T, f"{layer}.qzeros": stored, f"{layer}.scales": scales}
    return tensors, (codes - zeros.T.repeat_interleave(32, 1)) * scales.T.repeat_interleave(32, 1)


def gptq_config(bits, *quantizers):
    settings = {"bits": bits, "group_size": 32, "desc_act": False, "sym": False}
    return {"quant_method": "gptq", **settings, "meta": {"quantizer": quantizers}}


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("quantizer", ["optimum:1.24.0", "gptqmodel:1.7.4", "gptqmodel:7.7.0"])
def test_gptq_zero_points_are_restored_as_their_quantizer_stored_them(bits, quantizer):
    tensors, expected = gptq("a", bits, "gptqmodel" in quantizer and (bits != 3 or ":1." in quantizer))
    weight = opened(tensors).dequantize("float32", config=gptq_config(bits, quantizer))["a.weight"]
    assert_same(weight.torch(), expected)
    assert_same(weight[13:, 40:].torch(), expected[13:, 40:])


@pytest.mark.parametrize("by_word", [False, True])
def test_an_unknown_release_of_gptqmodel_is_read_where_both_ways_agree(by_word):
    config, (tensors, expected) = gptq_config(4, "gptqmodel:99.0.0"), gptq("a", 4, by_word, lowest=1)
    assert_same(values(opened(tensors), config)["a.weight"], expected)
    with pytest.raises(lazyckpt.CheckpointError, match="GPTQModel"):
        values(opened(gptq("a", 4, by_word)[0]), config)


def test_gptq_layers_may_have_settings_of_their_own():
    (first, four), (second, eight) = gptq("a.up", 4, False), gptq("a.down", 8, False)
    config = {**gptq_config(4), "dynamic": {r"+:.*\.down": {"bits": 8}, "-:.*attn": {}}}
    assert_all_same(values(opened(first | second), config), {"a.up.weight": four, "a.down.weight": eight})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gptq-4", {"method": "gptq", "format": "gptq", "checkpoint_format": "gptq", "pack_dtype": "int32"}),
        ("gptq-4", {"hyb_act": False, "new": False, "newer": None, "newest": []}),
        ("gptq-4", {"dynamic": {"lm_head": {}, "layer": {}, "-:.*attn.*": {}}}),
        ("awq", {"zero_point": False, "method": "awq", "sym": True, "dynamic": {"-:.*attn.*": {}}}),
        ("mlx-3", {"bits": 4, "group_size": 64, "layer": {"bits": 3, "group_size": None, "mode": "affine"}}),
        ("mlx-3", {"bits": 4, "group_size": 64, "model.layer": {"bits": 3}, "rotated": False}),
    ],
)
def test_published_settings(name, change):
    checkpoint, config = sample(name)
    assert_all_same(values(checkpoint, config | change), values(checkpoint, config))


@pytest.mark.parametrize("change", [{"weight_per_tensor": False, "act_per_tensor": False}, {"fmt": "float8_e4m3fn"}])
def test_published_settings_of_fp8(change):
    tensors, expected = fp8("a")
    assert_all_same(values(opened(tensors), FP8 | change), {"a.weight": expected})


@pytest.mark.parametrize("block", [None, [1, 32]])
def test_mxfp8(block):
    tensors, expected = mxfp8("a", "weight_scale_inv")
    config = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": block}
    assert_all_same(values(opened(tensors), config), {"a.weight": expected})


def test_model_optimizers_mixed_precision():
    codes, scales = torch.randn(256, 128).to(torch.float8_e4m3fn), torch.rand(2, 1, 1, 1)
    blocks = {"b.weight": codes, "b.weight_scale": scales}, codes.float() * scales.view(2, 1).repeat_interleave(128, 0)
    made = {"q": fp8("q"), "up": nvfp4("up"), "m.experts.0.up": nvfp4("m.experts.0.up"), "b": blocks}
    made["o"] = mxfp8("o", "weight_scale")
    algorithms = {"q": "FP8", "up": "W4A16_NVFP4", "m.experts": "NVFP4", "o": "MXFP8", "b": "FP8_PB_WO", "gone": "INT3"}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    checkpoint = opened({name: tensor for stored, _ in made.values() for name, tensor in stored.items()})
    config = {**NVFP4, "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert_all_same(values(checkpoint, config), {f"{layer}.weight": weight for layer, (_, weight) in made.items()})
    for entry, message in [(None, "does not say"), ({"quant_algo": "NVFP4_AWQ"}, "nvfp4_awq")]:
        with pytest.raises(lazyckpt.CheckpointError, match=message):
            values(checkpoint, {**config, "quantized_layers": {**layers, "up": entry}})


@pytest.mark.parametrize("name", ["comfy-fp8", "comfy-nvfp4", "comfy-mxfp8", "comfy-int8-rotated"])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_comfy_marks_count_wherever_they_are_and_whatever_the_config(tmp_path, name, prefix):
    checkpoint, _ = sample(name)
    expected, tensors = values(checkpoint), checkpoint.load("torch")
    for config in (FP8, NVFP4, {"quant_method": "unknown"}):
        assert_all_same(values(checkpoint, config), expected)
    layers = {"layer": json.loads(tensors.pop("layer.comfy_quant").numpy().tobytes())}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers}), "licence": "MIT"}
    tensors["layer.input_scale"] = torch.ones(())
    save_file({prefix + name: tensor for name, tensor in tensors.items()}, tmp_path / "in.safetensors", metadata)
    lazyckpt.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors", dequantize=True, dtype="float32")
    converted = lazyckpt.open(tmp_path / "out.safetensors")
    assert_all_same(converted.load("torch"), {f"{prefix}layer.weight": expected["layer.weight"]})
    assert converted.metadata["licence"] == "MIT" and "_quantization_metadata" not in converted.metadata


@pytest.mark.parametrize("config", [None, FP8])
def test_comfys_older_scaled_fp8(config):
    tensors, expected = fp8("unet.a")
    tensors["unet.a.scale_weight"] = tensors.pop("unet.a.weight_scale")
    tensors |= {"unet.scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn), "unet.a.scale_input": torch.ones(())}
    assert_all_same(values(opened(tensors), config), {"unet.a.weight": expected})


@pytest.mark.parametrize(
    ("change", "metadata"),
    [
        ({"layer.comfy_quant": mark(format="convrot_w4a4")}, {}),
        ({"layer.comfy_quant": mark(format="nvfp4", convrot=True)}, {}),
        ({"layer.comfy_quant": mark(format="float8_e4m3fn")}, {}),
        ({"layer.comfy_quant": mark()}, {}),
        ({"layer.comfy_quant": torch.ones(3).byte()}, {}),
        ({"layer.weight_scale": torch.ones(144, 5).to(torch.float8_e4m3fn)}, {}),
        ({"layer.weight_scale_2": None}, {}),
        ({"layer.pre_quant_scale": torch.ones(80)}, {}),
        ({"other.comfy_quant": mark(format="nvfp4")}, {}),
        (nvfp4("unmarked")[0], {}),
        ({}, {"_quantization_metadata": '{"layers": {"layer": {"format": "mxfp8"}}}'}),
        ({}, {"quantization_config": json.dumps(NVFP4)}),
    ],
)
def test_what_is_not_understood_of_a_comfy_file_is_refused_by_name(change, metadata):
    checkpoint = sample("comfy-nvfp4")[0].replace(change)
    checkpoint.metadata = metadata
    with pytest.raises(lazyckpt.CheckpointError, match="ComfyUI"):
        checkpoint.dequantize(config=NVFP4)


def test_the_view_has_no_quantization_in_its_config(tmp_path):
    checkpoint = lazyckpt.open(model_folder(tmp_path, fp8("a")[0], {"model_type": "x", "quantization_config": FP8}))
    for view in (checkpoint.dequantize(), checkpoint.dequantize(config=FP8), checkpoint.dequantize().dequantize()):
        assert view.config == {"model_type": "x"}
    assert checkpoint.config["quantization_config"] == FP8


def test_parts_that_torchao_wrote_are_not_passed_through():
    with pytest.raises(lazyckpt.CheckpointError, match="'a.weight.qdata' looks quantized"):
        opened({"a.weight.qdata": torch.ones(2, 2).char(), "a.weight.scale": torch.ones(2, 1)}).dequantize()


def split_experts(tensors):
    """Llama 4's experts as quantizers store them, in FP8. `tensors` gets the weights that this means."""
    stored = {}
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        module = name.removesuffix("down_proj")
        gate, up = tensors[f"{module}gate_up_proj"].chunk(2, -1)
        for role, experts in {"gate_proj": gate, "up_proj": up, "down_proj": tensors[name]}.items():
            for number, expert in enumerate(experts):
                layer, weight = fp8(f"{module}{number}.{role}", expert.T.shape)
                stored |= layer
                expert.copy_(weight.T)
    return stored | {name: tensor for name, tensor in tensors.items() if ".experts." not in name}


def test_experts_that_a_quantizer_split_are_joined_or_named():
    tensors = {"m.experts.gate_up_proj": torch.empty(11, 8, 12), "m.experts.down_proj": torch.empty(11, 6, 8)}
    checkpoint = opened(split_experts(tensors))
    config = {"model_type": "llama4", "text_config": {"num_local_experts": 11}, "quantization_config": FP8}
    assert_all_same(values(checkpoint, config), tensors)
    assert_slices_agree(checkpoint.dequantize(config=config)["m.experts.gate_up_proj"])
    assert len(values(checkpoint, {**config, "model_type": "qwen3_moe"})) == 33
    with pytest.raises(lazyckpt.CheckpointError, match="11 like experts"):
        values(checkpoint.select(exclude="*.10.*"), config)
    with pytest.raises(lazyckpt.CheckpointError, match="renamed the experts"):
        values(checkpoint, {**config, "model_type": "gpt_oss"})


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("qwen3_next", "a", "changes the norms"),
        ("qwen3_5_moe", "a", "changes the norms"),
        ("new_moe", "mlp.switch_mlp.up_proj", "MLX's name"),
        (None, "mlp.switch_mlp.up_proj", "MLX's name"),
        ("gpt_oss", "mlp.experts.up_proj", "MLX's name"),
        ("deepseek_v3", "self_attn.embed_q", "MLX's name"),
        ("mamba2", "a", "axes in MLX's order"),
    ],
)
def test_what_mlx_changed_for_good_is_refused(kind, name, message):
    tensors = {**mlx(name, (2, 4, 32))[0], **({"conv1d.weight": torch.ones(8, 4, 1)} if kind == "mamba2" else {})}
    with pytest.raises(lazyckpt.CheckpointError, match=message):
        values(opened(tensors), {"model_type": kind, "quantization": {"bits": 8, "group_size": 32}})


def stacked_experts(tensors):
    """The experts as mlx-lm stores them. `tensors` gets the weights that this means."""
    stored = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in [name for name in tensors if ".experts.0." in name]:
        module, own = name.removesuffix(".weight").split(".experts.0.")
        role = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(own, own)
        layer, weights = mlx(f"{module}.switch_mlp.{role}", (2, *tensors[name].shape))
        stored |= layer
        tensors.update({name.replace("experts.0", f"experts.{n}"): weight for n, weight in enumerate(weights)})
    return stored


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama4_text", "mixtral", "qwen3_moe"])
def test_a_model_whose_experts_were_renamed_runs_as_the_original(tmp_path, kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    import lazyckpt.transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "moe_intermediate_size": 64, "intermediate_size_mlp": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    config = AutoConfig.for_model(kind, vocab_size=16, head_dim=16, num_experts_per_tok=1, **sizes, **counts)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "plain")
    plain = lazyckpt.open(tmp_path / "plain")
    tensors, config = plain.load("torch"), plain.config
    if kind == "llama4_text":
        stored, scheme = split_experts(tensors), FP8
    else:
        stored, scheme = stacked_experts(tensors), {"bits": 8, "group_size": 32}
    expected = AutoModelForCausalLM.from_pretrained(model_folder(tmp_path / "meant", tensors, config))
    folder = model_folder(tmp_path / "quantized", stored, {**config, "quantization_config": scheme})
    assert_all_same(dict(sorted(values(lazyckpt.open(folder)).items())), dict(sorted(tensors.items())))
    model = lazyckpt.transformers.from_pretrained(AutoModelForCausalLM, folder, dequantize=True)
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits)


def valid_inputs(folder):
    """A checkpoint and its config for each scheme. The quantized weight is `layer.weight`."""
    inputs = {path.stem: sample(path.stem) for path in sorted(SAMPLES.iterdir())}
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
    blocks = {"layer.weight_blocks": torch.randint(256, (2, 4, 2, 16)).byte()}
    made = {
        "fp8": (fp8("layer")[0], FP8),
        "mxfp8": (mxfp8("layer", "weight_scale_inv")[0], {"quant_method": "mxfp8"}),
        "modelopt": (nvfp4("layer")[0], NVFP4),
        "compressed": (fp8("layer")[0], {"quant_method": "compressed-tensors", "config_groups": {"0": group}}),
        "mxfp4": (blocks | {"layer.weight_scales": torch.full((2, 4, 2), 126).byte()}, {"quant_method": "mxfp4"}),
    }
    path = write_gguf(folder / "a.gguf", {"layer.weight": gguf_nvfp4((4, 64))[0], "layer.scale": np.float32([0.5])})
    inputs["gguf"] = lazyckpt.open(path), None
    return inputs | {name: (opened(tensors), config) for name, (tensors, config) in made.items()}


#: Each would change the weight if it meant anything, so it cannot be dropped.
OF_WEIGHTS = [
    "scale",
    "scales",
    "biases",
    "qzeros",
    "scale_weight",
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "weight_global_scale",
    "weight_zero_point",
    "weight_offset",
    "weight.absmax",
    "weight.nested_absmax",
    "pre_quant_scale",
    "smooth_factor",
    "global_scale",
    "SCB",
    "codebook",
    "perm",
    "weight_quantizer._amax",
    "input_quantizer._pre_quant_scale",
    "comfy_quant",
]
OF_ACTIVATIONS = ["input_scale", "input_zero_point", "input_global_scale", "k_scale"]


def test_a_stray_scale_or_mark_gives_an_error_or_the_right_values(tmp_path):
    rng, errors, successes = random.Random(0), 0, 0
    for scheme, (valid, config) in valid_inputs(tmp_path).items():
        valid = valid.replace({"plain.weight": torch.randn(4, 4), "layer.bias": torch.randn(4)})
        expected = values(valid, config)
        names = [f"layer.{part}" for part in (*OF_WEIGHTS, *OF_ACTIVATIONS)] + ["scaled_fp8"]
        names += [f"{layer}.{part}" for layer in ("plain", "absent") for part in ("weight_scale", "comfy_quant")]
        for name in (name for name in names if name not in valid):
            stray = torch.rand(rng.choice([(), (1,), (8,), (8, 1), (8, 2)])) + 2
            if name.endswith("comfy_quant"):
                stray = mark(format=rng.choice(["nvfp4", "float8_e4m3fn", "int8_tensorwise", "new"]))
            try:
                found = values(valid.replace({name: stray}), config)
            except lazyckpt.CheckpointError:
                assert name.removeprefix("layer.") not in OF_ACTIVATIONS, scheme
                errors += 1
            else:
                # compressed-tensors subtracts any zero point that it finds, so such a tensor is no stray there.
                if (scheme, name) != ("compressed", "layer.weight_zero_point"):
                    assert name.removeprefix("layer.") not in OF_WEIGHTS[:-1], scheme
                    assert_all_same(found, expected)
                    successes += 1
    assert errors > 500 and successes > 100
