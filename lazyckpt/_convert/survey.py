"""What becomes of each file and sub-folder of a model's folder: it is converted, copied, or left out."""

import math
import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from lazyckpt._base.errors import CheckpointError, FormatError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._base.sizes import MIB
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.open import open_target
from lazyckpt._formats import downloads, filenames, folders, numbered
from lazyckpt._formats.filenames import WeightsName
from lazyckpt._formats.pt_loader import weight_files
from lazyckpt._formats.registry import FORMATS
from lazyckpt._storage.local.files import LocalLocation
from lazyckpt._storage.location import Location
from lazyckpt._storage.output import TEMPORARY_PREFIX
from lazyckpt._storage.source import Source
from lazyckpt._tensor.tensor import record_of

_COPY = "another copy of the weights"
_STATE = "training state"
_LARGEST_MANIFEST = 256 * MIB

#: For each standard stem, the stems under which other libraries keep the same weights.
_SAME_WEIGHTS = {
    "model": "model|pytorch_model|tf_model|flax_model|rust_model|openvino_model|consolidated",
    "diffusion_pytorch_model": "diffusion_pytorch_model|diffusion_flax_model|openvino_model|model",
    "adapter_model": "adapter_model",
}
_SHARD = r"-\d+-of-\d+"
_PRECISION = r"b?fp?(16|32)"
# What follows the stem: a variant or a shard's number, an extension, and the ending of an index or a second file.
_ENDING = (
    rf"(\.{_PRECISION}|\.\d+|{_SHARD}|\.\w+(?={_SHARD}|\.(bin|safetensors)))*"
    r"\.(safetensors|bin|pt|pth|ckpt|npz|gguf|mega|h5|msgpack|ot|onnx|onnx_data|xml|tflite)(\..+)?"
)
_EXPORT_FOLDERS = ("onnx", "openvino", "coreml", "original")
_STATE_FOLDER = re.compile(r"checkpoint[-_]\d+|global_step_?\d+|optimizer(_\d+)?|pytorch_model_fsdp(_\d+)?")
_TOOL_FOLDERS = (".git", ".cache", "__pycache__")
#: What a checkpoint that is a folder consists of, besides the files and sub-folders that its tensors lead to.
_STRUCTURE = re.compile(
    r"\.metadata|.+\.distcp|zarr\.json|\.z(array|attrs|group|metadata)|c|c?[\d.]+|latest|mp_rank_\w+"
    r"|zero_to_(fp32|torch)\.py"
    r"|_(CHECKPOINT_)?METADATA|_sharding|commit_success\.txt|array_metadatas|manifest\.ocdbt|ocdbt\.process_\d+|d"
)


class Weights(NamedTuple):
    """A checkpoint to convert."""

    checkpoint: Checkpoint
    entry: str  # the name of its file or shard index; empty if it has none
    folder: str = ""  # the path of its sub-folder
    is_default: bool = True  # whether it is what its folder opens as

    @property
    def is_main(self) -> bool:
        return self.is_default and not self.folder

    @property
    def path(self) -> str:
        return posixpath.join(self.folder, self.entry)


