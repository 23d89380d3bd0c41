"""`lazyckpt.diffusers.from_pretrained` against diffusers' own loading."""

import functools
import json
import shutil
import sys
import tempfile

import diffusers
import pytest
import torch
import transformers
from diffusers import DiffusionPipeline, UNet2DConditionModel
from safetensors.torch import load_file, save_file

import lazyckpt
from lazyckpt.diffusers import from_pretrained
from tests.integrations import pipelines
from tests.integrations.pipelines import assert_same_model, assert_same_pipeline, image, kohya, kohya_layers, models

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:::diffusers")

WEIGHTS = "diffusion_pytorch_model.safetensors"
BUDGET = "100kB"
ATTENTION = r"attn\d\.to_(q|k|v|out\.0)|ff\.net\.2|proj_in"
TEXT = r"(q|v|out)_proj|fc1"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def folder(kind):
        torch.manual_seed(0)
        getattr(pipelines, kind)().save_pretrained(path := tmp_path_factory.mktemp(kind))
        return path

    return folder


@pytest.fixture
def sd(folders, tmp_path):
    """A folder that the test may change."""
    return shutil.copytree(folders("stable_diffusion"), tmp_path / "sd")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_same_image(pipeline, reference):
    """The last bits of a matrix product depend on how its weights are aligned."""
    torch.testing.assert_close(image(pipeline), image(reference), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["stable_diffusion", "flux"])
def test_a_pipeline_from_s3_gives_the_same_image_whole_and_offloaded(kind, folders, s3, tmp_path, monkeypatch):
    reference, url = DiffusionPipeline.from_pretrained(folders(kind)), s3.put(folders(kind))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    whole, offloaded = (from_pretrained(DiffusionPipeline, url, offload=budget) for budget in (None, BUDGET))
    assert_same_pipeline(whole, reference)
    assert whole.name_or_path == url
    assert all(each.is_meta for model in models(offloaded).values() for each in model.parameters())
    assert_same_image(whole, reference)
    assert_same_image(offloaded, reference)
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} <= {".json", ".txt", ".jinja"}


def test_the_component_that_runs_gets_the_one_budget(folders):
    with lazyckpt.open(folders("stable_diffusion")) as checkpoint:
        budget = checkpoint.under("unet").nbytes
        pipeline = from_pretrained(DiffusionPipeline, checkpoint, offload=budget)
        weights, held = [each.weight for model in models(pipeline).values() for each in model.parameters()], []
        for module in (module for model in models(pipeline).values() for module in model.modules()):
            module.register_forward_hook(lambda *_: held.append(sum(w.nbytes for w in weights if w.values is not None)))
        image(pipeline)
    assert max(held) == budget


@pytest.mark.slow
def test_variants_dtypes_and_passed_components(sd, s3):
    half = DiffusionPipeline.from_pretrained(sd, dtype=torch.float16)
    half.unet.save_pretrained(sd / "unet", variant="fp16", max_shard_size="50KB")
    half.text_encoder.save_pretrained(sd / "text_encoder", variant="fp16")
    url, scheduler = s3.put(sd), diffusers.EulerDiscreteScheduler(steps_offset=1)
    options = {"variant": "fp16", "vae": pipelines.vae(), "scheduler": scheduler, "safety_checker": None}
    for dtype in (None, {"unet": torch.bfloat16}):
        pipeline = from_pretrained(diffusers.AutoPipelineForImage2Image, url, dtype=dtype, **options)
        assert_same_pipeline(pipeline, diffusers.AutoPipelineForImage2Image.from_pretrained(sd, dtype=dtype, **options))
        assert pipeline.vae is options["vae"]
    with pytest.raises(FileNotFoundError, match="has the variant 'ema'"):
        from_pretrained(DiffusionPipeline, sd, variant="ema")


