"""Work that comes in many small pieces, from the page cache: Many, and rows of Dense's embedding."""

from functools import partial

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import lazyckpt
import lazyckpt.torch
from benchmarks import inputs
from benchmarks.harness import Entrant, race
from benchmarks.loading import cloned, with_lazyckpt, with_runai, with_ztensor

MANY_ROOM = 512 << 20
EMBEDDING = "model.embed_tokens.weight"
BATCHES, BATCH_ROWS = 100, 512
SINGLE_ROWS = 10_000


def is_many(tensors: dict) -> bool:
    return inputs.digest(tensors.items()) == inputs.expected_digest("many")


def get_each(opener, path: str, clone: bool = False, **options) -> dict:
    with opener(path, "pt", **options) as file:
        if clone:
            return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def index_each(path: str) -> dict:
    with lazyckpt.open(path) as checkpoint:
        return {name: checkpoint[name].torch() for name in checkpoint}


def race_many(turns: int) -> None:
    pt, safetensors = (inputs.path("many", extension) for extension in ("pt", "safetensors"))
    for path in (pt, safetensors):
        inputs.warm(path)
    pt, safetensors = str(pt), str(safetensors)
    entrants = [
        Entrant("lazyckpt, safetensors", partial(with_lazyckpt, safetensors)),
        Entrant("lazyckpt, `.pt`", partial(with_lazyckpt, pt)),
        Entrant("`lazyckpt.torch.load_file`", partial(lazyckpt.torch.load_file, safetensors)),
        Entrant('safetensors, `backend="pread"`', partial(load_file, safetensors, backend="pread")),
        Entrant("safetensors, mapped and cloned", lambda: cloned(load_file(safetensors))),
        Entrant("ztensor, cloned", partial(with_ztensor, safetensors), "ztensor"),
        Entrant("ztensor, `.pt`, cloned", partial(with_ztensor, pt), "ztensor"),
        Entrant("Run:ai", partial(with_runai, safetensors), "runai_model_streamer"),
    ]
    race("Load Many, warm", entrants, is_many, turns, MANY_ROOM)
    entrants = [
        Entrant("lazyckpt, `get_tensor`", partial(get_each, lazyckpt.safe_open, safetensors)),
        Entrant("lazyckpt, `ck[name].torch()`", partial(index_each, safetensors)),
        Entrant('safetensors, `backend="pread"`', partial(get_each, safe_open, safetensors, backend="pread")),
        Entrant("safetensors, mapped and cloned", partial(get_each, safe_open, safetensors, clone=True)),
    ]
    race("A loop over Many, warm", entrants, is_many, turns, MANY_ROOM)


def race_rows(turns: int) -> None:
    """Each reader is open before the clock starts, and drops each result as a training loop would."""
    path = inputs.path("dense", "safetensors")
    inputs.warm(path)
    mapped = load_file(path)[EMBEDDING]
    lazy = lazyckpt.open(path)[EMBEDDING]
    file = safe_open(path, "pt")
    sliced = file.get_slice(EMBEDDING)
    generator = np.random.default_rng(0)

    def race_reads(title: str, readers: dict, keys: list) -> None:
        for name, read in readers.items():  # every byte, off the clock
            if not all(torch.equal(read(key), mapped[key]) for key in keys):
                raise SystemExit(f"{title}: {name} gave a wrong result")
        entrants = [Entrant(name, partial(last_of, read, keys)) for name, read in readers.items()]
        race(title, entrants, lambda last: torch.equal(last, mapped[keys[-1]]), turns, MANY_ROOM)

    batches = [torch.from_numpy(generator.integers(len(mapped), size=BATCH_ROWS)) for _ in range(BATCHES)]
    readers = {
        "lazyckpt": lambda rows: lazy[rows].torch(),
        "a mapped torch tensor, indexed": mapped.__getitem__,
        "a mapped torch tensor, `index_select`": partial(mapped.index_select, 0),
    }
    race_reads(f"{BATCHES} batches of {BATCH_ROWS} random rows, warm", readers, batches)
    rows = generator.integers(len(mapped), size=SINGLE_ROWS).tolist()
    readers = {
        "lazyckpt": lambda row: lazy[row].torch(),
        "safetensors `get_slice`, cloned": lambda row: sliced[row].clone(),
    }
    race_reads(f"{SINGLE_ROWS:,} single rows, warm", readers, rows)


def last_of(read, keys: list) -> torch.Tensor:
    for key in keys:
        result = read(key)
    return result


def run(turns: int) -> None:
    race_many(turns)
    race_rows(turns)
