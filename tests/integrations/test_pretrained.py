"""`lazyckpt.transformers.from_pretrained` against transformers' own, on tiny models."""

import io
import json
import tempfile

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import lazyckpt
from lazyckpt.transformers import from_pretrained
from tests.endpoint import Endpoint
from tests.integrations.pretrained import TOKENS, assert_same_model, outputs, tiny_config


def saved_model(folder, kind, **settings):
    AutoModelForCausalLM.from_config(tiny_config(kind, **settings)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = saved_model(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=4, tie_word_embeddings=True)
    transformers.GenerationConfig(do_sample=True, temperature=0.25).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("mixtral"), "mixtral")


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder that gets all temporary files."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("cls", [AutoModelForCausalLM, LlamaForCausalLM, AutoModel])
def test_a_model_from_s3_is_the_same_and_leaves_nothing_on_disk(cls, llama, s3, temporary):
    url = s3.put(llama)
    model, info = from_pretrained(cls, url, output_loading_info=True)
    reference, expected = cls.from_pretrained(llama, output_loading_info=True)
    assert_same_model(model, reference)
    assert info == expected
    assert model.name_or_path == url
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.bfloat16},
        {"dtype": "float16", "device_map": "cpu"},
        {"device_map": "auto"},
        {"attn_implementation": "eager", "num_experts_per_tok": 1, "use_cache": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("cls", [AutoModelForCausalLM, transformers.MixtralForCausalLM])
def test_options_mean_what_they_do_in_transformers(cls, options, mixtral):
    assert_same_model(from_pretrained(cls, mixtral, **options), cls.from_pretrained(mixtral, **options))


def test_a_device_map_may_use_the_disk(mixtral, tmp_path):
    places = {"model.layers.1": "disk", **dict.fromkeys(["model.layers.0", "model.embed_tokens", "lm_head"], "cpu")}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    model = from_pretrained(AutoModelForCausalLM, mixtral, device_map=places, offload_folder=tmp_path)
    assert torch.equal(model(TOKENS).logits, AutoModelForCausalLM.from_pretrained(mixtral)(TOKENS).logits)


def test_it_loads_under_inference_mode(mixtral):
    with torch.inference_mode():
        model = from_pretrained(AutoModelForCausalLM, mixtral, dtype="bfloat16")
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(mixtral, dtype="bfloat16"))


def test_fused_experts_are_read_in_the_one_plan(mixtral, s3):
    with lazyckpt.open(s3.put(mixtral), read_ahead=0) as checkpoint:
        before = checkpoint.stats.requests
        model = from_pretrained(AutoModelForCausalLM, checkpoint)
        assert checkpoint.stats.requests - before <= 4 < len(checkpoint) / 8
        checkpoint["lm_head.weight"].torch()  # it is still open
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(mixtral))


def test_a_shorter_model_reads_only_its_layers(tmp_path):
    saved_model(tmp_path, "llama", num_hidden_layers=4, intermediate_size=2048)
    config = AutoConfig.from_pretrained(tmp_path, num_hidden_layers=1)
    with lazyckpt.open(tmp_path) as checkpoint:
        before = checkpoint.stats.bytes_read
        model = from_pretrained(AutoModel, checkpoint, config=config)
        assert checkpoint.stats.bytes_read - before < 1.1 * sum(each.nbytes for each in model.parameters())
    assert_same_model(model, AutoModel.from_pretrained(tmp_path, config=config))


def test_a_bare_checkpoint_takes_a_configuration_and_its_prefix_is_suggested(llama, saved, s3):
    reference = AutoModelForCausalLM.from_pretrained(llama)
    path = saved({"state_dict": {f"net.{name}": value for name, value in reference.state_dict().items()}})
    with pytest.raises(FileNotFoundError, match="no config.json.*config="):
        from_pretrained(AutoModelForCausalLM, path)
    with pytest.raises(lazyckpt.CheckpointError, match=r"none of its names.*under\('state_dict.net'\)"):
        from_pretrained(AutoModelForCausalLM, path, config=reference.config)
    with lazyckpt.open(io.BytesIO(path.read_bytes())) as checkpoint:
        for config in (reference.config, llama, s3.put(llama / "config.json", "other.json")):
            model = from_pretrained(AutoModelForCausalLM, checkpoint.under("state_dict.net"), config=config)
            assert model.lm_head.weight is model.model.embed_tokens.weight
            assert torch.equal(model(TOKENS).logits, reference(TOKENS).logits)


