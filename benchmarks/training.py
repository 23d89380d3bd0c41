"""How long `save_async` keeps training waiting, beside a plain copy of the tensors."""

import shutil
from concurrent.futures import Future
from itertools import islice

import torch
from safetensors import safe_open

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race

WORK = inputs.FOLDER / "training"


def run(turns: int, count: int | None = None) -> None:
    """`count` keeps only the first tensors, for a quick look."""
    with lazyckpt.open(inputs.path("dense", "safetensors")) as checkpoint:
        state = lazyckpt.materialize(dict(islice(checkpoint.items(), count)), "torch")
    expected, out = inputs.digest(state.items()), WORK / "out.safetensors"

    def is_right(result: Future[list[str]] | dict[str, torch.Tensor]) -> bool:
        if not isinstance(result, Future):
            return inputs.digest(result.items()) == expected
        with safe_open(*result.result(), "pt") as file:  # which waits for the save, so that it slows no other turn
            found = inputs.digest((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
        out.unlink()
        return found == expected

    entrants = [
        Entrant("`lazyckpt.save_async`, until it returns", lambda: lazyckpt.save_async(state, out)),
        Entrant("`clone` of each tensor", lambda: {name: tensor.clone() for name, tensor in state.items()}),
    ]
    WORK.mkdir(parents=True, exist_ok=True)
    try:
        race("Take a snapshot of Dense", entrants, is_right, turns, room=sum(each.nbytes for each in state.values()))
    finally:
        shutil.rmtree(WORK)