def test_a_view_of_a_pipeline(sd):
    reference = DiffusionPipeline.from_pretrained(sd)
    changes = {"unet.conv_out.bias": torch.ones(4), "text_encoder.final_layer_norm.bias": torch.ones(16)}
    reference.unet.conv_out.bias.data, reference.text_encoder.final_layer_norm.bias.data = changes.values()
    with lazyckpt.open(sd) as checkpoint:
        assert_same_pipeline(from_pretrained(DiffusionPipeline, checkpoint.replace(changes)), reference)
        assert_same_model(
            from_pretrained(diffusers.AutoModel, checkpoint.replace(changes), subfolder="unet"), reference.unet
        )


@pytest.mark.slow
def test_a_vae_that_is_upcast_stays_in_memory_within_the_budget(folders):
    folder = folders("stable_diffusion_xl")
    pipeline = from_pretrained(DiffusionPipeline, folder, dtype="float16", offload="200kB")
    assert pipeline.unet.conv_in.weight.is_meta
    torch.testing.assert_close(image(pipeline), image(DiffusionPipeline.from_pretrained(folder, dtype=torch.float16)))
    with pytest.raises(ValueError, match="offload= must be more than .* for the vae"):
        from_pretrained(DiffusionPipeline, folder, dtype="float16", offload="20kB")


def test_an_old_pipeline_with_all_its_files_in_one_folder(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet, scheduler = diffusers.UNet2DModel(norm_num_groups=2, **blocks), diffusers.DDPMScheduler()
    diffusers.DDPMPipeline(unet, scheduler).save_config(tmp_path)
    unet.save_pretrained(tmp_path, safe_serialization=False)
    scheduler.save_pretrained(tmp_path)
    assert_same_pipeline(from_pretrained(DiffusionPipeline, tmp_path), DiffusionPipeline.from_pretrained(tmp_path))


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    return diffusers.WanTransformer3DModel(num_layers=1, **sizes)


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "in_channels": 4, "sample_size": 4, "patch_size": 2}
    return diffusers.Transformer2DModel(norm_type="ada_norm_zero", num_embeds_ada_norm=8, norm_num_groups=2, **sizes)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("make", [wan, dit, pipelines.vae])
def test_a_model(make, dtype, tmp_path):
    """Wan keeps modules in float32, the config of DiT leads to another class, and the VAE has its old names."""
    model = make()
    model.save_pretrained(tmp_path)
    if make is pipelines.vae:
        save_file({n.replace("to_q", "query"): each for n, each in model.state_dict().items()}, tmp_path / WEIGHTS)
    reference = type(model).from_pretrained(tmp_path, dtype=dtype)
    for cls, copy in [(type(model), True), (diffusers.AutoModel, False)]:
        loaded = from_pretrained(cls, tmp_path, dtype=dtype, copy=copy)
        assert_same_model(loaded, reference)
        assert dict(loaded.config) == {**reference.config, "_name_or_path": str(tmp_path)}


def test_a_scheduler_and_a_field_of_the_config(sd, s3):
    url = s3.put(sd)
    scheduler = from_pretrained(diffusers.PNDMScheduler, url, subfolder="scheduler", skip_prk_steps=True)
    assert (scheduler.config.steps_offset, scheduler.config.skip_prk_steps) == (1, True)
    assert from_pretrained(UNet2DConditionModel, url, subfolder="unet", sample_size=7).config.sample_size == 7


def test_a_single_file_in_its_original_layout(sd, s3, tmp_path):
    torch.manual_seed(1)
    state = pipelines.single_file(pipelines.stable_diffusion())
    save_file(state, path := tmp_path / "v1.safetensors")
    torch.save({"state_dict": state, "global_step": 3}, tmp_path / "v1.ckpt")
    reference = diffusers.StableDiffusionPipeline.from_single_file(path, config=str(sd))
    url, config = s3.put(tmp_path / "v1.ckpt"), s3.put(sd)
    assert_same_model(from_pretrained(UNet2DConditionModel, url, config=config, subfolder="unet"), reference.unet)
    assert_same_model(from_pretrained(diffusers.AutoencoderKL, path, config=dict(reference.vae.config)), reference.vae)
    offloaded = from_pretrained(DiffusionPipeline, url, config=config, offload=BUDGET)
    assert all(each.is_meta for model in models(offloaded).values() for each in model.parameters())
    assert_same_image(offloaded, reference)
    with pytest.raises(FileNotFoundError, match="pass config="):
        from_pretrained(UNet2DConditionModel, path)
    with pytest.raises(lazyckpt.CheckpointError, match="pass config="):
        from_pretrained(DiffusionPipeline, path)
    with pytest.raises(lazyckpt.CheckpointError, match="could not convert"):
        from_pretrained(diffusers.FluxTransformer2DModel, path, config=pipelines.flux().transformer.config)


