"""Sorting all that a model's folder holds, at any depth, into weights, companion files, and the rest."""

import math
import os
import posixpath
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from lazyckpt._base.errors import CheckpointError, FormatError
from lazyckpt._base.limits import Limits
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import run_parallel
from lazyckpt._formats import downloads, filenames, folders, numbered
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.filenames import WeightsName
from lazyckpt._formats.opening import open_index
from lazyckpt._formats.pt_loader import weight_files
from lazyckpt._formats.registry import FORMATS
from lazyckpt._formats.sharded import shards_in
from lazyckpt._index.records import Index, Pending, Record
from lazyckpt._model import names
from lazyckpt._model.folder import ModelFolder
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.location import Location
from lazyckpt._storage.output import TEMPORARY_PREFIX
from lazyckpt._storage.source import Source

_COPY = "another copy of the weights"
_STATE = "training state"
_MAX_MANIFEST_SIZE = 256 * MIB


@dataclass(frozen=True)
class FoundWeights:
    """A checkpoint within a model's folder."""

    target: Location | numbered.ShardSet
    index: Index
    entry: str  # the name of its file or shard index; empty if it has none
    folder: str = ""  # the path of its sub-folder
    is_default: bool = True  # whether its folder opens as this checkpoint


class Survey:
    """Every entry of `source` ends up in `weights`, `files` or `left_out`, or is a file of one of the weights.

    `dest` is not entered if it lies within `source`. `is_outdated(name, sub-folder)` says whether to leave out a
    variant, such as `.fp16`, that lies beside plain weights.
    """

    def __init__(
        self, source: ModelFolder, limits: Limits, dest: Location, is_outdated: Callable[[WeightsName, str], bool]
    ) -> None:
        self.weights: list[FoundWeights] = []
        #: The companion files, by their paths in a copy of the model.
        self.files: dict[str, Source] = {}
        #: The reason for each path that a copy should not have.
        self.left_out: dict[str, str] = {}
        self._limits, self._is_outdated = limits, is_outdated
        self._dest = _identity(dest)
        self._entered: list[str] = []
        self._failure: FormatError | None = None
        self._visit(source, "")
        if not self.weights:
            raise self._failure or FormatError(f"{source.location.name}: there is no tensor to write")
        if not self.weights[0].entry and names.CONFIG not in self.files:
            self._find_config_elsewhere(source)

    def _visit(self, folder: ModelFolder, path: str) -> None:
        try:
            listing = folder.listing
        except FileNotFoundError:
            if not path:
                raise
            listing = {}  # an object store has only a marker for an empty folder
        downloads.check_folder(listing or ())
        here = self._standard_weights(folder, path) if listing else []
        if not path and not here and not folder.is_pipeline:
            here = self._only_weights(folder)
        self.weights += here
        if listing is None:
            self.left_out["the folder's other files"] = "this storage cannot be listed"
            return
        if not listing:
            self.left_out[path + "/"] = "an empty folder"
        taken = {name for weights in here for name in _files_of(weights, listing)}
        files = {}
        self._entered.append(_identity(folder.location))
        for name, location in listing.items():
            if name not in taken and (file := self._enter(location, name, path, here)):
                files[name] = file
        self._entered.pop()
        for name, file in files.items():  # only now are all the components of a pipeline known
            if reason := self._why_not_file(name, file, here, folder.is_pipeline):
                self.left_out[posixpath.join(path, name)] = reason
            else:
                self.files[posixpath.join(path, name)] = file
        numbered.check_sets({name: listing[name] for name in files if posixpath.join(path, name) in self.files})

    def _enter(self, location: Location, name: str, parent: str, beside: list[FoundWeights]) -> Source | None:
        """Open a file and return it. A sub-folder is visited or left out."""
        path = posixpath.join(parent, name)
        if name in ("", ".", "..") or "\\" in name:  # an object store allows these
            self.left_out[path] = "its name is not that of a file within the folder"
            return None
        try:
            return location.open()
        except IsADirectoryError:
            pass
        except (FileNotFoundError, FormatError):
            if not isinstance(location, LocalLocation):
                raise
            self.left_out[path] = "a broken link, or not a regular file"
            return None
        if reason := self._why_not_folder(name, location, beside):
            self.left_out[path + "/"] = reason
        else:
            self._visit(ModelFolder(location), path)
        return None

    def _standard_weights(self, folder: ModelFolder, path: str) -> list[FoundWeights]:
        """Open the best file of each stem and variant, the default first."""
        chosen: dict[tuple[str, str], FoundWeights] = {}
        for entry, target, is_default in folder.standard_weights():
            name = WeightsName.parse(entry)
            if (name.family, name.variant) in chosen or ((name.family, "") in chosen and self._is_outdated(name, path)):
                continue
            if (index := open_index(target, self._limits)).records:
                chosen[name.family, name.variant] = FoundWeights(target, index, entry, path, is_default)
        return list(chosen.values())

    def _only_weights(self, folder: ModelFolder) -> list[FoundWeights]:
        """The top folder's checkpoint may have any name. In a sub-folder, code would look for such a file by name."""
        try:
            entry, target = folder.only_weights(self._limits)
        except folders.NoCheckpoint as error:
            self._failure = error
            return []
        return [FoundWeights(target, open_index(target, self._limits), entry)]

    def _why_not_folder(self, name: str, folder: Location, beside: list[FoundWeights]) -> str | None:
        if _identity(folder) == self._dest:
            return "the destination"
        if _identity(folder) in self._entered:
            return "a link to a folder that holds it"
        if name in names.TOOL_FOLDERS or name.startswith(TEMPORARY_PREFIX):
            return "a tool's own records"
        if names.STATE_FOLDER.fullmatch(name):
            return _STATE
        return _COPY if beside and name in names.EXPORT_FOLDERS else None

    def _why_not_file(self, name: str, file: Source, beside: list[FoundWeights], is_pipeline: bool) -> str | None:
        if name.startswith(TEMPORARY_PREFIX):
            return "what an interrupted save left"
        if filenames.is_training_state(name):
            return _STATE
        for weights in beside:
            own = WeightsName.parse(weights.entry)
            if names.is_copy_of(name, own):
                return _COPY
            if name == posixpath.splitext(own.file)[0] + ".yaml" and self._is_manifest(file):
                return "the manifest of the old files"
            if not weights.entry and filenames.looks_like_weights(name):
                return "a part of the checkpoint that holds none of its weights"
        if (beside or is_pipeline) and filenames.looks_like_weights(name):
            with suppress(CheckpointError, OSError, ModuleNotFoundError):  # what cannot be read can still be copied
                return self._why_not_checkpoint(open_index(file, self._limits), beside)
        return None

    def _why_not_checkpoint(self, other: Index, beside: list[FoundWeights]) -> str | None:
        if folders.is_optimizer(other):
            return _STATE
        if any(_shapes(other) == _shapes(weights.index) for weights in beside):
            return "other weights of the same names and shapes"
        # Beside a pipeline's components, a file that is as large as any of them is the pipeline in one file.
        if not beside and self.weights and _count(other) >= max(_count(each.index) for each in self.weights):
            return _COPY
        return None

    def _is_manifest(self, file: Source) -> bool:
        with suppress(CheckpointError, ModuleNotFoundError):
            return bool(weight_files(bytes(file.read(0, min(file.size, _MAX_MANIFEST_SIZE))), self._limits))
        return False

    def _find_config_elsewhere(self, source: ModelFolder) -> None:
        """verl keeps the config and the tokenizer in a sub-folder, and DeepSpeed above the folder of a step."""
        if "huggingface/config.json" in self.files:
            self.files = {path.removeprefix("huggingface/"): file for path, file in self.files.items()}
        else:
            for name, file in source.files_above_step():
                self.files.setdefault(name, file)


