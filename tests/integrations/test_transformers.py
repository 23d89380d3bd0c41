import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import lazyckpt

pytestmark = pytest.mark.slow


def test_a_model_built_on_meta_and_filled_from_s3_gives_the_same_logits(smollm, s3, saved):
    reference = AutoModelForCausalLM.from_pretrained(smollm)
    url = s3.put(saved(reference.state_dict()))

    config = AutoConfig.from_pretrained(smollm)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config).to(reference.dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    with lazyckpt.open(url) as checkpoint:
        assert checkpoint.load_into(model) == ([], [], [])

    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokens = torch.arange(100, 112)[None]
    with torch.no_grad():
        assert torch.equal(model.eval()(tokens).logits, reference(tokens).logits)


def test_the_first_four_layers_run_without_reading_the_rest(smollm):
    reference, config = AutoModel.from_pretrained(smollm), AutoConfig.from_pretrained(smollm, num_hidden_layers=4)
    with torch.device("meta"):
        model = AutoModel.from_config(config).to(reference.dtype)
    model.rotary_emb, model.norm = type(model.rotary_emb)(config), torch.nn.Identity()
    with lazyckpt.open(smollm) as checkpoint:
        assert not checkpoint.under("model").load_into(model, strict=False).missing_keys
    assert checkpoint.stats.bytes_read < 1.01 * sum(parameter.nbytes for parameter in model.parameters())

    tokens = torch.arange(100, 112)[None]
    with torch.no_grad():
        expected = reference(tokens, output_hidden_states=True).hidden_states[4]
        assert torch.equal(model(tokens).last_hidden_state, expected)