@pytest.mark.parametrize("change", [0, 1])
def test_weights_that_are_both_stored_are_tied_only_if_equal(change, llama, tmp_path):
    tensors = load_file(llama / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += change
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    model = from_pretrained(AutoModelForCausalLM, tmp_path)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (not change)
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_new_head_is_initialised_as_transformers_does_it(llama):
    cls, models = transformers.AutoModelForTokenClassification, []
    for load in (lambda *given, **options: from_pretrained(cls, *given, **options), cls.from_pretrained):
        torch.manual_seed(1)
        models.append(load(llama, num_labels=3))
    assert_same_model(*models)


def test_subfolder_variant_and_shards(llama, tmp_path, s3):
    reference = AutoModelForCausalLM.from_pretrained(llama, dtype="float16")
    saved_model(tmp_path / "all" / "text", "llama")
    reference.save_pretrained(tmp_path / "all" / "text", variant="fp16", max_shard_size="20KB")
    url = s3.put(tmp_path / "all")
    options = {"subfolder": "text", "storage_options": {"endpoint_url": s3.endpoint}, "cache": tmp_path / "cache"}
    assert_same_model(from_pretrained(AutoModelForCausalLM, url, variant="fp16", **options), reference)
    with pytest.raises(FileNotFoundError, match="no model.int8.safetensors"):
        from_pretrained(AutoModelForCausalLM, url, variant="int8", **options)


def test_a_folder_on_a_web_server(llama):
    with Endpoint(llama.parent) as server:
        model = from_pretrained(AutoModelForCausalLM, f"{server.url}/{llama.name}/")
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(llama))


def test_tokenizers_and_configurations_come_from_beside_the_weights(llama, tmp_path, s3):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "lazy", "##ly"]
    reference = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    reference.chat_template = {"default": "{{ messages }}", "other": "no"}
    reference.save_pretrained(tmp_path / "model")
    AutoModelForCausalLM.from_pretrained(llama).save_pretrained(tmp_path / "model")
    url = s3.put(tmp_path / "model")
    for source in (url, f"{url}/model.safetensors"):
        tokenizer = from_pretrained(AutoTokenizer, source, padding_side="left")
        assert tokenizer("lazyly so") == reference("lazyly so")
        assert (tokenizer.padding_side, tokenizer.chat_template) == ("left", reference.chat_template)
        assert from_pretrained(AutoConfig, source, vocab_size=7).vocab_size == 7
        assert from_pretrained(transformers.LlamaConfig, source).num_hidden_layers == 4
        assert from_pretrained(transformers.GenerationConfig, source).temperature == 0.25


CODE = """
import pathlib, torch, transformers
pathlib.Path({mark!r}).touch()
class Config(transformers.PreTrainedConfig):
    model_type = "doubling"
class Model(transformers.PreTrainedModel):
    config_class = Config
    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(2, 2, bias=False)
        self.post_init()
"""