def _files_of(weights: FoundWeights, listing: Mapping[str, Location]) -> set[str]:
    """The entries of the listing that make up the weights."""
    index = weights.index
    used = {shard.location.name for shard in shards_in(index.records)}
    own = {weights.entry}
    if not used and (not weights.entry or FORMATS[index.format].is_split or index.format == "pt-loader"):
        used = {source.name for record in _records(index).values() for source in record.sources()}
    if not weights.entry:
        own |= {re.split("[./]", name)[0] for name in index.records if index.format in ("zarr", "orbax")}
        own |= {name.partition("/")[0] for name in index.records}
        own |= set(filter(names.FORMAT_STRUCTURE.fullmatch, listing))
        used |= set(map(os.path.dirname, used))
    return own | {name for name, location in listing.items() if location.name in used}


def _identity(folder: Location) -> str:
    return os.path.realpath(folder.path) if isinstance(folder, LocalLocation) else folder.name.rstrip("/")


def _records(index: Index) -> dict[str, Record]:
    """Read the indexes of any shards, concurrently, and return every tensor's record."""
    run_parallel(lambda shard: shard.prepare(), shards_in(index.records), CONCURRENT_FILES)
    return {name: e.group.record(e.name) if isinstance(e, Pending) else e for name, e in index.records.items()}


def _shapes(index: Index) -> dict[str, tuple[int, ...]]:
    return {name: record.shape for name, record in _records(index).items()}


def _count(index: Index) -> int:
    return sum(map(math.prod, _shapes(index).values()))
