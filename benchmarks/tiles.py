"""Tensors in pieces: distributed checkpoints on S3, a long list of pieces, and a save that transposes."""

import os
import pickle
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import filesystem, metadata

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race
from benchmarks.remote import BUCKET, shaped
from tests.formats.test_torch_dcp import grid, save_in_pieces

ROOM = 3 << 29


def _same(found: dict, expected: dict) -> bool:
    return found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in expected)


def converting(turns: int, folder: Path) -> None:
    tensors = {f"layers.{n}.weight": torch.rand(2048, 1024) for n in range(48)}
    save_in_pieces(folder / "dcp", tensors, grid(range(0, 2049, 256), [0, 1024]))
    save_file(tensors, folder / "whole.safetensors")

    def convert(name: str) -> Path:
        (out := folder / "out.safetensors").unlink(missing_ok=True)
        lazyckpt.convert(f"s3://{BUCKET}/{folder.name}/{name}", out)
        return out

    entrants = [
        Entrant("lazyckpt, from 8 ranks", lambda: convert("dcp")),
        Entrant("lazyckpt, from safetensors", lambda: convert("whole.safetensors")),
    ]
    with shaped():
        race("Converting 403 MB from shaped S3", entrants, lambda out: _same(load_file(out), tensors), turns, ROOM)


def columns(turns: int, folder: Path) -> None:
    tensor, whole, cuts = torch.rand(4096, 4096), [0, 4096], range(0, 4097, 16)
    save_in_pieces(folder / "columns", {"w": tensor}, grid(whole, cuts))
    save_in_pieces(folder / "rows", {"w": tensor}, grid(cuts, whole))
    requests = {}

    def read(name: str) -> torch.Tensor:
        checkpoint = lazyckpt.open(f"s3://{BUCKET}/{folder.name}/{name}")
        before = checkpoint.stats.requests
        result = checkpoint["w"].torch()
        requests[name] = checkpoint.stats.requests - before
        return result

    entrants = [
        Entrant("lazyckpt, by columns", lambda: read("columns")),
        Entrant("lazyckpt, by rows", lambda: read("rows")),
    ]
    with shaped():
        race("64 MiB in 256 pieces from shaped S3", entrants, tensor.equal, turns, ROOM)
    print(f"\nRequests after opening: {requests['columns']} by columns, and {requests['rows']} by rows.")


def transposing(turns: int, folder: Path) -> None:
    tensor, out, fetched = torch.rand(16384, 8192), folder / "out.safetensors", []
    save_file({"w": tensor}, folder / "w.safetensors")

    def lazily() -> None:
        with lazyckpt.open(f"s3://{BUCKET}/{folder.name}/w.safetensors") as checkpoint:
            lazyckpt.save({"w": checkpoint["w"].T}, out)
            fetched.append(checkpoint.stats.bytes_read)

    def in_memory() -> None:
        with lazyckpt.open(f"s3://{BUCKET}/{folder.name}/w.safetensors") as checkpoint:
            save_file({"w": checkpoint["w"].torch().T.contiguous()}, out)
        with out.open("rb") as file:
            os.fsync(file.fileno())

    clear = partial(out.unlink, missing_ok=True)
    entrants = [
        Entrant("lazyckpt", lazily, before=clear),
        Entrant("reading it whole, then torch, `save_file`, sync", in_memory, before=clear),
    ]
    with shaped():
        title = "Saving 537 MB transposed, from shaped S3"
        race(title, entrants, lambda _: load_file(out)["w"].equal(tensor.T), turns, ROOM)
    print(f"\nlazyckpt fetched {max(fetched) / 1e6:,.0f} MB.")


def opening(turns: int, folder: Path, tensors: int = 1000, ranks: int = 256) -> None:
    shapes, entries, items = {}, {}, {}
    files, ends = [f"__{rank}_0.distcp" for rank in range(ranks)], [0] * ranks
    for n in range(tensors):
        name, rows, width = f"layers.{n}.weight", 8 * (1 + n % 7), 1024 * (1 + n % 4)
        shapes[name], chunks = (rows * ranks, width), []
        for rank in range(ranks):
            chunks.append(metadata.ChunkStorageMetadata(torch.Size([rows * rank, 0]), torch.Size([rows, width])))
            length = 4 * rows * width + 1577
            where = metadata.MetadataIndex(name, [rows * rank, 0], rank)
            items[where] = filesystem._StorageInfo(files[rank], ends[rank], length)
            ends[rank] += length
        properties = metadata.TensorProperties(torch.float32)
        entries[name] = metadata.TensorStorageMetadata(properties, torch.Size(shapes[name]), chunks)
    (path := folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(entries, storage_data=items)))
    del entries, items

    def with_pickle() -> dict:
        return {name: entry.size for name, entry in pickle.loads(path.read_bytes()).state_dict_metadata.items()}

    entrants = [
        Entrant("lazyckpt", lambda: {name: tensor.shape for name, tensor in lazyckpt.open(path).items()}),
        Entrant("pickle.load", with_pickle),
    ]
    race(f"Opening the metadata of {tensors * ranks:,} pieces", entrants, shapes.__eq__, turns)


def run(turns: int, races=(converting, columns, transposing, opening)) -> None:
    inputs.FOLDER.mkdir(parents=True, exist_ok=True)
    for each in races:
        with tempfile.TemporaryDirectory(dir=inputs.FOLDER) as folder, warnings.catch_warnings(action="ignore"):
            each(turns, Path(folder))
