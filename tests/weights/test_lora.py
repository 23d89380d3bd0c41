"""Merging an adapter gives what PEFT's `merge_and_unload` gives, and refuses what would come out wrong."""

import json
import random
import shutil
import subprocess
import sys
from collections import OrderedDict

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import lazyckpt
from lazyckpt._cli.main import main
from tests.integrations.pretrained import outputs
from tests.weights.architectures import tiny_model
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
        ({"target_parameters": ["o_proj.weight"]}, "target_parameters="),
        ({"trainable_token_indices": {"embed_tokens": [0]}}, "trainable_token_indices="),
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
    adapted = adapt(tmp_path, llama(tie_word_embeddings=True), resized, modules_to_save=["embed_tokens", "lm_head"])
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


def test_an_ordinary_adapter_merges_without_torch_and_a_renamed_one_names_what_it_needs(tmp_path):
    adapt(tmp_path / "plain", llama(tie_word_embeddings=True), modules_to_save=["embed_tokens", "lm_head"])
    adapt(tmp_path / "renamed", tiny_model("ForCausalLM", "gpt_neox"), modules_to_save=["lm_head"])
    code = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import lazyckpt
lazyckpt.convert("plain/base", "out/", lora="plain/adapter")
try:
    lazyckpt.open("renamed/base").merge_lora("renamed/adapter")
except lazyckpt.CheckpointError as error:
    print(error)
