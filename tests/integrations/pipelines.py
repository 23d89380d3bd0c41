"""Tiny random pipelines of diffusers, their LoRAs and their single files, and what it means for two to be the same."""

import re
import string

import diffusers
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

_LETTERS = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}


def _clip(cls=transformers.CLIPTextModel):
    vocabulary = {token: number for number, token in enumerate(["<|startoftext|>", "<|endoftext|>", *_LETTERS])}
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.CLIPTextConfig(**_SIZES, **special, vocab_size=64, projection_dim=16)
    return cls(config), transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12)


def vae(**settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=2, **blocks, **settings)


def unet(**settings):
    return diffusers.UNet2DConditionModel(
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        block_out_channels=[8, 16],
        sample_size=64,
        **{"layers_per_block": 1, "norm_num_groups": 2, "cross_attention_dim": 16, "attention_head_dim": 2} | settings,
    )


def stable_diffusion():
    vision = {**_SIZES, "image_size": 8, "patch_size": 4}
    checker = transformers.CLIPConfig(text_config=_SIZES, vision_config=vision, projection_dim=8)
    return diffusers.StableDiffusionPipeline(
        vae(),
        *_clip(),
        unet(),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        StableDiffusionSafetyChecker(checker),
        transformers.CLIPImageProcessor(size=8, crop_size=8),
    )


def stable_diffusion_xl():
    (first, tokenizer), (second, _) = _clip(), _clip(transformers.CLIPTextModelWithProjection)
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    denoiser = unet(cross_attention_dim=32, projection_class_embeddings_input_dim=40, **added)
    scheduler = diffusers.EulerDiscreteScheduler()
    return diffusers.StableDiffusionXLPipeline(vae(), first, second, tokenizer, tokenizer, denoiser, scheduler)


def flux():
    clip, tokenizer = _clip()
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
    pieces = [(piece, 0.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]]
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        axes_dims_rope=[2, 2, 4],
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
    )
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        vae(shift_factor=0.1),
        clip,
        tokenizer,
        transformers.T5EncoderModel(config),
        transformers.T5Tokenizer(vocab=pieces, extra_ids=0),
        transformer,
    )


def image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    settings = {"max_sequence_length": 12} if isinstance(pipeline, diffusers.FluxPipeline) else {}
    generator = torch.Generator().manual_seed(0)
    result = pipeline(
        "a cat", height=16, width=16, num_inference_steps=2, generator=generator, output_type="pt", **settings
    )
    assert result.images.std() > 0.01
    return result.images


def models(pipeline):
    return {name: each for name, each in pipeline.components.items() if isinstance(each, torch.nn.Module)}


def assert_same_model(model, reference):
    assert (type(model), model.training) == (type(reference), reference.training)
    ours, theirs = ({**dict(each.named_parameters()), **dict(each.named_buffers())} for each in (model, reference))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert all((type(ours[n]), ours[n].requires_grad) == (type(each), each.requires_grad) for n, each in theirs.items())


def assert_same_pipeline(pipeline, reference):
    assert type(pipeline) is type(reference)
    assert {**pipeline.config, "_name_or_path": ""} == {**reference.config, "_name_or_path": ""}
    assert pipeline.scheduler.config == reference.scheduler.config
    for name, model in models(reference).items():
        assert_same_model(getattr(pipeline, name), model)


def kohya(layers, alphas=(1.5,)):
    """A random LoRA. `layers` maps each of kohya's names to the shape of a weight."""
    tensors = {}
    for number, (name, (outputs, *inputs)) in enumerate(layers.items()):
        rank = 2 + number % 2
        tensors[f"{name}.lora_down.weight"] = torch.randn(rank, *inputs) / 4
        tensors[f"{name}.lora_up.weight"] = torch.randn(outputs, rank, *[1] * (len(inputs) - 1)) / 4
        tensors[f"{name}.alpha"] = torch.tensor(alphas[number % len(alphas)])
    return tensors


def kohya_layers(model, prefix, pattern, rename=str):
    """The names and shapes of the model's weights that match, for `kohya`."""
    weights = {
        name: each.shape for name, each in model.state_dict().items() if re.search(rf"({pattern})\.weight", name)
    }
    return {prefix + rename(name).removesuffix(".weight").replace(".", "_"): shape for name, shape in weights.items()}


def _replaced(name, pairs):
    for pattern, replacement in pairs:
        name = re.sub(pattern, replacement, name)
    return name


def original_unet_name(name):
    """The name in the original layout, for `unet()`."""
    inner = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
    inner |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
    return _replaced(
        name,
        [
            (r"(resnets\.\d\.)(\w+)", lambda m: m[1] + inner[m[2]]),
            (r"down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.2.0.op"),
            (r"up_blocks\.0\.upsamplers\.0", "output_blocks.1.2"),
            (r"down_blocks\.(\d)\.(\w+)\.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] != 'resnets')}"),
            (
                r"up_blocks\.(\d)\.(\w+)\.(\d)",
                lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}",
            ),
            (r"mid_block\.(\w+)\.(\d)", lambda m: f"middle_block.{2 * int(m[2]) if m[1] == 'resnets' else 1}"),
            (r"time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
            ("^conv_in", "input_blocks.0.0"),
            ("^conv_norm_out", "out.0"),
            ("^conv_out", "out.2"),
        ],
    )


def original_vae(model):
    attention = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
    pairs = [
        (r"mid_block\.attentions\.0\.(.+)\.", lambda m: f"mid.attn_1.{attention[m[1]]}."),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"up_blocks\.(\d)", lambda m: f"up.{1 - int(m[1])}"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        (r"samplers\.0", "sample"),
        ("conv_norm_out", "norm_out"),
    ]
    state = model.state_dict()
    return {_replaced(name, pairs): each[..., None, None] if each.ndim == 2 else each for name, each in state.items()}


def single_file(pipeline):
    """The state dict of `stable_diffusion()` in the original layout."""
    text = {name.removeprefix("text_model."): each for name, each in pipeline.text_encoder.state_dict().items()}
    return {
        **{f"model.diffusion_model.{original_unet_name(n)}": each for n, each in pipeline.unet.state_dict().items()},
        **{f"first_stage_model.{name}": each for name, each in original_vae(pipeline.vae).items()},
        **{f"cond_stage_model.transformer.text_model.{name}": each for name, each in text.items()},
    }
