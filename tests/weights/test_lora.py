"""Merging an adapter gives what PEFT's `merge_and_unload` gives, and refuses what would come out wrong."""

import json
import shutil
from collections import OrderedDict

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import lazyckpt
from lazyckpt._cli.main import main
from tests.weights.checks import assert_slices_agree, model_folder

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def llama(kind=transformers.LlamaForCausalLM, **more):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return kind(transformers.LlamaConfig(vocab_size=20, **sizes, **more))


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def layers():
    return nn.Sequential(
        OrderedDict(
            table=nn.Embedding(12, 12),
            line=nn.Conv1d(4, 6, 7),
            square=nn.Conv2d(6, 6, 3),
            point=nn.Conv2d(6, 8, 1),
            cube=nn.Conv3d(2, 4, 2),
            dense=nn.Linear(8, 8),
            norm=nn.BatchNorm1d(8),
        )
    )


def adapt(folder, model, before=lambda model: model, **options):
    """Saves the model, and an adapter with random values. Gives PEFT's model."""
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder / "base")
    else:
        model_folder(folder / "base", model.state_dict(), {})
    adapted = peft.get_peft_model(before(model), peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **options}))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    adapted.save_pretrained(folder / "adapter")
    return adapted


def assert_merged(view, adapted, absent=()):
    expected = {name: tensor for name, tensor in adapted.merge_and_unload().state_dict().items() if name not in absent}
    torch.testing.assert_close(view.load("torch"), expected, rtol=1e-5, atol=1e-6)


