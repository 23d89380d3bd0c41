"""A save in two steps: all that can be checked and known beforehand, and then the writing."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from lazyckpt._base.errors import FormatError
from lazyckpt._base.sizes import parse_size
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._formats.registry import OutputFormat
from lazyckpt._formats.writing import FolderWriter, OutputContents
from lazyckpt._index.cast_rule import SavingRule
from lazyckpt._save.collect import collect, expansions, split
from lazyckpt._save.commit.files import Replacement
from lazyckpt._save.commit.folders import FolderReplacement
from lazyckpt._save.destination import Destination
from lazyckpt._save.manifest import manifest_of
from lazyckpt._save.metadata import carried_metadata
from lazyckpt._save.tasks import Outcome, Task, run_all
from lazyckpt._storage.output import TEMPORARY_PREFIX


class TreeOf(NamedTuple):
    """A structure to save, with the checkpoint that it was made from and that a manifest is to describe."""

    tree: Any
    checkpoint: Checkpoint


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `save` that are not about the destination."""

    metadata: Mapping[str, Any] | None
    dtype: Any
    max_shard_size: int | str | None
    tied: str
    keep_objects: bool
    manifest: bool
    overwrite: bool
    check: bool
    executor: Executor | None
    progress: bool
    #: A checkpoint or a dict of tensors, from which a delta is to be written.
    base: Any = None

    def __post_init__(self) -> None:
        if self.tied not in ("copy", "drop"):
            raise ValueError(f"tied is 'copy' or 'drop', not {self.tied!r}")

    @property
    def shard_size(self) -> int:
        return 0 if self.max_shard_size is None else parse_size(self.max_shard_size)


def _contents_of(obj: Any, output_format: OutputFormat, options: Options) -> OutputContents:
    """Check the options against the format, and collect what is to be written."""
    writer, shard_size = output_format.writer, options.shard_size
    if shard_size and not writer.shardable:
        raise ValueError(f"{output_format.name} cannot be sharded")
    if options.manifest and output_format.is_folder:
        raise ValueError(f"{output_format.name} cannot have a manifest")
    if options.keep_objects and (output_format.format != "torch-zip" or shard_size or options.manifest):
        raise ValueError("objects can be kept only in one torch file, without shards or a manifest")
    if options.metadata and not writer.takes_metadata:
        raise ValueError(f"{output_format.name} has no place for metadata")

    rule = SavingRule(options.dtype, partial(_config_of, obj))
    obj = obj.tree if isinstance(obj, TreeOf) else obj
    given, index = dict(options.metadata or {}), None
    if isinstance(obj, Checkpoint):
        index = table_of(obj).index
        if options.metadata is None:
            given = carried_metadata(obj, output_format)
    prepared, given = writer.prepare(obj, given, index)
    nested = writer.nested and not shard_size
    whole = collect(prepared, writer, output_format.name, nested, rule, options.tied, options.keep_objects)
    whole.metadata = given
    return whole


def _config_of(obj: Any) -> Mapping[str, Any] | None:
    """The config of the model that is saved, if it comes from a folder that has a readable one."""
    checkpoint = obj.checkpoint if isinstance(obj, TreeOf) else obj
    if isinstance(checkpoint, Checkpoint):
        with suppress(FormatError):
            return table_of(checkpoint).files.config
    return None


def plan_save(obj: Any, destination: Destination, options: Options) -> "SavePlan":
    """Make every check that needs no writing, and return the plan."""
    kind = FolderPlan if issubclass(destination.output_format.writer, FolderWriter) else FilesPlan
    return kind(obj, destination, options)


class SavePlan(ABC):
    def __init__(self, obj: Any, output_format: OutputFormat, options: Options) -> None:
        self._options = options
        self._whole = _contents_of(obj, output_format, options)
        #: The warnings that are known before the tensors are read.
        self.warnings = list(expansions(self._whole, output_format.writer))

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """About how large each new file will be, by its path."""

    @abstractmethod
    def run(self) -> tuple[list[str], list[str]]:
        """Write, and return the paths written and any further warnings."""


class _ReplacingPlan(SavePlan):
    def __init__(self, obj: Any, destination: Destination, options: Options) -> None:
        super().__init__(obj, destination.output_format, options)
        self._destination = destination

    def _result(self, names: list[str], outcomes: list[Outcome]) -> tuple[list[str], list[str]]:
        return list(map(self._path, names)), [text for each in outcomes for text in spoiled_warnings(each.spoiled)]

    def _run_tasks(self, tasks: Sequence[Task]) -> list[Outcome]:
        options = self._options
        return run_all(tasks, executor=options.executor, progress=options.progress, check=options.check)

    def _path(self, name: str) -> str:
        return self._destination.folder.child(name).name


