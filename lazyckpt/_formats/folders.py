"""Finding the checkpoint among a folder's files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from lazyckpt._base.errors import CheckpointError, FormatError
from lazyckpt._base.limits import Limits
from lazyckpt._base.messages import listed
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats import downloads, filenames, numbered, sharded, unsupported
from lazyckpt._formats.detection import CONCURRENT_FILES, enforce_tensor_limits, read_index, recognise
from lazyckpt._formats.numbered import ShardSet
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.registry import FORMATS
from lazyckpt._formats.torch import slices
from lazyckpt._index.records import Index
from lazyckpt._storage.location import Location
from lazyckpt._storage.source import Source

_MAX_SHOWN = 20  # names in a message
_MAX_SEARCHED = 64  # sub-folders of one depth, for a message
_DEEPEST_SEARCH = 2  # as in checkpoint-100/unet


class NoCheckpoint(FormatError):
    """The folder itself holds no checkpoint, though its sub-folders may."""


class SeveralCheckpoints(FormatError):
    """The folder holds checkpoints, and nothing says which of them it opens as."""


def find_checkpoint(folder: Location, limits: Limits, format: str | None) -> Source | ShardSet | Index:
    """The folder's index if it is of a folder format, else the file or the shards in it that are the checkpoint.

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
    downloads.check_folder(listing or ())
    for name, each in FORMATS.items():
        if each.is_folder and format in (None, name) and each.reader.matches_folder(folder, listing):
            index = each.reader.read_folder(folder, listing, limits)
            enforce_tensor_limits(index, limits)
            return index
    pipeline = FORMATS["pipeline"].reader
    if format and not FORMATS[format].is_folder and not mismatched and pipeline.matches_folder(folder, listing):
        index = pipeline.read_folder(folder, listing, limits, format)
        enforce_tensor_limits(index, limits)
        return index
    if listing is None:
        if mismatched:
            return mismatched[0]
        raise FormatError("this folder cannot be listed and has no file of a standard name; name the file")
    entries = checkpoints(listing, limits, format)
    if not entries:
        raise no_checkpoint(folder, listing, limits)
    names = list(entries)
    if format is not None:
        wanted = [name for name in names if _may_be(entries[name], limits, format)]
        if mismatched and not wanted:
            return mismatched[0]
        names = wanted or names
    names = [name for name in filenames.standard_names(names) if isinstance(entries[name], ShardSet)][:1] or names
    if len(names) > 1:
        slices.refuse_ranks(names)
        raise SeveralCheckpoints(
            f"the folder has several checkpoints and none under a standard name: {listed(names, _MAX_SHOWN)}; "
            "name one, or pass a list of them if they are shards"
        )
    entry = entries[names[0]]
    return entry if isinstance(entry, ShardSet) else entry.open()


def _standard_files(folder: Location, listing: Mapping[str, Location] | None) -> Iterator[Source]:
    unfinished = downloads.unfinished(listing or ())
    for name in filenames.standard_names(None if listing is None else {*listing, *unfinished}):
        if listing is None:
            with suppress(FileNotFoundError):
                yield folder.child(name).open()
        elif name in unfinished:
            raise downloads.refusal(name, unfinished[name])
        else:
            yield listing[name].open()


def _may_be(entry: Location | ShardSet, limits: Limits, demanded: str) -> bool:
    if isinstance(entry, ShardSet):
        return demanded == "sharded" or _may_be(entry.files[min(entry.files)], limits, demanded)
    return _format_of(entry.open(), limits, demanded) in (demanded, None)


def _format_of(file: Source, limits: Limits, demanded: str) -> str | None:
    """The format of a file, or of the shards that it names. `None` if damage or a missing file leaves it unknown."""
    with suppress(FormatError):
        found = recognise(Probe(file, limits, demanded))
        if found != "sharded" or found == demanded:
            return found
        for shard in sharded.shards_in(read_index(file, limits).records):
            with suppress(FileNotFoundError):
                return recognise(Probe(shard.location.open(), limits, demanded))
    return None


