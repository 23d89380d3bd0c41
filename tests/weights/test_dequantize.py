"""Dequantizing gives what each quantizer's own code gives, and refuses what it does not know."""

import hashlib
import json
import shutil

import gguf
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import lazyckpt
from lazyckpt._cli.main import main
from tests.reference import assert_same
from tests.weights.checks import SAMPLES, assert_slices_agree, model_folder, sample

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}


@pytest.mark.parametrize("name", sorted(path.stem for path in SAMPLES.iterdir()))
def test_the_samples_have_their_quantizers_values(name):
    checkpoint, config = sample(name)
    expected = json.loads(checkpoint.metadata["expected"])
    view = checkpoint.dequantize(expected["dtype"], config=config)
    assert list(view) == ["layer.weight"]
    assert list(view["layer.weight"].shape) == expected["shape"]
    assert hashlib.sha256(view["layer.weight"].numpy().tobytes()).hexdigest() == expected["sha256"]
    assert_slices_agree(view["layer.weight"])


def compressed(format, shape=(48, 96), dtype=torch.bfloat16, **arguments):
    """One layer's tensors as compressed-tensors writes them, its group in the config, and the weight read back."""
    weight, args = torch.randn(shape, dtype=dtype), QuantizationArgs(**arguments)
    block = {"tensor": shape, "channel": (1, shape[1]), "block": args.block_structure}.get(args.strategy)
    rows, columns = block or (1, args.group_size)
    cells = weight.reshape(shape[0] // rows, rows, shape[1] // columns, columns)
    extra = {"weight_global_scale": generate_gparam(weight.min(), weight.max())} if "nvfp4" in format else {}
    scale, zero = calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), args, *extra.values())
    if args.strategy == "tensor":
        scale, zero = scale.reshape(1), zero.reshape(1)
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=args),
        BaseCompressor.get_value_from_registry(format),
    )
    stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero, **extra}, scheme)
    return stored, scheme.model_dump(mode="json"), compressor.decompress(stored, scheme)["weight"].to(dtype)


def compressed_config(*groups, **more):
    groups = {f"group_{number}": group for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **more}


def within(layer, tensors):
    return {f"{layer}.{name}": tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("format", "arguments"),
    [
        *(("pack-quantized", {"num_bits": bits, "group_size": 16, "symmetric": bits % 2 == 0}) for bits in range(2, 9)),
        ("pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False, "dtype": torch.float16}),
        ("pack-quantized", {"num_bits": 3, "strategy": "channel", "symmetric": False, "shape": (13, 45)}),
        ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False, "shape": (13, 45)}),
        ("pack-quantized", {"num_bits": 4, "group_size": 128, "shape": (700, 2048)}),  # several portions
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("float-quantized", {"type": "float", "strategy": "tensor"}),
        ("float-quantized", {"type": "float", "strategy": "channel", "dtype": torch.float32}),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [16, 32]}),
        (
            "nvfp4-pack-quantized",
            {
                "type": "float",
                "num_bits": 4,
                "strategy": "tensor_group",
                "group_size": 16,
                "scale_dtype": torch.float8_e4m3fn,
            },
        ),
        ("mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 32, "scale_dtype": torch.uint8}),
        ("mxfp8-quantized", {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}),
    ],
)
def test_compressed_tensors(tmp_path, format, arguments):
    stored, group, expected = compressed(format, **arguments)
    tensors = {**within("layer", stored), "layer.input_scale": torch.ones(1), "layer.bias": torch.randn(3)}
    model_folder(tmp_path, tensors, {"quantization_config": compressed_config(group, format=format)})
    view = lazyckpt.open(tmp_path).dequantize(expected.dtype)
    assert set(view) == {"layer.weight", "layer.bias"}
    assert_same(view["layer.weight"].torch(), expected)
    assert_same(view["layer.bias"].torch(), tensors["layer.bias"])
    assert_slices_agree(view["layer.weight"])


