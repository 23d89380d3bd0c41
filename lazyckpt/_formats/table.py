"""The one table of formats. A format's code is imported when it is first needed."""

import importlib
import posixpath
from typing import Any, NamedTuple


class Flavour(NamedTuple):
    """One way to write a format. Most formats that can be written have just one, of their own name."""

    name: str
    format: str
    writer_class: str  # in the format's `writer.py`
    extensions: tuple[str, ...]
    standard_name: str  # of the checkpoint within a folder
    aliases: tuple[str, ...] = ()

    @property
    def writer(self) -> Any:
        """A subclass of `writing.Writer`."""
        return getattr(_import(f"{self.format}.writer"), self.writer_class)

    @property
    def is_folder(self) -> bool:
        return FORMATS[self.format].is_folder


class Format(NamedTuple):
    """A format is the module or package of its name. It has `matches(probe)` and `read_index(probe)`."""

    name: str
    flavours: tuple[Flavour, ...] = ()
    #: Whether it is a folder. It then also has `matches_folder(folder, listing)` and
    #: `read_folder(folder, listing, limits)`, and needs no `read_index` if it matches no file.
    is_folder: bool = False
    #: Whether a file may name its own continuations. It then also has `join_parts(source, index, limits)`
    #: and `is_later_part(source)`.
    is_split: bool = False
    #: Whether its tensors are in other files, of any format. It must hold those to `probe.format`.
    names_files: bool = False
    #: Whether such a file is often an export or a copy of a checkpoint beside it. A folder then opens that one.
    is_secondary: bool = False

    @property
    def reader(self) -> Any:
        return _import(self.name)


def _import(module: str) -> Any:
    return importlib.import_module(f"lazyckpt._formats.{module.replace('-', '_')}")


def _written(name: str, writer_class: str, *extensions: str, is_folder: bool = False) -> Format:
    return Format(name, (Flavour(name, name, writer_class, extensions, f"model{extensions[0]}"),), is_folder)


_TORCH_ZIP = Flavour(
    "torch-zip",
    "torch-zip",
    "TorchZip",
    (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar"),
    "pytorch_model.bin",
    ("torch", "pt"),
)
_TORSH = (
    Flavour("torsh-json", "torsh", "TorshJson", (".json",), "model.json"),
    Flavour("torsh-binary", "torsh", "TorshBinary", (".torsh",), "model.torsh", ("torsh",)),
    Flavour("torsh-safetensors", "torsh", "TorshSafetensors", (), "model.safetensors"),
)

#: A file is offered to them in this order.
FORMATS = {
    format.name: format
    for format in (
        _written("safetensors", "Safetensors", ".safetensors", ".sft"),
        Format("torchscript"),
        Format("torch-zip", (_TORCH_ZIP,)),
        _written("metatensor", "Metatensor", ".mts"),
        _written("zarr", "Zarr", ".zarr", is_folder=True),
        _written("npz", "Npz", ".npz"),
        _written("npy", "Npy", ".npy"),
        Format("gguf", is_split=True),
        _written("mega", "Mega", ".mega"),
        Format("torch-tar"),
        Format("torch-legacy"),
        Format("torch-dcp", is_folder=True),
        Format("joblib", is_secondary=True),
        Format("pickle"),
        Format("orbax", is_folder=True),
        Format("hdf5", is_split=True, is_secondary=True),
        Format("torsh", _TORSH),
        Format("pt-loader", names_files=True),
        Format("sharded", names_files=True),
        Format("torch-export", is_secondary=True),
        Format("onnx", is_secondary=True),
        Format("flax-msgpack", is_secondary=True),
        Format("archive", names_files=True, is_secondary=True),
        Format("deepspeed-zero", is_folder=True),
        Format("torch-ranks", is_folder=True),
    )
}
FLAVOURS = [flavour for format in FORMATS.values() for flavour in format.flavours]
_FLAVOUR_NAMED = {name: flavour for flavour in FLAVOURS for name in (flavour.name, *flavour.aliases)}


def format_named(name: str) -> str:
    """The format that `open` is to insist on, from its own name or any that `save` takes for it."""
    if name in FORMATS:
        return name
    if name in _FLAVOUR_NAMED:
        return _FLAVOUR_NAMED[name].format
    raise ValueError(f"{name!r} is not a format; use one of {', '.join(FORMATS)}")


def flavour_by_extension(file: str) -> Flavour | None:
    name = posixpath.basename(file).lstrip(".").lower()
    return next((flavour for flavour in FLAVOURS if name.endswith(flavour.extensions)), None)


def choose_flavour(format: str | None, file: str) -> Flavour:
    """How to write a file: as the caller's `format` says, or else as its extension does."""
    implied = flavour_by_extension(file)
    if format is None:
        if implied is None:
            extensions = ", ".join(flavour.extensions[0] for flavour in FLAVOURS if flavour.extensions)
            raise ValueError(
                f"{file}: the name does not tell the format, or not one that can be written; end it with one of "
                f"{extensions}, or with / for a folder, or give a format"
            )
        return implied
    # A format's name leaves the flavour to the extension, as for "torsh" and model.safetensors.
    if implied and (flavour := _FLAVOUR_NAMED.get(f"{format}-{implied.name.rpartition('-')[2]}")):
        return flavour
    if format in _FLAVOUR_NAMED:
        return _FLAVOUR_NAMED[format]
    names = ", ".join(flavour.name for flavour in FLAVOURS)
    raise ValueError(f"{format!r} is not a format that can be written; use one of {names}")