class FolderPlan(_ReplacingPlan):
    def __init__(self, obj: Any, destination: Destination, options: Options) -> None:
        super().__init__(obj, destination, options)
        self._writer = self._new_writer()
        self._replacement = FolderReplacement(destination.folder, destination.name, self._writer, options.overwrite)

    def _new_writer(self) -> FolderWriter:
        writer: FolderWriter = self._destination.output_format.writer(self._whole)
        return writer

    def sizes(self) -> dict[str, int]:
        return {self._path(self._destination.name): self._writer.contents.nbytes}

    def run(self) -> tuple[list[str], list[str]]:
        with _abandoned_on_error(self._replacement, self._destination):
            self._replacement.begin()
            outcomes = self._run_tasks([Task(self._writer, self._replacement.staged, hashing=False)])
            self._replacement.commit()
        return self._result([self._destination.name], outcomes)


class FilesPlan(_ReplacingPlan):
    """A checkpoint in one file or in shards. To save several as one, call `write` of each, then `prepare` of each,
    then `commit` of each, and after an error `abandon` of all."""

    def __init__(self, obj: Any, destination: Destination, options: Options) -> None:
        super().__init__(obj, destination, options)
        whole, name = self._whole, destination.name
        self._manifest = (
            manifest_of(obj.checkpoint if isinstance(obj, TreeOf) else obj, whole) if options.manifest else None
        )
        shards = split(whole, options.shard_size) if options.shard_size else [whole]
        self._stem, extension = posixpath.splitext(name)
        numbered = [f"{self._stem}-{n:05}-of-{len(shards):05}{extension}" for n in range(1, len(shards) + 1)]
        files = dict(zip(numbered if len(shards) > 1 else [name], shards))
        self._weight_map = {tensor: file for file, shard in files.items() for tensor in shard.tensors}
        self._replacement = Replacement(destination, list(files), options.manifest, options.overwrite)
        if self._manifest and destination.output_format.name == "safetensors":
            whole.metadata.update(self._manifest.metadata() | whole.metadata)  # the shards share this dict
        self._writers = {file: destination.output_format.writer(shard) for file, shard in files.items()}
        destination.check_not_hidden(self._replacement.entry, self._replacement.others)
        self._outcomes: list[Outcome] = []
        self._rendered: bytes | None = None  # the manifest

    def sizes(self) -> dict[str, int]:
        sizes = {file: writer.expected_size() for file, writer in self._writers.items()}
        if len(sizes) > 1:
            sizes[self._replacement.entry] = len(self._index({file: file for file in sizes}))
        if self._manifest:
            digests = dict.fromkeys(self._weight_map, "f" * 64)
            sizes[self._stem + ".yaml"] = len(self._manifest.render(self._replacement.entry, digests))
        return {self._path(file): size for file, size in sizes.items()}

    def _index(self, names: dict[str, str]) -> bytes:
        weight_map = {tensor: names[file] for tensor, file in self._weight_map.items()}
        content = self._destination.output_format.writer.index(
            self._whole, weight_map, self._stem, self._options.shard_size
        )
        return msgspec.json.format(msgspec.json.encode(content), indent=2) + b"\n"

    def run(self) -> tuple[list[str], list[str]]:
        with _abandoned_on_error(self._replacement, self._destination):
            self._write(holds_back=False)
            return self.commit()

    def write(self, holds_back: bool) -> None:
        """Write the tensors. With `holds_back` they get temporary names, and otherwise their own if those are free."""
        with _abandoned_on_error(self._replacement, self._destination):
            self._write(holds_back)
            self._replacement.own_new_file()

    def _write(self, holds_back: bool) -> None:
        replacement, manifest = self._replacement, self._manifest
        # An executor's workers can outlive this process and its lock, so they keep to temporary names.
        lock = replacement.begin(may_lock=not self._options.executor, holds_back=holds_back)
        tasks = [
            Task(writer, replacement.place_of(file), bool(manifest), lock) for file, writer in self._writers.items()
        ]
        self._outcomes = self._run_tasks(tasks)
        digests = {tensor: digest for outcome in self._outcomes for tensor, digest in outcome.digests.items()}
        self._rendered = manifest.render(replacement.entry, digests) if manifest else None

    def prepare(self) -> None:
        """Take the lock, check the destination again, and write the index and the manifest under temporary names."""
        with _abandoned_on_error(self._replacement, self._destination):
            self._replacement.prepare(self._index, self._rendered)

    def commit(self) -> tuple[list[str], list[str]]:
        """Give the files their names. Returns what `run` does."""
        return self._result(self._replacement.commit(self._index, self._rendered), self._outcomes)

    def abandon(self) -> None:
        self._replacement.abandon()


@contextmanager
def _abandoned_on_error(replacement: Replacement | FolderReplacement, destination: Destination) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(Exception):  # the first error is the one to report
            replacement.abandon()
        # The system's error may name no file, as for a full disk, or a temporary one that the user never saw.
        if isinstance(error, OSError) and error.errno and (error.filename is None or TEMPORARY_PREFIX in str(error)):
            error.filename = destination.folder.child(destination.name).name
        raise


def spoiled_warnings(targets: dict[str, str]) -> Iterable[str]:
    for name, target in targets.items():
        yield f"tensor {name!r} has values that {target} cannot hold; they became infinite, NaN, clamped or wrapped"