def test_a_model_below_one_prefix_is_found(sd):
    with lazyckpt.open(sd / "unet") as checkpoint:
        trained, config = {f"state_dict.net.{name}": each for name, each in checkpoint.items()}, checkpoint.config
        loaded = from_pretrained(UNet2DConditionModel, lazyckpt.Checkpoint(trained), config=config)
        assert_same_model(loaded, UNet2DConditionModel.from_pretrained(sd / "unet"))
        trained |= {f"state_dict.ema.{name}": each for name, each in checkpoint.items()}
        with pytest.raises(lazyckpt.CheckpointError, match="under both 'net' and 'ema'"):
            from_pretrained(UNet2DConditionModel, lazyckpt.Checkpoint(trained), config=config)


def test_a_pipeline_in_an_archive(sd, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "tar", sd)
    assert_same_pipeline(from_pretrained(DiffusionPipeline, archive), DiffusionPipeline.from_pretrained(sd))


def text_layers(model, prefix):
    return kohya_layers(model, f"{prefix}text_model_", TEXT, lambda name: name.removeprefix("text_model."))


def kohya_for(pipeline):
    """kohya has diffusers' names for Stable Diffusion, and those of the original layout for SDXL and Flux."""
    if isinstance(pipeline, diffusers.StableDiffusionPipeline):
        layers = kohya_layers(pipeline.unet, "lora_unet_", f"{ATTENTION}|conv1")
        return kohya(layers | text_layers(pipeline.text_encoder, "lora_te_"))
    layers = text_layers(pipeline.text_encoder, "lora_te1_")
    if isinstance(pipeline, diffusers.FluxPipeline):
        shapes = {"img_attn_qkv": (48, 16), "img_attn_proj": (16, 16), "txt_mlp_0": (64, 16)}
        return kohya(layers | {f"lora_unet_double_blocks_0_{name}": shape for name, shape in shapes.items()})
    layers |= kohya_layers(pipeline.unet, "lora_unet_", f"{ATTENTION}|conv1", pipelines.original_unet_name)
    return kohya(layers | text_layers(pipeline.text_encoder_2, "lora_te2_"))


@pytest.mark.parametrize(
    "kind", ["stable_diffusion", pytest.param("stable_diffusion_xl", marks=pytest.mark.slow), "flux"]
)
def test_a_kohya_lora_is_merged_into_each_component(kind, folders, s3, tmp_path):
    reference = DiffusionPipeline.from_pretrained(folders(kind))
    plain = image(reference)
    save_file(kohya_for(reference), path := tmp_path / "style.safetensors", {"ss_network_alpha": "1"})
    reference.load_lora_weights(path)
    assert (image(reference) - plain).abs().max() > 0.01
    offloaded = from_pretrained(DiffusionPipeline, folders(kind), lora=s3.put(path), offload=BUDGET)
    assert_same_image(offloaded, reference)

    reference.fuse_lora(reference._lora_loadable_modules, lora_scale=0.5)
    reference.unload_lora_weights()
    weaker = from_pretrained(DiffusionPipeline, folders(kind), lora=path, lora_scale=0.5)
    for name, model in models(reference).items():
        torch.testing.assert_close(getattr(weaker, name).state_dict(), model.state_dict())


