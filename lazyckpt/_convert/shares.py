"""Refusing a source that is one rank's share of a model, whose conversion would pass for the whole."""

import posixpath

from lazyckpt._base.errors import FormatError
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._formats.torch import slices


def refuse_share(checkpoint: Checkpoint) -> None:
    table = table_of(checkpoint)
    name, location = table.provenance.name, table.provenance.location
    advice = "convert its folder to get the whole tensors"
    kind = _kind_of_share(checkpoint, name)
    if not kind and location is not None:
        if slices.is_meta_slice(table.index, table.entries, location):
            kind = "a model-parallel run, with a slice of each weight"
        elif slices.is_megatron_slice(table.index, table.entries, location):
            kind, advice = "a model-parallel run", "merge the ranks with the trainer's own tool"
    if kind:
        raise FormatError(
            f"{name} holds only one rank's share of {kind}; {advice}, "
            "or open it and pass it to lazyckpt.save to write the share alone"
        )


def _kind_of_share(checkpoint: Checkpoint, name: str) -> str | None:
    index = table_of(checkpoint).index
    if "DCP_SHARDING_INFO" in index.metadata and posixpath.basename(name).startswith("shard-"):
        return "a distributed checkpoint"
    if index.format not in ("torch-zip", "sharded"):
        return None
    from lazyckpt._formats.torch.deepspeed.states import is_share
    from lazyckpt._formats.torch.fsdp.shares import is_sharded_class

    if any(map(is_sharded_class, index.globals)):
        return "DTensors or ShardedTensors"
    return "a ZeRO checkpoint" if is_share(index.tree) else None
