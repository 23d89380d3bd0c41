"""Azure, on Microsoft's emulator: loading beside adlfs, and the memory of converting between containers."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race
from tests.clouds import connection_string, running_azurite
from tests.servers import free_port

SOURCE, TARGET = "az://models/dense.pt", "az://converted/dense.safetensors"
_CONVERT = """
import sys
from lazyckpt._cli.main import main
assert main(["convert", *sys.argv[1:]]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def with_lazyckpt() -> dict:
    with lazyckpt.open(SOURCE) as checkpoint:
        return checkpoint.load("torch")


def measure(source: Path, is_right: Callable[[dict], bool], turns: int) -> None:
    import adlfs

    def with_torch() -> dict:
        with fs.open(SOURCE, "rb", cache_type="none") as file:  # a quarter quicker than its default
            return torch.load(file)

    kept = {name: value for name, value in os.environ.items() if not name.startswith("AZURE_")}
    secret = connection_string(f"http://127.0.0.1:{(port := free_port())}")
    settings = kept | {"AZURE_STORAGE_CONNECTION_STRING": secret, "NO_PROXY": "127.0.0.1"}
    with (
        tempfile.TemporaryDirectory(dir=inputs.FOLDER) as folder,
        running_azurite(None, port),  # in memory, since the server is the limit for a quick client
        mock.patch.dict(os.environ, settings, clear=True),
    ):
        fs = adlfs.AzureBlobFileSystem(skip_instance_cache=True)
        for container in ("models", "converted"):
            fs.mkdir(container)
        fs.put_file(str(source), SOURCE, max_concurrency=4)
        os.sync()
        entrants = [
            Entrant("lazyckpt", with_lazyckpt),
            Entrant('`torch.load` on an adlfs file with `cache_type="none"`', with_torch),
        ]
        race("Load Dense from Azurite", entrants, is_right, turns, inputs.DENSE_ROOM)
        output = subprocess.check_output([sys.executable, "-c", _CONVERT, SOURCE, TARGET], text=True)
        fs.get_file(TARGET, fetched := os.path.join(folder, "converted.safetensors"), max_concurrency=4)
        if not is_right(load_file(fetched)):
            raise SystemExit("converting between containers gave a wrong result")
    peak = 1024 * int(output.split()[-1])
    print(f"\nPeak memory of the whole process that converts it to another container: {peak / 1e6:,.0f} MB.")


def run(turns: int) -> None:
    if not shutil.which("azurite-blob"):
        print("\nThe race on Azurite is skipped: azurite-blob is not installed.")
        return
    measure(inputs.path("dense", "pt"), inputs.is_dense, turns)
