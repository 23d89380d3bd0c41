"""The formats that can be written, each imported when it is asked for."""

import importlib
import posixpath
from typing import NamedTuple

from lazyckpt._writers.base import ManifestWriter, Writer


class Row(NamedTuple):
    name: str
    module: str
    cls: str
    extensions: tuple[str, ...]
    standard_name: str  # of the checkpoint within a folder
    is_folder: bool = False

    @property
    def writer(self) -> type[Writer]:
        return getattr(importlib.import_module(f"lazyckpt._writers.{self.module}"), self.cls)


ROWS = (
    Row("safetensors", "safetensors", "Safetensors", (".safetensors", ".sft"), "model.safetensors"),
    Row("torch-zip", "torch_zip", "TorchZip", (".pt", ".pth", ".bin", ".ckpt"), "pytorch_model.bin"),
    Row("npz", "npz", "Npz", (".npz",), "model.npz"),
    Row("npy", "npy", "Npy", (".npy",), "model.npy"),
    Row("metatensor", "metatensor", "Metatensor", (".mts",), "model.mts"),
    Row("zarr", "zarr", "Zarr", (".zarr",), "model.zarr", is_folder=True),
    Row("mega", "mega", "Mega", (".mega",), "model.mega"),
    Row("torsh-json", "torsh", "TorshJson", (".json",), "model.json"),
    Row("torsh-binary", "torsh", "TorshBinary", (".torsh",), "model.torsh"),
    Row("torsh-safetensors", "torsh", "TorshSafetensors", (), "model.safetensors"),
)
_ALIASES = {"torch": "torch-zip", "pt": "torch-zip", "torsh": "torsh-binary"}


def manifest_writer() -> type[ManifestWriter]:
    return importlib.import_module("lazyckpt._writers.manifest").Manifest


def by_extension(name: str) -> Row | None:
    extension = posixpath.splitext(name)[1].lower()
    return next((row for row in ROWS if extension in row.extensions), None)


def choose(format: str | None, name: str) -> Row:
    """The row for a format's name, or else for a file's."""
    implied = by_extension(name)
    if format is None:
        if implied is None:
            extensions = ", ".join(row.extensions[0] for row in ROWS if row.extensions)
            raise ValueError(f"{name}: the name does not tell the format; end it with one of {extensions}, or give one")
        return implied
    # A family's name leaves the flavour to the extension.
    for wanted in (implied and f"{format}-{implied.name.rpartition('-')[2]}", _ALIASES.get(format, format)):
        for row in ROWS:
            if row.name == wanted:
                return row
    raise ValueError(f"{format!r} is not a format that can be written; use one of {', '.join(r.name for r in ROWS)}")
