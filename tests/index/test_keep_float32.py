"""`save` and `convert` do not narrow the tensors that transformers keeps in float32."""

import json
import re

import numpy as np
import pytest
import torch

import lazyckpt

BIAS, ROUTER, EXPERT = (f"layers.0.mlp.{end}" for end in ("gate.e_score_correction_bias", "gate.weight", "up.weight"))


def model_folder(path, names, config):
    lazyckpt.save({name: np.full(2, 7.01, np.float32) for name in names}, path / "in/model.safetensors")
    (path / "in/config.json").write_text(json.dumps(config))
    return path / "in"


def still_float32(path):
    with lazyckpt.open(path) as checkpoint:
        return {name for name, tensor in checkpoint.items() if tensor.dtype == np.float32}


@pytest.mark.parametrize(
    ("config", "names", "dtype", "kept"),
    [
        ({"model_type": "deepseek_v3"}, [BIAS, ROUTER], "bfloat16", [BIAS, ROUTER]),
        ({"model_type": "vision", "text_config": {"model_type": "deepseek_v2"}}, [ROUTER], "float16", [ROUTER]),
        ({"model_type": "mixtral"}, [ROUTER, "norm.weight", "attention.wo.weight"], "float16", []),
        ({"model_type": "a_model_with_its_own_code"}, [BIAS], "bfloat16", [BIAS]),
        ({"model_type": "t5"}, ["DenseReluDense.wo.weight"], "float16", ["DenseReluDense.wo.weight"]),
        ({"model_type": "t5"}, ["DenseReluDense.wo.weight"], "bfloat16", []),
    ],
)
def test_the_config_says_what_stays(tmp_path, config, names, dtype, kept):
    source = model_folder(tmp_path, [*names, EXPERT], config)
    lazyckpt.convert(source, tmp_path / "folder", dtype=dtype)
    lazyckpt.convert(source, tmp_path / "file.pt", dtype=dtype)
    lazyckpt.save(lazyckpt.open(source), tmp_path / "saved.safetensors", dtype=dtype)
    for result in ("folder", "file.pt", "saved.safetensors"):
        assert still_float32(tmp_path / result) == set(kept), result


def test_without_a_config_only_unmistakable_names_stay(tmp_path):
    names = [BIAS, ROUTER, EXPERT, "layers.1.mlp.gate.weight", "attention.wo.weight", "DenseReluDense.wo.weight"]
    lazyckpt.save({name: torch.ones(2) for name in names}, tmp_path / "out.pt", dtype="float16")
    assert still_float32(tmp_path / "out.pt") == {BIAS, ROUTER, "DenseReluDense.wo.weight"}


def test_a_function_and_a_load_cast_them_and_so_does_a_wider_type(tmp_path):
    source = model_folder(tmp_path, [BIAS], {"model_type": "deepseek_v3"})
    assert lazyckpt.open(source).load("torch", dtype="bfloat16")[BIAS].dtype == torch.bfloat16
    for n, dtype in enumerate((lambda name, tensor: "bfloat16", "float64")):
        lazyckpt.convert(source, tmp_path / f"{n}.safetensors", dtype=dtype)
        assert not still_float32(tmp_path / f"{n}.safetensors")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_it_keeps_what_transformers_keeps(tmp_path):
    pytest.importorskip("transformers")
    from tests.index import float32_lists

    wrong, built = {}, 0
    for cls, config_class in float32_lists.architectures():
        try:
            model = float32_lists.build(cls, config_class)
        except (TypeError, ImportError):  # its default config is incomplete, or it needs another package
            model = None
        built += model is not None
        config = model.config.to_dict() if model else {"model_type": config_class.model_type}
        for dtype in (torch.bfloat16, torch.float16):
            expected = float32_lists.kept_by_name(model, dtype) if model else float32_lists.listed(cls, dtype)
            if not expected:
                continue
            source = model_folder(tmp_path, expected, json.loads(json.dumps(config, default=str)))
            lazyckpt.save(lazyckpt.open(source), tmp_path / "out.safetensors", dtype=dtype)
            kept = still_float32(tmp_path / "out.safetensors")
            expected |= {name: True for name in expected if name.endswith("e_score_correction_bias")}  # in any model
            if differing := {re.sub(r"\d+", "N", name) for name in expected if expected[name] != (name in kept)}:
                wrong[config["model_type"], dtype] = sorted(differing)[:5]
    assert not wrong
    assert built > 50
