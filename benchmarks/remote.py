"""Reading from S3: a shaped endpoint that stands for a distant store, and MinIO over TLS."""

import contextlib
import multiprocessing
import os
import random
import shutil
import statistics
import tempfile
import time
import zipfile
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import torch

import lazyckpt
from benchmarks import bare, inputs
from benchmarks.harness import Entrant, peak_memory, race
from benchmarks.loading import load_digest, with_lazyckpt, with_runai
from lazyckpt._storage.state import Stats
from tests.endpoint import Endpoint, Exchange
from tests.servers import aws_environment, running_s3, write_certificates

LATENCY, RATE = 0.030, 80e6  # seconds before each reply, and bytes a second for each connection
BUCKET = "models"
ROWS = [31999, 17, 4096, 12000, 20011, 8191, 27000, 15999]


def url(model: str, extension: str) -> str:
    return f"s3://{BUCKET}/{model}.{extension}"


def aimed_at(endpoint: str, **more: str) -> contextlib.AbstractContextManager:
    kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    runai = {"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}
    return mock.patch.dict(os.environ, kept | aws_environment(endpoint) | runai | more, clear=True)


def serve_shaped(root: str, pipe: Connection, latency: float, rate: float | None, exchange: type[Exchange]) -> None:
    """Sends its address, and then its totals whenever it is asked."""
    with Endpoint(root, latency, rate) as server, contextlib.suppress(EOFError):
        server.RequestHandlerClass = exchange
        pipe.send(server.url)
        while pipe.recv():
            pipe.send(server.totals)


@contextlib.contextmanager
def shaped(
    latency: float = LATENCY, rate: float | None = RATE, exchange: type[Exchange] = Exchange
) -> Iterator[Connection]:
    """In a process of its own, so that it does not share our interpreter lock."""
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as root:
        Path(root, BUCKET).symlink_to(inputs.FOLDER.resolve())
        arguments = (root, theirs, latency, rate, exchange)
        process = multiprocessing.get_context("spawn").Process(target=serve_shaped, args=arguments, daemon=True)
        process.start()
        theirs.close()  # so that a server which dies is noticed
        try:
            with aimed_at(ours.recv()):
                yield ours
        finally:
            process.kill()
            process.join()


@contextlib.contextmanager
def minio() -> Iterator[Entrant]:
    """Gives the limit of the machine as an entrant."""
    import s3fs

    with tempfile.TemporaryDirectory(dir=inputs.FOLDER) as folder:
        (certs := Path(folder, "certs")).mkdir()
        bundle = write_certificates(certs)
        with running_s3(folder, certs) as endpoint, aimed_at(endpoint, AWS_CA_BUNDLE=bundle):
            fs = s3fs.S3FileSystem(skip_instance_cache=True)
            fs.mkdir(BUCKET)
            for extension in ("pt", "safetensors"):
                fs.put_file(str(inputs.path("dense", extension)), url("dense", extension))
            os.sync()
            signed, size = fs.sign(url("dense", "safetensors"), 3600), fs.size(url("dense", "safetensors"))
            yield Entrant("bare sockets", partial(bare.download, signed, size, bundle))


def race_dense(where: str, turns: int, *limits: Entrant) -> None:
    entrants = [
        Entrant("lazyckpt, `.pt`", partial(with_lazyckpt, url("dense", "pt"))),
        Entrant("Run:ai, safetensors", partial(with_runai, url("dense", "safetensors")), "runai_model_streamer_s3"),
        *limits,
    ]
    race(f"Load Dense from {where}", entrants, inputs.is_dense, turns, inputs.DENSE_ROOM)


def economy(server: Connection) -> None:
    def totals() -> tuple[int, int]:
        server.send(True)
        return server.recv()

    def row(work: str, checkpoint: lazyckpt.Checkpoint, earlier: Stats | None, note: str = "") -> None:
        nonlocal before
        now = totals()
        requests, nbytes, before = now[0] - before[0], now[1] - before[1], now
        stats, earlier = checkpoint.stats, earlier or Stats()
        if (stats.requests - earlier.requests, stats.bytes_read - earlier.bytes_read) != (requests, nbytes):
            raise SystemExit(f"{work}: stats disagrees with the server")
        print(f"| {work} | {requests:,} | {nbytes:,} | {note} |", flush=True)

    def check(work: str, got: dict, expected: int) -> None:
        if inputs.digest(got.items()) != expected:
            raise SystemExit(f"{work} gave a wrong result")

    print("\n### Requests and bytes at the server\n\n| Work | Requests | Bytes | For scale |\n|---|--:|--:|---|")
    before = totals()
    with lazyckpt.open(url("many", "safetensors")) as many:
        row("Open and list Many as safetensors", many, None, f"{len([t.shape for t in many.values()]):,} tensors")
    with lazyckpt.open(url("many", "pt")) as many, zipfile.ZipFile(path := inputs.path("many", "pt")) as archive:
        index = archive.infolist()[0].file_size + path.stat().st_size - archive.start_dir
        row("Open and list Many as `.pt`", many, None, f"its pickle and zip directory take {index:,}")
        earlier = many.stats
        check("loading Many", many.load("torch"), inputs.expected_digest("many"))
        row("Then load all of it", many, earlier, f"the tensors take {many.nbytes:,}")
    reference = torch.load(inputs.path("dense", "pt"), mmap=True)
    with lazyckpt.open(url("dense", "pt")) as dense:
        row("Open Dense as `.pt`", dense, None, f"{len(dense)} tensors")
        earlier, part = dense.stats, dense.select("model.layers.{8..11}.*")
        check("loading layers", part.load("torch"), inputs.digest((name, reference[name]) for name in part))
        row("Then 4 of its 22 layers", dense, earlier, f"the layers take {part.nbytes:,}")
        earlier, name = dense.stats, "model.embed_tokens.weight"
        check("picking rows", {name: dense[name][ROWS].torch()}, inputs.digest([(name, reference[name][ROWS])]))
        row("Then 8 rows of its embedding", dense, earlier, f"the rows take {dense[name][ROWS].nbytes:,}")
    peak, found = peak_memory(load_digest, url("dense", "pt"))
    if found != inputs.expected_digest("dense"):
        raise SystemExit("loading Dense gave a wrong result")
    print(
        f"\nPeak memory of a full load: {peak / 1e6:,.0f} MB, for tensors of {dense.nbytes / 1e6:,.0f} MB.", flush=True
    )


def cached_rows() -> None:
    """On an endpoint with no delay, where a miss is as cheap as it can be."""
    name = "model.embed_tokens.weight"
    reference = torch.load(inputs.path("dense", "pt"), mmap=True)[name]
    rows = random.Random(0).sample(range(len(reference)), 4200)

    def row(work: str, indices: list) -> None:
        times, before = [], dense.stats.requests
        for index in indices:
            start = time.perf_counter()
            got = dense[name][index].torch()
            times.append(time.perf_counter() - start)
            if not torch.equal(got, reference[index]):
                raise SystemExit(f"{work} gave a wrong result")
        print(f"| {work} | {statistics.median(times) * 1000:,.2f} ms | {dense.stats.requests - before:,} |", flush=True)

    print("\n### Rows of an embedding through the cache\n\n| Work | Median | Requests |\n|---|--:|--:|")
    with shaped(0, None), tempfile.TemporaryDirectory() as cache:
        with lazyckpt.open(url("dense", "pt")) as dense:
            row("200 rows with no cache", rows[:200])
        with lazyckpt.open(url("dense", "pt"), cache=cache) as dense:
            row("4,000 misses", rows[:4000])
            row("Then 200 hits", rows[:4000:20])
            row("Then 200 more misses", rows[4000:])
            row("Then the whole tensor", [slice(None)])
            row("Then 200 hits within it", rows[:4000:20])


def run(turns: int) -> None:
    for model in inputs.SHAPES:
        inputs.expected_digest(model)  # which writes the files
    for extension in ("pt", "safetensors"):
        inputs.warm(inputs.path("dense", extension))
    with shaped() as server:
        economy(server)
        race_dense("S3, shaped", turns)
    cached_rows()
    if not shutil.which("minio"):
        print("\nThe race on MinIO is skipped: minio is not installed.")
        return
    with minio() as limit:
        race_dense("MinIO over TLS", turns, limit)
