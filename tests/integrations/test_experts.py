"""Offloaded mixtures of experts give the values of transformers' `eager` experts, and read only the routed ones."""

import contextlib
import inspect
import io
import json

import accelerate
import pytest
import torch
from safetensors.torch import load_file, save, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import lazyckpt
from lazyckpt.transformers import from_pretrained
from tests.integrations.pretrained import TOKENS, outputs, tiny_config

EXPERTS, EXPERT = 32, 3 * 32 * 256 * 4  # in a layer; and the bytes of one
ROW = 32 * 4  # of the embedding, which is read for each token
PROMPT = torch.arange(3, 99)[None]


def saved(folder, kind="qwen3_moe", **settings):
    torch.manual_seed(0)
    fields = tiny_config(kind).to_dict()
    sizes = dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"], EXPERTS)
    sizes["moe_intermediate_size" if "moe_intermediate_size" in fields else "intermediate_size"] = 256
    config = tiny_config(kind, **{name: size for name, size in sizes.items() if name in fields} | settings)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def in_memory(source, **options):
    return from_pretrained(AutoModelForCausalLM, source, experts_implementation="eager", **options)


def reference_of(folder, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", **options)
    for parameter in model.parameters():  # the last bit of a product depends on the alignment of a mapped weight
        parameter.data = parameter.data.clone()
    return model


def layers_of(model):
    return [module for module in model.modules() if hasattr(module, "is_transposed")]


def matrices_of(layer):
    return [weight for weight in layer.parameters() if weight.ndim == 3]


def budget_for(model, experts):
    """Room for all the other weights, and for so many experts."""
    matrices = [matrices_of(layer) for layer in layers_of(model)]
    others = sum(each.nbytes for each in model.state_dict().values()) - sum(w.nbytes for m in matrices for w in m)
    return others + experts * sum(weight[0].nbytes for weight in matrices[0])


@contextlib.contextmanager
def routed_bytes(model):
    """The size of each expert that is routed to within the block, by its layer and number."""
    sizes = {}

    def note(layer, args, kwargs):
        size = sum(weight[0].nbytes for weight in matrices_of(layer))
        routing = [*args, *kwargs.values()][1]
        sizes.update({(layer, expert): size for expert in routing.flatten().tolist() if expert < layer.num_experts})

    with contextlib.ExitStack() as stack:
        for layer in layers_of(model):
            stack.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield sizes


def logits(model, tokens):
    return outputs(model, {"input_ids": torch.as_tensor(tokens), "use_cache": False})


def bytes_read(checkpoint, model, tokens):
    before = checkpoint.stats.bytes_read
    logits(model, tokens)
    return checkpoint.stats.bytes_read - before


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("experts"))


@pytest.fixture(scope="module")
def reference(folder):
    return reference_of(folder)


@pytest.mark.parametrize("experts", [1, 2, 3, 9, 40])
def test_a_prompt_runs_in_waves_and_reads_each_routed_expert_once(folder, reference, experts):
    with lazyckpt.open(folder) as checkpoint, routed_bytes(reference) as routed:
        model = from_pretrained(AutoModelForCausalLM, checkpoint, offload=budget_for(reference, experts))
        before = checkpoint.stats.bytes_read
        assert torch.equal(logits(model, PROMPT), logits(reference, PROMPT))
        assert len(routed) > EXPERTS
        assert checkpoint.stats.bytes_read - before <= sum(routed.values()) + budget_for(reference, 1)
    with lazyckpt.open(folder) as checkpoint, torch.inference_mode():
        model = from_pretrained(AutoModelForCausalLM, checkpoint, offload=budget_for(reference, experts))
        options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
        ours, theirs = (each.generate(TOKENS, **options).logits for each in (model, reference))
        assert torch.equal(torch.stack(ours), torch.stack(theirs))


