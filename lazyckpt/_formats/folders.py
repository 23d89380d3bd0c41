"""Which file of a folder is its checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from lazyckpt._errors import FormatError
from lazyckpt._formats import sharded, unsupported
from lazyckpt._formats.files import enforce_tensor_limits, read_index, recognise
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.table import FORMATS
from lazyckpt._index.records import Index
from lazyckpt._limits import Limits
from lazyckpt._storage.base import Location, Source

STANDARD_NAMES = [
    f"{stem}.{extension}{index}"
    for extension in ("safetensors", "bin")
    for stem in ("model", "pytorch_model", "diffusion_pytorch_model")
    for index in ("", ".index.json")
]
# What else a model's folder holds. Passing these over saves a read of each.
_COMPANIONS = (".json", ".md", ".txt", ".py", ".yaml", ".yml", ".jinja", ".model", ".png", ".jpg", ".log")
_MOST_SHOWN = 20  # names in a message


def find_checkpoint(folder: Location, limits: Limits, format: str | None) -> Source | Index:
    """The folder's index if it is of a folder format, else the file in it that is the checkpoint.

    A file of another format than the one demanded is chosen only for want of any other, to be refused when read.
    """
    listing = folder.listing()
    mismatched: list[Source] = []
    if not (format and FORMATS[format].is_folder):
        unknown: list[Source] = []
        for file in _standard_files(folder, listing):
            if format is None or (found := _format_of(file, limits, format)) == format:
                return file
            if found is None:
                unknown.append(file)
            else:
                mismatched.append(file)
        if unknown:  # it may be the one wanted, so no file of a lesser name stands in for it
            return unknown[0]
    for name, each in FORMATS.items():
        if each.is_folder and format in (None, name) and each.reader.matches_folder(folder, listing):
            index = each.reader.read_folder(folder, listing, limits)
            enforce_tensor_limits(index, limits)
            return index
    if listing is None:
        if mismatched:
            return mismatched[0]
        raise FormatError("this folder cannot be listed and has no file of a standard name; name the file")
    names = _checkpoints(listing, limits, format)
    if format is not None:
        wanted = [name for name in names if _format_of(listing[name].open(), limits, format) in (format, None)]
        if mismatched and not wanted:
            return mismatched[0]
        names = wanted or names
    if len(names) > 1:
        raise FormatError(
            f"the folder has several checkpoints and none under a standard name: {_listed(names)}; "
            "name one, or pass a list of them if they are shards"
        )
    return listing[names[0]].open()


def _standard_files(folder: Location, listing: Mapping[str, Location] | None) -> Iterator[Source]:
    for name in STANDARD_NAMES:
        if listing is None:
            with suppress(FileNotFoundError):
                yield folder.child(name).open()
        elif name in listing:
            yield listing[name].open()


def _format_of(file: Source, limits: Limits, demanded: str) -> str | None:
    """That of a file, or of the shards that it names. `None` if damage or a missing file leaves it unknown."""
    with suppress(FormatError):
        found = recognise(Probe(file, limits, demanded))
        if found != "sharded" or found == demanded:
            return found
        for shard in sharded.shards_in(read_index(file, limits).records):
            with suppress(FileNotFoundError):
                return recognise(Probe(shard.location.open(), limits, demanded))
    return None


def _checkpoints(listing: Mapping[str, Location], limits: Limits, demanded: str | None) -> list[str]:
    """The names of one or more. An index and its shards count as one, and so do the parts of a split file."""
    found = [name for name in listing if name.lower().endswith(".index.json") and not name.startswith(".")]
    indexes = [read_index(listing[name].open(), limits) for name in found]
    shards = {shard.location.name for index in indexes for shard in sharded.shards_in(index.records)}
    causes: dict[str, str] = {}
    for name, location in listing.items():
        if name.startswith(".") or name.lower().endswith(_COMPANIONS) or location.name in shards:
            continue
        try:
            probe = Probe(location.open(), limits)
            if format := recognise(probe):
                if _stands_alone(probe, format, demanded):
                    found.append(name)
            elif cause := unsupported.identify(probe):
                causes[probe.source.name] = cause
        except (IsADirectoryError, FileNotFoundError):
            continue
        except FormatError:
            found.append(name)  # a damaged checkpoint must not make its neighbour look like the only one
    if not found:
        message = f"the folder has no checkpoint; it holds {_listed(list(listing)) or 'nothing'}"
        if causes:
            message += f". As for {min(causes)}, {causes[min(causes)]}"
        raise FormatError(message)
    return found


def _stands_alone(probe: Probe, format: str, demanded: str | None) -> bool:
    if format == "pickle" and demanded in (None, "pickle"):
        # One without tensors is something else, such as a vocabulary beside the model.
        return bool(read_index(probe.source, probe.limits).records)
    return not (FORMATS[format].is_split and FORMATS[format].reader.is_later_part(probe.source))


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_MOST_SHOWN])
    return f"{shown} and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else shown
