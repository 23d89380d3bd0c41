"""The config and the companion files of a view, without transformers."""

import json
import pickle

import numpy as np
import pytest

import lazyckpt
from lazyckpt._cli.main import main

KINDS = ["sliding", "full", "sliding", "linear"]
CONFIG = {"num_hidden_layers": 4, "layer_types": KINDS, "mlp_only_layers": [1, 3], "eos_token_id": [1, 2, 3, 4]}


def stack(start, count):
    return [f"{start}.{number}.{name}" for number in range(count) for name in ("mlp.weight", "mlp.bias")]


NAMES = ["model.embed_tokens.weight", *stack("model.layers", 4), "model.rotary_emb.inv_freq", "lm_head.weight"]


@pytest.fixture
def model(tmp_path):
    def make(names=NAMES, config=CONFIG, **options):
        folder = tmp_path / "source"
        tensors = {name: np.full((2, 2), place, "float32") for place, name in enumerate(names)}
        lazyckpt.save(tensors, f"{folder}/", metadata={"run": "7"}, **options)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text("{}")
        (folder / "README.md").write_text("A model.")
        return folder

    return make


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("entry", ["", "model.safetensors"])
def test_config_is_read_when_asked_for_and_reaches_every_view(model, entry):
    checkpoint = lazyckpt.open(model() / entry)
    views = [checkpoint, checkpoint.select("*"), checkpoint.rename(str.upper), checkpoint.replace()]
    before = checkpoint.stats.bytes_read
    assert all(view.config == CONFIG for view in views)
    assert checkpoint.stats.bytes_read == before + len(json.dumps(CONFIG))
    checkpoint.config["layer_types"].clear()
    assert checkpoint.config == CONFIG
    assert lazyckpt.Checkpoint(dict(checkpoint)).config is None


def test_first_layers(model):
    view = lazyckpt.open(model()).select(exclude="*.layers.{2..3}.*")
    expected = CONFIG | {"num_hidden_layers": 2, "layer_types": KINDS[:2], "mlp_only_layers": [1]}
    assert view.config == pickle.loads(pickle.dumps(view)).config == expected
    assert view.under("model").config == view.dequantize().config == expected


def test_renumbered_layers_take_their_entries_along(model):
    view = lazyckpt.open(model()).select(exclude="*.layers.{1..2}.*").rename(lambda name: name.replace(".3.", ".1."))
    assert view.config == CONFIG | {
        "num_hidden_layers": 2,
        "layer_types": ["sliding", "linear"],
        "mlp_only_layers": [1],
    }


TOWERS = {"text_config": {"num_hidden_layers": 3}, "vision_config": {"depth": 3}}
BRIDGED = {"text_config": {"num_hidden_layers": 3}, "qformer_config": {"num_hidden_layers": 3}}
SIDES = {"num_layers": 3, "num_decoder_layers": 3}


@pytest.mark.parametrize(
    ("stacks", "config", "changed"),
    [
        (["model.layers", "visual.blocks"], TOWERS, {"text_config": {"num_hidden_layers": 2}}),
        (["visual.blocks", "model.layers"], TOWERS, {"vision_config": {"depth": 2}}),
        (["qformer.layer", "lm.decoder.layers"], BRIDGED, {"qformer_config": {"num_hidden_layers": 2}}),
        (["encoder.block", "decoder.block"], SIDES, {"num_layers": 2}),
        (["decoder.block", "encoder.block"], SIDES, {"num_decoder_layers": 2}),
        (["model.layers"], {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}, {"num_nextn_predict_layers": 0}),
        (["decoder.block", "encoder.block"], SIDES | {"attention_window": [4, 5, 6]}, {"num_decoder_layers": 2}),
        (["h"], {"n_layer": 3, "per_layer": {"1": 5, "2": 6}}, {"n_layer": 2, "per_layer": {"1": 5}}),
        (["h"], {"n_layer": 3, "hybrid_pattern": "M*-"}, {"n_layer": 2, "hybrid_pattern": "M*"}),
    ],
)
def test_each_stack_has_its_own_count(model, stacks, config, changed):
    checkpoint = lazyckpt.open(model([name for start in stacks for name in stack(start, 3)], config))
    assert checkpoint.select(exclude=f"{stacks[0]}.2.*").config == config | changed


@pytest.mark.parametrize(
    ("pattern", "why"),
    [
        ("*.layers.1.*", "only 0, 2, 3 are left"),
        ("*.layers.*", "none of model.layers"),
        ("*.3.mlp.bias", "'model.layers.3.mlp.bias'"),
        ("*embed*", "'model.embed_tokens.weight'"),
    ],
)
def test_a_config_that_does_not_fit_is_left_out(model, tmp_path, pattern, why):
    source = model()
    with pytest.warns(UserWarning, match=why):
        result = lazyckpt.convert(source, tmp_path / "out", exclude=pattern)
    assert "config.json" in result.left_out.keys() - names_in(tmp_path / "out")
    with pytest.raises(ValueError, match="config.json"):
        lazyckpt.convert(source, source, exclude=pattern, overwrite=True)
    view = lazyckpt.open(source).select(exclude=pattern)
    with pytest.warns(UserWarning, match=why):
        assert view.dequantize().config is None
    assert view.replace(config={}).config == CONFIG


