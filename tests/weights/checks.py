"""What the tests of dequantizing and merging share."""

import json
import pickle
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import lazyckpt

SAMPLES = Path(__file__).parent / "samples"
SLICES = [np.s_[1:], np.s_[..., 5:], np.s_[..., 1::3], np.s_[::-1], np.s_[-1], np.s_[..., [3, 0, 3]], np.s_[1, ..., 2]]


def sample(name):
    checkpoint = lazyckpt.open(SAMPLES / f"{name}.safetensors")
    return checkpoint, json.loads(checkpoint.metadata["config"])


def model_folder(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_slices_agree(tensor, exactly=True):
    """Each slice, and a pickled copy, has the values that the whole has."""
    whole = tensor.numpy()
    pairs = [(tensor[key], whole[key]) for key in SLICES if tensor.ndim > 1 and tensor.shape[-1] > 5]
    for part, expected in [*pairs, (tensor.T, whole.T), (pickle.loads(pickle.dumps(tensor)), whole)]:
        got, expected = (torch.from_numpy(np.array(each, np.float64)) for each in (part.numpy(), expected))
        torch.testing.assert_close(
            got, expected, **({"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-5, "atol": 1e-6})
        )