@pytest.mark.slow
def test_a_lora_of_diffusers_has_a_scaling_for_each_component(sd, tmp_path):
    import peft

    reference, saved = DiffusionPipeline.from_pretrained(sd), {}
    for name, alpha, targets in [("unet", 1, ["to_q", "conv1"]), ("text_encoder", 8, ["q_proj", "fc2"])]:
        config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=targets, init_lora_weights=False)
        getattr(reference, name).add_adapter(config)
        saved[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(getattr(reference, name))
        saved[f"{name}_lora_adapter_metadata"] = config.to_dict()
    reference.save_lora_weights(tmp_path / "lora", **saved)
    assert_same_image(from_pretrained(DiffusionPipeline, sd, lora=tmp_path / "lora"), reference)

    offloaded = from_pretrained(DiffusionPipeline, sd, offload=BUDGET)
    offloaded.load_lora_weights(tmp_path / "lora")
    assert_same_image(offloaded, reference)


@pytest.mark.slow
def test_each_layer_keeps_its_own_alpha_in_either_layout(sd, tmp_path):
    """diffusers gives all of a UNet's attention layers the commonest alpha, so the reference is `merge_lora`."""
    pipeline = DiffusionPipeline.from_pretrained(sd)
    save_file(pipelines.single_file(pipeline), single := tmp_path / "v1.safetensors")

    def lora(rename):
        torch.manual_seed(0)
        return kohya(kohya_layers(pipeline.unet, "lora_unet_", ATTENTION, rename), alphas=(1.0, 2.0, 5.0))

    expected = lazyckpt.open(sd / "unet").merge_lora(lora(str)).load("torch")
    for unet in (
        from_pretrained(UNet2DConditionModel, single, config=sd / "unet", lora=lora(str)),
        from_pretrained(UNet2DConditionModel, single, config=sd / "unet", lora=lora(pipelines.original_unet_name)),
        from_pretrained(DiffusionPipeline, sd, lora=lora(pipelines.original_unet_name)).unet,
    ):
        torch.testing.assert_close(unet.state_dict(), expected)


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({"lora_unet_middle_block_1_proj_in.dora_scale": torch.ones(16)}, {}, "no name .*dora_scale"),
        (kohya({"lora_unet_mid_block_attentions_0_proj_out": (16, 16, 1, 1)}), {}, "diffusers has no name"),
        (kohya({"lora_unet_middle_block_1_nothing": (16, 16)}), {}, "nothing"),
        (kohya({"lora_te4_fc1": (16, 16)}), {}, "text_encoder_4, and this pipeline has none"),
        ({}, {"unet": "mine"}, "changes the unet, which you have passed"),
    ],
)
def test_no_part_of_a_lora_is_dropped(extra, options, message, folders):
    lora = kohya({"lora_unet_middle_block_1_proj_in": (16, 16, 1, 1)}) | extra
    with pytest.raises((lazyckpt.CheckpointError, ValueError), match=message):
        from_pretrained(DiffusionPipeline, folders("stable_diffusion_xl"), lora=lora, **options)