ALL = ["table", "line", "square", "point", "cube", "dense"]
PATTERNS = {"rank_pattern": {"0.mlp.up_proj": 5, "proj": 7, "^model.*k_proj": 2}, "alpha_pattern": {r"1\..*_proj": 11}}


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (llama, {}),
        (llama, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
        (llama, {"target_modules": ["embed_tokens", "lm_head", "o_proj"], "use_dora": True}),
        (llama, {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"], "layers_to_transform": [1]}),
        (llama, {"init_lora_weights": "gaussian", "lora_dropout": 0.1}),
        (gpt2, {"target_modules": ["c_attn", "c_proj", "wpe"], "bias": "all"}),
        (gpt2, {"target_modules": ["attn.c_proj", "c_fc"], "use_dora": True, "fan_in_fan_out": True}),
        (layers, {"target_modules": ALL, "modules_to_save": ["norm"], "bias": "lora_only"}),
        (layers, {"target_modules": ALL, "use_dora": True}),
        (layers, {"target_modules": ALL[1:], "lora_bias": True}),
    ],
)
def test_it_agrees_with_peft(tmp_path, make, options):
    adapted = adapt(tmp_path, make(), **options)
    view = lazyckpt.open(tmp_path / "base").merge_lora(tmp_path / "adapter")
    assert_merged(view, adapted, absent=["lm_head.weight"] * (make is gpt2))
    for name in list(view)[:14]:
        assert_slices_agree(view[name], exactly=False)


def test_half_precision_keeps_its_type_and_is_rounded_once(tmp_path):
    adapted = adapt(tmp_path, llama().bfloat16())
    view = lazyckpt.open(tmp_path / "base").merge_lora(tmp_path / "adapter")
    torch.testing.assert_close(view.load("torch"), adapted.merge_and_unload().state_dict(), rtol=2**-7, atol=0)


def test_scale_multiplies_the_update(tmp_path):
    adapted = adapt(tmp_path, llama(), use_dora=True)
    for module in adapted.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", 0.25)
    assert_merged(lazyckpt.open(tmp_path / "base").merge_lora(tmp_path / "adapter", scale=0.25), adapted)


def test_a_new_head_and_more_tokens_come_from_the_adapter(tmp_path):
    def enlarged(model):
        classifier = llama(transformers.LlamaForSequenceClassification)
        classifier.model = model.model
        classifier.resize_token_embeddings(25, mean_resizing=False)
        return classifier

    adapted = adapt(tmp_path, llama(), enlarged, task_type="SEQ_CLS", modules_to_save=["embed_tokens"])
    assert_merged(
        lazyckpt.open(tmp_path / "base").select(exclude="lm_head.*").merge_lora(tmp_path / "adapter"), adapted
    )


def test_the_base_may_have_one_component_more_or_less(tmp_path):
    adapted = adapt(tmp_path, gpt2(), target_modules=["c_attn", "c_proj"])
    base = lazyckpt.open(tmp_path / "base")
    view = base.under("transformer").merge_lora(tmp_path / "adapter")  # as GPT-2 was published
    assert_merged(view.rename("transformer.{}".format), adapted, absent=["lm_head.weight"])
    headless = lazyckpt.open(tmp_path / "adapter").rename(lambda name: name.replace("transformer.", ""))
    torch.testing.assert_close(base.merge_lora(headless).under("transformer").load("torch"), view.load("torch"))
    twice = {f"{copy}.{name}": tensor for copy in ("ema", "net") for name, tensor in base.under("transformer").items()}
    with pytest.raises(lazyckpt.CheckpointError, match="fits both 'ema.*' and 'net"):
        lazyckpt.Checkpoint(twice).merge_lora(headless)


def test_fan_in_fan_out_decides_for_square_weights_of_other_models(tmp_path):
    conv1d = transformers.pytorch_utils.Conv1D
    adapted = adapt(tmp_path, nn.Sequential(OrderedDict(a=conv1d(8, 8), b=conv1d(4, 8))), target_modules=["a", "b"])
    base, config = lazyckpt.open(tmp_path / "base"), json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert_merged(base.merge_lora(tmp_path / "adapter"), adapted)
    with pytest.raises(lazyckpt.CheckpointError, match="fan_in_fan_out=False does not hold"):
        base.merge_lora(tmp_path / "adapter", config={**config, "fan_in_fan_out": False})


def test_a_tied_head_does_not_change_in_silence(tmp_path):
    adapt(tmp_path / "added", llama(tie_word_embeddings=True), target_modules=["embed_tokens"])
    with pytest.warns(UserWarning, match="the head changes too"):
        lazyckpt.open(tmp_path / "added/base").merge_lora(tmp_path / "added/adapter")
    adapted = adapt(tmp_path / "saved", llama(tie_word_embeddings=True), modules_to_save=["embed_tokens"])
    view = lazyckpt.open(tmp_path / "saved/base").merge_lora(tmp_path / "saved/adapter")
    assert view.config["tie_word_embeddings"] is False
    assert_merged(view, adapted)


def quantize(folder):
    """Stores the base's projections as FP8, and gives all the weights that it then means."""
    weights = load_file(folder / "model.safetensors")
    stored = dict(weights)
    for name in filter(lambda name: "_proj" in name, weights):
        scale = stored[f"{name}_scale"] = weights[name].abs().amax(1, keepdim=True) / 448
        stored[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[name] = stored[name].float() * scale
    config = json.loads((folder / "config.json").read_text())
    model_folder(folder, stored, {**config, "quantization_config": {"quant_method": "fp8"}})
    return weights


def test_it_composes_with_dequantize(tmp_path):
    adapt(tmp_path, llama(), use_dora=True)
    model = llama()
    model.load_state_dict(quantize(tmp_path / "base"))
    base = lazyckpt.open(tmp_path / "base")
    with pytest.raises(lazyckpt.CheckpointError, match="dequantize it first"):
        base.merge_lora(tmp_path / "adapter")
    view = base.dequantize("float32").merge_lora(tmp_path / "adapter")
    assert_merged(view, peft.PeftModel.from_pretrained(model, tmp_path / "adapter"))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    adapt(folder, llama())
    config = json.loads((folder / "adapter/adapter_config.json").read_text())
    return lazyckpt.open(folder / "base"), lazyckpt.open(folder / "adapter"), config, folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "ADALORA"}, "peft_type='adalora'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication="),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens="),
        ({"trainable_token_indices": [0]}, "trainable_token_indices="),
        ({"target_parameters": ["experts.up"]}, "target_parameters="),
        ({"use_qalora": True}, "use_qalora=True"),
        ({"use_something_new": True}, "use_something_new=True"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"r": 4}, "at rank 4"),
        ({"r": 0}, "the rank 0"),
        ({"lora_alpha": "16"}, "the alpha '16'"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
    ],
)
def test_a_setting_that_changes_the_result_is_named(pair, change, message):
    base, adapter, config, _ = pair
    with pytest.raises(lazyckpt.CheckpointError, match=message):
        base.merge_lora(adapter, config={**config, **change})


