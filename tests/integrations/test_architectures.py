"""`from_pretrained` from S3 against transformers' own: published models, and tiny ones of many architectures."""

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from lazyckpt.transformers import from_pretrained
from tests.integrations.pretrained import assert_same_model, outputs, tiny_config

pytestmark = pytest.mark.slow

_MAPPINGS = {
    "AutoModelForCausalLM": (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "bloom cohere deepseek_v3 ernie4_5_moe falcon gemma gemma2 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss gptj "
        "granitemoe jamba llama mamba mistral mixtral mpt olmo2 olmoe opt phi phi3 phimoe qwen2 qwen2_moe qwen3 "
        "qwen3_moe stablelm starcoder2",
    ),
    "AutoModelForMaskedLM": (
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        "albert bert deberta-v2 distilbert electra modernbert mpnet nomic_bert roberta",
    ),
    "AutoModelForSeq2SeqLM": (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "bart m2m_100 pegasus t5"),
}
ARCHITECTURES = {kind: auto for auto, (_, kinds) in _MAPPINGS.items() for kind in kinds.split()}
PUBLISHED = {
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}


def check(cls, folder, url, inputs=None):
    reference, expected = cls.from_pretrained(folder, output_loading_info=True)
    # transformers leaves weights in a map of the file, and the last bit of a matrix product depends on their alignment.
    for parameter in reference.parameters():
        parameter.data = parameter.data.clone()
    model, info = from_pretrained(cls, url, output_loading_info=True)
    assert_same_model(model, reference, inputs)
    assert info == expected
    sizes = [parameter.nbytes for parameter in reference.parameters()]
    model = from_pretrained(cls, url, offload=max(sum(sizes) // 2, 3 * max(sizes) // 2 + 4096))
    assert any(parameter.is_meta for parameter in model.parameters())
    reference.set_experts_implementation("eager")
    assert torch.equal(outputs(model, inputs), outputs(reference, inputs))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_tiny_model(kind, s3, tmp_path):
    cls = getattr(transformers, ARCHITECTURES[kind])
    model = cls.from_config(tiny_config(kind))
    assert type(model).__name__ == _MAPPINGS[cls.__name__][0][kind]
    with torch.no_grad():
        for parameter in model.parameters():  # a norm or a bias that was initialised, and not loaded, must show
            parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    check(cls, tmp_path, s3.put(tmp_path))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model(name, s3):
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.json", "*.txt", "*.model", "*.jinja", "model.safetensors"]
        folder = snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"])
    except Exception as error:
        pytest.skip(f"{name} cannot be fetched: {type(error).__name__}")
    url = s3.put(folder)

    def prepared(cls, *given, **options):
        ours, theirs = from_pretrained(cls, url), cls.from_pretrained(folder)
        assert type(ours) is type(theirs)
        inputs, expected = (each(*given, return_tensors="pt", **options) for each in (ours, theirs))
        assert inputs.keys() == expected.keys()
        assert all(torch.equal(inputs[key], expected[key]) for key in expected)
        return dict(inputs)

    start = {"decoder_input_ids": torch.zeros(1, 1, dtype=torch.long)}
    if "vit" in name:
        inputs = prepared(transformers.AutoImageProcessor, torch.randint(256, (3, 64, 64), dtype=torch.uint8))
    elif "whisper" in name:
        inputs = prepared(transformers.AutoProcessor, torch.randn(1600).numpy(), sampling_rate=16000) | start
    else:
        inputs = prepared(transformers.AutoTokenizer, "Paris is in") | (start if "t5" in name else {})
    check(getattr(transformers, PUBLISHED[name]), folder, url, inputs)
    s3.fs.rm(url, recursive=True)
