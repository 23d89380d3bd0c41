"""vLLM's models on two ranks, against its default loader. `.ci/run` runs this in vLLM's own environment."""

import importlib.util
from functools import cache, partial

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.endpoint import Endpoint
from tests.formats.deepspeed.layout import save_stage_3
from tests.formats.test_torch_ranks import save_ranks
from tests.integrations.vllm import engine
from tests.integrations.vllm.models import (
    DENSE,
    SCHEMES,
    WITH_EXPERTS,
    changed_copy,
    quantized_copy,
    tensors_of,
    tiny_model,
)
from tests.integrations.vllm.ranks import RankError, running_ranks
from tests.servers import aim_at
from tests.weights.deltas import write_slime

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vllm is not installed; .ci/vllm-env makes an environment that has it", allow_module_level=True)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with running_ranks(tmp_path_factory.mktemp("ranks")) as call:
        yield call


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder_of(kind, seed=0, **fields):
        tiny_model(kind, seed, **fields).save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder

    return folder_of


@pytest.fixture(scope="module")
def default(ranks):
    return cache(partial(ranks, engine.loaded))


@pytest.fixture
def ours(ranks):
    def load(model, layout="tensor", **extra):
        return ranks(engine.loaded, model, "lazyckpt", extra, layout)

    return load


@pytest.mark.parametrize(
    ("kind", "layout"),
    [(kind, "tensor") for kind in DENSE | WITH_EXPERTS]
    + [(kind, "pipeline") for kind in DENSE | WITH_EXPERTS if kind != "mamba2"]  # which vLLM cannot split so
    + [(kind, "expert") for kind in WITH_EXPERTS],
)
def test_parameters_equal_the_default_loaders(kind, layout, folder_of, default, ours, s3):
    expected = default(folder_of(kind), layout=layout)
    assert expected[0] != expected[1]
    assert ours(folder_of(kind), layout) == expected
    assert ours(folder_of(kind), layout, source=s3.put(folder_of(kind))) == expected


@pytest.mark.parametrize(
    ("kind", "scheme", "layout"),
    [("llama", scheme, "tensor") for scheme in SCHEMES]
    + [("qwen3_moe", "fp8 blocks", layout) for layout in ("tensor", "pipeline", "expert")]
    + [("qwen3_moe", "fp8", "expert")],
)
def test_quantized_models(kind, scheme, layout, folder_of, default, ours, s3, tmp_path):
    folder = quantized_copy(folder_of(kind, head_dim=128), tmp_path / "quantized", scheme)  # a head is a whole block
    expected = default(folder, layout=layout)
    assert ours(folder, layout) == ours(folder, layout, source=s3.put(folder)) == expected


def save_dcp(folder, state):
    dcp.save({"model": state, "step": 400}, checkpoint_id=folder, no_dist=True)
    return {"under": "model"}


def save_fsdp(folder, state):
    name = "model_world_size_3_rank_{}.pt"
    save_ranks(folder, lambda shard: {key: shard(tensor) for key, tensor in state.items()}, (3,), name)
    return {}


def save_zero(folder, state):
    save_stage_3(folder, state, 3)
    return {}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("save", [save_dcp, save_fsdp, save_zero])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", "tensor"),
        ("llama", "pipeline"),
        ("qwen3_moe", "tensor"),
        ("qwen3_moe", "expert"),
        ("mixtral", "expert"),
    ],
)
def test_a_training_run_in_a_bucket(save, kind, layout, folder_of, default, ours, s3, tmp_path):
    """A trainer saves the model as it is in memory, with its experts fused."""
    extra = save(tmp_path / "run", tiny_model(kind, seed=1).state_dict())
    assert ours(folder_of(kind), layout, source=s3.put(tmp_path / "run"), **extra) == default(
        folder_of(kind, 1), layout=layout
    )


