"""`from_pretrained` and `convert` give the model that a view describes, or an error."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import lazyckpt
from lazyckpt.transformers import from_pretrained
from tests.integrations.pretrained import assert_same_model, outputs, tiny_config


def saved(folder, kind, cls=AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    cls.from_config(tiny_config(kind, **settings)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma2", {"num_hidden_layers": 3}),
        ("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [0, 2]}),
        ("gpt2", {"n_layer": 3}),
        ("gpt_neo", {"num_layers": 3, "attention_types": [[["global", "local", "local"], 1]]}),
    ],
)
def test_the_first_layers_are_a_model(tmp_path, kind, settings):
    source = saved(tmp_path / "source", kind, **settings)
    view = lazyckpt.open(source).select(exclude="*.{layers,h}.2.*")
    lazyckpt.convert(view, tmp_path / "out")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same_model(from_pretrained(AutoModelForCausalLM, view), model)
    whole = AutoModelForCausalLM.from_pretrained(source)
    next(child for child in whole.base_model.children() if isinstance(child, torch.nn.ModuleList)).pop(2)
    assert torch.equal(outputs(model), outputs(whole))


def test_a_view_gives_its_config(llama):
    view = lazyckpt.open(llama).replace(config={"rms_norm_eps": 0.5})
    assert from_pretrained(AutoConfig, view).rms_norm_eps == 0.5
    model = from_pretrained(AutoModelForCausalLM, view, gguf_file=None, state_dict=None)
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(llama, rms_norm_eps=0.5))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("layers.1.", "layers.1._orig_mod."),
        ("1.mlp.up_proj.", "1.mlp.up_proj.base_layer."),
        ("1.self_attn.q_proj.", "1.attention.wq."),
        ("embed_tokens", "tok_embeddings"),
        ("model.norm.", "model._orig_mod.norm."),
    ],
)
def test_a_body_under_other_names_is_refused(llama, old, new):
    view = lazyckpt.open(llama).rename(lambda name: name.replace(old, new))
    with pytest.raises(lazyckpt.CheckpointError, match=f"{new}.*{old}.*strict=False"):
        from_pretrained(AutoModelForCausalLM, view)
    _, report = from_pretrained(AutoModelForCausalLM, view, strict=False, output_loading_info=True)
    assert all(old in name for name in report["missing_keys"])


def test_experts_under_other_names_are_refused(tmp_path):
    view = lazyckpt.open(saved(tmp_path, "qwen3_moe")).rename(lambda name: name.replace(".experts.", ".switch_mlp."))
    with pytest.raises(lazyckpt.CheckpointError, match="switch_mlp"):
        from_pretrained(AutoModelForCausalLM, view)


def test_missing_layers_are_refused(llama):
    with pytest.raises(lazyckpt.CheckpointError, match=r"no weights for LlamaModel's layers\.2"):
        from_pretrained(AutoModel, llama, num_hidden_layers=3)
    assert len(from_pretrained(AutoModel, llama, num_hidden_layers=3, strict=False).layers) == 3


def test_a_new_head_and_pooler_are_allowed(tmp_path):
    source = saved(tmp_path, "bert", is_decoder=True)
    _, report = from_pretrained(AutoModelForSequenceClassification, source, output_loading_info=True)
    assert {name.split(".")[-2] for name in report["missing_keys"]} == {"classifier", "dense"}


def test_torchao_is_refused(llama):
    view = lazyckpt.open(llama).replace(config={"quantization_config": {"quant_method": "torchao"}})
    with pytest.raises(lazyckpt.CheckpointError, match="torchao"):
        from_pretrained(AutoModelForCausalLM, view)


def test_an_adapter_is_merged_once(llama, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(llama), settings)
    adapted.save_pretrained(tmp_path)
    model = from_pretrained(AutoModelForCausalLM, llama, lora=tmp_path)
    torch.testing.assert_close(model.state_dict(), adapted.merge_and_unload().state_dict())
    with pytest.raises(ValueError, match="adapter_config.json"):
        lazyckpt.convert(llama, tmp_path, lora=tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="adapter_config.json"):
        lazyckpt.convert(lazyckpt.open(llama).merge_lora(tmp_path), tmp_path, overwrite=True)
