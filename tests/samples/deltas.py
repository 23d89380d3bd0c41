"""Small valid deltas of each kind, from the base that the hostile tests apply them to."""

import torch

from tests.hostile.exercise import BASE
from tests.weights.deltas import slime_files, sparse_file, stepped


def delta_samples():
    old = {name: torch.from_numpy(array) for name, array in BASE.items()}
    new = stepped(old, 0)
    return {
        "delta xor": slime_files(old, new, 1),
        "delta overwrite": slime_files(old, new, 1, "overwrite", "xxh3-128"),
        "delta sparse": sparse_file(old, new),
    }