def test_code_runs_only_when_it_is_trusted(tmp_path, s3, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda _: "y")
    (folder := tmp_path / "custom").mkdir()
    (folder / "doubling.py").write_text(CODE.format(mark=str(mark := tmp_path / "ran")))
    classes = {"AutoConfig": "doubling.Config", "AutoModel": "doubling.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "doubling", "auto_map": classes}))
    save_file({"layer.weight": 2 * torch.eye(2)}, folder / "model.safetensors")
    url = s3.put(folder)
    for source in (folder, url):
        for cls in (AutoModel, AutoConfig):
            with pytest.raises(ValueError, match="trust_remote_code=True"):
                from_pretrained(cls, source)
    assert not mark.exists()
    assert torch.equal(from_pretrained(AutoModel, url, trust_remote_code=True).layer.weight, 2 * torch.eye(2))
    assert mark.exists()


def test_mistakes_are_named(llama, tmp_path):
    with pytest.raises(TypeError, match="expected a class"):
        from_pretrained(llama, AutoModel)
    with pytest.raises(FileNotFoundError, match="hf://org/model"):
        from_pretrained(AutoModel, "org/model")
    with pytest.raises(TypeError, match="no_such_option"):
        from_pretrained(AutoModel, llama, no_such_option=1)
    with pytest.raises(TypeError, match="for models"):
        from_pretrained(AutoTokenizer, llama, offload="1GB")
    with pytest.raises(ValueError, match="several devices"):
        from_pretrained(AutoModel, llama, offload="1GB", device_map="auto")
    with pytest.raises(ValueError, match="variant= chooses within a folder"):
        from_pretrained(AutoModel, llama / "model.safetensors", variant="fp16")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        from_pretrained(AutoModel, llama, vocab_size=101)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(lazyckpt.CheckpointError, match="as lora="):
        from_pretrained(AutoModel, tmp_path)


def test_load_into_suggests_this_and_a_prefix_before_strict(saved):
    model = AutoModelForCausalLM.from_config(tiny_config("gpt2"))
    advice = r"(?s)from_pretrained\(GPT2LMHeadModel, source\).*'transformer.' \+ name.*strict=False"
    with lazyckpt.open(saved(model.transformer.state_dict())) as checkpoint:
        with pytest.raises(lazyckpt.CheckpointError, match=advice):
            checkpoint.load_into(model)
        checkpoint.rename(lambda name: "transformer." + name).load_into(model)


@pytest.fixture
def quantized(mixtral, tmp_path):
    """A folder in float8 with a scale for each block, and the model that it stands for."""
    tensors, restored = load_file(mixtral / "model.safetensors"), {}
    for name in [name for name in tensors if "experts" in name or "_proj" in name]:
        rows, columns = tensors[name].shape
        scales = tensors[name + "_scale_inv"] = torch.rand(rows // 16, columns // 16) + 0.5
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        restored[name] = tensors[name].float() * torch.kron(scales, torch.ones(16, 16))
    save_file(tensors, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    settings = json.loads((mixtral / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"quantization_config": scheme}))
    state = load_file(mixtral / "model.safetensors") | restored
    config = AutoConfig.from_pretrained(mixtral)
    return tmp_path, transformers.MixtralForCausalLM.from_pretrained(None, config=config, state_dict=state)


def test_dequantize_gives_the_unquantized_model(quantized):
    folder, reference = quantized
    model = from_pretrained(AutoModelForCausalLM, folder, dequantize=True)
    assert not hasattr(model.config, "quantization_config")
    assert torch.equal(model(TOKENS).logits, reference(TOKENS).logits)


def test_a_quantized_model_is_otherwise_left_to_transformers(quantized):
    folder, _ = quantized
    assert_same_model(from_pretrained(AutoModelForCausalLM, folder), AutoModelForCausalLM.from_pretrained(folder))
    with pytest.raises(ValueError, match="dequantize=True"):
        from_pretrained(AutoModelForCausalLM, folder, offload="1GB")


@pytest.mark.parametrize("name", ["weights.npz", "weights.zarr"])
def test_other_formats_find_the_configuration_beside_them(name, llama, tmp_path):
    with lazyckpt.open(llama) as checkpoint:
        lazyckpt.save(dict(checkpoint), tmp_path / name)
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    assert_same_model(from_pretrained(AutoModel, tmp_path / name), AutoModel.from_pretrained(llama))


def test_an_offloaded_model_reads_nothing_until_it_runs(mixtral, s3):
    reference = AutoModelForCausalLM.from_pretrained(mixtral, dtype="bfloat16", experts_implementation="eager")
    with lazyckpt.open(s3.put(mixtral)) as checkpoint:
        before = checkpoint.stats.bytes_read
        model = from_pretrained(AutoModelForCausalLM, checkpoint, offload="150KB", dtype="bfloat16", device_map="cpu")
        assert checkpoint.stats.bytes_read - before < 4096  # the configuration, and the values of no weight
        assert torch.equal(model.generate(TOKENS, max_new_tokens=3), reference.generate(TOKENS, max_new_tokens=3))
        assert torch.equal(outputs(model), outputs(reference))


def test_offload_combines_with_dequantize_and_warns_of_what_stays(quantized):
    folder, reference = quantized
    model = from_pretrained(AutoModelForCausalLM, folder, dequantize=True, offload="300KB")
    reference.set_experts_implementation("eager")
    assert torch.equal(outputs(model), outputs(reference))
    with pytest.warns(UserWarning, match="'score.weight'.*beyond the budget"):
        from_pretrained(transformers.AutoModelForSequenceClassification, folder, dequantize=True, offload="300KB")
