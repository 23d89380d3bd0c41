"""The LoRAs of diffusers and of kohya's trainers merge as diffusers fuses them."""

import diffusers
import peft
import pytest
import torch
from safetensors.torch import save_file

import lazyckpt

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:::diffusers")

Pipeline = diffusers.StableDiffusionPipeline
#: The rank and the alpha of each layer.
LAYERS = {
    "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_out.0": (2, 6),
    "down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_v": (2, 6),
    "down_blocks.0.attentions.0.proj_in": (3, 6),
    "up_blocks.0.resnets.1.conv2": (2, 1),
}


@pytest.fixture
def unet(tmp_path):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    sizes = {"block_out_channels": [4], "norm_num_groups": 2, "cross_attention_dim": 6, "attention_head_dim": 1}
    model = diffusers.UNet2DConditionModel(layers_per_block=1, **blocks, **sizes)
    model.save_pretrained(tmp_path / "unet")
    return model


def factors(unet, name, down="lora_A", up="lora_B"):
    """Random factors for `LAYERS`. `name` gives a layer's name in the file."""
    tensors = {}
    for layer, (rank, _) in LAYERS.items():
        outputs, *inputs = unet.get_submodule(layer).weight.shape
        tensors[f"{name(layer)}.{down}.weight"] = torch.randn(rank, *inputs)
        tensors[f"{name(layer)}.{up}.weight"] = torch.randn(outputs, rank, *[1] * (len(inputs) - 1))
    return tensors


def kohya_name(layer):
    return "lora_unet_" + layer.replace(".", "_")


def kohya(unet):
    alphas = {f"{kohya_name(layer)}.alpha": torch.tensor(alpha) for layer, (_, alpha) in LAYERS.items()}
    return factors(unet, kohya_name, "lora_down", "lora_up") | alphas


def fused(unet, path):
    tensors, alphas, metadata = Pipeline.lora_state_dict(path.parent, weight_name=path.name, return_lora_metadata=True)
    Pipeline.load_lora_into_unet(tensors, alphas, unet, metadata=metadata)
    unet.fuse_lora()
    unet.unload_lora()
    return dict(unet.state_dict())


def settings(**changes):
    patterns = {"rank_pattern": {"proj_in": 3}, "alpha_pattern": {"^up_blocks.*conv2": 1}}
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": list(LAYERS), **patterns, **changes}).to_dict()


@pytest.mark.parametrize("header", [None, settings(), settings(use_rslora=True)])
def test_a_diffusers_lora_has_the_scaling_of_its_header(unet, tmp_path, header):
    Pipeline.save_lora_weights(tmp_path / "lora", factors(unet, str), unet_lora_adapter_metadata=header)
    base, path = lazyckpt.open(tmp_path / "unet"), tmp_path / "lora/pytorch_lora_weights.safetensors"
    expected = fused(unet, path)
    for adapter, config in [(path, None), (path.parent, None), (path, {"r": 2})]:
        torch.testing.assert_close(base.merge_lora(adapter, config=config).load("torch"), expected)
    with pytest.raises(lazyckpt.CheckpointError, match="scaling is unknown"):
        base.merge_lora(dict(lazyckpt.open(path)), config={"r": 2})


def test_a_lora_for_several_models_is_merged_one_at_a_time(unet, tmp_path):
    text = {"fc1.lora_A.weight": torch.ones(2, 4), "fc1.lora_B.weight": torch.ones(4, 2)}
    headers = {"unet_lora_adapter_metadata": settings(), "text_encoder_lora_adapter_metadata": settings(lora_alpha=1)}
    Pipeline.save_lora_weights(tmp_path / "lora", factors(unet, str), text, **headers)
    base, path = lazyckpt.open(tmp_path / "unet"), tmp_path / "lora/pytorch_lora_weights.safetensors"
    for adapter in (path, lazyckpt.open(path).under("unet")):
        with pytest.raises(lazyckpt.CheckpointError, match="choose the tensors of one"):
            base.merge_lora(adapter)
    torch.testing.assert_close(base.merge_lora(lazyckpt.open(path).select("unet.*")).load("torch"), fused(unet, path))


def test_a_kohya_lora_has_an_alpha_for_each_layer(unet, tmp_path):
    save_file(kohya(unet), path := tmp_path / "style.safetensors")
    base, expected = lazyckpt.open(tmp_path / "unet"), fused(unet, path)
    torch.testing.assert_close(base.merge_lora(path).load("torch"), expected)
    nested = base.rename("model.diffusion_model.{}".format).merge_lora(path)
    torch.testing.assert_close(nested.under("model.diffusion_model").load("torch"), expected)
    with pytest.raises(lazyckpt.CheckpointError, match="not what lora_alpha in the config says"):
        base.merge_lora(path, config={"r": 2, "lora_alpha": 8})


CONV = kohya_name("up_blocks.0.resnets.1.conv2")
ELSEWHERE = {"lora_down.weight": torch.ones(2, 4), "lora_up.weight": torch.ones(4, 2), "alpha": torch.tensor(1)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{CONV}.alpha": None}, "an alpha for some layers"),
        ({f"{CONV}.alpha": torch.ones(2)}, "not one number"),
        ({f"{CONV}.lora_up.weight": None}, "lora_A.weight for it"),
        ({f"{CONV}.dora_scale": torch.ones(4)}, "dora_scale"),
        ({f"{CONV}.lora_mid.weight": torch.ones(2, 2, 3, 3)}, "lora_mid"),
        ({f"lora_te_fc1.{name}": each for name, each in ELSEWHERE.items()}, "lora_te, lora_unet, so select"),
        ({f"lora_unet_input_blocks_4_1_proj_in.{name}": each for name, each in ELSEWHERE.items()}, "single-file"),
    ],
)
def test_what_cannot_be_merged_of_a_kohya_lora_is_named(unet, tmp_path, changes, message):
    tensors = {name: tensor for name, tensor in (kohya(unet) | changes).items() if tensor is not None}
    save_file(tensors, tmp_path / "style.safetensors")
    with pytest.raises(lazyckpt.CheckpointError, match=message):
        lazyckpt.open(tmp_path / "unet").merge_lora(tmp_path / "style.safetensors")


def test_an_alpha_in_an_unknown_header_is_not_overlooked(unet, tmp_path):
    save_file(factors(unet, "unet.{}".format), tmp_path / "style.safetensors", {"alpha": "16"})
    with pytest.raises(lazyckpt.CheckpointError, match="alpha='16'"):
        lazyckpt.open(tmp_path / "unet").merge_lora(tmp_path / "style.safetensors")
