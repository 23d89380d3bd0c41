"""A diffusers pipeline's folder as one checkpoint."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import lazyckpt
from tests.reference import assert_all_same

ENCODER = {f"layers.{n}.weight": torch.full((2,), float(n)) for n in range(3)}


def write_pipeline(folder, value=1.0):
    parts = {"unet": ["diffusers", "U"], "text_encoder": ["transformers", "T"], "scheduler": ["diffusers", "S"]}
    for name in parts:
        (folder / name).mkdir(parents=True)
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "P", "safety_checker": [None, None], **parts}))
    (folder / "scheduler/scheduler_config.json").write_text("{}")
    (folder / "unet/config.json").write_text('{"_class_name": "U"}')
    (folder / "text_encoder/config.json").write_text('{"num_hidden_layers": 3}')
    torch.save({"conv.weight": torch.full((64,), value)}, folder / "unet/diffusion_pytorch_model.bin")
    lazyckpt.save(ENCODER, folder / "text_encoder", max_shard_size=16)
    return folder


def test_each_component_is_under_its_name_with_its_own_config(tmp_path, s3):
    for source in (write_pipeline(tmp_path / "a"), s3.put(tmp_path / "a")):
        pipeline = lazyckpt.open(source)
        assert (pipeline.format, pipeline.config) == ("pipeline", None)
        assert list(pipeline) == ["unet.conv.weight", *(f"text_encoder.{name}" for name in ENCODER)]
        encoder = pickle.loads(pickle.dumps(pipeline)).under("text_encoder")
        assert_all_same(encoder.load("torch"), ENCODER)
        assert (encoder.config, pipeline.under("unet").format) == ({"num_hidden_layers": 3}, "torch-zip")
    with pytest.raises(lazyckpt.FormatError, match="diffusion_pytorch_model.bin"):
        lazyckpt.open(tmp_path / "a", format="safetensors")


def test_diff_and_verify_take_it(tmp_path):
    a, b = write_pipeline(tmp_path / "a"), write_pipeline(tmp_path / "b", 1.5)
    assert list(lazyckpt.diff(a, b).changed) == ["unet.conv.weight"]
    assert lazyckpt.verify(b)
    weights = b / "unet/diffusion_pytorch_model.bin"
    weights.write_bytes(weights.read_bytes().replace(b"\0\0\xc0\x3f", bytes(4), 1))
    assert list(lazyckpt.verify(b).damaged) == ["unet.conv.weight"]
    weights.unlink()
    shutil.rmtree(b / "scheduler")
    assert [problem.split(":")[0] for problem in lazyckpt.verify(b).problems] == [
        "the component unet",
        "the component scheduler",
    ]


def test_a_view_converts_to_a_whole_pipeline(tmp_path):
    a, b = write_pipeline(tmp_path / "a"), write_pipeline(tmp_path / "b", 2.0)
    save_file({"conv.weight": torch.ones(64).half()}, b / "unet/diffusion_pytorch_model.fp16.safetensors")
    soup = lazyckpt.average(lazyckpt.open(each).select(exclude="text_encoder.layers.2.*") for each in (a, b))
    result = lazyckpt.convert(soup, out := tmp_path / "out")
    assert list(result.left_out) == ["unet/diffusion_pytorch_model.fp16.safetensors"]
    assert load_file(out / "unet/diffusion_pytorch_model.safetensors")["conv.weight"][0] == 1.5
    assert lazyckpt.open(out / "text_encoder").config == {"num_hidden_layers": 2}
    assert lazyckpt.verify(out) and not lazyckpt.diff(out, soup)
    with pytest.raises(ValueError, match="no tensor of the pipeline's component unet"):
        lazyckpt.convert(soup.select("text_encoder.*"), tmp_path / "part")
    lazyckpt.convert(soup.under("unet"), tmp_path / "unet")
    assert {file.name for file in (tmp_path / "unet").iterdir()} == {
        "config.json",
        "diffusion_pytorch_model.safetensors",
    }
