"""Tiny random models, as transformers saves them, and quantized copies of them."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

_COMMON = {
    "vocab_size": 300,  # which vLLM pads
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MAMBA = {"state_size": 16, "num_heads": 8, "head_dim": 64, "n_groups": 2}
DENSE = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 64, "num_key_value_heads": 1},  # so both ranks have the one head
    "gemma2": {"head_dim": 64},
    "phi3": {},  # fused in the file
    "gpt2": {"activation_function": "relu"},  # transposed
    "gpt_neox": {},  # its heads are interleaved
    "opt": {"ffn_dim": 256, "word_embed_proj_dim": 256},
    "mamba2": _MAMBA,  # a parameter is computed from what has just been loaded
}
WITH_EXPERTS = {
    "mixtral": _LOCAL_EXPERTS,
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 256},
    "qwen3_moe": _EXPERTS | {"head_dim": 64},
    "gpt_oss": _LOCAL_EXPERTS | {"head_dim": 64},
}


def tiny_model(kind, seed=0, **fields):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **_COMMON | (DENSE | WITH_EXPERTS)[kind] | fields)
    )
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():  # also the norms and biases, which would be constant
        parameter.data.normal_(generator=generator)
    return model.bfloat16()


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def changed_copy(folder, destination, tensors, **fields):
    """A model's folder with other tensors, and some fields of its config changed."""
    shutil.copytree(folder, destination)
    save_file(tensors, destination / "model.safetensors")
    (destination / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return destination


def _fp8(block):
    def quantize(name, weight):
        rows, columns = weight.shape
        scale = torch.rand((rows // 128, columns // 128) if block else ()) + 0.5
        return {f"{name}.weight": weight.to(torch.float8_e4m3fn), f"{name}.weight_scale{'_inv' * block}": scale}

    return quantize


def _int4(packs_inputs):
    def quantize(name, weight):
        outputs, inputs = weight.shape
        shape = (inputs // 8, outputs) if packs_inputs else (inputs, outputs // 8)
        return {
            f"{name}.qweight": torch.randint(1 << 31, shape, dtype=torch.int32),
            f"{name}.qzeros": torch.randint(1 << 31, (inputs // 128, outputs // 8), dtype=torch.int32),
            f"{name}.scales": torch.rand(inputs // 128, outputs).half(),
        }

    return quantize


_ROUTERS = ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _ROUTERS}
SCHEMES = {
    "fp8": (_fp8(False), _FP8),
    "fp8 blocks": (_fp8(True), _FP8 | {"weight_block_size": [128, 128]}),
    "gptq": (_int4(True), {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}),
    "awq": (_int4(False), {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}),
}


def quantized_copy(folder, destination, scheme):
    quantize, config = SCHEMES[scheme]
    tensors = {}
    for name, tensor in tensors_of(folder).items():
        tensors |= quantize(name.removesuffix(".weight"), tensor) if name.endswith("_proj.weight") else {name: tensor}
    return changed_copy(folder, destination, tensors, quantization_config=config)