def test_each_tensor_of_the_adapter_needs_a_target(pair):
    base, adapter, config, _ = pair
    with pytest.raises(lazyckpt.CheckpointError, match="has no 'model.layers.1.self_attn.q_proj.weight'"):
        base.select(exclude="*.1.*").merge_lora(adapter)
    with pytest.raises(lazyckpt.CheckpointError, match="has no 'stray'"):
        base.merge_lora({**adapter, "stray": base["model.norm.weight"]}, config=config)
    with pytest.raises(lazyckpt.CheckpointError, match="lora_A.weight for it"):
        base.merge_lora(adapter.select("*lora_A*"))
    with pytest.raises(lazyckpt.CheckpointError, match="no tensors named as PEFT names them"):
        base.merge_lora(base, config=config)


def test_an_adapter_in_memory_needs_its_config(pair):
    base, adapter, config, folder = pair
    data = (folder / "adapter/adapter_model.safetensors").read_bytes()
    with pytest.raises(lazyckpt.CheckpointError, match="no adapter_config.json beside it"):
        base.merge_lora(data)
    torch.testing.assert_close(
        base.merge_lora(data, config=config).load("torch"), base.merge_lora(adapter).load("torch")
    )


def test_convert_gives_a_folder_that_runs_as_the_quantized_model_with_its_adapter(tmp_path, capsys):
    adapt(tmp_path, llama(), use_rslora=True)
    model = llama()
    model.load_state_dict(quantize(tmp_path / "base"))
    (tmp_path / "base/quantize_config.json").write_text("{}")
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    command = ["convert", str(tmp_path / "base"), str(tmp_path / "out"), "--lora", str(tmp_path / "adapter")]
    assert main(command) != 0
    assert "dequantize it first" in capsys.readouterr().err
    assert main([*command, "--dequantize", "--dtype", "float32", "--json"]) == 0
    left_out = json.loads(capsys.readouterr().out)["left_out"]
    assert set(left_out) == {"quantize_config.json", "adapter_config.json", "adapter_model.safetensors"}
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert_runs_as(tmp_path / "out", peft.PeftModel.from_pretrained(model, tmp_path / "adapter"))


def assert_runs_as(folder, adapted):
    tokens = torch.arange(8)[None]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded(tokens).logits, adapted.eval()(tokens).logits)


def test_convert_unties_and_resizes_the_config_as_the_adapter_did(tmp_path):
    def enlarged(model):
        model.resize_token_embeddings(25, mean_resizing=False)
        return model

    adapted = adapt(tmp_path, llama(tie_word_embeddings=True), enlarged, modules_to_save=["embed_tokens", "lm_head"])
    lazyckpt.convert(tmp_path / "base", tmp_path / "out", lora=tmp_path / "adapter")
    assert_runs_as(tmp_path / "out", adapted)


def test_convert_merges_under_a_prefix_and_reports_the_rest(pair, saved, tmp_path):
    base, adapter, _, _ = pair
    source = saved({"epoch": 3, "run": {"step": 7, "net": base.load("torch")}})
    result = lazyckpt.convert(source, tmp_path / "out.pt", under="run", lora=adapter, select="*q_proj*")
    assert list(result.left_out) == ["step"]
    expected = base.merge_lora(adapter).select("*q_proj*").rename("net.{}".format)
    torch.testing.assert_close(dict(torch.load(tmp_path / "out.pt")), expected.load("torch"))


def test_the_model_and_the_adapter_may_be_remote(pair, s3):
    base, adapter, _, folder = pair
    s3.fs.makedirs("adapted", exist_ok=True)
    for path in folder.glob("*/*"):
        s3.fs.put(str(path), f"adapted/{path.relative_to(folder)}")
    with lazyckpt.open("s3://adapted/base") as remote:
        view = remote.dequantize().merge_lora("s3://adapted/adapter")
        one_by_one = {name: tensor.torch() for name, tensor in view.items()}
    torch.testing.assert_close(one_by_one, base.merge_lora(adapter).load("torch"))
