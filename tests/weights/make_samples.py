"""Writes `samples/` with the quantizers that are too heavy to be installed for the tests.

    pip install --no-deps --target writers auto-gptq==0.7.1 autoawq==0.2.9 bitsandbytes==0.51.0 mlx mlx-cpu
    pip install --no-deps --target writers comfy-kitchen==0.2.44
    PYTHONPATH=writers python tests/weights/make_samples.py

Each file holds one quantized layer. Its metadata has the config, and the type, shape and SHA-256 of the weight that
the quantizer's own code gives back.
"""

import hashlib
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "samples"
OUTPUTS, INPUTS, GROUP = 32, 64, 32


def write(name, tensors, config, weight):
    digest = hashlib.sha256(weight.detach().contiguous().view(torch.uint8).numpy()).hexdigest()
    expected = {"dtype": str(weight.dtype), "shape": list(weight.shape), "sha256": digest}
    metadata = {"config": json.dumps(config), "expected": json.dumps(expected)}
    tensors = {f"layer.{key}": tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, FOLDER / f"{name}.safetensors", metadata)


def submodule(name):
    """Imported without running its parent packages, which need an old transformers."""
    top, *rest = name.split(".")
    if top not in sys.modules:
        sys.modules[top] = importlib.util.module_from_spec(importlib.util.find_spec(top))
    for depth in range(1, len(rest)):
        parent = ".".join([top, *rest[:depth]])
        sys.modules.setdefault(parent, importlib.util.module_from_spec(importlib.util.find_spec(parent)))
    return importlib.import_module(name)


def linear_with_ranges(bits, groups):
    """A layer, and the scales and zero points of shape (outputs, groups) that span each group's values."""
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).half()
    values = torch.stack([linear.weight.data[:, groups == group].float() for group in groups.unique()], 1)
    scales = ((values.amax(2) - values.amin(2)) / (2**bits - 2)).half()
    return linear, scales, (-values.amin(2) / scales).ceil().clamp(1, 2**bits - 1)


def gptq(bits, desc_act):
    groups = (torch.randperm(INPUTS) if desc_act else torch.arange(INPUTS)).int() // GROUP
    linear, scales, zeros = linear_with_ranges(bits, groups)
    layer = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, GROUP, INPUTS, OUTPUTS, False)
    layer.pack(linear, scales, zeros, groups)
    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": desc_act, "sym": False}
    weight = layer(torch.eye(INPUTS).half()).T
    write(f"gptq-{bits}{'-act-order' * desc_act}", layer.state_dict(), config, weight)


def awq():
    linear, scales, zeros = linear_with_ranges(4, torch.arange(INPUTS) // GROUP)
    gemm = submodule("awq.modules.linear.gemm")
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}
    write(
        "awq", layer.state_dict(), config, gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP).T
    )


def bitsandbytes(name, shape, **options):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(torch.randn(shape).bfloat16(), blocksize=64, **options)
    tensors = {"weight": codes, **{f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}}
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": options["quant_type"]}
    write(f"bitsandbytes-{name}", tensors, config, dequantize_4bit(codes, state))


def mlx(name, shape, **config):
    import mlx.core as mx

    parts = mx.quantize(mx.array(torch.randn(shape).numpy()), **config)
    tensors = {key: torch.from_numpy(np.array(part)) for key, part in zip(("weight", "scales", "biases"), parts)}
    weight = mx.dequantize(*parts, **config).astype(mx.float32)
    write(f"mlx-{name}", tensors, config, torch.from_numpy(np.array(weight)))


def comfy(name, layout, shape, mark, **options):
    """A rotation's sums depend on their order, so that sample has whole numbers, whose sums are exact."""
    layout = getattr(importlib.import_module("comfy_kitchen.tensor"), layout)
    codes, params = layout.quantize(torch.randn(shape) * torch.rand(shape[0], 1), **options)
    if options.get("convrot"):
        params.scale.copy_(params.scale.log2().round().exp2())
    tensors = {f"weight{end}": part for end, part in layout.state_dict_tensors(codes, params).items()}
    tensors["comfy_quant"] = torch.tensor(list(json.dumps(mark).encode()), dtype=torch.uint8)
    write(f"comfy-{name}", tensors, None, layout.dequantize(codes, params)[: shape[0], : shape[1]])


def comfy_samples():
    torch.manual_seed(0)
    rotated = {"convrot": True, "convrot_groupsize": 64}
    comfy("fp8", "TensorCoreFP8Layout", (6, 32), {"format": "float8_e4m3fn"})
    comfy("nvfp4", "TensorCoreNVFP4Layout", (140, 80), {"format": "nvfp4", "orig_shape": [140, 80]})
    comfy("mxfp8", "TensorCoreMXFP8Layout", (64, 160), {"format": "mxfp8"})
    comfy("int8", "TensorWiseINT8Layout", (6, 32), {"format": "int8_tensorwise"})
    mark = {"format": "int8_tensorwise", **rotated}
    comfy("int8-rotated", "TensorWiseINT8Layout", (6, 192), mark, per_channel=True, **rotated)


if __name__ == "__main__":
    torch.manual_seed(0)
    for bits, desc_act in [(2, False), (3, True), (4, False), (4, True), (8, False)]:
        gptq(bits, desc_act)
    awq()
    bitsandbytes("nf4", (6, 128), quant_type="nf4")
    bitsandbytes("fp4-odd", (7, 31), quant_type="fp4")
    bitsandbytes("nf4-double", (12, 128), quant_type="nf4", compress_statistics=True)
    bitsandbytes("nf4-in-bfloat16", (6, 128), quant_type="nf4", quant_storage=torch.bfloat16)
    for bits in (3, 4, 5, 6):
        mlx(bits, (2, 4, 96), bits=bits, group_size=32)
    mlx("mxfp4", (6, 64), bits=4, group_size=32, mode="mxfp4")
    comfy_samples()
