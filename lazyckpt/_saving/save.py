"""`lazyckpt.save`."""

import io
import os
import posixpath
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import msgspec

from lazyckpt._api.checkpoint import Checkpoint
from lazyckpt._api.internals import index_of
from lazyckpt._engine.checksums import Checker
from lazyckpt._formats import table
from lazyckpt._formats.pt_loader.writer import Manifest
from lazyckpt._formats.writing import Contents, FileWriter, FolderWriter, Writer
from lazyckpt._formats.writing.stream import TensorStream
from lazyckpt._index.casts import CastRule
from lazyckpt._progress import progress_bar
from lazyckpt._saving.commit import FolderReplacement, Replacement
from lazyckpt._saving.destination import Destination, locate
from lazyckpt._saving.gather import expansions, gather, split
from lazyckpt._saving.tasks import Outcome, Task, run_all
from lazyckpt._sizes import parse_size
from lazyckpt._storage.output import TEMPORARY_PREFIX, StreamOutput

Run = Callable[[Sequence[Task]], list[Outcome]]


class TreeOf(NamedTuple):
    """A structure to save, with the checkpoint that it was made from and that a manifest is to describe."""

    tree: Any
    checkpoint: Checkpoint


def save(
    obj: Any,
    dest: str | os.PathLike[str] | BinaryIO,
    *,
    format: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    tied: str = "copy",
    keep_objects: bool = False,
    manifest: bool = False,
    overwrite: bool = True,
    check: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> list[str]:
    """Stream a checkpoint, or a nested structure of arrays and tensors, to `dest`, and return the paths written.

    `dest` is a path, a URL or a writable binary file, and may be where the tensors come from. Whatever happens,
    it opens afterwards as the old checkpoint or the new one. The format comes from its extension.

    A single `dtype` casts the floats of 16 bits or more; `dtype(name, tensor)` chooses for each. `max_shard_size`
    cuts the checkpoint into shards with an index. `tied="drop"` keeps only the first name of tied tensors, where
    the format cannot share bytes. `manifest` adds a YAML file of digests. `executor` writes one shard a task.

    `keep_objects` gives a torch file each `Opaque`, path, date and `Namespace` back as the pickle had it. Nothing is
    run here, but loading the result with torch is as unsafe as loading its source.

    What is read whole is compared with its source's checksums, and damage raises `IntegrityError`. `check=False`
    skips that, to salvage a damaged file.
    """
    if tied not in ("copy", "drop"):
        raise ValueError(f"tied is 'copy' or 'drop', not {tied!r}")
    rule = CastRule(dtype)
    shard_size = 0 if max_shard_size is None else parse_size(max_shard_size)
    destination = None
    if isinstance(dest, str | os.PathLike) and not _is_device(dest):
        destination = locate(dest, format, storage_options)
    flavour = destination.flavour if destination else _stream_format(dest, format)
    if destination is None and (shard_size or manifest or executor or flavour.is_folder):
        raise ValueError("an open file takes one file alone: shards, a manifest, a folder or an executor need a path")
    writer = flavour.writer
    if shard_size and not writer.shardable:
        raise ValueError(f"{flavour.name} cannot be sharded")
    if manifest and flavour.is_folder:
        raise ValueError(f"{flavour.name} cannot have a manifest")
    if keep_objects and (flavour.format != "torch-zip" or shard_size or manifest):
        raise ValueError("objects can be kept only in one torch file, without shards or a manifest")
    if metadata and not writer.takes_metadata:
        raise ValueError(f"{flavour.name} has no place for metadata")

    obj, described = obj if isinstance(obj, TreeOf) else (obj, obj)
    prepared, metadata = writer.prepare(
        obj, dict(metadata or {}), index_of(obj) if isinstance(obj, Checkpoint) else None
    )
    whole = gather(prepared, writer, flavour.name, writer.nested and not shard_size, rule, tied, keep_objects)
    whole.metadata = metadata
    _warn(expansions(whole, writer))
    if destination is None:
        _warn(_spoiled(_save_stream(writer(whole), dest, progress, check)))
        return []
    run = partial(run_all, executor=executor, progress=progress, check=check)
    if issubclass(writer, FolderWriter):
        folder_writer, written = writer(whole), [destination.name]
        replacement = FolderReplacement(destination.folder, destination.name, folder_writer, overwrite)
        with _abandoned_on_error(replacement, destination):
            outcomes = run([Task(folder_writer, replacement.staged, hashing=False)])
            replacement.commit()
    else:
        description = _manifest(described, whole) if manifest else None
        written, outcomes = _save_files(whole, destination, run, overwrite, shard_size=shard_size, manifest=description)
    for outcome in outcomes:
        _warn(_spoiled(outcome.spoiled))
    return [destination.folder.child(name).name for name in written]


def _save_files(
    whole: Contents,
    destination: Destination,
    run: Run,
    overwrite: bool,
    *,
    shard_size: int,
    manifest: Manifest | None,
) -> tuple[list[str], list[Outcome]]:
    folder, name, writer = destination.folder, destination.name, destination.flavour.writer
    shards = split(whole, shard_size) if shard_size else [whole]
    stem, extension = posixpath.splitext(name)
    numbered = [f"{stem}-{n:05}-of-{len(shards):05}{extension}" for n in range(1, len(shards) + 1)]
    files = dict(zip(numbered if len(shards) > 1 else [name], shards))
    weight_map = {tensor: file for file, shard in files.items() for tensor in shard.tensors}
    replacement = Replacement(folder, name, list(files), bool(manifest), overwrite)
    if manifest and destination.flavour.name == "safetensors":
        whole.metadata.update(manifest.metadata() | whole.metadata)  # the shards share this dict
    tasks = [
        Task(writer(shard), folder.child(replacement.staged[file]), bool(manifest)) for file, shard in files.items()
    ]

    def index(names: dict[str, str]) -> bytes:
        content = writer.index(whole, {tensor: names[file] for tensor, file in weight_map.items()}, stem, shard_size)
        return msgspec.json.format(msgspec.json.encode(content), indent=2) + b"\n"

    with _abandoned_on_error(replacement, destination):
        outcomes = run(tasks)
        digests = {tensor: digest for outcome in outcomes for tensor, digest in outcome.digests.items()}
        rendered = manifest.render(replacement.entry, digests) if manifest else None
        return replacement.commit(index, rendered), outcomes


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


def _manifest(obj: Any, whole: Contents) -> Manifest:
    return Manifest(whole, obj.tree, obj.globals) if isinstance(obj, Checkpoint) else Manifest(whole, obj, None)


def _is_device(path: str | os.PathLike[str]) -> bool:
    """A pipe or a device, such as /dev/stdout, is written into and must never be replaced."""
    with suppress(OSError, ValueError):
        mode = os.stat(path).st_mode
        return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)
    return False