def test_a_token_from_s3_reads_its_experts_alone(folder, reference, s3):
    with lazyckpt.open(s3.put(folder)) as checkpoint:
        model = from_pretrained(AutoModelForCausalLM, checkpoint, offload=budget_for(reference, 16))
        with routed_bytes(reference) as first:
            assert torch.equal(logits(model, [[5]]), logits(reference, [[5]]))
        with routed_bytes(reference) as second:
            logits(reference, [[6]])
        assert bytes_read(checkpoint, model, [[6]]) - ROW == EXPERT * len(second.keys() - first.keys()) > 0


def test_experts_that_are_used_often_outlast_a_run_of_others(folder, reference):
    with lazyckpt.open(folder) as checkpoint:
        model = from_pretrained(AutoModelForCausalLM, checkpoint, offload=budget_for(reference, 8))
        for _ in range(10):
            logits(model, [[5]])
        assert sum(bytes_read(checkpoint, model, [[token]]) for token in range(6, 14)) > 8 * EXPERT
        assert bytes_read(checkpoint, model, [[5]]) == ROW


def test_a_cache_that_is_smaller_than_a_token_still_saves(tmp_path):
    reference = reference_of(saved(tmp_path, num_hidden_layers=8))
    with lazyckpt.open(tmp_path) as checkpoint:
        model = from_pretrained(AutoModelForCausalLM, checkpoint, offload=budget_for(reference, 10))
        reads = [bytes_read(checkpoint, model, [[5]]) for _ in range(4)]
        assert max(reads[1:]) <= ROW + (16 - 8) * EXPERT  # two of the ten are for the layer that runs