@pytest.mark.parametrize(("kind", "layout"), [("llama", "tensor"), ("qwen3_moe", "tensor"), ("qwen3_moe", "expert")])
def test_the_ranks_fetch_each_byte_once(kind, layout, folder_of, default, ours, monkeypatch):
    folder = folder_of(kind, hidden_size=1024, intermediate_size=2048)
    with Endpoint(folder.parent) as server:
        aim_at(server.url, monkeypatch)
        assert ours(folder, layout, source=f"s3://{folder.name}") == default(folder, layout=layout)
        ratio = server.totals[1] / (folder / "model.safetensors").stat().st_size
        assert 0.99 < ratio < 1.1


def test_a_models_own_files_may_have_any_format(folder_of, default, ours, tmp_path):
    save_fsdp(tmp_path, tensors_of(folder_of("llama")))
    (tmp_path / "config.json").write_bytes((folder_of("llama") / "config.json").read_bytes())
    assert ours(tmp_path) == default(folder_of("llama"), layout="tensor")


def test_shards(folder_of, default, ours, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="500KB")
    assert ours(tmp_path) == default(folder_of("llama"), layout="tensor")


def test_dequantizing(folder_of, default, ours, ranks, s3, tmp_path):
    plain = folder_of("llama")
    folder = quantized_copy(plain, tmp_path / "fp8", "fp8")
    stored = tensors_of(folder)
    values = {name: (stored[name].float() * stored.get(f"{name}_scale", 1)).bfloat16() for name in tensors_of(plain)}
    expected = default(changed_copy(plain, tmp_path / "plain", values))
    assert ours(plain, source=s3.put(folder), dequantize=True) == expected
    overrides = {"quantization_config": None}
    assert ranks(engine.loaded, folder, "lazyckpt", {"dequantize": True}, hf_overrides=overrides) == expected
    with pytest.raises(RankError, match="hf-overrides"):
        ours(folder, dequantize=True)
    with pytest.raises(RankError, match="quantized by fp8, and the model's config is not quantized"):
        ours(plain, source=folder)
    with pytest.raises(RankError, match="does not fill .*weight_scale"):
        ours(folder, source=plain)


def test_codes_are_not_taken_for_weights(folder_of, ours, saved):
    tensors, name = tensors_of(folder_of("llama")), "model.layers.0.mlp.up_proj.weight"
    with pytest.raises(RankError, match=f"{name}' is quantized"):
        ours(folder_of("llama"), source=saved(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}))


def test_an_adapter_is_merged(folder_of, default, ours, s3, saved, tmp_path):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(tiny_model("llama"), LoraConfig(target_modules=["k_proj", "down_proj"]))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = torch.randint_like(parameter, -2, 3)  # so no order of summing rounds differently
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    base, expected = folder_of("llama"), default(tmp_path / "merged")
    assert ours(base, lora=tmp_path / "adapter") == expected
    assert ours(base, source=s3.put(saved(tensors_of(base))), lora=s3.put(tmp_path / "adapter")) == expected


def test_deltas_are_applied(folder_of, default, ours, s3, tmp_path):
    base, first, second = (folder_of("llama", seed) for seed in range(3))
    steps = [(base, first, 1), (first, second, 2)]
    deltas = [s3.put(write_slime(tmp_path, tensors_of(old), tensors_of(new), number)) for old, new, number in steps]
    assert ours(base, source=s3.put(base), deltas=deltas) == default(second)


@pytest.mark.parametrize(
    ("kind", "missing", "named"),
    [
        ("llama", "model.layers.1.mlp.down_proj.weight", "layers.1.mlp.down_proj.weight"),
        ("llama", "model.layers.0.self_attn.k_proj.weight", r"qkv_proj.weight' \(only 75%"),
        ("llama", "model.norm.weight", "model.norm.weight"),
        ("llama", "lm_head.weight", "lm_head.weight"),
        ("qwen2", "model.layers.0.self_attn.v_proj.bias", "qkv_proj.bias"),
        ("qwen3_moe", "model.layers.1.mlp.experts.3.up_proj.weight", "w13_weight"),
    ],
)
def test_an_unfilled_parameter_is_an_error(kind, missing, named, folder_of, ours, saved):
    tensors = tensors_of(folder_of(kind))
    del tensors[missing]
    with pytest.raises(RankError, match=f"does not fill .*{named}"):
        ours(folder_of(kind), source=saved(tensors))
    ours(folder_of(kind), source=saved(tensors), enable_weights_track=False)