def test_each_layer_gets_its_own_config_group(tmp_path):
    layers = {
        "attention": (["Linear"], compressed("float-quantized", type="float", strategy="channel")),
        "mlp.up": (["re:.*up$"], compressed("pack-quantized", num_bits=4, group_size=32)),
        "embed": (["Embedding"], compressed("pack-quantized", num_bits=8, group_size=32)),
    }
    tensors = {name: tensor for layer, (_, made) in layers.items() for name, tensor in within(layer, made[0]).items()}
    groups = [{**made[1], "targets": targets} for targets, made in layers.values()]
    config = compressed_config(*groups, format="mixed-precision", kv_cache_scheme={"num_bits": 8})
    model_folder(
        tmp_path, {**tensors, "attention.k_scale": torch.ones(1)}, {"text_config": {"quantization_config": config}}
    )
    view = lazyckpt.open(tmp_path).dequantize()
    assert set(view) == {f"{layer}.weight" for layer in layers}
    for layer, (_, made) in layers.items():
        assert_same(view[f"{layer}.weight"].torch(), made[2])


def test_compressed_tensors_in_activation_order(tmp_path):
    stored, group, _ = compressed("int-quantized", num_bits=8, group_size=16)
    order = torch.randperm(96).int() // 16
    model_folder(tmp_path, within("layer", {**stored, "weight_g_idx": order}), {})
    weight = lazyckpt.open(tmp_path).dequantize(config=compressed_config(group))["layer.weight"]
    assert_same(weight.torch(), stored["weight"] * stored["weight_scale"][:, order])
    assert_slices_agree(weight)


