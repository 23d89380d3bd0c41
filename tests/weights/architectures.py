"""Tiny random models of transformers' architectures, with parts such as vision towers shrunk too."""

import inspect

import torch
import transformers
from transformers import CONFIG_MAPPING

from tests.integrations.pretrained import _TINY

_SMALL = {
    **_TINY,
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"], 11),
    **dict.fromkeys(["embed_dim", "out_hidden_size", "projection_dim", "vision_output_dim", "output_dim"], 32),
    **dict.fromkeys(["intermediate_size_mlp", "shared_intermediate_size", "dense_intermediate_size", "n_inner"], 48),
    **dict.fromkeys(["expert_ffn_hidden_size", "ffn_hidden_size", "moe_shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "projector_input_dim", "projector_output_dim"], 16),
    **dict.fromkeys(["depth", "num_decoder_layers", "num_encoder_layers", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads"], 4),
    "moe_intermediate_size": 12,
    "decoder_start_token_id": 1,
    "max_position_embeddings": 64,
}


def _small_settings(cls, default):
    fields = inspect.signature(cls.__init__).parameters
    settings = {name: value for name, value in _SMALL.items() if name in fields}
    for name in cls.sub_configs:
        if part := getattr(default, name, None):
            named = {"model_type": part.model_type} if cls.sub_configs[name] is transformers.AutoConfig else {}
            settings[name] = _small_settings(type(part), part) | named
    return settings


def tiny_model(auto, kind, **settings):
    """`auto` is how the name of the auto class ends. No two parameters are alike, so a mix-up shows."""
    cls = CONFIG_MAPPING[kind]
    config = cls(**_small_settings(cls, cls()) | settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{auto}").from_config(config)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.normal_(std=0.2)
    return model.eval()
