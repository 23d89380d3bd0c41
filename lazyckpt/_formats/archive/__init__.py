"""A zip or a tar opens as the folder that it holds, and a compressed file as its content."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from lazyckpt._base.limits import Limits
from lazyckpt._formats import downloads, filenames, folders, numbered, opening, sharded, unsupported
from lazyckpt._formats.archive.members import ArchiveContents, MemberFile, MemberLocation, Nesting, inner_path
from lazyckpt._formats.containers import tar
from lazyckpt._formats.containers.pickle import indexing
from lazyckpt._formats.detection import recognise
from lazyckpt._formats.numbered import ShardSet
from lazyckpt._formats.probe import Probe
from lazyckpt._index.records import Blob, Index, Pending, Record
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source
from lazyckpt._storage.streams.decompress import codec_of, decompressed
from lazyckpt._tree.names import unique

_CODECS = ("gzip", "bzip2", "xz")
_MAX_LINKS = 8  # in a chain of links


def matches(probe: Probe) -> bool:
    return tar.is_tar(probe.head) or codec_of(probe.head) in _CODECS or probe.archive is not None


def read_index(probe: Probe) -> Index:
    inside = _unpacked(probe)
    if isinstance(inside, Source):
        content = Probe(inside, probe.limits, probe.format)
        if recognise(content) is None:
            raise folders.NoCheckpoint(f"once it is unpacked, {unsupported.describe(content)}")
        return opening.open_index(inside, probe.limits, probe.format)
    found = dict(_checkpoints(inside, probe.limits, probe.format))
    if not found:
        raise folders.no_checkpoint(inside, inside.listing(), probe.limits, "archive")
    indexes = {path: opening.open_index(location, probe.limits, probe.format) for path, location in found.items()}
    if len(indexes) == 1:
        ((path, index),) = indexes.items()
        if index.folder is None and "/" not in path and not filenames.is_training_state(path):
            index = replace(index, folder=inside)
    else:
        index = _joined(indexes)
    if probe.archive is None:
        return index
    checksums = tuple(each for blob in inside.contents.files.values() for each in blob.checksums())
    return replace(index, checksums=index.checksums + checksums)


def _unpacked(probe: Probe) -> Source | MemberLocation:
    """The content of a compressed file, or else the folder in an archive, past any that hold nothing else."""
    source, nesting = probe.source, Nesting(probe.source, probe.limits)
    if not tar.is_tar(probe.head) and (codec := codec_of(probe.head)):
        content = decompressed(source, codec, probe.limits)
        nesting.unpacking.add(content.size)
        probe = Probe(MemberFile(Blob(content, 0, content.size), source.name, nesting), probe.limits)
        if recognise(probe) != "archive" or not tar.is_tar(probe.head):
            return probe.source
    if probe.archive is None:
        contents = ArchiveContents(source, nesting, _tar_files(probe), None)
    else:
        contents = ArchiveContents(
            source, nesting, {each.text: each for each in probe.archive.members.values()}, probe.archive
        )
    folder = MemberLocation(contents)
    while len(entries := _visible(folder)) == 1 and all(entries.values()):
        folder = folder.child(*entries)
    return folder


def _visible(folder: MemberLocation) -> dict[str, bool]:
    return {name: is_folder for name, is_folder in folder.scan().items() if not name.startswith(".")}


def _tar_files(probe: Probe) -> dict[str, Blob]:
    """A tar's files by path, with links resolved. Of two entries with one name, the later counts."""
    entries = {inner_path(entry.name) or "": entry for entry in tar.entries(indexing.begin(probe)[0])}
    files = {}
    for path, entry in entries.items():
        for _ in range(_MAX_LINKS):
            entry = entry if entry.link is None else entries.get(inner_path(entry.link) or "/", entry)
        if entry.link is None:
            files[path] = Blob(probe.source, entry.start, entry.size)
    return files


def _checkpoints(
    folder: MemberLocation, limits: Limits, format: str | None
) -> Iterator[tuple[str, Location | ShardSet]]:
    """The checkpoints under a folder, each with its path. A model's folder counts as one, and is not searched."""
    listing = folder.listing()
    if filenames.standard_names(listing) or numbered.standard_sets(listing) or folders.folder_format(folder):
        yield "", folder
        return
    downloads.check_folder(listing)
    yield from folders.checkpoints(listing, limits, format, with_training_state=True).items()
    for name, is_folder in _visible(folder).items():
        for path, location in _checkpoints(listing[name], limits, format) if is_folder else ():
            yield f"{name}/{path}".removesuffix("/"), location


def _joined(indexes: dict[str, Index]) -> Index:
    """One index of several checkpoints, each under its path."""
    joined = sharded.join(list(indexes.values()))
    records: dict[str, Record] = {}
    tree, clashes = {}, dict[str, int]()
    for path, index in indexes.items():
        own = {
            name: entry.group.record(entry.name) if isinstance(entry, Pending) else entry
            for name, entry in index.records.items()
        }
        tree[path] = own if index.tree is msgspec.UNSET else index.tree
        for name, record in own.items():
            records[unique(f"{path}.{name}" if name else path, records, clashes)] = record
    formats = {index.format for index in indexes.values()}
    metadata = {path: index.metadata for path, index in indexes.items() if index.metadata}
    format = formats.pop() if len(formats) == 1 else "sharded"
    return Index(format, records, metadata, tree, joined.globals, joined.checksums, joined.remarks)
