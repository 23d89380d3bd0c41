"""The one table of formats. A format's code is imported when it is first needed."""

import importlib
import posixpath
from typing import Any, NamedTuple


class OutputFormat(NamedTuple):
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
        return getattr(importlib.import_module(f"{_module_of(self.format)}.writer"), self.writer_class)

    @property
    def is_folder(self) -> bool:
        return FORMATS[self.format].is_folder


class Format(NamedTuple):
    """A format is the module or package of its name. It has `matches(probe)` and `read_index(probe)`."""

    name: str
    output_formats: tuple[OutputFormat, ...] = ()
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
        return importlib.import_module(_module_of(self.name))


_MODULES = {
    "torchscript": "torch.script",
    "torch-ranks": "torch.fsdp",
    "deepspeed-zero": "torch.deepspeed",
    "meta-llama": "torch.meta",
}


def _module_of(format: str) -> str:
    return "lazyckpt._formats." + _MODULES.get(format, format.replace("torch-", "torch.").replace("-", "_"))


def _written(name: str, writer_class: str, *extensions: str, is_folder: bool = False) -> Format:
    return Format(name, (OutputFormat(name, name, writer_class, extensions, f"model{extensions[0]}"),), is_folder)


_TORCH_ZIP = OutputFormat(
    "torch-zip",
    "torch-zip",
    "TorchZip",
    (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar"),
    "pytorch_model.bin",
    ("torch", "pt"),
)
_TORSH = (
    OutputFormat("torsh-json", "torsh", "TorshJson", (".json",), "model.json"),
    OutputFormat("torsh-binary", "torsh", "TorshBinary", (".torsh",), "model.torsh", ("torsh",)),
    OutputFormat("torsh-safetensors", "torsh", "TorshSafetensors", (), "model.safetensors"),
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
        Format("pipeline", is_folder=True),
        Format("deepspeed-zero", is_folder=True),
        Format("meta-llama", is_folder=True),
        Format("torch-ranks", is_folder=True),
    )
}
OUTPUT_FORMATS = [output_format for format in FORMATS.values() for output_format in format.output_formats]
_OUTPUT_FORMAT_NAMED = {
    name: output_format for output_format in OUTPUT_FORMATS for name in (output_format.name, *output_format.aliases)
}


def format_named(name: str) -> str:
    """The format that `open` is to insist on, from its own name or any that `save` takes for it."""
    if name in FORMATS:
        return name
    if name in _OUTPUT_FORMAT_NAMED:
        return _OUTPUT_FORMAT_NAMED[name].format
    raise ValueError(f"{name!r} is not a format; use one of {', '.join(FORMATS)}")


def output_format_by_extension(file: str) -> OutputFormat | None:
    name = posixpath.basename(file).lstrip(".").lower()
    return next((output_format for output_format in OUTPUT_FORMATS if name.endswith(output_format.extensions)), None)


def choose_output_format(format: str | None, file: str) -> OutputFormat:
    """How to write a file: as the caller's `format` says, or else as its extension does."""
    implied = output_format_by_extension(file)
    if format is None:
        if implied is None:
            extensions = ", ".join(
                output_format.extensions[0] for output_format in OUTPUT_FORMATS if output_format.extensions
            )
            raise ValueError(
                f"{file}: the name does not tell the format, or not one that can be written; end it with one of "
                f"{extensions}, or with / for a folder, or give a format"
            )
        return implied
    # A format's name leaves the output format to the extension, as for "torsh" and model.safetensors.
    if implied and (output_format := _OUTPUT_FORMAT_NAMED.get(f"{format}-{implied.name.rpartition('-')[2]}")):
        return output_format
    if format in _OUTPUT_FORMAT_NAMED:
        return _OUTPUT_FORMAT_NAMED[format]
    names = ", ".join(output_format.name for output_format in OUTPUT_FORMATS)
    raise ValueError(f"{format!r} is not a format that can be written; use one of {names}")
