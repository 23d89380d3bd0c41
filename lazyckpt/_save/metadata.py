"""The metadata that a saved copy of a checkpoint keeps. Metadata means the same only within one format."""

from typing import Any

from lazyckpt._base.threads import run_parallel
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.registry import OutputFormat
from lazyckpt._index.records import Index

#: Metadata that ties a file to its manifest, and is untrue of a conversion of that file.
_MANIFEST_KEYS = frozenset({"converter", "format_version", "source_sha256"})
#: Metadata that describes the files and not the model, so that its loss is not worth a report.
_BOOKKEEPING_KEYS = _MANIFEST_KEYS | {"format", "total_size", "total_parameters", "basename", "max_shard_size"}
_PER_SHARD = ("mega.", "tensorplay.")  # the prefixes of a shard's number, checksums and layout
_MAX_KEYS_NAMED = 5


def carried_metadata(checkpoint: Checkpoint, output_format: OutputFormat) -> dict[str, Any]:
    """The metadata of the checkpoint's file, or the pairs that all its shards agree on."""
    if not output_format.writer.takes_metadata:
        return {}
    first, *others = files = _files(checkpoint)
    if not all(output_format.format in _formats_of(file) for file in files):
        return {}
    stale = _MANIFEST_KEYS if "source_sha256" in first.metadata else ()
    return {
        key: value
        for key, value in first.metadata.items()
        if key not in stale and all(key in other.metadata and other.metadata[key] == value for other in others)
    }


def lost_metadata(checkpoint: Checkpoint, kept: dict[str, Any]) -> dict[str, str]:
    """The entry for a conversion's `left_out`, if there is anything to report."""
    in_shards = {key for file in _files(checkpoint) for key in file.metadata if not key.startswith(_PER_SHARD)}
    lost = sorted((in_shards | checkpoint.metadata.keys()) - kept.keys() - _BOOKKEEPING_KEYS)
    if len(lost) > _MAX_KEYS_NAMED:
        lost[_MAX_KEYS_NAMED:] = ["..."]
    return {"the metadata": ", ".join(lost)} if lost else {}


def _files(checkpoint: Checkpoint) -> list[Index]:
    """The indexes of its shards, or else one with its own metadata, which the user may have changed."""
    if checkpoint.format == "sharded":
        named = run_parallel(lambda shard: shard.prepare(), table_of(checkpoint).shards(), CONCURRENT_FILES)
        if shards := named or table_of(checkpoint).index.shards:
            return list(shards)
    return [Index(checkpoint.format or "", {}, checkpoint.metadata)]


def _formats_of(file: Index) -> set[str]:
    return {file.format, "torsh"} if "torsh_metadata" in file.metadata else {file.format}  # as ToRSh's safetensors