def test_an_error_on_one_rank_leaves_the_other_not_waiting(folder_of, ours, saved, s3):
    tensors = tensors_of(folder_of("qwen3_moe"))
    del tensors["model.layers.1.mlp.experts.3.up_proj.weight"]
    with pytest.raises(RankError, match="on rank 1 of the group"):
        ours(folder_of("qwen3_moe"), "expert", source=s3.put(saved(tensors)))


def test_a_tensor_that_does_not_fit_is_named(folder_of, ours):
    with pytest.raises(RankError, match="as far as the tensor 'lm_head.weight'"):
        ours(folder_of("llama"), source=folder_of("llama", vocab_size=200))


def test_a_head_is_kept_though_the_config_ties_it(folder_of, ranks, saved, tmp_path):
    tied = folder_of("qwen2")
    tensors = tensors_of(tied) | {"lm_head.weight": torch.randn(300, 256).bfloat16()}
    untied = changed_copy(tied, tmp_path / "untied", tensors)
    for model, source, expected in [(tied, saved(tensors), untied), (untied, tied, tied)]:
        assert ranks(engine.served, model, "lazyckpt", {"source": source}) == ranks(engine.served, expected)


@pytest.mark.parametrize("kind", ["qwen2", "mamba2", "qwen3_moe"])
def test_reloading(kind, folder_of, ranks, s3):
    model, later = folder_of(kind), folder_of(kind, 1)
    expected = ranks(engine.served, model, reloads=[later])
    assert ranks(engine.served, model, "lazyckpt", {"source": s3.put(later)}, reloads=[None]) == expected
    assert ranks(engine.served, model, "lazyckpt", {"source": s3.put(model)}, reloads=[s3.put(later)]) == expected


def test_reloading_in_place(folder_of, ranks, s3, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    model, later = folder_of("qwen3"), folder_of("qwen3", 1)
    got = ranks(engine.served, model, "lazyckpt", {"source": s3.put(model)}, reloads=[s3.put(later)])
    assert got == ranks(engine.served, later)


def test_a_model_that_is_converted_to_give_embeddings(folder_of, ranks, s3):
    load = partial(ranks, engine.loaded, folder_of("qwen3"), runner="pooling", convert="embed")
    assert load("lazyckpt", {"source": s3.put(folder_of("qwen3"))}) == load()


def test_a_reload_must_fill_everything_too(folder_of, ranks, saved):
    tensors = tensors_of(folder_of("llama"))
    del tensors["model.layers.0.self_attn.k_proj.weight"]
    with pytest.raises(RankError, match="does not fill .*qkv_proj"):
        ranks(engine.served, folder_of("llama"), "lazyckpt", reloads=[saved(tensors)])


def test_a_reload_from_another_path_refuses_the_first_ones_deltas(folder_of, ranks, tmp_path):
    base, later = folder_of("llama"), folder_of("llama", 1)
    delta = write_slime(tmp_path, tensors_of(base), tensors_of(later), 1)
    with pytest.raises(RankError, match="were given for other weights"):
        ranks(engine.served, base, "lazyckpt", {"deltas": delta}, reloads=[later])


def test_a_draft_model_keeps_its_own_weights(folder_of, ranks):
    draft = {"model": str(folder_of("llama", 2)), "method": "draft_model", "num_speculative_tokens": 1}
    extra = {"source": folder_of("llama", 1)}
    expected = ranks(engine.served, folder_of("llama", 2))
    assert ranks(engine.drafted, folder_of("llama"), "lazyckpt", extra, speculative_config=draft) == expected