def block_fp8(shape=(40, 72), block=(16, 32)):
    codes = torch.randn(shape).mul(100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.rand([-(-length // size) for length, size in zip(shape, block)])
    tensors = {"layer.weight": codes, "layer.weight_scale_inv": scales}
    return tensors, FP8BlockDequantizer(targets=["layer"], weight_block_size=block).process(dict(tensors))[
        "layer.weight"
    ]


@pytest.mark.parametrize("shape", [(40, 72), (32, 64), (16, 70), (5, 7), (40, 20)])
def test_block_fp8_with_partial_blocks(tmp_path, shape):
    tensors, expected = block_fp8(shape)
    weight = lazyckpt.open(model_folder(tmp_path, tensors, {"quantization_config": FP8})).dequantize()["layer.weight"]
    assert (weight.stored_as, bytes(weight.raw())) == ("bfloat16", weight.numpy().tobytes())
    assert_same(weight.torch(), expected)
    assert_slices_agree(weight)


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv", "scale_weight"])
@pytest.mark.parametrize("shape", [(), (1,), (8,), (8, 1)])
def test_fp8_with_a_scale_for_the_tensor_or_each_row(name, shape, tmp_path):
    codes, scales = torch.randn(8, 8).to(torch.float8_e5m2), torch.rand(shape)
    model_folder(tmp_path, {"layer.weight": codes, f"layer.{name}": scales}, {})
    view = lazyckpt.open(tmp_path).dequantize("float32", config={"quant_method": "fp8"})
    assert_same(view["layer.weight"].torch(), codes.float() * scales.reshape(-1, 1))


def test_four_bit_experts_agree_with_transformers(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = torch.randint(256, (2, 6, 3, 16)).byte(), torch.randint(120, 130, (2, 6, 3)).byte()
    model_folder(
        tmp_path, {"up_blocks": blocks, "up_scales": scales}, {"quantization_config": {"quant_method": "mxfp4"}}
    )
    weight = lazyckpt.open(tmp_path).dequantize()["up"]
    assert_same(weight.torch(), convert_moe_packed_tensors(blocks, scales))
    assert_slices_agree(weight)

    pairs = blocks[0].reshape(6, 48).view(torch.int8)
    tensors = {"up.weight": pairs, "up.weight_scale_inv": scales[0].view(torch.float8_e8m0fnu)}
    folder = model_folder(tmp_path / "deepseek", tensors, {"quantization_config": {**FP8, "expert_dtype": "fp4"}})
    expected = Fp8Dequantize(None)._dequantize_one(pairs, scales[0])
    assert_same(lazyckpt.open(folder).dequantize()["up.weight"].torch(), expected)


def test_model_optimizer_multiplies_where_compressed_tensors_divides(tmp_path):
    arguments = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    stored, _, expected = compressed("nvfp4-pack-quantized", scale_dtype=torch.float8_e4m3fn, **arguments)
    tensors = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"], "k_scale": torch.ones(())}
    model_folder(tmp_path, within("layer", {**tensors, "weight_scale_2": 1 / stored["weight_global_scale"][0]}), {})
    own = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": own}))
    view = lazyckpt.open(tmp_path).dequantize()
    assert list(view) == ["layer.weight"]
    torch.testing.assert_close(view["layer.weight"].torch(), expected, rtol=2**-7, atol=0)


def test_the_second_version_of_gptq_stores_zero_points_as_they_are(tmp_path):
    checkpoint, config = sample("gptq-4")
    tensors = checkpoint.load("torch")
    tensors["layer.qzeros"] += 0x11111111
    second = lazyckpt.open(model_folder(tmp_path, tensors, {})).dequantize(
        config={**config, "checkpoint_format": "gptq_v2"}
    )
    assert_same(second["layer.weight"].torch(), checkpoint.dequantize(config=config)["layer.weight"].torch())


@pytest.mark.parametrize("name", ["gptq-4", "bitsandbytes-nf4"])
def test_gpt2_gets_its_weights_back_as_inputs_by_outputs(name):
    checkpoint, config = sample(name)
    renamed = checkpoint.rename(lambda name: name.replace("layer", "mlp.c_fc"))
    view = renamed.dequantize(config={"model_type": "gpt2", "quantization_config": config})
    assert_same(view["mlp.c_fc.weight"].torch(), checkpoint.dequantize(config=config)["layer.weight"].torch().T)


def test_mlx_layers_may_have_settings_of_their_own():
    checkpoint, config = sample("mlx-3")
    view = checkpoint.dequantize(config={"quantization": {"bits": 4, "group_size": 64, "layer": config}})
    assert_same(view["layer.weight"].torch(), checkpoint.dequantize(config=config)["layer.weight"].torch())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_types_of_torch_and_gguf_become_floats(tmp_path, saved, dtype):
    codes = torch.quantize_per_tensor(torch.randn(4, 32), 0.1, 3, torch.qint8)
    view = lazyckpt.open(saved({"w": codes, "steps": torch.arange(3)})).dequantize(dtype)
    assert_same(view["w"].torch(), codes.dequantize().to(dtype))
    assert_same(view["steps"].torch(), torch.arange(3))

    kind, writer = gguf.GGMLQuantizationType.Q4_0, gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    blocks = gguf.quantize(torch.randn(4, 32).numpy(), kind)
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    weight = lazyckpt.open(tmp_path / "model.gguf").dequantize(dtype)["w"]
    assert_same(weight.torch(), torch.from_numpy(gguf.dequantize(blocks, kind)).to(dtype))
    assert weight.stored_as == str(dtype).removeprefix("torch.")


def test_a_slice_reads_only_its_blocks(tmp_path):
    tensors, expected = block_fp8((2048, 1024), (128, 128))
    model_folder(tmp_path, tensors, {"quantization_config": {"quant_method": "fp8"}})
    checkpoint = lazyckpt.open(tmp_path, mmap=False)
    weight, before = checkpoint.dequantize()["layer.weight"], checkpoint.stats.bytes_read
    assert_same(weight[120:130].torch(), expected[120:130])
    assert checkpoint.stats.bytes_read - before == 10 * 1024 + 2 * 8 * 4


def test_the_config_may_be_a_path_or_an_object(tmp_path):
    from transformers import FineGrainedFP8Config

    tensors, expected = block_fp8()
    folder = model_folder(tmp_path / "model", tensors, {"quantization_config": FP8})
    alone = lazyckpt.open((folder / "model.safetensors").read_bytes())
    with pytest.raises(lazyckpt.CheckpointError, match="looks quantized.*pass config="):
        alone.dequantize()
    for config in (folder, folder / "config.json", FineGrainedFP8Config(weight_block_size=(16, 32))):
        assert_same(alone.dequantize(config=config)["layer.weight"].torch(), expected)
    assert_same(lazyckpt.Checkpoint(dict(lazyckpt.open(folder))).dequantize()["layer.weight"].torch(), expected)


def test_an_unquantized_checkpoint_stays_as_it_is(saved):
    tensors = {"weight": torch.randn(3, 3).half(), "mask": torch.ones(2, 2).byte()}
    for name, tensor in lazyckpt.open(saved(tensors)).dequantize().items():
        assert_same(tensor.torch(), tensors[name])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-4", {"quant_method": "aqlm"}, "quant_method='aqlm'"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq-4", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("gptq-4", {"dynamic": {"+:.*": {"bits": 8}}}, "does not fit the tensors"),
        ("gptq-4", {"dynamic": {"layer": {"rotation": "hadamard"}}}, "rotation='hadamard'"),
        ("gptq-4", {"method": "qqq"}, "method='qqq'"),
        ("gptq-4", {"axis": 0}, "axis=0"),
        ("gptq-4", {"group_size": 16}, "does not fit the tensors"),
        ("gptq-4", {"group_size": 0}, "group_size=0"),
        ("gptq-4", {"bits": 8}, "does not fit the tensors"),
        ("gptq-4-act-order", {"desc_act": False}, "g_idx is out of order"),
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("bitsandbytes-nf4", {"load_in_8bit": True}, "load_in_8bit=True"),
        ("mlx-4", {"mode": "mxfp8"}, "mode='mxfp8'"),
        ("mlx-4", {"rotated": True}, "rotated=True"),
        ("mlx-4", {"quant_method": "gptq"}, "'layer.weight' looks quantized"),
    ],
)
def test_what_is_unknown_or_does_not_fit_is_named(name, change, message):
    checkpoint, config = sample(name)
    with pytest.raises(lazyckpt.CheckpointError, match=message):
        checkpoint.dequantize(config={**config, **change}).load()


@pytest.mark.parametrize(
    "change",
    [
        {"transform_config": {"config_groups": {"u": {}}}},
        {"sparsity_config": {"format": "sparse-bitmask"}},
        {"format": "marlin-24"},
    ],
)
def test_compressed_tensors_options_that_change_the_weights(tmp_path, change):
    stored, group, _ = compressed("pack-quantized", num_bits=4, group_size=32)
    with pytest.raises(lazyckpt.CheckpointError, match=next(iter(change))):
        lazyckpt.open(model_folder(tmp_path, within("layer", stored), {})).dequantize(
            config=compressed_config(group, **change)
        )


@pytest.mark.parametrize("name", ["gptq-4-act-order", "awq", "bitsandbytes-nf4-double", "mlx-4"])
def test_no_part_of_a_weight_can_be_missing_or_misshapen(name):
    checkpoint, config = sample(name)
    for part in checkpoint:
        with pytest.raises(lazyckpt.CheckpointError):
            checkpoint.select(exclude=part).dequantize(config=config)
        with pytest.raises(lazyckpt.CheckpointError):
            lazyckpt.Checkpoint({**checkpoint, part: checkpoint[part][..., 1:]}).dequantize(config=config)


def test_fp8_without_its_scale_is_refused(tmp_path):
    checkpoint = lazyckpt.open(model_folder(tmp_path, block_fp8()[0], {"quantization_config": FP8}))
    with pytest.raises(lazyckpt.CheckpointError, match="'layer.weight' looks quantized"):
        checkpoint.select("*.weight").dequantize()
    with pytest.raises(ValueError, match="not int8"):
        checkpoint.dequantize("int8")


def test_ls_says_how_a_checkpoint_is_quantized(tmp_path, capsys):
    def printed(*options):
        assert main(["ls", str(tmp_path), *options]) == 0
        return capsys.readouterr().out

    shutil.copy(SAMPLES / "gptq-4.safetensors", tmp_path / "model.safetensors")
    assert "no config says how" in printed()
    (tmp_path / "config.json").write_text("{")
    assert "its config cannot be read" in printed()
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": sample("gptq-4")[1]}))
    assert "Quantized: gptq, 4 bits, groups of 32" in printed()
    assert "quantized: gptq" in " ".join(printed("--tree").split())
    assert json.loads(printed("--json"))["quantization"] == "gptq, 4 bits, groups of 32"


def test_a_summary_of_an_ordinary_checkpoint_reads_nothing_more(tmp_path):
    checkpoint = lazyckpt.open(model_folder(tmp_path, {"weight": torch.ones(2, 2)}, {"model_type": "llama"}))
    before = checkpoint.stats
    assert "quantized" not in checkpoint._repr_html_()
    assert checkpoint.stats == before


def test_convert_keeps_the_shards_metadata_and_drops_the_quantization_config(tmp_path):
    tensors, expected = block_fp8()
    lazyckpt.save(tensors, f"{tmp_path}/model/", max_shard_size=100, metadata={"licence": "MIT"})
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": FP8}))
    result = lazyckpt.convert(tmp_path / "model", tmp_path / "out", dequantize=True)
    assert (result.left_out, result.warnings) == ({}, [])
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"model_type": "llama"}
    converted = lazyckpt.open(tmp_path / "out")
    assert (list(converted), converted.metadata["licence"]) == (["layer.weight"], "MIT")
    assert_same(converted["layer.weight"].torch(), expected)


def test_rounding_to_bfloat16_is_torchs_for_ties_infinities_and_nan(tmp_path):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    scales = torch.cat([halves + low for low in (0, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(torch.float32)
    for values in (scales, scales[~scales.isnan()]):
        tensors = {"w": torch.ones(len(values), 1).to(torch.float8_e4m3fn), "w_scale": values}
        view = lazyckpt.open(model_folder(tmp_path, tensors, {}), mmap=False).dequantize(config={"quant_method": "fp8"})
        torch.testing.assert_close(view["w"].torch()[:, 0], values.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("different", [6, 5000])  # few scales are looked up in a table, and many are not
def test_large_int4_weights_have_the_bits_that_torch_gives(tmp_path, dtype, different):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(-8, 8, (160, 32, 64), generator=generator)
    choices = torch.cat([torch.tensor([0.0, -0.0, 1e-39, 1e38]), torch.randn(different, generator=generator)])
    scales = choices[torch.randint(len(choices), (160, 32), generator=generator)]
    nibbles = (codes + 8).to(torch.uint8).reshape(160, -1)
    packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    stored = {"a.weight_packed": packed, "a.weight_scale": scales, "a.weight_shape": torch.tensor(nibbles.shape)}
    lazyckpt.save(stored, tmp_path / "a.safetensors")
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 64}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}}
    weight = lazyckpt.open(tmp_path / "a.safetensors").dequantize(dtype=dtype, config=config)["a.weight"]
    expected = (codes * scales[..., None]).to(dtype).reshape(160, -1)
    for part in (
        ...,
        (slice(3, None, 2), slice(128, 1024)),
        (slice(None), slice(3, 2043)),
        (slice(None), slice(8, 56)),
    ):
        assert torch.equal(weight[part].torch().view(torch.uint8), expected[part].contiguous().view(torch.uint8))
