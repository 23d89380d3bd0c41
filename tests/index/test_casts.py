import numpy as np
import pytest
import torch

import lazyckpt
from tests.reference import FLOAT8, as_numpy, random_tensor

FLOATS = ["float64", "float32", "float16", "bfloat16", *FLOAT8]
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def cast_as_torch_2_13(values, target):
    """With the installed torch. The manual lists the three casts in which its releases differ."""
    if RELEASE < (2, 13) and target == "float8_e4m3fn":
        values = values.float().clamp(-448, 448)
    elif RELEASE > (2, 13) and target == "float16":
        values = values.float()
    elif RELEASE > (2, 13) and target == "float8_e8m0fnu":
        values = values.float()
        values = values.masked_fill((values.abs() > 2.0**-127) & (values.abs() < 2.0**-126), 2.0**-126)
    return values.to(getattr(torch, target))


def samples(dtype):
    """Every bit pattern of the narrow types; random bits and values near ties for the wide ones."""
    kind = getattr(torch, dtype)
    if kind.itemsize <= 2:
        patterns = torch.arange(256**kind.itemsize)
        return patterns.to(torch.uint8 if kind.itemsize == 1 else torch.int16).view(kind)
    ties = samples("float16").to(kind) * (1 + 2**-11)
    return torch.cat([random_tensor((50_000,), dtype), ties, ties * (1 + 2**-30), samples("bfloat16").to(kind)])


@pytest.mark.parametrize("source", FLOATS)
def test_float_casts_give_torchs_values(saved, source):
    values = samples(source)
    checkpoint = lazyckpt.open(saved({"w": values}))
    for target in FLOATS:
        expected = as_numpy(cast_as_torch_2_13(values, target))
        got = checkpoint.load(dtype=lambda name, tensor, target=target: target)["w"]
        with np.errstate(all="ignore"):
            nan = np.isnan(expected)
            assert np.isnan(got[nan]).all(), target
        assert got[~nan].tobytes() == expected[~nan].tobytes(), target


def test_casts_that_would_lose_the_meaning_are_refused(saved):
    checkpoint = lazyckpt.open(saved({"z": torch.ones(1, dtype=torch.complex64), "p": random_tensor((2,), "bits8")}))
    with pytest.raises(TypeError, match="'z'.*imaginary"):
        checkpoint["z"].torch(dtype="float32")
    with pytest.raises(TypeError, match="'p'.*bits8"):
        checkpoint["p"].torch(dtype="float32")
