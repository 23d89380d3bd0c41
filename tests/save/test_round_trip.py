"""Every writer and every dtype. Each format's own tests hold it against that format's reader."""

import os
import random

import numpy as np
import pytest

import lazyckpt
from lazyckpt._formats.registry import OUTPUT_FORMATS
from tests.reference import NUMERIC, PACKED, PLAIN, assert_same, random_tensor

NOT_IN_MEGA = {"complex64", "complex128", "float8_e4m3fnuz", "float8_e5m2fnuz"}
HELD = {
    "safetensors": {*NUMERIC, "float4_e2m1fn_x2"} - {"complex128"},
    "torch-zip": {*NUMERIC, *PACKED},
    "npz": set(PLAIN),
    "npy": set(PLAIN),
    "metatensor": set(PLAIN),
    "zarr": set(NUMERIC),
    "mega": {*NUMERIC, "float4_e2m1fn_x2"} - NOT_IN_MEGA,
    "torsh-json": {"float32"},
    "torsh-binary": {"float32"},
    "torsh-safetensors": {"float32"},
}


def labels(count):
    return np.arange(count, dtype=np.int32).view([("n", np.int32)])


def case(format, dtype, rng):
    """An object that the format can hold, and its tensors by the names that they will have."""
    least = 1 if dtype == "float4_e2m1fn_x2" else 0
    shapes = [[rng.choice([0, 1, 2, 3, 7, 33]) for _ in range(rng.randint(least, 3))] for _ in range(3)]
    tensors = [random_tensor((5, 9), dtype).T, *(random_tensor(shape, dtype) for shape in shapes)]
    if format == "torsh-json" and dtype == "float32":
        tensors = [tensor.nan_to_num() for tensor in tensors]
    if format == "npy":
        return tensors[0], {"": tensors[0]}
    if format == "metatensor":
        return {"values": tensors[0], "samples": labels(9), "properties": labels(5)}, {"values": tensors[0]}
    named = {f"layer.{n}": tensor for n, tensor in enumerate(tensors)}
    return named, named


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("format", [row.name for row in OUTPUT_FORMATS])
def test_a_dtype_comes_back_bit_for_bit_or_is_refused_with_nothing_written(tmp_path, saved, format):
    rng = random.Random(format)
    for dtype in NUMERIC + PACKED:
        obj, expected = case(format, dtype, rng)
        if rng.random() < 0.5 and format != "metatensor":
            obj = lazyckpt.open(saved(obj)).tree
        folder = tmp_path / dtype
        if dtype not in HELD[format]:
            with pytest.raises(TypeError, match=dtype):
                lazyckpt.save(obj, folder / "out", format=format)
            assert not os.path.exists(folder)
            continue
        (path,) = lazyckpt.save(obj, folder / "out", format=format)
        loaded = lazyckpt.open(path)
        for name, tensor in expected.items():
            assert_same(loaded[name].torch(), tensor)