def _stream_format(dest: object, format: str | None) -> table.Flavour:
    if isinstance(dest, str | os.PathLike):
        return table.choose_flavour(format, os.fsdecode(dest))
    if isinstance(dest, io.TextIOBase) or not hasattr(dest, "write"):
        raise TypeError(f"expected a path, a URL or a file that is open with mode 'wb', not {type(dest).__name__}")
    name = getattr(dest, "name", None) or getattr(dest, "path", None)
    return table.choose_flavour(format, name if isinstance(name, str) else f"<{type(dest).__name__}>")


def _save_stream(
    writer: Writer, dest: str | os.PathLike[str] | BinaryIO, progress: bool, check: bool
) -> dict[str, str]:
    assert isinstance(writer, FileWriter)
    if isinstance(dest, str | os.PathLike):
        with open(dest, "wb") as file:
            return _save_stream(writer, file, progress, check)
    checker = Checker() if check else None
    with (
        progress_bar(progress, "Writing", writer.contents.nbytes) as advance,
        closing(TensorStream(advance, checker=checker)) as stream,
    ):
        writer.write(StreamOutput(dest), stream)
        stream.finish_checks()
    if hasattr(dest, "flush"):
        dest.flush()
    return stream.spoiled


def _spoiled(targets: dict[str, str]) -> Iterable[str]:
    for name, target in targets.items():
        yield f"tensor {name!r} has values that {target} cannot hold; they became infinite, NaN, clamped or wrapped"


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)