def test_gradients_reach_the_input(folder, reference):
    model = from_pretrained(AutoModelForCausalLM, folder, offload=budget_for(reference, 2))
    gradients = []
    for each in (model, reference):
        embeddings = torch.randn(1, 24, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
        loss = each(inputs_embeds=embeddings).logits.square().sum()
        logits(each, PROMPT)  # which overwrites every buffer
        gradients += torch.autograd.grad(loss, embeddings)
    assert torch.equal(*gradients)


def test_an_expert_that_is_still_held_is_not_overwritten(folder, reference):
    class Keep(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and args[1].shape == (32, 256):
                kept.append((args[1][1:], args[1][1:].clone()))
            return function(*args, **(kwargs or {}))

    kept = []
    model = from_pretrained(AutoModelForCausalLM, folder, offload=budget_for(reference, 2))
    with Keep():
        logits(model, PROMPT)
    assert len(kept) > EXPERTS
    assert all(torch.equal(*pair) for pair in kept)


def test_a_pass_that_raises_leaves_the_model_usable(folder, reference):
    def fail(*_):
        raise KeyboardInterrupt

    model = from_pretrained(AutoModelForCausalLM, folder, offload=budget_for(reference, 4))
    with layers_of(model)[1].act_fn.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        logits(model, PROMPT)
    assert torch.equal(logits(model, PROMPT), logits(reference, PROMPT))


def test_experts_are_cast(folder):
    reference = reference_of(folder, dtype="bfloat16")
    model = from_pretrained(AutoModelForCausalLM, folder, offload=budget_for(reference, 4), dtype="bfloat16")
    assert torch.equal(logits(model, PROMPT), logits(reference, PROMPT))


def test_checkpoint_offload_routes_too_and_leaves_the_config_alone(reference, tmp_path):
    lazyckpt.save(reference.state_dict(), tmp_path / "fused.pt")
    with accelerate.init_empty_weights():
        model = AutoModelForCausalLM.from_config(tiny_config("qwen3_moe", num_experts=32, moe_intermediate_size=256))
    implementation = model.get_experts_implementation()
    with lazyckpt.open(tmp_path / "fused.pt") as checkpoint:
        with checkpoint.offload(model.eval(), max_memory=budget_for(reference, 4)):
            assert torch.equal(logits(model, PROMPT), logits(reference, PROMPT))
            assert bytes_read(checkpoint, model, [[5]]) <= ROW + 4 * EXPERT
            assert model.get_experts_implementation() == implementation
        assert all(layer.config is model.config for layer in layers_of(model))


def test_a_budget_under_one_expert_is_refused(folder):
    with pytest.raises(lazyckpt.LimitError, match="max_memory"):
        from_pretrained(AutoModelForCausalLM, folder, offload=EXPERT - 1)


def test_dequantized_experts_are_read_alone(folder, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        rows, columns = tensors[name].shape
        tensors[name + "_scale_inv"] = torch.rand(rows // 16, columns // 16) + 0.5
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    settings = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"quantization_config": scheme}))
    reference = in_memory(tmp_path, dequantize=True)
    with lazyckpt.open(tmp_path) as checkpoint:
        model = from_pretrained(AutoModelForCausalLM, checkpoint, offload=budget_for(reference, 8), dequantize=True)
        assert torch.equal(logits(model, PROMPT), logits(reference, PROMPT))
        assert 0 < bytes_read(checkpoint, model, [[5]]) <= 4 * EXPERT * 0.3  # a byte for four, and the scales


def test_merged_experts_are_read_alone(folder, reference):
    adapter = {}
    with lazyckpt.open(folder) as checkpoint:
        for name in [name for name in checkpoint if ".experts." in name]:
            (rows, columns), path = checkpoint[name].shape, f"base_model.model.{name.removesuffix('.weight')}"
            adapter[f"{path}.lora_A.weight"] = 0.1 * torch.randn(2, columns)
            adapter[f"{path}.lora_B.weight"] = 0.1 * torch.randn(rows, 2)
        settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
        merged = checkpoint.merge_lora(lazyckpt.open(io.BytesIO(save(adapter))), config=settings)
        expected = logits(in_memory(merged), PROMPT)
        assert not torch.equal(expected, logits(reference, PROMPT))
        model = from_pretrained(AutoModelForCausalLM, merged, offload=budget_for(reference, 8))
        assert torch.equal(logits(model, PROMPT), expected)
        assert 0 < bytes_read(checkpoint, model, [[5]]) <= 4 * EXPERT * 1.1


#: Settings that make the rest of a model as tiny as its experts.
_SMALL = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_SMALL |= {"moe_shared_expert_intermediate_size": 16, "index_n_heads": 2, "index_head_dim": 16}
_SMALL |= {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 1}
_SMALL |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
ARCHITECTURES = (
    "afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5_moe exaone_moe flex_olmo glm4_moe glm4_moe_lite "
    "glm_moe_dsa gpt_oss granitemoe granitemoeshared hunyuan_v1_moe hy_v3 jamba laguna mellum minimax minimax_m2 "
    "mixtral nemotron_h olmoe phimoe qwen2_moe qwen3_moe qwen3_next solar_open"
)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARCHITECTURES.split())
def test_an_architecture_runs_on_less_than_a_layer(kind, tmp_path):
    fields = inspect.signature(CONFIG_MAPPING[kind].__init__).parameters
    reference = reference_of(saved(tmp_path, kind, **{name: _SMALL[name] for name in _SMALL.keys() & fields}))
    budget = budget_for(reference, 8)
    assert budget < sum(weight.nbytes for weight in matrices_of(layers_of(reference)[0]))
    with lazyckpt.open(tmp_path) as checkpoint:
        model = from_pretrained(AutoModelForCausalLM, checkpoint, offload=budget)
        assert torch.equal(logits(model, PROMPT), logits(reference, PROMPT))
        for token in (5, 6, 7):
            before = checkpoint.stats.bytes_read
            with routed_bytes(reference) as routed:
                assert torch.equal(logits(model, [[token]]), logits(reference, [[token]]))
            assert checkpoint.stats.bytes_read - before - ROW <= sum(routed.values()) < budget