@pytest.mark.parametrize("mark", ["config", "comfy", "unknown", None])
def test_8_bit_floats_are_cast_only_if_they_have_no_scales(mark, sd):
    state, layer = load_file(sd / "unet" / WEIGHTS), "time_embedding.linear_1"
    codes = state[f"{layer}.weight"] = (state[f"{layer}.weight"] * 4).to(torch.float8_e4m3fn)
    if mark == "config":
        state[f"{layer}.weight_scale"] = torch.tensor(0.25)
        edit(sd / "unet/config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
    elif mark == "comfy":
        state |= {f"{layer}.scale_weight": torch.tensor(0.25), "scaled_fp8": torch.zeros(2, dtype=codes.dtype)}
    elif mark:
        state[f"{layer}.multiplier"] = torch.tensor(0.25)
    save_file(state, sd / "unet" / WEIGHTS)
    if mark:
        with pytest.raises(lazyckpt.CheckpointError, match="unet: it is quantized.*dequantize=True"):
            from_pretrained(DiffusionPipeline, sd)
    if mark == "unknown":
        with pytest.raises(lazyckpt.CheckpointError, match="looks quantized"):
            from_pretrained(DiffusionPipeline, sd, dequantize=True)
        return
    unet = from_pretrained(DiffusionPipeline, sd, dequantize=True).unet
    assert torch.equal(unet.get_submodule(layer).weight, codes.float() * (0.25 if mark else 1))
    assert "quantization_config" not in unet.config


@pytest.mark.parametrize("name", ["unet.conv_out.bias", "text_encoder.final_layer_norm.bias"])
def test_a_weight_that_would_stay_unfilled_is_an_error(name, sd):
    with lazyckpt.open(sd) as checkpoint, pytest.raises(lazyckpt.CheckpointError, match=name.partition(".")[2]):
        from_pretrained(DiffusionPipeline, checkpoint.replace({name: None}))


def test_a_wrong_shape_is_an_error_and_an_unused_tensor_a_warning(sd):
    with lazyckpt.open(sd / "unet") as checkpoint:
        with pytest.raises(lazyckpt.CheckpointError, match=r"'conv_in.weight' has the shape \(8, 4, 3, 3\)"):
            from_pretrained(UNet2DConditionModel, checkpoint, in_channels=9)
        with pytest.warns(UserWarning, match="no place for 'extra'"):
            from_pretrained(UNet2DConditionModel, checkpoint.replace({"extra": torch.ones(1)}, config={}))


def test_classes_of_other_code_are_imported_only_when_it_is_trusted(sd, tmp_path, s3, monkeypatch):
    monkeypatch.setattr(diffusers.utils.dynamic_modules_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)
    code = f"import diffusers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
    (sd / "unet/mine.py").write_text(f"{code}class Mine(diffusers.UNet2DConditionModel): pass\n")
    (tmp_path / "installed_scheduler.py").write_text(f"{code}class Other(diffusers.DDIMScheduler): pass\n")
    (sd / "whole.py").write_text(f"{code}class Whole(diffusers.StableDiffusionPipeline): pass\n")
    original = (index := sd / "model_index.json").read_text()
    changes = {
        "unet": ["mine", "Mine"],
        "scheduler": ["installed_scheduler", "Other"],
        "_class_name": ["whole", "Whole"],
    }
    for name, value in changes.items():
        edit(index, **{name: value})
        with pytest.raises(lazyckpt.CheckpointError, match="trust_remote_code=True"):
            from_pretrained(DiffusionPipeline, sd)
        index.write_text(original)
    assert not (tmp_path / "ran").exists()
    edit(index, **changes)
    pipeline = from_pretrained(DiffusionPipeline, s3.put(sd), trust_remote_code=True)
    assert [type(each).__name__ for each in (pipeline.unet, pipeline.scheduler, pipeline)] == ["Mine", "Other", "Whole"]
    del sys.modules["installed_scheduler"]


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (transformers.CLIPTextModel, {}, "use lazyckpt.transformers.from_pretrained"),
        (UNet2DConditionModel, {}, "it is a pipeline; .*subfolder="),
        (UNet2DConditionModel, {"subfolder": "unet", "dytpe": 1}, "dytpe= is neither"),
        (DiffusionPipeline, {"subfolder": "unet"}, "no model_index.json"),
        (DiffusionPipeline, {"device_map": "balanced"}, "must name one device"),
        (DiffusionPipeline, {"quantization_config": object()}, "quantization_config= is not supported"),
        (DiffusionPipeline, {"lora_scale": 0.5}, "needs lora="),
    ],
)
def test_a_mistake_is_explained(cls, options, message, folders):
    with pytest.raises((TypeError, ValueError, lazyckpt.CheckpointError), match=message):
        from_pretrained(cls, folders("stable_diffusion"), **options)


@pytest.mark.parametrize("cls", [DiffusionPipeline, UNet2DConditionModel, diffusers.AutoModel])
def test_the_loader_for_transformers_says_what_to_use(cls):
    with pytest.raises(TypeError, match="use lazyckpt.diffusers.from_pretrained"):
        lazyckpt.transformers.from_pretrained(cls, "anywhere")
