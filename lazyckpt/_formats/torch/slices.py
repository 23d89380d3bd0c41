"""Recognising the files of a model-parallel run, each of which has one rank's slices of the weights."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from lazyckpt._base.errors import FormatError
from lazyckpt._base.messages import listed
from lazyckpt._index.records import Index, Record
from lazyckpt._storage.location import Location

META_FILE = re.compile(r"consolidated\.(\d{2,9})\.pth")
#: The folders of Megatron and NeMo, and the files of DeepSpeed and GPT-NeoX. The first group has the rank's numbers.
_OF_A_RANK = re.compile(r"(?:[mt]p_rank_|layer_\d+-model_)(\d+(?:_(?:pp_rank_)?\d+)*)(?:[-_]model_states\.pt)?")
_DEGREES = [f"{kind}model_parallel_size" for kind in ("", "tensor_", "pipeline_", "expert_")]


def refuse_ranks(paths: Iterable[str]) -> None:
    """Raise if a folder's checkpoints, at these paths within it, are those of several ranks."""
    found = [path for path in paths if _OF_A_RANK.fullmatch(path.rpartition("/")[2])]
    if any(_is_later_rank(path.rpartition("/")[2]) for path in found):
        raise FormatError(
            f"{listed(found)} each hold one rank's slices of a model-parallel run, and lazyckpt does not join those; "
            "merge them with the trainer's own tool, or open each file and use lazyckpt.concatenate"
        )


def _is_later_rank(name: str) -> bool:
    match = _OF_A_RANK.fullmatch(name)
    return match is not None and re.search("[1-9]", match[1]) is not None


def is_meta_slice(index: Index, entries: Mapping[str, object], location: Location) -> bool:
    """Whether a checkpoint, opened at `location`, has one rank's slices of one of Meta's models."""
    if index.format not in ("torch-zip", "sharded") or not META_FILE.fullmatch(_first_file(entries)):
        return False
    # The attention's output is about square in a whole model. This tells even where the other files are not there.
    shape: tuple[int, ...] = getattr(entries.get("layers.0.attention.wo.weight"), "shape", ())
    if len(shape) == 2:
        return shape[0] >= 2 * shape[1]
    if index.shards:
        return any(f"{name}#1" in entries for name in entries)
    return any((match := META_FILE.fullmatch(name)) and int(match[1]) for name in _neighbours(location))


def is_megatron_slice(index: Index, entries: Mapping[str, object], location: Location) -> bool:
    """Whether a checkpoint is that of one rank among several, by the sizes that it states or by its neighbours."""
    places = [place for place in (location, location.parent()) if _OF_A_RANK.fullmatch(place.basename)]
    if not places and not _OF_A_RANK.fullmatch(_first_file(entries)):
        return False
    tree = index.tree if isinstance(index.tree, dict) else {}
    sizes = [tree.get("mp_world_size"), *(getattr(tree.get("args"), name, None) for name in _DEGREES)]
    if any(type(size) is int and size > 1 for size in sizes):
        return True
    return any(_is_later_rank(name) for place in places for name in _neighbours(place))


def _first_file(entries: Mapping[str, object]) -> str:
    """The name of the file that has the first tensor as it is stored. Empty if that tensor is computed or joined."""
    first = next(iter(entries.values()), None)
    return posixpath.basename(first.blob.source.name) if isinstance(first, Record) and first.blob else ""


def _neighbours(location: Location) -> list[str]:
    """The names in a location's folder, or its own name if the folder cannot be listed."""
    with suppress(OSError):
        return list(location.parent().listing() or [location.basename])
    return [location.basename]
