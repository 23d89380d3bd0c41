"""From one file to its format, and so to its index."""

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._formats import downloads, unsupported
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.registry import FORMATS
from lazyckpt._index.records import Index, Record
from lazyckpt._storage.source import Source

CONCURRENT_FILES = 16  # files whose indexes are read at once


def recognise(probe: Probe) -> str | None:
    """The file's format. The one demanded is tried first, since a file can be of two: an npz and metatensor's."""
    if probe.format and FORMATS[probe.format].reader.matches(probe):
        return probe.format
    return next((name for name in FORMATS if FORMATS[name].reader.matches(probe)), None)


def read_index(source: Source, limits: Limits, format: str | None = None) -> Index:
    """Index a file. `format`, if given, must be that of the file or of the files that hold its tensors."""
    admit_file(source, limits)
    with blame(source.name):
        probe = Probe(source, limits, format)
        found = recognise(probe)
        if found is None:
            raise FormatError(unsupported.describe(probe))
        if found == format:
            probe.format = None  # the demand is met, whatever files this one names
        elif format and not FORMATS[found].names_files:
            raise FormatError(f"it is {found}, not {format}")
        index = FORMATS[found].reader.read_index(probe)
        enforce_tensor_limits(index, limits)
        return index


def admit_file(source: Source, limits: Limits) -> None:
    """Raise if a file is too large to be read, or is still being downloaded."""
    downloads.check_file(source)
    with blame(source.name):
        enforce(limits, "max_file_bytes", source.size, "the size of the file")


def enforce_tensor_limits(index: Index, limits: Limits) -> None:
    enforce(limits, "max_tensors", len(index.records), "the number of tensors")
    if limits.max_tensor_bytes is not None:
        for name, record in index.records.items():
            if isinstance(record, Record):
                with blame(None, name):
                    enforce(limits, "max_tensor_bytes", record.nbytes, "its size")
