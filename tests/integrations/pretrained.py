"""Tiny models of transformers, and what it means for two models to be the same."""

import inspect

import torch
from transformers import CONFIG_MAPPING

TOKENS = torch.arange(3, 11)[None]
#: Each configuration takes those of these fields that it has.
_TINY = {
    **dict.fromkeys(
        ["hidden_size", "d_model", "n_embd", "embedding_size", "emb_dim", "dim", "word_embed_proj_dim"], 32
    ),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], 12),  # so that 10 sorts before 2
    **dict.fromkeys(["head_dim", "d_kv", "rotary_dim"], 8),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "attn_layer_offset"], 1),
    "num_experts_per_tok": 2,
    "vocab_size": 100,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_config(kind, **settings):
    cls = CONFIG_MAPPING[kind]
    fields = inspect.signature(cls.__init__).parameters
    return cls(**{name: value for name, value in _TINY.items() if name in fields} | settings)


def outputs(model, inputs=None):
    if inputs is None:
        inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})
    with torch.no_grad():
        return model(**inputs)[0]


def _tensors(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}  # a tied weight has one name here


def _settings(config):
    return {name: value for name, value in config.to_dict().items() if name != "_name_or_path"}


def assert_same_model(model, reference, inputs=None):
    assert (type(model), model.training) == (type(reference), reference.training)
    assert _settings(model.config) == _settings(reference.config)
    assert model.config._attn_implementation == reference.config._attn_implementation
    assert getattr(model, "generation_config", None) == getattr(reference, "generation_config", None)
    ours, theirs = _tensors(model), _tensors(reference)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        tensor = ours[name]
        assert (type(tensor), tensor.dtype, tensor.requires_grad) == (
            type(expected),
            expected.dtype,
            expected.requires_grad,
        ), name
        assert torch.equal(tensor, expected), name
    assert torch.equal(outputs(model, inputs), outputs(reference, inputs))
