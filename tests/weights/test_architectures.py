"""Merging and casting against PEFT and transformers, on tiny models of many architectures."""

import peft
import pytest
import torch

import lazyckpt
from tests.weights.architectures import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft", "ignore:::transformers")]

#: The types of model, by how the name of their auto class ends.
KINDS = {
    "ForImageTextToText": """aria aya_vision fuyu gemma3 glm4v glm4v_moe idefics3 inkling_mm_model internvl kimi_k25
        llama4 llava llava_next llava_onevision mistral3 mistral_large4 ovis2_5 paligemma
        qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm""",
    "ForCausalLM": """afmoe apertus beam biogpt bloom codegen cohere cohere2 deepseek_v2 deepseek_v3
        deepseek_v4 ergo ernie4_5_moe exaone exaone4 falcon flex_olmo gemma gemma2 gemma3_text
        glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe granitemoehybrid
        hunyuan_v1_moe jamba jetmoe lara_mini llama longcat_flash minimax minimax_m2 mistral
        mixtral mpt nemotron olmo2 olmo3 olmoe openai-gpt opt phi phi3 phimoe qwen2 qwen2_moe
        qwen3 qwen3_moe qwen3_next smollm3 stablelm starcoder2""",
    "ForMaskedLM": """albert bert deberta-v2 distilbert electra jina_embeddings_v3 modernbert mpnet nomic_bert
        roberta""",
    "ForSeq2SeqLM": "bart mbart switch_transformers t5",
    "ForImageClassification": "beit dinov2 vit",
    "ForSpeechSeq2Seq": "whisper",
    "": "clip siglip",
}
ARCHITECTURES = [(auto, kind) for auto, kinds in KINDS.items() for kind in kinds.split()]


def saved_modules(model):
    """The head, unless it is tied, and the last norm."""
    modules = dict(model.named_modules())
    head = [name for name, module in modules.items() if module is model.get_output_embeddings()]
    leaves = [name for name, module in modules.items() if list(module.parameters()) and not list(module.children())]
    norms = [name for name in leaves if "norm" in type(modules[name]).__name__.lower()]
    return norms[-1:] + ([] if model.all_tied_weights_keys else head)


def fused_experts(model):
    return sorted(
        {
            f"experts.{name}"
            for path, module in model.named_modules()
            for name, parameter in module.named_parameters(recurse=False)
            if path.endswith(".experts") and parameter.ndim == 3
        }
    )


def loaded(cls, folder, **options):
    model, info = cls.from_pretrained(folder, output_loading_info=True, **options)
    return model, {key: sorted(names) for key, names in info.items()}


def layout(folder):
    return {name: tensor.shape for name, tensor in lazyckpt.open(folder).items()}


@pytest.mark.parametrize(("auto", "kind"), ARCHITECTURES)
def test_a_cast_and_a_merge_give_the_libraries_own_models(auto, kind, tmp_path):
    base, cast, adapter, merged = (tmp_path / name for name in ("base", "cast", "adapter", "merged"))
    model = tiny_model(auto, kind)
    model.save_pretrained(base)
    cls = type(model)

    lazyckpt.convert(base, cast, dtype="bfloat16")
    (ours, info), (theirs, expected_info) = loaded(cls, cast), loaded(cls, base, dtype=torch.bfloat16)
    assert info == expected_info
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    settings = {"modules_to_save": saved_modules(model), "target_parameters": fused_experts(model) or None}
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=5, target_modules="all-linear", **settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.2)
    adapted.save_pretrained(adapter)
    lazyckpt.convert(base, merged, lora=adapter)
    ours, info = loaded(cls, merged)
    assert info == expected_info
    assert layout(merged) == layout(base)
    torch.testing.assert_close(ours.state_dict(), adapted.merge_and_unload().state_dict(), rtol=1e-5, atol=1e-6)
