"""Writing to S3, on the shaped endpoint: saving from memory, and converting from one bucket to another."""

import math
import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import s3fs
import safetensors.torch
import torch

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, peak_memory, race
from benchmarks.remote import BUCKET, shaped, url
from benchmarks.sink import DISCARDING, Sink

THREADS = 32
MAX_INDEX = 100_000  # bytes of Dense's file that are not its tensors, in either format
# Over plain HTTP botocore would also hash each part with SHA-256, which it does not over TLS.
UNSIGNED = {"s3": {"payload_signing_enabled": False}, "max_pool_connections": THREADS}
Upload = Callable[[str], object]  # writes Dense to a URL


def with_connector(tensors: dict, target: str) -> None:
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    config = S3ClientConfig(force_path_style=True)
    with S3Checkpoint("us-east-1", os.environ["AWS_ENDPOINT_URL"], config).writer(target) as writer:
        torch.save(tensors, writer)


def with_boto3(path: str, target: str) -> None:
    import boto3
    from boto3.s3.transfer import TransferConfig
    from botocore.config import Config

    transfer = TransferConfig(max_concurrency=THREADS, preferred_transfer_client="classic")
    client = boto3.client("s3", config=Config(**UNSIGNED))
    client.upload_file(path, *target.removeprefix("s3://").split("/", 1), Config=transfer)


def with_s3fs(path: str, target: str) -> None:
    fs = s3fs.S3FileSystem(config_kwargs=UNSIGNED)
    fs.put_file(path, target, chunksize=8 << 20, max_concurrency=THREADS)


def convert(target: str) -> None:
    lazyckpt.convert(url("dense", "pt"), target, overwrite=True)


def load_and_upload(target: str) -> None:
    with lazyckpt.open(url("dense", "pt")) as checkpoint, tempfile.TemporaryDirectory(dir=inputs.FOLDER) as folder:
        safetensors.torch.save_file(checkpoint.load("torch"), path := f"{folder}/dense.safetensors")
        with_boto3(path, target)


def check_contents(upload: Upload) -> None:
    """Upload once to the bucket that is a folder, where the result can be read without the endpoint's delays."""
    with tempfile.TemporaryDirectory(dir=inputs.FOLDER) as folder:
        upload(f"s3://{BUCKET}/{Path(folder).name}/dense.safetensors")
        if not inputs.is_dense(safetensors.torch.load_file(Path(folder, "dense.safetensors"))):
            raise SystemExit("lazyckpt uploaded wrong bytes")


def race_uploads(title: str, uploads: Mapping[str, tuple[Upload, str | None]], turns: int) -> None:
    """lazyckpt's bytes are first kept and read back. The timed turns discard theirs, and check how many came."""
    fs, target = s3fs.S3FileSystem(use_listings_cache=False), f"s3://{DISCARDING}/dense.safetensors"

    def has_arrived(_: object) -> bool:
        size = int(fs.cat_file(target))
        fs.rm_file(target)
        return 0 < size - 2 * sum(map(math.prod, inputs.dense_shapes().values())) < MAX_INDEX

    check_contents(uploads["lazyckpt"][0])
    entrants = [Entrant(name, partial(upload, target), needs) for name, (upload, needs) in uploads.items()]
    race(title, entrants, has_arrived, turns, inputs.DENSE_ROOM)


def save_from_memory(turns: int) -> None:
    ready = inputs.path("dense", "safetensors")
    inputs.warm(ready)
    tensors = lazyckpt.open(ready).load("torch")
    uploads = {
        "lazyckpt": (partial(lazyckpt.save, tensors), None),
        "s3torchconnector, with `torch.save`": (partial(with_connector, tensors), "s3torchconnector"),
        "boto3, a ready file in 32 threads": (partial(with_boto3, str(ready)), "boto3"),
        "s3fs, a ready file in 32 parts at once": (partial(with_s3fs, str(ready)), None),
    }
    race_uploads("Save Dense from memory to S3, shaped", uploads, turns)


def convert_between_buckets(turns: int) -> None:
    inputs.warm(inputs.path("dense", "pt"))
    uploads = {"lazyckpt": (convert, None), "a whole load, `save_file`, and boto3": (load_and_upload, "boto3")}
    race_uploads("Convert Dense from `.pt` in one bucket to safetensors in another, shaped", uploads, turns)
    peak, _ = peak_memory(convert, f"s3://{DISCARDING}/dense.safetensors")
    print(f"\nPeak memory of lazyckpt's conversion: {peak / 1e6:,.0f} MB.", flush=True)


def run(turns: int) -> None:
    inputs.expected_digest("dense")  # which writes the files
    with shaped(exchange=Sink):
        save_from_memory(turns)
        convert_between_buckets(turns)