def checkpoints(
    listing: Mapping[str, Location], limits: Limits, demanded: str | None, with_training_state: bool = False
) -> dict[str, Location | ShardSet]:
    """The checkpoints by name. An index and its shards count as one, and so do numbered shards and a split file."""

    def counts(name: str, probe: Probe, format: str) -> bool:
        has_all_parts = format == "gguf" and name in sets and not sets[name].missing()
        if has_all_parts and "split.count" in read_index(probe.source, probe.limits).metadata:
            del sets[name]  # its own reader joins the parts
        if FORMATS[format].is_split and name not in sets:
            return not FORMATS[format].reader.is_later_part(probe.source)
        if format == "sharded" and b"weight_map" not in probe.read(0, probe.source.size):
            return False  # some other JSON
        if demanded not in (None, format):
            return True  # it is not to be parsed
        try:
            index = read_index(probe.source, probe.limits)
        except NoCheckpoint:  # an archive of something else
            return False
        # One without tensors is something else, such as a vocabulary beside the model.
        return bool(index.records) and (with_training_state or not is_optimizer(index))

    found = [name for name in listing if filenames.indexed_file(name) and not name.startswith(".")]
    indexes = [read_index(listing[name].open(), limits) for name in found]
    shards = {shard.location.name for index in indexes for shard in sharded.shards_in(index.records)}
    unnamed = {name: location for name, location in listing.items() if location.name not in shards}
    sets = {name: each for each in numbered.shard_sets(unnamed) for name in each.files}
    secondary: list[tuple[str, Probe, str]] = []
    for name, location in unnamed.items():
        is_state = filenames.is_training_state(sets[name].whole.file if name in sets else name)
        if filenames.is_companion(name) or (is_state and not with_training_state):
            continue
        if name in sets and found and sets.get(found[-1]) is sets[name]:
            continue
        try:
            probe = Probe(location.open(), limits)
            format = recognise(probe)
            if format and FORMATS[format].is_secondary and format != demanded:
                secondary.append((name, probe, format))
            elif format and counts(name, probe, format):
                found.append(name)
        except (IsADirectoryError, FileNotFoundError):
            continue
        except CheckpointError:
            found.append(name)  # a damaged checkpoint must not make its neighbour look like the only one
    found = found or [name for name, probe, format in secondary if counts(name, probe, format)]
    numbered.check_keras(found, listing)
    files = {name: listing[name] for name in found if name not in sets}
    return {**numbered.by_entry(sets[name] for name in found if name in sets), **files}


def no_checkpoint(
    folder: Location, listing: Mapping[str, Location], limits: Limits, noun: str = "folder"
) -> NoCheckpoint:
    """The error for a folder that has no checkpoint, with whatever may explain that."""
    message = f"the {noun} has no checkpoint; it holds {listed(listing, _MAX_SHOWN) or 'nothing'}"
    for name in (name for name in listing if not filenames.is_companion(name)):
        with suppress(IsADirectoryError, FileNotFoundError, CheckpointError):
            if cause := unsupported.identify(Probe(listing[name].open(), limits)):
                message += f". As for {listing[name].name}, {cause}"
                break
    if states := [name for name in listing if filenames.is_training_state(name)]:
        message += f". Training state, such as {states[0]}, opens only by its own name"
    if within := models_within(folder):
        slices.refuse_ranks(within)
        message += f". These sub-folders hold models, so name one of them: {listed(within, _MAX_SHOWN)}"
    return NoCheckpoint(message)


def is_optimizer(index: Index) -> bool:
    """Whether an index is the state dict of a torch optimizer, and nothing else."""
    return isinstance(index.tree, dict) and index.tree.keys() == {"state", "param_groups"}


def models_within(folder: Location) -> list[str]:
    """The paths of the sub-folders that seem to hold a model, to judge by the names in them."""

    def look(path: str) -> tuple[bool, list[str]]:
        """Whether a sub-folder holds a model, and if not, its own sub-folders."""
        with suppress(OSError, CheckpointError):
            location = folder.child(path) if path else folder
            entries = location.scan()
            if path and holds_model(location, entries):
                return True, []
            names = sorted(name for name, is_folder in entries.items() if is_folder and not name.startswith("."))
            return False, [f"{path}/{name}" if path else name for name in names]
        return False, []

    found, paths = [], [""]
    for _ in range(_DEEPEST_SEARCH + 1):
        seen = run_parallel(look, paths, CONCURRENT_FILES)
        found += [path for path, (holds_one, _) in zip(paths, seen) if holds_one]
        paths = [path for _, within in seen for path in within][:_MAX_SEARCHED]
    return found


def holds_model(folder: Location, names: Iterable[str]) -> bool:
    """Whether a folder seems to hold a model, to judge by the names in it."""
    return any(map(filenames.looks_like_weights, names)) or folder_format(folder) is not None


def folder_format(folder: Location) -> str | None:
    """The format of a folder that is itself a checkpoint."""
    listing = folder.listing()
    formats = (each for each in FORMATS.values() if each.is_folder)
    return next((each.name for each in formats if each.reader.matches_folder(folder, listing)), None)
