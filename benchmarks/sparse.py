"""Random mixtures of experts, as model folders in the layout that Qwen3-MoE is published in."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import Qwen3MoeConfig

from benchmarks import inputs


def config_of(layers: int = 12, width: int = 1024, experts: int = 64, inner: int = 512, routed: int = 4):
    """By default Sparse, which has 2.6 GB."""
    return Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
        vocab_size=32000,
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=width // 64,
        num_key_value_heads=4,
        head_dim=64,
        num_experts=experts,
        moe_intermediate_size=inner,
        num_experts_per_tok=routed,
    )


def shards_of(config: Qwen3MoeConfig) -> Iterator[inputs.Shapes]:
    """The shapes of the weights outside the layers, and then of each layer's."""
    width, inner, words = config.hidden_size, config.moe_intermediate_size, config.vocab_size
    keys = config.num_key_value_heads * config.head_dim
    yield {"model.embed_tokens.weight": (words, width), "model.norm.weight": (width,), "lm_head.weight": (words, width)}
    expert = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "self_attn.q_norm": (config.head_dim,),
        "self_attn.k_norm": (config.head_dim,),
        "mlp.gate": (config.num_experts, width),
        **{f"mlp.experts.{n}.{part}": shape for n in range(config.num_experts) for part, shape in expert.items()},
    }
    for number in range(config.num_hidden_layers):
        yield {f"model.layers.{number}.{part}.weight": shape for part, shape in layer.items()}


def weights_of(config: Qwen3MoeConfig) -> Iterator[dict[str, torch.Tensor]]:
    """Each shard's tensors. They are overlapping windows of one random block, so they cost no time and no memory."""
    generator = torch.Generator().manual_seed(0)
    block = (0.02 * torch.randn(config.vocab_size * config.hidden_size + (1 << 22), generator=generator)).bfloat16()

    def random(shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        size = shape[0] * shape[1]
        start = int(torch.randint(len(block) - size, (), generator=generator))
        return block[start : start + size].view(shape)

    for shapes in shards_of(config):
        yield {name: random(shape) for name, shape in shapes.items()}


def folder() -> Path:
    """Sparse, in one file that safetensors has written."""
    from safetensors.torch import save_file

    path, config = inputs.FOLDER / "sparse", config_of()
    if not (path / "config.json").exists():
        path.mkdir(parents=True, exist_ok=True)
        tensors = {name: tensor.clone() for shard in weights_of(config) for name, tensor in shard.items()}
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        os.sync()
        config.save_pretrained(path)  # last: it marks the folder as complete
    return path
