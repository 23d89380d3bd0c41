import torch
from transformers import AutoConfig, AutoModelForCausalLM

import lazyckpt


def test_a_model_built_on_meta_and_filled_from_s3_gives_the_same_logits(smollm, s3, saved):
    reference = AutoModelForCausalLM.from_pretrained(smollm)
    url = s3.put(saved(reference.state_dict()))

    config = AutoConfig.from_pretrained(smollm)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    with lazyckpt.open(url) as checkpoint:
        assert checkpoint.load_into(model) == ([], [], [])

    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokens = torch.arange(100, 112)[None]
    with torch.no_grad():
        assert torch.equal(model.eval()(tokens).logits, reference(tokens).logits)