def test_heads_buffers_and_copies_may_go(model):
    checkpoint = lazyckpt.open(model([*NAMES, *stack("ema.layers", 4), *stack("optimizer.state", 9)]))
    assert checkpoint.select(exclude=["lm_head.*", "*inv_freq", "optimizer.*"]).config == CONFIG
    assert checkpoint.under("model").config == CONFIG


def test_a_tensor_with_a_part_for_each_layer_ties_down_their_number(model):
    checkpoint = lazyckpt.open(model([*NAMES, "model.embed_tokens_per_layer.weight"]))
    with pytest.warns(UserWarning, match="a part for each of the 4 layers"):
        assert checkpoint.select(exclude="*.3.*").config is None


def test_added_layers(model):
    checkpoint = lazyckpt.open(model())
    added = {name.replace(".3.", ".4."): tensor for name, tensor in checkpoint.select("*.3.*").items()}
    with pytest.warns(UserWarning, match="has no entry for the new layers"):
        assert checkpoint.replace(added).config is None
    kinds = [*KINDS, "full"]
    assert checkpoint.replace(added, config={"layer_types": kinds}).config["num_hidden_layers"] == 5


@pytest.mark.parametrize("max_shard_size", [None, 64])
def test_an_edited_view_is_written_as_a_whole_model(model, tmp_path, max_shard_size):
    checkpoint, new = lazyckpt.open(model(max_shard_size=max_shard_size)), np.arange(3.0)
    view = checkpoint.replace({"lm_head.weight": new, "model.rotary_emb.inv_freq": None}, config={"rope.theta": 5})
    new += 1
    lazyckpt.convert(view, tmp_path / "out")
    assert names_in(tmp_path / "out") == {"model.safetensors", "config.json", "tokenizer.json", "README.md"}
    written = lazyckpt.open(tmp_path / "out")
    assert written == view
    assert written["lm_head.weight"].tolist() == [0, 1, 2]
    assert (written.config, written.metadata["run"]) == (CONFIG | {"rope": {"theta": 5}}, "7")
    assert checkpoint.config == CONFIG
    with pytest.raises(KeyError, match="to remove"):
        checkpoint.replace({"absent": None})


def test_a_file_of_any_name_brings_only_the_models_files(model, tmp_path):
    source = model()
    (source / "model.safetensors").rename(source / "last.safetensors")
    (source / "credentials.json").write_text("{}")
    lazyckpt.convert(lazyckpt.open(source / "last.safetensors"), tmp_path / "out")
    assert names_in(tmp_path / "out") == {"model.safetensors", "config.json", "tokenizer.json"}
    assert (tmp_path / "out/config.json").read_bytes() == (source / "config.json").read_bytes()


def test_config_on_the_command_line(model, tmp_path):
    fields = ["--config", "num_hidden_layers=1", "--config", "name=x", "--config", 'rope={"theta": 5}']
    assert main(["convert", str(model()), str(tmp_path / "out"), *fields, "--exclude", "*.layers.{1..3}.*"]) == 0
    changed = {"num_hidden_layers": 1, "layer_types": KINDS[:1], "mlp_only_layers": []}
    assert config_in(tmp_path / "out") == CONFIG | changed | {"name": "x", "rope": {"theta": 5}}


def test_config_can_say_how_to_dequantize(tmp_path):
    codes = np.ones((2, 2), "float32").astype(pytest.importorskip("ml_dtypes").float8_e4m3fn)
    lazyckpt.save({"a.weight": codes, "a.weight_scale": np.float32([3])}, tmp_path / "fp8.safetensors")
    config = {"quantization_config": {"quant_method": "fp8"}, "hidden_size": 2}
    lazyckpt.convert(tmp_path / "fp8.safetensors", tmp_path / "out", config=config, dequantize=True)
    assert lazyckpt.open(tmp_path / "out")["a.weight"].tolist() == [[3, 3], [3, 3]]
    assert config_in(tmp_path / "out") == {"hidden_size": 2}


def test_tensors_in_memory_join_lazy_ones(model, tmp_path):
    torch = pytest.importorskip("torch")
    lazy, given = lazyckpt.open(model())["model.embed_tokens.weight"], torch.ones(2, 2, requires_grad=True)
    tensors = {"joined": lazyckpt.concatenate([lazy, given]), "stacked": lazyckpt.stack([given.detach().numpy(), lazy])}
    view = lazyckpt.Checkpoint(tensors | {"a": given, "b": given.detach(), "scalar": torch.tensor(2).bfloat16()})
    saving = lazyckpt.save_async(pickle.loads(pickle.dumps(view)), tmp_path / "out.pt")
    given.detach().add_(1)
    saving.result()
    for loaded in (view.load("torch"), torch.load(tmp_path / "out.pt")):
        assert loaded["joined"][:, 0].tolist() == [0, 0, 1, 1]
        assert loaded["stacked"][:, 0, 0].tolist() == [1, 0]
        assert (loaded["a"].data_ptr(), loaded["a"].sum(), loaded["scalar"].tolist()) == (loaded["b"].data_ptr(), 4, 2)
    with pytest.raises(TypeError, match="dense"):
        lazyckpt.Checkpoint({"a": torch.empty(1, device="meta")})
