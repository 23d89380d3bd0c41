"""`dcp.load` of Dense on two ranks from the shaped endpoint. Each rank holds half of the rows, as under FSDP2."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import lazyckpt.torch
from benchmarks import inputs
from benchmarks.harness import Entrant, race
from benchmarks.remote import BUCKET, shaped, url

RANKS = 2


class Rank:
    """One rank's part of Dense, and the memory that it is loaded into."""

    def __init__(self) -> None:
        mesh, dense = init_device_mesh("cpu", (RANKS,)), load_file(inputs.path("dense", "safetensors"))
        self.parts = {name: tensor.chunk(RANKS)[dist.get_rank()].clone() for name, tensor in dense.items()}
        self.expected = inputs.digest(self.parts.items())
        self.state = {name: DTensor.from_local(part, mesh, [Shard(0)]) for name, part in self.parts.items()}

    def save(self, folder: Path) -> None:
        dcp.save(self.state, checkpoint_id=folder)

    def clear(self) -> None:
        for part in self.parts.values():
            part.zero_()

    def load(self, make_reader: Callable[[], dcp.StorageReader]) -> None:
        dcp.load(self.state, storage_reader=make_reader())

    def is_right(self) -> bool:
        return inputs.digest(self.parts.items()) == self.expected


def serve(rank: int, store: str, pipe: Connection) -> None:
    """Calls the methods that it is sent."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    me = Rank()
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = pipe.recv()
            pipe.send(method(me, *arguments))


@contextlib.contextmanager
def ranks(store: Path) -> Iterator[Callable[..., list]]:
    """Gives a function that calls a method of `Rank` on all of them."""

    def on_all(*call: object) -> list:
        for pipe in pipes:
            pipe.send(call)
        return [pipe.recv() for pipe in pipes]

    pipes = []
    with contextlib.ExitStack() as stack:
        for rank in range(RANKS):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("spawn").Process(target=serve, args=(rank, str(store), theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()  # so that a rank which dies is noticed
            pipes.append(ours)
        yield on_all


def connector_reader(folder: str) -> dcp.StorageReader:
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader

    return S3StorageReader("us-east-1", folder, S3ClientConfig(force_path_style=True))


def run(turns: int) -> None:
    inputs.warm(inputs.path("dense", "safetensors"))
    with tempfile.TemporaryDirectory(dir=inputs.FOLDER) as work, shaped(), ranks(Path(work, "store")) as on_all:

        def entrant(name: str, reader: Callable, source: str, needs: str | None = None) -> Entrant:
            return Entrant(
                name, partial(on_all, Rank.load, partial(reader, source)), needs, partial(on_all, Rank.clear)
            )

        on_all(Rank.save, Path(work, "dense"))
        folder = f"s3://{BUCKET}/{Path(work).name}/dense"
        connector_needs = "tenacity" if find_spec("s3torchconnector") else "s3torchconnector"  # for its extra, dcp
        whole_files = partial(FsspecReader, default_cache_type="all")  # its default reads ahead in vain at each seek
        entrants = [
            entrant("lazyckpt, from DCP", lazyckpt.torch.StorageReader, folder),
            entrant("lazyckpt, from safetensors", lazyckpt.torch.StorageReader, url("dense", "safetensors")),
            entrant("torch's `FsspecReader`, fetching whole files", whole_files, folder),
            entrant("s3torchconnector's `S3StorageReader`", connector_reader, folder, connector_needs),
        ]
        title = f"`dcp.load` of Dense on {RANKS} ranks from S3, shaped"
        race(title, entrants, lambda _: all(on_all(Rank.is_right)), turns)
