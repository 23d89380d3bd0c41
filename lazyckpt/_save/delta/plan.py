"""What a delta is checked for before it is written: its options, its base, and its version numbers."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lazyckpt._base.messages import listed
from lazyckpt._base.sizes import GIB
from lazyckpt._checkpoint.checkpoint import Checkpoint, version_of
from lazyckpt._checkpoint.open import open
from lazyckpt._formats.writing import OutputContents, TensorToWrite
from lazyckpt._index.cast_rule import CastRule
from lazyckpt._save.collect import collect
from lazyckpt._save.delta.writer import FIELDS, XorDelta
from lazyckpt._save.destination import Destination
from lazyckpt._save.plan import FolderPlan, Options
from lazyckpt._save.tensor import GivenTensor
from lazyckpt._tree.nodes import is_torch_tensor
from lazyckpt._weights.deltas.versions import parse_version, version_of_folder

_SHARD_SIZE = 2 * GIB  # of tensors, which at a few percent leaves a file's frames in memory
_MAX_SHOWN = 5


def opened_base(base: Any, obj: Any, held: ExitStack, **options: Any) -> Any:
    """The base as a checkpoint or a dict. One that has to be opened, with these options, closes with `held`."""
    if not isinstance(base, Mapping):
        return None if base is None else held.enter_context(open(base, **options))
    is_in_memory = isinstance(obj, Mapping) and not isinstance(obj, Checkpoint) and not isinstance(base, Checkpoint)
    if is_in_memory and obj and all(_is_alias(name, tensor, base.get(name)) for name, tensor in obj.items()):
        raise ValueError(
            "the base shares all its memory with the tensors to save, as two calls of state_dict() do, so the delta "
            "would be empty; keep a copy of the earlier step, such as lazyckpt.Checkpoint(model.state_dict())"
        )
    return base


def _is_alias(name: str, a: Any, b: Any) -> bool:
    are_two = a is not b and is_torch_tensor(a) and is_torch_tensor(b)
    return are_two and (not a.numel() or GivenTensor(name, a).identity == GivenTensor(name, b).identity)


class DeltaPlan(FolderPlan):
    def __init__(self, obj: Any, destination: Destination, options: Options) -> None:
        if options.manifest or options.keep_objects:
            raise ValueError("a delta can neither have a manifest nor keep objects")
        self._drops_tied = options.tied == "drop"
        super().__init__(obj, destination, replace(options, tied="copy", metadata=options.metadata or {}))

    def _new_writer(self) -> XorDelta:
        base = collect(self._options.base, XorDelta, "a delta", False, CastRule(None), "copy").tensors
        tensors = _matched(self._whole.tensors, base, self._drops_tied)
        metadata = _index_metadata(self._whole.metadata, self._options.base, self._destination.name)
        return XorDelta(OutputContents(tensors, metadata, tensors), base, self._options.shard_size or _SHARD_SIZE)


def _matched(
    tensors: dict[str, TensorToWrite], base: dict[str, TensorToWrite], drops_tied: bool
) -> dict[str, TensorToWrite]:
    """The tensors that may differ from the base's. A second name of a tied tensor need not be in the base."""
    firsts: dict[Any, str] = {}
    for name in filter(base.__contains__, tensors):
        firsts.setdefault(tensors[name].identity, name)
    rule = "a delta only changes the values of its base's tensors"
    if new := [name for name, tensor in tensors.items() if tensor.identity not in firsts]:
        raise ValueError(f"the base lacks {listed(new, _MAX_SHOWN)}, and {rule}")
    if gone := [name for name in base if name not in tensors]:
        raise ValueError(f"only the base has {listed(gone, _MAX_SHOWN)}, and {rule}")
    kept = {name: tensors[name] for name in (firsts.values() if drops_tied else tensors) if name in base}
    for name, tensor in kept.items():
        ours, theirs = (f"{each.dtype.name} {each.shape}" for each in (tensor, base[name]))
        if ours != theirs:
            raise ValueError(f"tensor {name!r} is {ours}, and {theirs} in the base; {rule}")
    return {name: tensor for name, tensor in kept.items() if tensor.identity != base[name].identity}


def _index_metadata(given: dict[str, Any], base: Any, folder: str) -> dict[str, Any]:
    """The caller's metadata with slime's fields. Versions that it does not give come from the base and the name."""
    if clashes := [field for field, value in FIELDS.items() if given.get(field, value) != value]:
        raise ValueError(f"a delta is written with the {clashes[0]} {FIELDS[clashes[0]]!r}, and no other")
    start, end = version_of(base) if isinstance(base, Checkpoint) else None, version_of_folder(folder)
    start = parse_version(given["base_version"], "base_version") if "base_version" in given else start
    end = parse_version(given["version"], "version") if "version" in given else end
    if end is None and start is None:
        number = re.search(r"[0-9]{1,18}\Z", folder)
        end = max(1, int(number[0]) if number else 1)
    if start is None:
        start = max(0, (end or 0) - 1)
    end = start + 1 if end is None else end
    if end <= start:
        raise ValueError(f"{folder} would be version {end}, which does not come after its base's, {start}")
    return {**given, "version": f"{end:06}", "base_version": f"{start:06}", **FIELDS}
