"""From a file or folder to its format, and so to its index."""

from collections.abc import Sequence

from lazyckpt._errors import FormatError, blame
from lazyckpt._formats import folders, sharded, unsupported
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.siblings import Sibling
from lazyckpt._formats.table import FORMATS
from lazyckpt._index.records import Index, Pending, Record
from lazyckpt._limits import Limits, enforce
from lazyckpt._storage.base import Location, Source
from lazyckpt._threads import run_parallel

SIDE_BY_SIDE = 16  # files whose indexes are read at once


def open_index(target: Location | Source, limits: Limits, format: str | None = None, whole: bool = True) -> Index:
    """The index of a file or folder. Unless `whole` is off, one part of a split file brings the others."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"{format!r} is not a format; use one of {', '.join(FORMATS)}")
    try:
        found: Source | Index | None = target if isinstance(target, Source) else target.open()
    except IsADirectoryError:
        found = None
    with blame(target.name):
        if found is None:
            assert isinstance(target, Location)
            found = _read_folder(target, limits, format)
    if isinstance(found, Index):
        return found
    index = read_index(found, limits, format)
    return _join_parts(found, index, limits) if whole and FORMATS[index.format].is_split else index


def _join_parts(source: Source, index: Index, limits: Limits) -> Index:
    def read_all(files: Sequence[Sibling]) -> list[Index]:
        return run_parallel(lambda file: read_index(file.open(), limits, index.format), files, SIDE_BY_SIDE)

    with blame(source.name):
        joined = FORMATS[index.format].reader.join_parts(source, index, limits, read_all)
        _enforce_limits(joined, limits)
    return joined


def _read_folder(folder: Location, limits: Limits, format: str | None) -> Source | Index:
    """The folder's index if it is of a folder format, else the file in it that is the checkpoint."""
    listing = folder.listing()
    if not (format and FORMATS[format].is_folder) and (source := folders.standard_file(folder, listing)):
        return source
    for name in (name for name, each in FORMATS.items() if each.is_folder):
        if format in (None, name) and FORMATS[name].reader.matches_folder(folder, listing):
            index = FORMATS[name].reader.read_folder(folder, listing, limits)
            _enforce_limits(index, limits)
            return index
    recognised: list[bool] = []
    causes: dict[str, str] = {}

    def is_checkpoint(file: Source) -> bool:
        probe = Probe(file, limits, read_index)
        found = _recognise(probe)
        if found == "pickle" and not read_index(file, limits).records:  # such as a vocabulary beside the model
            return False
        recognised.append(found is not None)
        if found is None and (cause := unsupported.identify(probe)):
            causes[file.name] = cause
        return found is not None and not (FORMATS[found].is_split and FORMATS[found].reader.is_later_part(file))

    try:
        return folders.only_checkpoint(listing, is_checkpoint, lambda file: _shard_names(read_index(file, limits)))
    except FormatError as error:
        if any(recognised) or not causes:
            raise
        raise FormatError(f"{error}. As for {min(causes)}, {causes[min(causes)]}") from None


def open_shards(targets: Sequence[Location | Source], limits: Limits, format: str | None = None) -> Index:
    targets = [target.as_shard() if isinstance(target, Location) else target for target in targets]
    index = sharded.join(run_parallel(lambda target: open_index(target, limits, format, False), targets, SIDE_BY_SIDE))
    with blame(f"{targets[0].name} and the other shards"):
        _enforce_limits(index, limits)
    return index


def read_index(source: Source, limits: Limits, format: str | None = None) -> Index:
    with blame(source.name):
        enforce(limits, "max_file_bytes", source.size, "the size of the file")
        probe = Probe(source, limits, read_index)
        found = format if format and FORMATS[format].reader.matches(probe) else _recognise(probe)
        if found is None:
            raise FormatError(unsupported.describe(probe))
        if format not in (None, found) and found != "sharded":  # whose shards may well be of that format
            raise FormatError(f"it is {found}, not {format}")
        index = FORMATS[found].reader.read_index(probe)
        _enforce_limits(index, limits)
        return index


def _recognise(probe: Probe) -> str | None:
    return next((name for name in FORMATS if FORMATS[name].reader.matches(probe)), None)


def _shard_names(index: Index) -> set[str]:
    return {entry.group.location.name for entry in index.records.values() if isinstance(entry, Pending)}


def _enforce_limits(index: Index, limits: Limits) -> None:
    enforce(limits, "max_tensors", len(index.records), "the number of tensors")
    if limits.max_tensor_bytes is not None:
        for name, record in index.records.items():
            if isinstance(record, Record):
                with blame(None, name):
                    enforce(limits, "max_tensor_bytes", record.nbytes, "its size")
