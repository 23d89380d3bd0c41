"""Saving Dense: to a local disk beside safetensors, and from one place in a bucket to another."""

import os
import shutil
import tempfile
import time

import s3fs
import safetensors.torch
import torch

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race
from benchmarks.remote import aimed_at
from tests.relay import Relay
from tests.servers import running_s3

WORK = inputs.FOLDER / "saving"
OUT = WORK / "out.safetensors"
CHANGED = "model.layers.11.input_layernorm.weight"


def to_disk(turns: int) -> None:
    tensors, expected = torch.load(inputs.path("dense", "pt")), inputs.expected_digest("dense")

    def clear() -> None:
        OUT.unlink(missing_ok=True)
        os.sync()

    def with_safetensors() -> None:
        safetensors.torch.save_file(tensors, OUT)
        with OUT.open("rb") as file:
            os.fsync(file.fileno())

    def is_right(_: object) -> bool:
        return inputs.digest(safetensors.torch.load_file(OUT).items()) == expected

    entrants = [
        Entrant("lazyckpt", lambda: lazyckpt.save(tensors, OUT), before=clear),
        Entrant("`save_file` and a sync", with_safetensors, before=clear),
    ]
    race("Save Dense from memory to a local disk", entrants, is_right, turns, room=inputs.DENSE_ROOM)
    clear()


def renamed(name: str) -> str:
    return name.removeprefix("model.")


#: Each edit of a mapping of tensors, and the size of its shards.
EDITS = {
    "Rename, and reshard to 1 GB": (lambda old: {renamed(name): old[name] for name in old}, "1GB"),
    "Rename, and reshard to 500 MB": (lambda old: {renamed(name): old[name] for name in old}, "500MB"),
    "Drop one layer": (lambda old: {name: old[name] for name in old if ".layers.11." not in name}, None),
    "Change one tensor": (lambda old: {**old, CHANGED: torch.ones(2048, dtype=torch.bfloat16)}, None),
}


def within_a_bucket() -> None:
    """A relay in front of MinIO counts every byte in both directions, requests included."""
    path = inputs.path("dense", "safetensors")
    tensors = safetensors.torch.load_file(path)
    print("\n### Edit Dense within a bucket of MinIO\n")
    print("| Work | Through the client | Of Dense | Time |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory(dir=WORK) as folder, running_s3(folder) as endpoint, aimed_at(endpoint):
        fs = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        fs.mkdir("models")
        fs.put_file(str(path), "models/dense.safetensors")
        for title, (edit, shard_size) in EDITS.items():
            with Relay(endpoint) as relay, aimed_at(relay.url):
                start = time.perf_counter()
                with lazyckpt.open("s3://models/dense.safetensors") as source:
                    written = lazyckpt.save(edit(source), "s3://models/out/", max_shard_size=shard_size)
                elapsed = time.perf_counter() - start
            with lazyckpt.open(written[-1]) as result:
                if inputs.digest(result.load("torch").items()) != inputs.digest(edit(tensors).items()):
                    raise SystemExit(f"{title} gave a wrong result")
            fs.rm(written)
            share = relay.moved / path.stat().st_size
            print(f"| {title} | {relay.moved / 1e6:,.0f} MB | {share:.1%} | {elapsed:.1f} s |", flush=True)


def run(turns: int) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    try:
        to_disk(turns)
        if shutil.which("minio"):
            within_a_bucket()
        else:
            print("\nEdits within a bucket are skipped: MinIO is not installed.")
    finally:
        shutil.rmtree(WORK)
