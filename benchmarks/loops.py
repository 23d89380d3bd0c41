"""Loops that ask for one tensor at a time, from the shaped S3 endpoint."""

from functools import partial

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race
from benchmarks.loading import with_runai
from benchmarks.remote import shaped, url
from benchmarks.small import get_each, index_each


def run(turns: int) -> None:
    for extension in ("pt", "safetensors"):
        inputs.warm(inputs.path("dense", extension))
    safetensors = url("dense", "safetensors")
    entrants = [
        Entrant("lazyckpt, `get_tensor`", partial(get_each, lazyckpt.safe_open, safetensors)),
        Entrant("lazyckpt, `ck[name].torch()`, `.pt`", partial(index_each, url("dense", "pt"))),
        Entrant("Run:ai, safetensors", partial(with_runai, safetensors), "runai_model_streamer_s3"),
    ]
    with shaped():
        race("A loop over Dense from S3, shaped", entrants, inputs.is_dense, turns, inputs.DENSE_ROOM)