class Survey:
    """Every entry of `source` ends up in `weights`, `files` or `left_out`, or is a file of one of the weights.

    A variant such as `.fp16` is converted too, unless it would no longer match the weights beside it: those of the
    top folder if `is_partial`, and those that differ only in precision if `is_cast`.
    """

    def __init__(self, source: Location, dest: Location, limits: Limits, is_cast: bool, is_partial: bool) -> None:
        self.weights: list[Weights] = []
        #: What is to be copied, by its path in the destination.
        self.files: dict[str, Source] = {}
        self.left_out: dict[str, str] = {}
        self._limits, self._is_cast, self._is_partial = limits, is_cast, is_partial
        self._dest = _identity(dest)
        self._entered: list[str] = []
        self._failure: FormatError | None = None
        self._visit(source, "")
        if not self.weights:
            raise self._failure or FormatError(f"{source.name}: there is no tensor to write")
        if not self.weights[0].entry and "config.json" not in self.files:
            self._find_config_elsewhere(source)

    def _visit(self, folder: Location, path: str) -> None:
        try:
            listing = folder.listing()
        except FileNotFoundError:
            if not path:
                raise
            listing = {}  # an object store has only a marker for an empty folder
        downloads.check_folder(listing or ())
        here = self._standard_weights(listing, path) if listing else []
        if not path and not here and "model_index.json" not in (listing or ()):
            here = self._only_checkpoint(folder, listing)
        self.weights += here
        if listing is None:
            self.left_out["the folder's other files"] = "this storage cannot be listed"
            return
        if not listing:
            self.left_out[path + "/"] = "an empty folder"
        taken = {name for weights in here for name in self._files_of(weights, listing)}
        files = {}
        self._entered.append(_identity(folder))
        for name, location in listing.items():
            if name not in taken and (file := self._enter(location, name, path, here)):
                files[name] = file
        self._entered.pop()
        for name, file in files.items():  # only now are all the components of a pipeline known
            if reason := self._why_not_file(name, file, here, is_pipeline="model_index.json" in listing):
                self.left_out[posixpath.join(path, name)] = reason
            else:
                self.files[posixpath.join(path, name)] = file
        numbered.check_sets({name: listing[name] for name in files if posixpath.join(path, name) in self.files})

    def _enter(self, location: Location, name: str, parent: str, beside: list[Weights]) -> Source | None:
        """Gives a file, and deals with anything else."""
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
            self._visit(location, path)
        return None

    def _standard_weights(self, listing: Mapping[str, Location], path: str) -> list[Weights]:
        """One for each stem and variant, with the default first."""
        entries: dict[str, Location | numbered.ShardSet] = {**listing, **numbered.standard_sets(listing)}
        default = (filenames.standard_names(listing) or filenames.standard_names(entries))[:1]
        kinds = sorted({(name.is_adapter, name.variant) for name in map(WeightsName.parse, entries)})
        ranked = [name for is_adapter, variant in kinds for name in filenames.names_by_rank(variant, is_adapter)]
        chosen: dict[tuple[str, str], Weights] = {}
        for entry in filter(entries.__contains__, [*default, *ranked]):
            name = WeightsName.parse(entry)
            is_outdated = (self._is_partial and not path) or (self._is_cast and re.fullmatch(_PRECISION, name.variant))
            if (name.family, name.variant) in chosen or (is_outdated and (name.family, "") in chosen):
                continue
            if checkpoint := open_target(entries[entry], self._limits):
                chosen[name.family, name.variant] = Weights(checkpoint, entry, path, entry in default)
        return list(chosen.values())

    def _only_checkpoint(self, folder: Location, listing: Mapping[str, Location] | None) -> list[Weights]:
        """That of the top folder may have any name. In a sub-folder, code would look for such a file by its name."""
        if listing is not None and folders.folder_format(folder):
            return [Weights(open_target(folder, self._limits), "")]
        try:
            with blame(folder.name):
                found = folders.find_checkpoint(folder, self._limits, None)
        except folders.NoCheckpoint as error:
            self._failure = error
            return []
        if isinstance(found, numbered.ShardSet):
            return [Weights(open_target(found, self._limits), found.whole.index)]
        file = found.location if isinstance(found, Source) else None
        return [Weights(open_target(file or folder, self._limits), file.basename if file else "")]

    def _files_of(self, weights: Weights, listing: Mapping[str, Location]) -> set[str]:
        checkpoint = weights.checkpoint
        assert checkpoint.format is not None
        used = {shard.location.name for shard in table_of(checkpoint).shards()}
        names = {weights.entry}
        if not used and (not weights.entry or FORMATS[checkpoint.format].is_split or checkpoint.format == "pt-loader"):
            records = map(record_of, checkpoint.values())
            used = {source.name for record in records for source in record.sources()}
        if not weights.entry:
            names |= {re.split("[./]", name)[0] for name in checkpoint if checkpoint.format in ("zarr", "orbax")}
            names |= {name.partition("/")[0] for name in checkpoint} | set(filter(_STRUCTURE.fullmatch, listing))
            used |= set(map(os.path.dirname, used))
        return names | {name for name, location in listing.items() if location.name in used}

    def _why_not_folder(self, name: str, folder: Location, beside: list[Weights]) -> str | None:
        if _identity(folder) == self._dest:
            return "the destination"
        if _identity(folder) in self._entered:
            return "a link to a folder that holds it"
        if name in _TOOL_FOLDERS or name.startswith(TEMPORARY_PREFIX):
            return "a tool's own records"
        if _STATE_FOLDER.fullmatch(name):
            return _STATE
        return _COPY if beside and name in _EXPORT_FOLDERS else None

    def _why_not_file(self, name: str, file: Source, beside: list[Weights], is_pipeline: bool) -> str | None:
        if name.startswith(TEMPORARY_PREFIX):
            return "what an interrupted save left"
        if filenames.is_training_state(name):
            return _STATE
        for weights in beside:
            own = WeightsName.parse(weights.entry)
            if re.fullmatch(f"({_SAME_WEIGHTS.get(own.family, re.escape(own.stem))}){_ENDING}", name):
                return _COPY
            if name == posixpath.splitext(own.file)[0] + ".yaml" and self._is_manifest(file):
                return "the manifest of the old files"
            if not weights.entry and filenames.looks_like_weights(name):
                return "a part of the checkpoint that holds none of its weights"
        if (beside or is_pipeline) and filenames.looks_like_weights(name):
            with suppress(CheckpointError, OSError, ModuleNotFoundError):  # what cannot be read can still be copied
                return self._why_not_checkpoint(open_target(file, self._limits), beside)
        return None

    def _why_not_checkpoint(self, other: Checkpoint, beside: list[Weights]) -> str | None:
        if folders.is_optimizer(table_of(other).index):
            return _STATE
        if any(_shapes(other) == _shapes(weights.checkpoint) for weights in beside):
            return "other weights of the same names and shapes"
        # Beside a pipeline's components, a file that is as large as any of them is the pipeline in one file.
        if not beside and self.weights and _count(other) >= max(_count(each.checkpoint) for each in self.weights):
            return _COPY
        return None

    def _is_manifest(self, file: Source) -> bool:
        with suppress(CheckpointError, ModuleNotFoundError):
            return bool(weight_files(bytes(file.read(0, min(file.size, _LARGEST_MANIFEST))), self._limits))
        return False

    def _find_config_elsewhere(self, source: Location) -> None:
        """verl keeps the config and the tokenizer in a sub-folder, and DeepSpeed above the folder of a step."""
        if "huggingface/config.json" in self.files:
            self.files = {path.removeprefix("huggingface/"): file for path, file in self.files.items()}
        elif _STATE_FOLDER.fullmatch(source.basename) and "latest" in (above := source.parent().listing() or {}):
            for name, location in above.items():
                is_state = filenames.is_training_state(name) or _STRUCTURE.fullmatch(name)
                if not is_state and not filenames.looks_like_weights(name) and "\\" not in name:
                    with suppress(IsADirectoryError):
                        self.files.setdefault(name, location.open())


def models_beside(checkpoint: Checkpoint, folder: Location) -> dict[str, str]:
    """What is left out when only a folder's own checkpoint is converted: the weights in its sub-folders."""
    assert checkpoint.format is not None
    if FORMATS[checkpoint.format].is_folder:
        return {}
    paths = (path for path in folders.models_within(folder) if not _is_redundant(path.partition("/")[0]))
    return {f"{path}/": "further weights, which only a conversion to a folder keeps" for path in paths}


def _is_redundant(folder: str) -> bool:
    return folder in _EXPORT_FOLDERS or _STATE_FOLDER.fullmatch(folder) is not None


def _identity(folder: Location) -> str:
    return os.path.realpath(folder.path) if isinstance(folder, LocalLocation) else folder.name.rstrip("/")


def _shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in checkpoint.items()}


def _count(checkpoint: Checkpoint) -> int:
    return sum(map(math.prod, _shapes(checkpoint).values()))