"""
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "'lm_head.weight'" in printed.stdout
    assert "pip install 'lazyckpt[transformers]'" in printed.stdout


def assert_loads_as(view, folder, adapted):
    """The view, saved with its config, is the trained model."""
    model_folder(folder, {name: tensor.torch() for name, tensor in view.items()}, view.config)
    model, info = type(adapted.get_base_model()).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    torch.testing.assert_close(outputs(model), outputs(adapted.eval()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "is_fused", "options"),
    [
        ("mixtral", False, {"target_modules": ["q_proj", "w1", "w2", "w3"], "modules_to_save": ["gate"]}),
        ("mixtral", True, {"target_parameters": ["experts.down_proj", "experts.gate_up_proj", "gate.weight"]}),
        ("qwen3_moe", False, {"target_parameters": ["1.mlp.experts.down_proj"], "use_rslora": True}),
        ("qwen3_moe", False, {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
        ("gpt_oss", True, {"target_parameters": ["experts.down_proj"]}),
    ],
)
def test_experts_keep_the_layout_of_the_base(tmp_path, kind, is_fused, options):
    square = {"intermediate_size": 32, "moe_intermediate_size": 32, "experts_implementation": "eager"}
    model = tiny_model("ForCausalLM", kind, **square)
    model.save_pretrained(tmp_path / "stored", save_original_format=not is_fused)
    adapted = adapt(tmp_path, model, **{"target_modules": [], **options})
    base = lazyckpt.open(tmp_path / "stored")
    view = base.merge_lora(tmp_path / "adapter")
    assert {name: tensor.shape for name, tensor in view.items()} == {name: each.shape for name, each in base.items()}
    assert_loads_as(view, tmp_path / "out", adapted)
    for name in [name for name in view if "1.mlp.experts" in name or "1.block_sparse_moe.experts" in name][:3]:
        assert_slices_agree(view[name], exactly=False)


def test_experts_that_are_stored_transposed_stay_so(tmp_path):
    model = tiny_model("ForImageTextToText", "qwen3_vl_moe")
    adapted = adapt(tmp_path, model, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])

    def swapped(tensors):
        return {name: each.transpose(1, 2) if ".experts." in name else each for name, each in tensors.items()}

    base = lazyckpt.open(tmp_path / "base")
    view = base.replace(swapped(base)).merge_lora(tmp_path / "adapter")
    assert_merged(view.replace(swapped(view)), adapted)


@pytest.mark.parametrize(
    ("kind", "auto", "task"),
    [("qwen3_5", "ForCausalLM", "CAUSAL_LM"), ("llava", "", None), ("llava", "", "FEATURE_EXTRACTION")],
)
def test_the_adapter_may_be_of_another_class_than_the_base(tmp_path, kind, auto, task):
    cls, options = getattr(transformers, f"AutoModel{auto}"), {"target_modules": ["up_proj"], "task_type": task}
    model = tiny_model("ForImageTextToText", kind)
    adapted = adapt(tmp_path, model, lambda _: cls.from_pretrained(tmp_path / "base"), **options)
    lazyckpt.convert(tmp_path / "base", tmp_path / "out", lora=tmp_path / "adapter")
    assert list(lazyckpt.open(tmp_path / "out")) == list(lazyckpt.open(tmp_path / "base"))
    torch.testing.assert_close(
        cls.from_pretrained(tmp_path / "out").state_dict(), adapted.merge_and_unload().state_dict()
    )


def test_square_experts_of_an_early_peft_are_not_guessed_at(tmp_path):
    model = tiny_model("ForCausalLM", "qwen3_moe", moe_intermediate_size=32)
    adapt(tmp_path, model, target_modules=[], target_parameters=["experts.down_proj"])
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text()) | {"peft_version": "0.18.0"}
    with pytest.raises(lazyckpt.CheckpointError, match="are square"):
        lazyckpt.open(tmp_path / "base").merge_lora(tmp_path / "adapter", config=config)


def resized(model):
    model.resize_token_embeddings(25, mean_resizing=False)
    return model


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("is_resized", [True, False])
@pytest.mark.parametrize(
    "indices", [[7, 3, 4, 19, 0], {"embed_tokens": [4, 5], "lm_head": [4, 5]}, {"embed_tokens": [4], "lm_head": [9, 5]}]
)
def test_trained_tokens_give_the_trained_model(tmp_path, indices, is_resized, is_tied):
    adapted = adapt(
        tmp_path,
        llama(tie_word_embeddings=is_tied),
        trainable_token_indices=indices,
        before=resized if is_resized else lambda model: model,
    )
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=is_resized)
    view = lazyckpt.open(tmp_path / "base").merge_lora(tmp_path / "adapter")
    assert_loads_as(view, tmp_path / "out", adapted)
    stays_tied = is_tied and (isinstance(indices, list) or indices["embed_tokens"] == indices["lm_head"])
    assert view.config["tie_word_embeddings"] == stays_tied == ("lm_head.weight" not in view)
    assert_slices_agree(view["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("auto", "kind", "saved"),
    [
        ("ForCausalLM", "gpt_neox", ["lm_head"]),
        ("ForCausalLM", "gpt2", ["wte"]),
        ("ForMaskedLM", "bert", ["decoder"]),
        ("ForSeq2SeqLM", "bart", ["lm_head"]),
        ("ForSeq2SeqLM", "t5", ["lm_head"]),
        ("ForImageTextToText", "gemma3", ["lm_head"]),
    ],
)
def test_a_saved_head_or_embedding_gives_the_trained_model(tmp_path, auto, kind, saved):
    adapted = adapt(tmp_path, tiny_model(auto, kind), target_modules="all-linear", modules_to_save=saved)
    assert_loads_as(lazyckpt.open(tmp_path / "base").merge_lora(tmp_path / "adapter"), tmp_path / "out", adapted)


def test_a_new_head_sets_the_class_and_the_labels(tmp_path):
    def classifier(model):
        result = llama(transformers.LlamaForSequenceClassification, num_labels=5)
        result.model = model.model
        return result

    adapted = adapt(tmp_path, llama(), classifier, task_type="SEQ_CLS")
    view = lazyckpt.open(tmp_path / "base").merge_lora(tmp_path / "adapter")
    assert view.config["architectures"] == ["LlamaForSequenceClassification"]
    assert_loads_as(view, tmp_path / "out", adapted)


def test_the_adapters_tokenizer_replaces_all_of_the_bases(pair, tmp_path):
    shutil.copytree(pair[3], tmp_path, dirs_exist_ok=True)
    for name in ("tokenizer.json", "added_tokens.json", "chat_template.jinja", "preprocessor_config.json"):
        (tmp_path / "base" / name).write_text('{"of": "base"}')
    for name in ("tokenizer.json", "tokenizer_config.json", "trainer_state.json"):
        (tmp_path / "adapter" / name).write_text('{"of": "adapter", "chat_template": "x"}')
    lazyckpt.convert(tmp_path / "base", tmp_path / "out", lora=tmp_path / "adapter")
    files = {path.name: json.loads(path.read_text()).get("of") for path in (tmp_path / "out").glob("*.j*")}
    assert {name: owner for name, owner in files.items() if owner} == {
        "tokenizer.json": "adapter",
        "tokenizer_config.json": "adapter",
        "preprocessor_config.json": "base",
    }


def test_a_config_does_not_put_a_default_in_place_of_the_stated_scaling(pair):
    base, adapter, _, _ = pair
    assert base.merge_lora(adapter, config={"r": 3}) == base.merge_lora(adapter)
    assert base.merge_lora(adapter, config={"lora_alpha": 10}) == base.merge_lora(adapter, scale=2)


@pytest.mark.parametrize(
    ("tensors", "message"), [({}, "has no tensors;"), ({"a.lora_A.weight": torch.ones(0)}, "empty")]
)
def test_an_adapter_that_was_not_gathered_is_named(pair, tmp_path, tensors, message):
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(lazyckpt.CheckpointError, match=message):
        pair[0].merge_lora(tmp_path)


_STRAY_ENDINGS = """alpha lora_A.weight lora_B.weight lora_B.bias lora_E lora_A.default.weight lora_magnitude_vector
    lora_embedding_A lora_down.weight lora_mid.weight dora_scale diff bias weight_scale base_layer.lora_A.weight
    token_adapter.trainable_tokens_delta original_module.weight modules_to_save.other.weight"""


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_stray_tensor_is_an_error(tmp_path, kind):
    model = tiny_model("ForCausalLM", kind, num_hidden_layers=1)
    modules = [name for name, _ in model.named_modules() if name] + ["model.layers.7.mlp.gate", "model.layers.0.gate"]
    adapt(tmp_path, model, target_modules=["q_proj", "w2", "down_proj"], modules_to_save=["gate", "lm_head"])
    base, tensors = lazyckpt.open(tmp_path / "base"), load_file(tmp_path / "adapter/adapter_model.safetensors")
    choose = random.Random(0).choice
    for number in range(60):
        module = choose(modules if number % 2 else ["lm_head", "model.layers.0.self_attn.q_proj", *modules[-2:]])
        name = f"base_model.model.{module}.{choose(_STRAY_ENDINGS.split())}"
        if name in tensors or name.replace("original_module.", "") in tensors:  # PEFT never loads the second
            continue
        stray = torch.full(choose([(), (32,), (3, 32), (32, 3), (32, 32), (100,)]), 7.0)
        save_file(tensors | {name: stray}, tmp_path / f"adapter/{number}.safetensors")
        with pytest.raises(lazyckpt.CheckpointError):
            base.merge_lora(tmp_path / f"adapter/{number}.safetensors")
            pytest.fail(f"{name} of shape {tuple(stray.shape)} was accepted")
