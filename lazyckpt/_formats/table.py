"""The formats, and how a source comes to one of them."""

import importlib.util
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from lazyckpt._errors import FormatError, blame
from lazyckpt._formats import folders, sharded, strangers
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Index, Pending, Record
from lazyckpt._limits import Limits, enforce
from lazyckpt._sources.base import Place, Source
from lazyckpt._threads import run_parallel

SIDE_BY_SIDE = 16  # files whose indexes are read at once


#: Asked in this order. Each is the module of that name, imported when it is first asked. It has
#: `matches(probe)` and `read_index(probe)`.
FORMATS = (
    "safetensors",
    "torchscript",
    "torch-zip",
    "metatensor",
    "zarr",
    "npz",
    "npy",
    "gguf",
    "mega",
    "torch-tar",
    "torch-legacy",
    "torch-dcp",
    "pickle",
    "torsh",
    "pt-loader",
    "sharded",
)
#: Those that are folders also have `matches_folder(folder, listing)` and `read_folder(folder, listing, limits)`.
FOLDER_FORMATS = ("torch-dcp", "zarr")


def _module(format: str) -> Any:
    name = f"lazyckpt._formats.{format.replace('-', '_')}"
    if importlib.util.find_spec(name) is None:
        return SimpleNamespace(matches=lambda probe: False, matches_folder=lambda *_: False)
    return importlib.import_module(name)


def open_index(target: Place | Source, limits: Limits, format: str | None = None) -> Index:
    """The index of a file or folder."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"{format!r} is not a format; use one of {', '.join(FORMATS)}")
    if isinstance(target, Source):
        return read_index(target, limits, format)
    try:
        source = target.open()
    except IsADirectoryError:
        pass
    else:
        return read_index(source, limits, format)
    with blame(target.name):
        return _read_folder(target, limits, format)


def _read_folder(folder: Place, limits: Limits, format: str | None) -> Index:
    listing = folder.listing()
    if format not in FOLDER_FORMATS and (source := folders.standard_file(folder, listing)):
        return read_index(source, limits, format)
    for name in FOLDER_FORMATS:
        if format in (None, name) and _module(name).matches_folder(folder, listing):
            index = _module(name).read_folder(folder, listing, limits)
            _enforce_limits(index, limits)
            return index
    source = folders.only_checkpoint(
        listing,
        lambda file: _recognise(Probe(file, limits, read_index)) is not None,
        lambda file: _shard_names(read_index(file, limits)),
    )
    return read_index(source, limits, format)


def open_shards(targets: Sequence[Place | Source], limits: Limits, format: str | None = None) -> Index:
    targets = [target.as_shard() if isinstance(target, Place) else target for target in targets]
    index = sharded.join(run_parallel(lambda target: open_index(target, limits, format), targets, SIDE_BY_SIDE))
    with blame(f"{targets[0].name} and the other shards"):
        _enforce_limits(index, limits)
    return index


def read_index(source: Source, limits: Limits, format: str | None = None) -> Index:
    with blame(source.name):
        enforce(limits, "max_file_bytes", source.size, "the size of the file")
        probe = Probe(source, limits, read_index)
        found = format if format and _module(format).matches(probe) else _recognise(probe)
        if found is None:
            raise FormatError(strangers.describe(probe))
        if format not in (None, found) and found != "sharded":  # whose shards may well be of that format
            raise FormatError(f"it is {found}, not {format}")
        index = _module(found).read_index(probe)
        _enforce_limits(index, limits)
        return index


def _recognise(probe: Probe) -> str | None:
    return next((name for name in FORMATS if _module(name).matches(probe)), None)


def _shard_names(index: Index) -> set[str]:
    return {entry.group.place.name for entry in index.records.values() if isinstance(entry, Pending)}


def _enforce_limits(index: Index, limits: Limits) -> None:
    enforce(limits, "max_tensors", len(index.records), "the number of tensors")
    if limits.max_tensor_bytes is not None:
        for name, record in index.records.items():
            if isinstance(record, Record):
                with blame(None, name):
                    enforce(limits, "max_tensor_bytes", record.nbytes, "its size")
